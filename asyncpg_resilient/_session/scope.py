"""Decide which `transaction()` or `acquire()` block, if any, a call on the client joins."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto
from typing import NamedTuple

import asyncpg

from .._common.generators import GENERATOR_CLOSE_ITERATIONS, iter_generator_frames
from .._config.options import Connection
from .._driver.proxy import is_released
from .._runtime.context import ClientContext
from .session import Session


class SessionBinding(NamedTuple):
    """A session, and the connection object through which a block uses it."""

    session: Session
    conn: Connection


class ScopeKind(Enum):
    """What a scope means for the calls in it."""

    ACQUIRE = auto()  # they use its session
    TRANSACTION = auto()  # they join its transaction
    CONNECTING = auto()  # they are refused: the client is waiting for this code
    SUSPENDED = auto()  # they ignore the enclosing scopes


class SessionScope:
    """The extent of one `with` block. Child tasks inherit it through a context variable.

    Args:
        context: The client that the scope applies to.
        kind: The meaning of the scope.
        binding: The session of an ACQUIRE or TRANSACTION scope.
        can_outlive_frame: True if an async generator can yield while the scope is open.
    """

    __slots__ = (
        "_can_outlive_frame",
        "binding",
        "context",
        "generator_frame",
        "is_open",
        "kind",
        "task",
    )

    def __init__(
        self,
        context: ClientContext,
        kind: ScopeKind,
        binding: SessionBinding | None = None,
        can_outlive_frame: bool = False,
    ) -> None:
        self.context = context
        self.kind = kind
        self.binding = binding
        self.task = asyncio.current_task()
        self._can_outlive_frame = can_outlive_frame
        # Other scopes need the frame only to be ordered against the scopes of generators.
        needs_frame = can_outlive_frame or kind is ScopeKind.SUSPENDED or context.generator_scopes
        self.generator_frame = next(iter_generator_frames(), None) if needs_frame else None
        self.is_open = True

    def __enter__(self) -> None:
        _SCOPES.set((self, *(scope for scope in _SCOPES.get() if scope.is_open)))
        if self._can_outlive_frame and self.generator_frame is not None:
            self.context.generator_scopes.append(self)

    def __exit__(self, *exc_info: object) -> None:
        # Child tasks keep their copy of the variable, so the scope itself records its end.
        self.is_open = False
        _SCOPES.set(tuple(scope for scope in _SCOPES.get() if scope.is_open))
        if self in self.context.generator_scopes:
            self.context.generator_scopes.remove(self)
        self.binding = self.generator_frame = self.task = None

    @property
    def is_transaction(self) -> bool:
        """True for the scope of a transaction or a savepoint."""
        return self.kind is ScopeKind.TRANSACTION

    def is_generator_suspended(self) -> bool:
        """Return True if the block is in an async generator that is not running."""
        if self.generator_frame is None or self.generator_frame.f_back is not None:
            return False
        # `suspend_transaction` applies to its child tasks, but not to its generator's consumer.
        return self._can_outlive_frame or self.task is asyncio.current_task()


_SCOPES: ContextVar[tuple[SessionScope, ...]] = ContextVar("scopes", default=())


def is_in_async_generator() -> bool:
    """Return True if a block that the running code enters can be suspended by a `yield`."""
    return next(iter_generator_frames(), None) is not None


def get_current_scope(context: ClientContext) -> SessionScope | None:
    """Return the innermost open scope of this client whose block contains the running code."""
    scope = None
    for candidate in _SCOPES.get():
        if (
            candidate.context is context
            and candidate.is_open
            and not candidate.is_generator_suspended()
        ):
            scope = candidate
            break
    if context.generator_scopes:
        scope = _find_inner_generator_scope(context, scope) or scope
    return None if scope is None or scope.kind is ScopeKind.SUSPENDED else scope


def _find_inner_generator_scope(
    context: ClientContext, outer_scope: SessionScope | None
) -> SessionScope | None:
    """Return the scope of a generator that was resumed inside `outer_scope`, if there is one.

    The context variable misses it if the generator entered its block earlier, or in another task.
    """
    # The last scope of each generator is its innermost.
    scopes_by_frame = {scope.generator_frame: scope for scope in context.generator_scopes}
    for frame in iter_generator_frames():
        if outer_scope is not None and frame is outer_scope.generator_frame:
            break
        if frame in scopes_by_frame:
            return scopes_by_frame[frame]  # type: ignore[no-any-return]
    return None


@contextlib.contextmanager
def suspend_scopes(context: ClientContext) -> Iterator[None]:
    """Hide the enclosing scopes from this block, and for good from the tasks started in it."""
    refuse_while_connecting(get_current_scope(context))
    barrier = SessionScope(context, ScopeKind.SUSPENDED)
    _SCOPES.set((barrier, *_SCOPES.get()))
    try:
        yield
    finally:
        _SCOPES.set(tuple(scope for scope in _SCOPES.get() if scope is not barrier))


def refuse_while_connecting(scope: SessionScope | None) -> None:
    """Raise if `scope` is that of the user's `dsn`, `password` or `init` function."""
    if scope is not None and scope.kind is ScopeKind.CONNECTING:
        raise asyncpg.InterfaceError(
            "the client cannot be used inside its own dsn, password or init function, because it "
            "is waiting for them: use the connection that init is given"
        )


def may_be_in_scope(context: ClientContext) -> bool:
    """Return False if `admit_call` would only check that the client is open."""
    return bool(_SCOPES.get() or context.generator_scopes)


async def admit_call(context: ClientContext) -> SessionScope | None:
    """Return the scope that a call joins, or None if the call needs a session.

    Raises:
        asyncpg.InterfaceError: The call can neither join a scope nor get a session.
    """
    scope = get_current_scope(context)
    if scope is None:
        context.check_open()
        if not context.options.is_pool:
            await _refuse_if_session_is_held(context)
        return None
    refuse_while_connecting(scope)
    is_other_task = scope.task is not asyncio.current_task()
    if is_other_task and scope.generator_frame not in list(iter_generator_frames()):
        raise asyncpg.InterfaceError(
            "this task was started inside a transaction() or acquire() block that is still open, "
            "so its call may or may not belong there. To join the block, use the block's conn. "
            "To stay out, start the task inside `with db.suspend_transaction():`."
        )
    for other in list(context.generator_scopes):
        # The call would run inside the generator's savepoint, and be rolled back with it.
        if other.is_generator_suspended() and other.binding == scope.binding:
            await _refuse_unless_generator_closes(other)
    return scope


async def _refuse_if_session_is_held(context: ClientContext) -> None:
    """Raise if the call would wait for the only session, which its own task holds."""
    task = asyncio.current_task()
    for scope in _SCOPES.get():
        is_own_block = scope.context is context and scope.task is task
        if is_own_block and scope.binding is not None and not is_released(scope.binding.conn):
            if scope.generator_frame is None or not scope.is_generator_suspended():
                raise asyncpg.InterfaceError(
                    "the call is outside the block that holds the connection's only session, so it "
                    "would wait forever: use a ResilientPool, or make the call in another task"
                )
            await _refuse_unless_generator_closes(scope)


async def _refuse_unless_generator_closes(scope: SessionScope) -> None:
    for _ in range(GENERATOR_CLOSE_ITERATIONS):
        await asyncio.sleep(0)
        if not scope.is_open:
            return
    raise asyncpg.InterfaceError(
        "the call needs a session that a suspended async generator holds in its own transaction() "
        "or acquire() block: finish or close the generator first, or use another session of a pool"
    )
