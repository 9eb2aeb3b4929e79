"""A client that opens on first use, and leases its sessions to DBAPI connections."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from sqlalchemy import exc

from .._client.lifecycle import ClientLifecycle
from .._client.pool import ResilientPool
from .._common.concurrency import call_handler
from .._common.errors import DatabaseUnavailableError
from .._config.options import DEFAULT_TIMEOUT, Connection
from .._pool.entry import EntryState, EvictionReason, PoolEntry
from .._pool.pool import SessionPool
from ._lease import Lease, SessionState

# An overflow session is closed once it has been idle for this long. Closing it at checkin would
# cause constant reconnects, because a session is unavailable during its reset.
OVERFLOW_IDLE_TIMEOUT = 0.5
_LOGIN_POLL_INTERVAL = 0.05
_CLOSE_TIMEOUT = 10.0
_CLIENT_OPTIONS = frozenset(inspect.signature(ResilientPool).parameters)

type StateHook = Callable[[SessionState], Awaitable[None]]


class SessionSource:
    """Owns one `ResilientPool`.

    Args:
        arguments: The arguments of `ResilientPool`.
        install_codecs: Runs on each new session, after the user's `init`.
        run_listeners: Runs on each new session, last.
        reload_arguments: Returns the current `arguments`, before each connection attempt.

    Attributes:
        leases: The leases that have not been released.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        install_codecs: StateHook,
        run_listeners: StateHook | None = None,
        reload_arguments: Callable[[], Awaitable[dict[str, Any]]] | None = None,
    ) -> None:
        self.leases: set[Lease] = set()
        self._user_init = arguments.get("init")
        self._install_codecs = install_codecs
        self._run_listeners = run_listeners
        self._reload_arguments = reload_arguments
        self._states: dict[Connection, SessionState] = {}
        self._waiter_count = 0
        self._has_native_user = self._is_closing = False
        self._overflow_timer: asyncio.TimerHandle | None = None
        overrides: dict[str, Any] = {"init": self._initialize_session, "background": True}
        if reload_arguments is not None:
            overrides["dsn"] = self._reload_dsn
        self._client = ResilientPool(**arguments | overrides)

    def get_client(self) -> ResilientPool:
        """Return the client for native calls. Inside an event loop, start it."""
        self._has_native_user = True
        if asyncio._get_running_loop() is not None:
            self._get_running_lifecycle()
        return self._client

    def count_sessions(self) -> int:
        return self._client.get_size()

    def _get_running_lifecycle(self) -> ClientLifecycle:
        lifecycle = self._client._current_lifecycle
        if lifecycle is None or lifecycle.context.is_closing or lifecycle.context.loop.is_closed():
            return self._client._start()
        lifecycle.context.check_loop()
        return lifecycle

    async def _reload_dsn(self) -> Any:
        assert self._reload_arguments is not None
        arguments = await self._reload_arguments()
        connect_arguments = {k: v for k, v in arguments.items() if k not in _CLIENT_OPTIONS}
        self._client.set_connect_args(self._reload_dsn, **connect_arguments)
        dsn = arguments.get("dsn")
        return await call_handler(dsn) if callable(dsn) else dsn

    async def _initialize_session(self, conn: Connection) -> None:
        state = self._states[conn] = SessionState(conn)
        conn.add_termination_listener(lambda _: self._forget_session(conn))
        if self._user_init is not None:
            await self._user_init(conn)
        await self._install_codecs(state)
        if self._run_listeners is not None:
            state.is_leased = True
            await self._run_listeners(state)
            state.is_leased = False

    def _forget_session(self, conn: Connection) -> None:
        self._states.pop(conn, None)

    # Leases.

    def try_acquire_lease(self) -> Lease | None:
        """The usual case of `acquire_lease`, without the cost of a coroutine."""
        lifecycle = self._get_running_lifecycle()
        entry = lifecycle.pool.try_acquire_entry()
        return None if entry is None else self._create_lease(lifecycle, entry)

    async def acquire_lease(self, timeout: float | None, is_retry: bool) -> Lease:
        """Wait for a session.

        Args:
            timeout: SQLAlchemy's `pool_timeout`. As on its own pool, a login may exceed it.
            is_retry: Go before new checkouts.

        Raises:
            sqlalchemy.exc.TimeoutError: All sessions stayed in use.
            DatabaseUnavailableError: No session could be opened.
        """
        lifecycle = self._get_running_lifecycle()
        self._waiter_count += 1
        try:
            if not lifecycle.pool.supervisor.has_connected:
                await self._wait_for_first_login(lifecycle, timeout)
            entry = await _acquire_entry(lifecycle.pool, timeout, is_retry)
            return self._create_lease(lifecycle, entry)
        finally:
            self._waiter_count -= 1
            self._close_if_unused(lifecycle)

    async def _wait_for_first_login(
        self, lifecycle: ClientLifecycle, timeout: float | None
    ) -> None:
        """Raise an error that waiting cannot fix, such as a wrong password, at once."""
        pool, supervisor, started_at = lifecycle.pool, lifecycle.pool.supervisor, monotonic()

        def get_permanent_error() -> BaseException | None:
            failure = supervisor.last_failure
            return failure.error if failure is not None and failure.is_permanent else None

        limits = {"pool_timeout": timeout, "wait_timeout": pool.options.wait_timeout}
        limit, option = min((math.inf if v is None else v, k) for k, v in limits.items())
        await lifecycle.wait_until(lambda: supervisor.has_connected or supervisor.last_failure)
        await lifecycle.wait_until(
            lambda: supervisor.has_connected or get_permanent_error(),
            None if limit == math.inf else limit - (monotonic() - started_at),
        )
        if supervisor.has_connected:
            return
        if (error := get_permanent_error()) is None:
            raise pool.admission.create_timeout_error(
                f"{option}={limit:g}", DatabaseUnavailableError
            )
        if not self._has_native_user:  # The next checkout then makes a new attempt.
            await lifecycle.shutdown.close(0)
        raise error

    def _create_lease(self, lifecycle: ClientLifecycle, entry: PoolEntry) -> Lease:
        state = self._states[entry.session.conn]
        state.is_leased = True
        lease = Lease(entry, state, lifecycle.commit_resolver)
        self.leases.add(lease)
        return lease

    def release_lease(self, lease: Lease, should_close: bool = False) -> None:
        """Return the session to the client, which rolls back and resets it in the background."""
        self.leases.discard(lease)
        lease.state.is_leased = False
        if (should_close or self._is_closing) and not lease.session.is_lost:
            lease.entry.mark_evicted(EvictionReason.EXPIRED)
        lease.pool.release_entry(lease.entry, lease.last_error)
        if self._is_closing:
            self._close_if_unused(self._client._lifecycle)

    def close_lease(self, lease: Lease) -> None:
        """Close the session of `lease`. A finalizer may call this, at any point of any thread."""
        self.leases.discard(lease)
        with contextlib.suppress(RuntimeError):  # The event loop is closed.
            lease.pool.context.loop.call_soon_threadsafe(self.release_lease, lease, True)

    def trim_overflow(self, pool_size: int) -> None:
        """Close the sessions in excess of `pool_size` as they reach `OVERFLOW_IDLE_TIMEOUT`."""
        pool = self._client._pool
        if len(pool.entries) > pool_size and self._overflow_timer is None and not pool.is_closed:
            self._overflow_timer = pool.context.loop.call_later(
                OVERFLOW_IDLE_TIMEOUT, self._evict_overflow, pool_size
            )

    def _evict_overflow(self, pool_size: int) -> None:
        self._overflow_timer = None
        pool, idle_before = self._client._pool, monotonic() - OVERFLOW_IDLE_TIMEOUT / 2
        excess_count = max(len(pool.get_usable_entries()) - pool_size, 0)
        unused = [entry for entry in pool.idle_entries if entry.released_at < idle_before]
        pool.evict_entries(unused[:excess_count].__contains__, EvictionReason.IDLE_TIMEOUT)
        self.trim_overflow(max(pool_size, pool.options.min_size))

    # Closing.

    def begin_closing(self) -> None:
        """Close each session at its release, and the client after the last."""
        self._is_closing = True

    async def close(self) -> None:
        """Close the client. If a lease is held, close only the free sessions now."""
        self.begin_closing()
        lifecycle = self._client._current_lifecycle
        if lifecycle is None or lifecycle.context.loop.is_closed():
            return
        if self.leases or self._waiter_count:
            lifecycle.pool.evict_entries(
                lambda entry: entry.state is not EntryState.IN_USE, EvictionReason.EXPIRED
            )
        else:
            await lifecycle.shutdown.close(_CLOSE_TIMEOUT)

    def _close_if_unused(self, lifecycle: ClientLifecycle) -> None:
        if self._is_closing and not (self.leases or self._waiter_count):
            lifecycle.shutdown.begin(_CLOSE_TIMEOUT)


async def _acquire_entry(pool: SessionPool, timeout: float | None, is_retry: bool) -> PoolEntry:
    """Wait for `timeout` seconds, and longer only while a session is being opened or reset."""
    remaining, option = timeout, f"pool_timeout={timeout}"
    login_deadline = monotonic() + (timeout or 0) + (pool.options.timeout or DEFAULT_TIMEOUT)
    while True:
        try:
            async with asyncio.timeout(remaining) as scope:
                return await pool.acquire_entry(is_retry=is_retry)
        except (TimeoutError, DatabaseUnavailableError) as error:
            if len(pool.get_held_entries()) >= (max_size := pool.options.max_size):
                details = pool.admission.create_timeout_error(option) if scope.expired() else error
                message = f"QueuePool limit of {max_size} connections reached: {details}"
                raise exc.TimeoutError(message, code="3o7r") from None
            if not scope.expired():
                raise
        if pool.supervisor.last_failure is not None or monotonic() >= login_deadline:
            raise pool.admission.create_timeout_error(option, DatabaseUnavailableError)
        remaining, is_retry = _LOGIN_POLL_INTERVAL, True
