"""One PostgreSQL backend and its socket."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime
from time import monotonic

import asyncpg

from .._config.options import Connection
from .._config.plan import KEEPALIVE, HostTarget
from .._driver.adapter import AsyncpgAdapter
from .._runtime.context import logger
from .identity import (
    ACTIVITY,
    ACTIVITY_AS_CURRENT_ROLE,
    BACKEND_START_COLUMN,
    IDENTITY_QUERIES,
    BackendIdentity,
    ServerIdentity,
)
from .watchdog import InactivityWatchdog

# With these settings the server detects a client that has vanished, and ends its backend.
_SERVER_KEEPALIVE_SETTINGS = {
    **{f"tcp_keepalives_{name}": str(value) for name, value in KEEPALIVE.items()},
    "client_connection_check_interval": "1000",
}
# It is not prepared, so it passes any pooler. `current_user` fails if the role was dropped.
_PING_SQL = "SELECT 1, current_user"
_CANCEL_REQUEST_TIMEOUT = 1.0
_DRAIN_POLL_INTERVAL = 0.001


class Session:
    """An open connection, with the identity of its server and backend.

    Attributes:
        backend: None behind a pooler, where the backend can change between statements.
        is_relayed: True if the server sees another client port, so that a proxy may be in between.
        supports_pipelining: False behind a pooler, because several poolers mishandle it.
        has_shared_backend: True behind a pooler in transaction mode.
        target_session_attrs: The value that the session was opened for.
        has_server_keepalive: True if the login included the server's keepalive settings.
        settings: What this library and `init` have set for the session.
        has_been_used: True if the session has served a caller or delivered a notification.
        watchdog: While armed, aborts the session if a response makes no progress for
            `health_check_timeout`. It is for the library's own, short statements. It ignores a
            request that may be in a pooler's queue, which is left to the stall detector.
    """

    server: ServerIdentity
    read_only: bool

    def __init__(self, conn: Connection, target: HostTarget, health_check_timeout: float) -> None:
        self.conn = conn
        self.driver = AsyncpgAdapter(conn)
        self.transport = transport = self.driver.transport
        self.target = target
        self.backend: BackendIdentity | None = None
        self.has_shared_backend = self.is_relayed = self.supports_pipelining = False
        self.target_session_attrs: str | None = None
        self.has_server_keepalive = self.has_been_used = False
        self.settings: dict[str, str] = {}
        self.opened_at = monotonic()
        timeout_message = f"no data was received for {health_check_timeout:g} s"
        self.watchdog = InactivityWatchdog(
            health_check_timeout,
            lambda: transport.is_awaiting_response and not self._is_queueing_allowed,
            lambda: transport.bytes_received,
            lambda: transport.abort_with_error(TimeoutError(timeout_message)),
        )
        self._is_queueing_allowed = self._is_set_config_denied = False
        self._server_settings = conn.get_settings()
        self._identified_role = self._get_reported_role()

    @property
    def is_lost(self) -> bool:
        """True if the session can no longer be used."""
        return self.transport.error is not None

    async def identify(self) -> None:
        """Query the identity and the role of the server, and detect a pooler."""
        # Until a pooler is ruled out, a prepared statement could stay on another client's backend.
        self.driver.set_statement_cache_enabled(False)
        row = await self._fetch_identity()
        self.server, self.read_only = ServerIdentity.from_row(row), row["read_only"]
        self._identified_role = self._get_reported_role()
        # If the start time is unavailable, the backend is treated as hidden by a pooler.
        is_direct = row["pid"] == self.conn.get_server_pid() and "backend_start" in row
        if is_direct and self.backend is None:
            started_at = row["backend_start"] or await self._fetch_hidden_backend_start()
            self.backend = BackendIdentity(row["pid"], started_at)
            self.supports_pipelining = True
            local_address = self.transport.get_extra_info("sockname")
            local_port = local_address[1] if isinstance(local_address, tuple) else None
            self.is_relayed = row["client_port"] != local_port
        is_cache_requested = "statement_cache_size" in self.target.arguments
        self.driver.set_statement_cache_enabled(self.backend is not None or is_cache_requested)

    async def _fetch_identity(self) -> asyncpg.Record:
        for query in IDENTITY_QUERIES[:-1]:
            try:
                return (await self.driver.fetch(query))[0]
            except asyncpg.PostgresError as error:
                if self.is_disconnect_error(error):
                    raise
        return (await self.driver.fetch(IDENTITY_QUERIES[-1]))[0]

    async def _fetch_hidden_backend_start(self) -> datetime:
        """A `role` setting hides the backend from itself."""
        await self.driver.execute("START TRANSACTION; SET LOCAL ROLE NONE")
        started_at: datetime = (await self.driver.fetch(f"SELECT {BACKEND_START_COLUMN}"))[0][0]
        await self.driver.execute("END")
        return started_at

    def disable_pipelining(self) -> None:
        """Record that the session is behind a pooler that passes on the backend's pid."""
        self.supports_pipelining = False

    def mark_backend_shared(self, has_stall_detector: bool) -> None:
        """Record that the session is behind a pooler in transaction mode."""
        self.has_shared_backend = True
        self._is_queueing_allowed = has_stall_detector

    async def query_activity[T](
        self, method: Callable[..., Awaitable[T]], sql: str, *args: object
    ) -> T:
        """Call `method` of the driver with `sql`, which reads from `ACTIVITY`.

        If `set_config` is revoked, read as the current role, to which rows may be hidden.
        """
        if not self._is_set_config_denied:
            try:
                return await method(sql, *args)
            except asyncpg.InsufficientPrivilegeError as error:
                if "set_config" not in str(error):
                    raise
                self._is_set_config_denied = True
        return await method(sql.replace(ACTIVITY, ACTIVITY_AS_CURRENT_ROLE), *args)

    async def enable_server_keepalive(self) -> None:
        """Apply the server's keepalive settings by SET, because poolers refuse them at login."""
        self.settings = {
            name: value
            for name, value in _SERVER_KEEPALIVE_SETTINGS.items()
            if name not in self.target.given_settings
        }
        try:
            await self._apply_settings()
        except asyncpg.InvalidParameterValueError:  # not every platform has this setting
            del self.settings["client_connection_check_interval"]
            await self._apply_settings()

    async def _apply_settings(self) -> None:
        if commands := [f"SET {name} = {value}" for name, value in self.settings.items()]:
            await self.driver.execute(";".join(commands))

    async def refuse_writes(self) -> None:
        """Make transactions read-only by default, unless other clients share the backend."""
        if not self.has_shared_backend:
            self.settings["default_transaction_read_only"] = "on"
            await self.driver.execute("SET default_transaction_read_only = on")

    def has_reported_role_change(self) -> bool:
        """Return True if the server has reported another read-only state since `identify`."""
        return self._get_reported_role() != self._identified_role

    def _get_reported_role(self) -> tuple[object, ...]:
        names = ("in_hot_standby", "default_transaction_read_only")
        return tuple(getattr(self._server_settings, name, None) for name in names)

    def get_ping_delay(self, interval: float | None) -> float | None:
        """Return the seconds until a ping is due. It is not positive if one is due now."""
        return interval and self.transport.last_received_at + interval - monotonic()

    async def ping(self) -> None:
        """Make one round trip."""
        logger.debug("checking the connection to %s", self.target.address)
        await self.driver.execute(_PING_SQL)

    async def rollback_open_transaction(self) -> None:
        """Wait for the statements of cancelled callers to end, and roll back any transaction."""
        driver, multiplexer = self.driver, self.driver.multiplexer
        driver.set_top_transaction(None)
        await self.transport.interceptor.savepoints.wait_for_exits()
        while multiplexer.is_busy():
            await asyncio.sleep(_DRAIN_POLL_INTERVAL)
        if not (driver.is_in_transaction() or multiplexer.is_in_transaction):
            await self.ping()  # a cancelled BEGIN shows only after this
        if driver.is_in_transaction() or multiplexer.is_in_transaction:
            await driver.execute("ROLLBACK")
            multiplexer.clear_transaction_status()

    def is_disconnect_error(self, error: BaseException) -> bool:
        """Return True if `error` is a consequence of the loss of this session."""
        if not self.is_lost or isinstance(error, TimeoutError):
            return False
        if isinstance(error, asyncpg.PostgresError):
            return isinstance(error, asyncpg.PostgresConnectionError)
        # After the user's own terminate(), asyncpg accesses an attribute of its missing protocol.
        is_use_after_terminate = (
            isinstance(error, AttributeError) and self.conn.is_closed() and error.obj is None
        )
        return is_use_after_terminate or isinstance(
            error, asyncpg.InterfaceError | asyncpg.InternalClientError
        )

    def abort(self, error: BaseException | None = None) -> None:
        """Close the socket at once, with `error` as the reason."""
        self.transport.abort_with_error(error or _create_closed_error())
        self.driver.dispose()

    async def close(self, timeout: float, *, cancel_query: bool = False) -> bool:
        """Send Terminate, and wait up to `timeout` seconds for the server to close the socket.

        If `cancel_query` is true, first cancel the running statement. Return True if the socket
        closed in time, and False if the backend may still be running.
        """
        if self.is_lost:
            return False
        needs_cancel = cancel_query and self.transport.is_awaiting_response
        self.transport.detach(_create_closed_error())
        try:
            if needs_cancel:
                with contextlib.suppress(OSError):
                    async with asyncio.timeout(_CANCEL_REQUEST_TIMEOUT):
                        await self.driver.request_cancel()
            return await self.transport.send_terminate(timeout)
        finally:
            self.transport.close_socket()
            self.driver.dispose()


def _create_closed_error() -> asyncpg.InterfaceError:
    return asyncpg.InterfaceError("the client closed the connection")
