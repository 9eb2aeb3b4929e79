"""One call of a query method, as the execution layer sees it."""

from collections.abc import Awaitable, Callable
from enum import IntEnum, auto

from .._config.options import Connection
from .profiles import StatementProfile


class StatementForm(IntEnum):
    """How asyncpg sends a statement."""

    PREPARED = auto()  # one Bind and Execute
    SIMPLE = auto()  # one Query, which can be a script
    BULK = auto()  # executemany or COPY
    INTERNAL = auto()  # the library's own SQL, which tracing ignores


def _always_replayable() -> bool:
    return True


class Statement[T]:
    """A statement and the options of its call.

    Args:
        query: The SQL text. For COPY, text that has the same effects.
        call: Runs the statement on a connection.
        form: How `call` sends it.
        timeout: The limit of the whole call, in seconds.
        idempotent: True if it may be retried although it writes. False if it is never retried.
        record_class: The class of its rows, which is part of asyncpg's cache key.
        is_replayable: Returns False once a retry would lack input or repeat output.
    """

    __slots__ = (
        "call",
        "form",
        "idempotent",
        "is_replayable",
        "profile",
        "query",
        "record_class",
        "retry_count",
        "timeout",
    )

    profile: StatementProfile

    def __init__(
        self,
        query: str,
        call: Callable[[Connection], Awaitable[T]],
        form: StatementForm,
        timeout: float | None = None,
        idempotent: bool | None = None,
        record_class: type | None = None,
        is_replayable: Callable[[], bool] = _always_replayable,
    ) -> None:
        self.query = query
        self.call = call
        self.form = form
        self.timeout = timeout
        self.idempotent = idempotent
        self.record_class = record_class
        self.is_replayable = is_replayable
        self.retry_count = 0

    def observe_attempts(self, observer: Callable[[Connection], None]) -> None:
        """Call `observer` with the connection of each attempt, before the attempt."""
        call = self.call

        def run_attempt(conn: Connection) -> Awaitable[T]:
            observer(conn)
            return call(conn)

        self.call = run_attempt

    def is_pipelinable(self, now: float) -> bool:
        """Return True if the statement can be retried, and is not known to be slow."""
        profile = self.profile
        expires_at = profile.idempotent_until if self.idempotent else profile.read_until
        return profile.is_fast and profile.paused_until <= now < expires_at


class BulkStatement[T](Statement[T]):
    """An `executemany` or a COPY. It takes the arguments of `Statement`, and these for tracing.

    Args:
        display_query: The text that describes the call. The default is `query`.
        batch_size: The number of argument rows, if it is known.
    """

    __slots__ = ("batch_size", "display_query")

    def __init__(
        self,
        query: str,
        call: Callable[[Connection], Awaitable[T]],
        timeout: float | None,
        idempotent: bool | None = None,
        *,
        is_replayable: Callable[[], bool],
        display_query: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(query, call, StatementForm.BULK, timeout, idempotent, None, is_replayable)
        self.display_query = display_query or query
        self.batch_size = batch_size
