"""The client with one session for queries."""

from collections.abc import Callable, Generator
from typing import Any

import asyncpg

from .._common.backoff import Backoff
from .._common.values import ConnectionEvent
from .._config.options import Connection, Dsn, Hook, Options
from .._driver.proxy import get_proxy_owner
from .._execution.acquire import AcquireContext
from .base import ResilientClient


class ResilientConnection(ResilientClient):
    """A PostgreSQL connection that replaces its session after a loss.

    Tasks can share it. Their calls run in order of arrival, and their reads are pipelined.

    Args:
        dsn: A URL or libpq keyword string, or a function, sync or async, that returns one for each
            connection attempt.
        health_check_interval: The seconds without data after which a session is checked. None
            turns health checks off.
        health_check_timeout: The seconds for which a health check waits for data.
        backoff: The delays between connection attempts.
        wait_timeout: The seconds for which a call waits through an outage, or while no session
            makes progress. None waits without limit.
        acquire_timeout: The absolute limit of each wait for a session, in seconds.
        max_waiting: With this many callers waiting, a new one gets `TooManyRequestsError`.
        background: Let `open()` return at once, and connect in the background.
        pipeline: Let concurrent calls share round trips.
        commit_log: Record each transaction in a table, which settles every lost COMMIT.
        init: An async function that is called with each new session's asyncpg connection.
        on_event: A function, sync or async, that is called with each `ConnectionEvent`.
        listen_dsn: The DSN for LISTEN, if `dsn` leads to a pooler or a standby.
        max_total_buffer_bytes: The limit of all notification buffers together, 256 MiB by default.
        name: A name for logs and metrics.
        **connect_kwargs: Arguments of `asyncpg.connect`. `timeout` limits one connection attempt,
            and defaults to 5 seconds.

    Raises:
        TypeError: An argument is unknown, or has the wrong type.
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        dsn: Dsn = None,
        *,
        health_check_interval: float | None = 3.0,
        health_check_timeout: float = 2.0,
        backoff: Backoff = Backoff(),
        wait_timeout: float | None = 30.0,
        acquire_timeout: float | None = None,
        max_waiting: int | None = None,
        background: bool = False,
        pipeline: bool = True,
        commit_log: bool = False,
        init: Hook | None = None,
        on_event: Callable[[ConnectionEvent], object] | None = None,
        listen_dsn: Dsn = None,
        max_total_buffer_bytes: int = 256 * 1024 * 1024,
        name: str | None = None,
        **connect_kwargs: Any,
    ) -> None:
        options = Options(
            dsn=dsn,
            health_check_interval=health_check_interval,
            health_check_timeout=health_check_timeout,
            backoff=backoff,
            wait_timeout=wait_timeout,
            acquire_timeout=acquire_timeout,
            max_waiting=max_waiting,
            background=background,
            pipeline=pipeline,
            commit_log=commit_log,
            init=init,
            on_event=on_event,
            listen_dsn=listen_dsn,
            max_total_buffer_bytes=max_total_buffer_bytes,
            name=name,
            connect_kwargs=connect_kwargs,
        )
        super().__init__(options)
        self._unreleased_blocks: list[tuple[Connection, AcquireContext]] = []

    def acquire(self, timeout: float | None = None) -> ConnectionAcquireContext:  # type: ignore[override]
        """Return a working asyncpg connection. Nothing on it is retried.

        Use the result with `async with`, or await it and call `release`. Until then, the same
        task's calls on the client use this connection, and those of other tasks wait.

        Args:
            timeout: The limit of the wait for the session, in seconds.

        Raises:
            DatabaseUnavailableError: The session was not available in time.
        """
        return ConnectionAcquireContext(super().acquire(timeout), self._unreleased_blocks.append)

    async def release(self, connection: Connection) -> None:
        """Release the result of `await acquire()`. A repeat has no effect.

        Raises:
            asyncpg.InterfaceError: `connection` is not from this client.
        """
        # Nested acquisitions return the same connection, and only the outermost releases it.
        for index, (conn, block) in reversed(list(enumerate(self._unreleased_blocks))):
            if conn is connection:
                del self._unreleased_blocks[index]
                return await block.__aexit__(None, None, None)
        if get_proxy_owner(connection) is not self._pool:
            raise asyncpg.InterfaceError(f"{connection!r} was not acquired from this client")
        return None


class ConnectionAcquireContext:
    """The result of a connection's `acquire()`. Awaiting it enters `block`, and `release` exits it.

    Args:
        block: The context manager that holds the session.
        on_awaited: Receives the connection and `block`, if the caller must call `release`.
    """

    def __init__(
        self, block: AcquireContext, on_awaited: Callable[[tuple[Connection, AcquireContext]], None]
    ) -> None:
        self._block = block
        self._on_awaited = on_awaited

    async def __aenter__(self) -> Connection:
        return await self._block.__aenter__()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._block.__aexit__(_, error, __)

    def __await__(self) -> Generator[Any, None, Connection]:
        return self._enter_block().__await__()

    async def _enter_block(self) -> Connection:
        conn = await self._block.__aenter__()
        self._on_awaited((conn, self._block))
        return conn
