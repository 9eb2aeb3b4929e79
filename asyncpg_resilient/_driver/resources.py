"""Subclasses of asyncpg's transaction, cursor and prepared statement, which end with their block.

asyncpg checks for the release when a method is called. Its coroutine can start later, in a task,
when the session belongs to another caller. These classes check when the coroutine starts.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, cast

from asyncpg.cursor import Cursor, CursorFactory, CursorIterator
from asyncpg.prepared_stmt import PreparedStatement
from asyncpg.transaction import Transaction

from .savepoints import Savepoint


def defer_call(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a coroutine function that calls `method` only when it is awaited."""

    @functools.wraps(method)
    async def await_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    return await_method


class ScopedTransaction(cast(Any, Transaction)):  # type: ignore[misc]
    """A transaction or savepoint. Inside the client's transaction block, it is tracked."""

    __slots__ = ("_savepoint",)

    start = defer_call(Transaction.start)
    commit = defer_call(Transaction.commit)
    rollback = defer_call(Transaction.rollback)

    async def __aenter__(self) -> None:
        interceptor = self._connection._transport.interceptor
        await interceptor.savepoints.wait_for_abandoned_generators()
        await super().__aenter__()
        self._savepoint = Savepoint(self._id) if interceptor.is_block_open else None
        if self._savepoint is not None:
            interceptor.savepoints.stack.append(self._savepoint)

    async def __aexit__(self, error_class: type | None, *details: object) -> None:
        conn, savepoint, self._savepoint = self._connection, self._savepoint, None
        send_exit = functools.partial(super().__aexit__, error_class, *details)
        if savepoint is None:
            await send_exit()
        else:
            tracker = conn._transport.interceptor.savepoints
            await tracker.exit_savepoint(savepoint, error_class is None, send_exit, conn.execute)


class _ScopedCursor(cast(Any, Cursor)):  # type: ignore[misc]
    __slots__ = ()

    fetch = defer_call(Cursor.fetch)
    fetchrow = defer_call(Cursor.fetchrow)
    forward = defer_call(Cursor.forward)


class _ScopedCursorIterator(cast(Any, CursorIterator)):  # type: ignore[misc]
    __slots__ = ()

    async def __anext__(self) -> Any:
        if not self._buffer:
            return await super().__anext__()
        self._check_conn_validity("__anext__")
        return self._buffer.popleft()


class _ScopedCursorFactory(cast(Any, CursorFactory)):  # type: ignore[misc]
    __slots__ = ()

    def __aiter__(self) -> Any:
        return make_scoped(super().__aiter__())

    def __await__(self) -> Generator[Any, None, Any]:
        return make_scoped((yield from super().__await__()))


class _ScopedStatement(cast(Any, PreparedStatement)):  # type: ignore[misc]
    __slots__ = ()

    explain = defer_call(PreparedStatement.explain)

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return make_scoped(super().cursor(*args, **kwargs))

    def _PreparedStatement__do_execute(self, executor: Any) -> Any:
        self._check_conn_validity("execute")
        return super()._PreparedStatement__do_execute(executor)


_SCOPED_CLASSES: dict[type, type] = {
    Cursor: _ScopedCursor,
    CursorFactory: _ScopedCursorFactory,
    CursorIterator: _ScopedCursorIterator,
    PreparedStatement: _ScopedStatement,
}


def make_scoped(resource: Any) -> Any:
    """Return `resource` as an instance of its subclass here, unless it is of a user's class."""
    if type(resource) is Transaction:
        asyncpg_transaction: Any = resource
        return ScopedTransaction(
            asyncpg_transaction._connection,
            asyncpg_transaction._isolation,
            asyncpg_transaction._readonly,
            asyncpg_transaction._deferrable,
        )
    if (scoped_class := _SCOPED_CLASSES.get(type(resource))) is not None:
        resource.__class__ = scoped_class
    return resource
