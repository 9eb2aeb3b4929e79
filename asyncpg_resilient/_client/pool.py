"""The client with several sessions for queries, and the other methods of `asyncpg.Pool`."""

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Self, cast

import asyncpg

from .._common.backoff import Backoff
from .._common.values import ConnectionEvent, ConnectionState
from .._config.client_parameters import get_pool_options_from_dsn
from .._config.options import Connection, Dsn, Hook, Options
from .._execution.acquire import PoolAcquireContext
from .base import ResilientClient

if TYPE_CHECKING:  # asyncpg's classes are generic only in its stubs
    _AsyncpgPool = asyncpg.Pool[Any]
    _PoolConnectionProxy = asyncpg.pool.PoolConnectionProxy[Any]
else:
    _AsyncpgPool = asyncpg.Pool
    _PoolConnectionProxy = asyncpg.pool.PoolConnectionProxy


# Libraries check `isinstance(pool, asyncpg.Pool)`. Each public method of that class is overridden,
# and its state is never initialized.
class ResilientPool(ResilientClient, _AsyncpgPool):  # type: ignore[misc]
    """A pool that knows which of its sessions work, and resets each after every caller.

    It is an `asyncpg.Pool`. It takes the arguments of `ResilientConnection`, and these.

    Args:
        min_size: The number of sessions that are kept open.
        max_size: The most sessions for queries. LISTEN takes one more.
        init_size: The number of sessions that `open()` creates. The default is `min_size`.
        max_queries: A session is replaced after this many statements.
        max_lifetime: A session is replaced, when free, at a random 90 to 100% of this age in
            seconds. None keeps it.
        max_inactive_connection_lifetime: A session above `min_size` is closed after this many idle
            seconds. 0 keeps it.
        connect: An async function that replaces `asyncpg.connect`, and passes its keyword
            arguments on to it.
        setup: An async function that is called with the connection before each caller gets it.
        reset: An async function that replaces the built-in reset.

    Raises:
        TypeError: An argument is unknown, or has the wrong type.
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        dsn: Dsn = None,
        *,
        min_size: int = 1,
        max_size: int = 10,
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
        init_size: int | None = None,
        max_queries: int = 50_000,
        max_lifetime: float | None = 3600.0,
        max_inactive_connection_lifetime: float = 300.0,
        connect: Callable[..., Awaitable[Connection]] | None = None,
        setup: Hook | None = None,
        reset: Hook | None = None,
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
            is_pool=True,
            init_size=min_size if init_size is None else init_size,
            min_size=min_size,
            max_size=max_size,
            max_queries=max_queries,
            max_lifetime=max_lifetime,
            max_inactive_connection_lifetime=max_inactive_connection_lifetime,
            connect=connect,
            setup=setup,
            reset=reset,
        )
        super().__init__(_apply_dsn_options(options))
        self._was_awaited = False

    def __await__(self) -> Generator[Any, None, Self]:
        """Open the pool unless it is open, and return it."""
        self._was_awaited = True
        return self._open_if_closed().__await__()

    async def __aenter__(self) -> Self:
        # `async with await pool` is a common idiom. Entering an open pool is otherwise an error.
        was_awaited, self._was_awaited = self._was_awaited, False
        return await (self._open_if_closed() if was_awaited else self.open())

    async def _open_if_closed(self) -> Self:
        if self.state is ConnectionState.closed:
            return await self.open()
        if self.state is ConnectionState.connecting and not self._options.background:
            await self._lifecycle.wait_until_opened()  # another task is opening it
        return self

    def acquire(self, timeout: float | None = None) -> PoolAcquireContext:  # type: ignore[override]
        """Return a working asyncpg connection. Nothing on it is retried.

        Use the result with `async with`, or await it and call `release`.

        Args:
            timeout: The limit of the wait for a session, in seconds.

        Raises:
            DatabaseUnavailableError: No session was available in time.
        """
        return cast(PoolAcquireContext, super().acquire(timeout))

    async def release(
        self, connection: Connection | _PoolConnectionProxy, *, timeout: float | None = None
    ) -> None:
        """Release the result of `await acquire()`, and wait for its reset. A repeat has no effect.

        Args:
            connection: The connection to release.
            timeout: The limit of the wait for the reset, in seconds.

        Raises:
            asyncpg.InterfaceError: `connection` is not from this pool.
            TimeoutError: The reset took longer than `timeout` seconds. It continues.
        """
        async with asyncio.timeout(timeout):
            await self._executor.release(cast(Connection, connection))

    async def expire_connections(self) -> None:
        """Replace each query session as it becomes free."""
        self._pool.sizer.expire_sessions()

    def set_connect_args(self, dsn: Dsn = None, **connect_kwargs: Any) -> None:
        """Change the arguments for new sessions. `expire_connections` replaces the old sessions.

        Args:
            dsn: As for the constructor.
            **connect_kwargs: Arguments of `asyncpg.connect`. They replace all earlier ones, except
                `connection_class` and `record_class`.

        Raises:
            TypeError: An argument is unknown, or has the wrong type. Nothing is changed.
        """
        kept_kwargs = {
            name: value
            for name, value in self._options.connect_kwargs.items()
            if name in ("connection_class", "record_class")
        }
        self._options.replace_connect_arguments(dsn, kept_kwargs | connect_kwargs)

    def terminate(self) -> None:
        """Abort each session now. `wait_closed()` waits for the rest of the cleanup."""
        if self._current_lifecycle is not None:
            self._current_lifecycle.shutdown.terminate()

    def is_closing(self) -> bool:
        """Return True if the pool was opened, and is now closing or closed."""
        return self._current_lifecycle is not None and self.state is ConnectionState.closed

    def get_size(self) -> int:
        """Return the number of open query sessions."""
        return self.stats().size

    def get_idle_size(self) -> int:
        """Return the number of open query sessions that no caller holds."""
        return self.stats().idle

    def get_init_size(self) -> int:
        """Return `init_size`."""
        return self._options.init_size

    def get_min_size(self) -> int:
        """Return `min_size`."""
        return self._options.min_size

    def get_max_size(self) -> int:
        """Return `max_size`."""
        return self._options.max_size


def _apply_dsn_options(options: Options) -> Options:
    """Let a URL parameter such as `connection_limit` set an option that has its default value."""
    parameters = inspect.signature(ResilientPool.__init__).parameters
    dsn_options = {
        name: value
        for name, value in get_pool_options_from_dsn(options.dsn).items()
        if getattr(options, name) == parameters[name].default
    }
    return dataclasses.replace(options, **dsn_options)
