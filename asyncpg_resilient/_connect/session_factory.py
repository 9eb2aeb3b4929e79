"""Log in to one host, and identify its server."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple

import asyncpg

from .._common.errors import format_error
from .._common.values import Purpose
from .._config.options import Options
from .._config.plan import HostTarget
from .._driver.adapter import AsyncpgAdapter
from .._driver.connection import create_connection_class
from .._driver.loop_proxy import EventLoopProxy, create_same_peer_loop
from .._session.session import Session
from .errors import ConnectAttemptError, is_login_rejected, is_permanent_error
from .login_throttle import LoginThrottle
from .pooler_mode import detect_shared_backend
from .shielding import shield_awaited_futures
from .topology import TopologyTracker

_READ_BUFFER_BYTES = 256 * 1024
_SECOND_LOGIN_TIMEOUT = 2.0
_POOLER_MODE_LIFETIME = 60.0  # Seconds. The pooler can be reconfigured.
# RDS Proxy switches a session to session mode at its first SET or DISCARD. This one has no effect.
_PINNING_SQL = "DISCARD SEQUENCES"


class _PoolerMode(NamedTuple):
    """The latest result of `detect_shared_backend` for an address."""

    is_shared: bool
    expires_at: float


class SessionFactory:
    """Opens bare sessions, and reports each server that it reaches to the topology tracker."""

    def __init__(self, options: Options, topology: TopologyTracker) -> None:
        self._options = options
        self._topology = topology
        self._read_buffer = memoryview(bytearray(_READ_BUFFER_BYTES))
        # The keepalive settings for an address that is not a pooler. Sent at login, they survive
        # RESET ALL and cost no round trip.
        self._startup_settings: dict[str, dict[str, str]] = {}
        self._pooler_modes: dict[str, _PoolerMode] = {}
        self._is_pgpool_by_address: dict[str, bool] = {}
        self._throttle = LoginThrottle(options.backoff)

    def create_loop_proxy(self, target: HostTarget) -> EventLoopProxy:
        """Return the event loop proxy for one login at `target`."""
        return EventLoopProxy(target, self._read_buffer)

    def create_attempt_error(self, error: BaseException, target: HostTarget) -> ConnectAttemptError:
        """Classify `error`, which a login at `target` raised."""
        min_delay = self._throttle.get_remaining_delay(target)
        return ConnectAttemptError(error, target.address, is_permanent_error(error), min_delay)

    async def open_session(
        self, purpose: Purpose, loop_proxy: EventLoopProxy, *, has_new_credentials: bool = False
    ) -> Session:
        """Log in at `loop_proxy.target`. The caller sets the timeout.

        After a rejected login, raise its error again until the throttle allows the next one,
        unless `has_new_credentials` is true.
        """
        target = loop_proxy.target
        if not has_new_credentials:
            self._throttle.begin_login(target)
        conn, has_startup_settings = await self._log_in(purpose, loop_proxy)
        session = Session(conn, target, self._options.health_check_timeout)
        session.has_server_keepalive = has_startup_settings
        try:
            await session.identify()
        except BaseException as error:
            is_disconnect = session.is_disconnect_error(error)
            session.abort()
            if is_disconnect:
                reason = format_error(session.transport.error)
                raise asyncpg.ConnectionDoesNotExistError(reason) from error
            raise
        self._topology.record_server(session, is_query_session=False)
        return session

    async def enable_server_keepalive(self, session: Session) -> None:
        """Make the server detect the loss of `session`, and of later sessions at its address."""
        if session.backend is not None and not session.has_server_keepalive:
            await session.enable_server_keepalive()
            self._startup_settings = {session.target.address: dict(session.settings)}

    async def detect_pooler_mode(self, session: Session) -> None:
        """Mark `session` if it is behind Pgpool-II, or a pooler in transaction mode."""
        options, address = self._options, session.target.address
        if session.backend is not None:
            if options.pipeline and session.is_relayed and await self._is_pgpool(session):
                session.disable_pipelining()
            return
        mode = self._pooler_modes.get(address)
        if mode is not None and monotonic() < mode.expires_at:
            is_shared: bool | None = mode.is_shared
        else:
            if options.init or options.setup or (options.is_pool and options.reset is None):
                await session.driver.execute(_PINNING_SQL)
            if (is_shared := await self._compare_with_other_sessions(session)) is not None:
                expires_at = monotonic() + _POOLER_MODE_LIFETIME
                self._pooler_modes[address] = _PoolerMode(is_shared, expires_at)
            elif mode is not None:  # for example, the pooler is at its limit of clients
                is_shared = mode.is_shared
        if is_shared:
            session.mark_backend_shared(options.health_check_interval is not None)

    async def _is_pgpool(self, session: Session) -> bool:
        """Pgpool-II can hang on a pipeline. Only a command that PostgreSQL rejects reveals it."""
        address = session.target.address
        if address not in self._is_pgpool_by_address:
            try:
                await session.driver.execute("SHOW pool_version -- Is this Pgpool-II?")
                self._is_pgpool_by_address[address] = True
            except asyncpg.UndefinedObjectError:
                self._is_pgpool_by_address[address] = False
        return self._is_pgpool_by_address[address]

    async def _compare_with_other_sessions(self, session: Session) -> bool | None:
        other_sessions: list[Session] = []

        async def log_in() -> AsyncpgAdapter | None:
            try:
                async with asyncio.timeout(_SECOND_LOGIN_TIMEOUT):
                    conn, _ = await self._log_in("query", create_same_peer_loop(session.transport))
            except OSError, asyncpg.PostgresError:
                return None
            other_sessions.append(Session(conn, session.target, _SECOND_LOGIN_TIMEOUT))
            return other_sessions[-1].driver

        try:
            return await detect_shared_backend(session.driver, log_in)
        finally:
            for other_session in other_sessions:
                await other_session.close(0)

    async def _log_in(self, purpose: Purpose, loop_proxy: EventLoopProxy) -> tuple[Any, bool]:
        """Return the connection, and True if the login included the startup settings."""
        target = loop_proxy.target
        arguments: dict[str, Any] = {**target.arguments, "loop": loop_proxy, "timeout": None}
        base_class = arguments.get("connection_class", asyncpg.Connection)
        arguments["connection_class"] = create_connection_class(base_class, purpose == "listen")
        if (settings := self._startup_settings.get(target.address)) is not None:
            arguments["server_settings"] = settings | (arguments.get("server_settings") or {})
        connect: Callable[..., Awaitable[Any]] = self._options.connect or asyncpg.connect
        try:
            # Until the socket is opened, the user's `connect` or `password` function is running.
            conn = await shield_awaited_futures(
                connect(target.dsn, **arguments), lambda: loop_proxy.transport is None
            )
        except asyncpg.PostgresError as error:
            if isinstance(error, asyncpg.CannotConnectNowError):
                self._topology.record_shutdown(target, error)
            elif is_login_rejected(error):
                self._throttle.record_rejection(target, error)
            elif settings is not None and isinstance(
                error, asyncpg.ProtocolViolationError | asyncpg.InvalidParameterValueError
            ):
                # The address now leads to a pooler, or to a server on another platform.
                self._startup_settings.pop(target.address, None)
                return await self._log_in(purpose, loop_proxy)
            raise
        self._throttle.record_success(target)
        return conn, settings is not None
