"""The LISTEN session. No other module of this package uses a session or the connector."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

import asyncpg

from .._common.concurrency import BroadcastEvent, is_failure
from .._connect.connector import Connector
from .._connect.errors import ConnectAttemptError
from .._connect.health import validate_session
from .._connect.slots import SlotArbiter
from .._connect.stale_backends import StaleBackendTerminator
from .._connect.supervisor import Supervisor
from .._connect.topology import PreferredHostError, TopologyTracker, matches_session_attrs
from .._runtime.context import ClientContext
from .._session.identity import ServerIdentity
from .._session.session import Session
from .._sql.quoting import quote_identifier
from .channels import ChannelRegistry
from .dispatcher import Dispatcher


class CannotListenError(asyncpg.InterfaceError):
    """LISTEN cannot work at this address."""


class Listener:
    """Keeps one session listening on the channels of `registry`, and feeds `dispatcher`."""

    def __init__(
        self,
        context: ClientContext,
        connector: Connector,
        topology: TopologyTracker,
        slots: SlotArbiter,
        query_supervisor: Supervisor,
        registry: ChannelRegistry,
        dispatcher: Dispatcher,
    ) -> None:
        self._context = context
        self._options = context.options
        self._connector = connector
        self._topology = topology
        self._slots = slots
        self._query_supervisor = query_supervisor
        self._wakeup = BroadcastEvent()
        self._registry = registry
        self._dispatcher = dispatcher
        self._uses_query_dsn = self._options.listen_dsn is None
        self._session: Session | None = None
        self._established_session: Session | None = None  # the same, once the attempt is complete
        self._needs_validation = False
        self._previous_read_at = monotonic()
        self.stale_backends = StaleBackendTerminator()
        self.supervisor = Supervisor(context, "listen", self._reconnect)

    # The hub's interface.

    @property
    def is_unavailable(self) -> bool:
        """True during an outage, but not during the first connection attempt."""
        waits_for_pool = self._uses_query_dsn and self._session is None
        return self.supervisor.is_unavailable or (
            waits_for_pool and self._query_supervisor.is_unavailable
        )

    def raise_permanent_error(self) -> None:
        """Raise the error of the last attempt, if only the caller of `listen` can correct it."""
        failure = self.supervisor.last_failure
        if failure is not None and failure.is_permanent:
            is_first = not (self.supervisor.has_connected or self._options.background)
            is_bad_listen_dsn = is_first and not self._uses_query_dsn
            if is_bad_listen_dsn or isinstance(failure.error, CannotListenError):
                raise failure.error.with_traceback(None)

    def request_sync(self) -> None:
        """Apply the registry's changes in the background, and connect if that is necessary."""
        if not self._registry.subscribers:
            self.supervisor.reset_backoff()  # Ends the retries, which no subscriber needs.
        elif self._session is None:
            self.supervisor.request_connection()
        if self._session is not None and self._registry.has_changes:
            self._wakeup.notify_all()

    async def close(self, timeout: float) -> None:
        """Close the session, waiting up to `timeout` seconds for the server."""
        if (session := self._session) is not None:
            self._detach_session()
            if not await session.close(timeout):
                self.stale_backends.add(session)

    # The interface of the topology tracker and the slot arbiter.

    def on_session_lost(self) -> None:
        """Ping the session now, because another session has been lost."""
        if self._session is not None and self._options.health_check_interval is not None:
            self._needs_validation = True
            self._wakeup.notify_all()

    async def release_connection_slot(self) -> bool:
        """Close the session, so that the first query session can connect. True if it closed."""
        session = self._session if self._uses_query_dsn else None
        return session is not None and await session.close(self._options.health_check_timeout)

    def on_primary_changed(self, primary: ServerIdentity) -> None:
        if self._session is not None and not primary.is_same(self._session.server):
            self._session.abort(ConnectionAbortedError("another server has become the primary"))

    def on_address_unusable(self, address: str, reason: BaseException) -> None:
        is_at_address = self._session is not None and self._session.target.address == address
        if self._session and is_at_address and not isinstance(reason, PreferredHostError):
            self._session.abort(reason)

    def has_writable_session(self, server: ServerIdentity) -> bool:
        return False

    # Connecting.

    async def _reconnect(self) -> str | None:
        if self._uses_query_dsn and self._registry.subscribers:
            await self._query_supervisor.gate.wait()  # One series of attempts serves both.
        if self._registry.subscribers and not self._context.is_closing:
            try:
                return await self._slots.connect_with_priority("listen", self._connect)
            except ConnectAttemptError:
                if not self._context.is_closing:
                    raise
        self._slots.withdraw_listener()
        return None

    async def _connect(self) -> str:
        try:
            session = await self._connector.connect(
                "listen", self._prepare, self.stale_backends.add
            )
        except BaseException:
            self._detach_session()
            raise
        self._established_session = session
        if self._context.is_closing:  # `close` may have run before there was a session.
            session.abort()
        else:
            maintain = partial(self._maintain_session, session)
            self._context.tasks.start_service(maintain, "listen maintenance")
        return session.target.address

    async def _prepare(self, session: Session) -> None:
        if session.server.is_standby:
            raise CannotListenError(
                f"LISTEN cannot work on {session.target.address}, which is a standby: "
                "pass the primary's address as listen_dsn"
            )
        session.transport.set_callbacks(
            lambda: self._handle_disconnect(session), lambda: self._on_notifications(session)
        )
        if session.backend is None:
            await self._verify_pooler_delivery(session)
        self._session, self._previous_read_at = session, monotonic()
        # One query proves that LISTEN works. `_maintain_session` sends the rest, which can take
        # longer than the connect timeout.
        await self._sync_channels(session)

    async def _verify_pooler_delivery(self, session: Session) -> None:
        """Reject a pooler in transaction mode, which accepts LISTEN but does not deliver."""
        channel = f"asyncpg_resilient_{secrets.token_hex(8)}"
        notifications, pid_query = session.transport.notifications, "SELECT pg_backend_pid()"
        sender = await self._connector.open_auxiliary_session(session)
        try:
            # On a shared backend, the sender would receive its own notification.
            listener_pid = (await session.driver.fetch(pid_query))[0][0]
            if listener_pid != (await sender.driver.fetch(pid_query))[0][0]:
                await session.driver.execute(f"LISTEN {channel}")
                await sender.driver.execute(f"NOTIFY {channel}")
                if not notifications:
                    await self._wakeup.wait(self._options.health_check_timeout)
        finally:
            await sender.close(0)
        if not any(notification.channel == channel for notification in notifications):
            raise CannotListenError(
                f"LISTEN cannot work through {session.target.address}, a pooler in transaction "
                "mode: pass the server's direct address as listen_dsn"
            )
        notifications.clear()
        await session.driver.execute(f"UNLISTEN {channel}")

    # The open session.

    async def _maintain_session(self, session: Session) -> None:
        """Run until `session` is lost. A cancellation aborts it only if a query is in flight."""
        while not session.is_lost:
            if (step := self._select_step(session)) is None:
                await self._wakeup.wait(session.get_ping_delay(self._options.health_check_interval))
                continue
            try:
                await step(session)
            except BaseException as error:
                if not is_failure(error):
                    session.abort(ConnectionAbortedError("a query of the listener was cancelled"))
                    raise
                session.abort(error)

    def _select_step(self, session: Session) -> Callable[[Session], Awaitable[None]] | None:
        if session.has_reported_role_change():
            return self._check_role
        if self._registry.has_changes:
            return self._sync_channels
        ping_delay = session.get_ping_delay(self._options.health_check_interval)
        is_ping_due = ping_delay is not None and ping_delay <= 0
        if is_ping_due or self._needs_validation or self.stale_backends:
            return self._validate_session
        return None

    async def _check_role(self, session: Session) -> None:
        with session.watchdog:
            await session.identify()
        if not matches_session_attrs(session, session.target_session_attrs):
            session.abort(ConnectionAbortedError("the server has become read-only"))

    async def _validate_session(self, session: Session) -> None:
        self._needs_validation = False
        await validate_session(session, self.stale_backends, exit_timeout=0)

    async def _sync_channels(self, session: Session) -> None:
        """Apply some of the registry's changes, in one round trip."""
        to_listen, to_unlisten = self._registry.take_changes()
        unlisten_commands = [f"UNLISTEN {quote_identifier(name)}" for name in to_unlisten]
        listen_commands = {name: f"LISTEN {quote_identifier(name)}" for name in to_listen}
        try:
            await _run_commands(session, [*listen_commands.values(), *unlisten_commands])
        except asyncpg.UntranslatableCharacterError:
            # A name is not valid in the database's encoding. End only its own subscriptions.
            await _run_commands(session, unlisten_commands)
            for channel, command in listen_commands.items():
                try:
                    await _run_commands(session, [command])
                except asyncpg.UntranslatableCharacterError as error:
                    self._context.log(logging.ERROR, "cannot listen on %r (%s)", channel, error)
                    self._registry.record_rejection(channel, error)
                    to_listen.remove(channel)
        if session is self._session:
            self._registry.record_listening(to_listen)

    def _on_notifications(self, session: Session) -> None:
        if session is not self._session:  # `_verify_pooler_delivery` is waiting for them
            self._wakeup.notify_all()
            return
        transport = session.transport
        sent_after, self._previous_read_at = self._previous_read_at, transport.last_received_at
        session.has_been_used = True
        notifications = transport.take_notifications()
        if not self._context.is_closing:
            self._dispatcher.dispatch(notifications, sent_after)

    def _handle_disconnect(self, session: Session) -> None:
        # The connector reports a loss before the session is established, and `close` expects one.
        if session is not self._established_session:
            return
        self._detach_session()
        session.driver.dispose()
        # A listening backend that is not read blocks the server's shared notification queue.
        self.stale_backends.add(session)
        if not self._context.is_closing:
            if self._registry.subscribers:
                assert session.transport.error is not None
                self.supervisor.record_disconnect(
                    session, session.transport.error, session.has_been_used
                )
            self._topology.record_session_loss()

    def _detach_session(self) -> None:
        if (session := self._session) is not None:
            self._session = self._established_session = None
            self._registry.record_disconnect(session.transport.last_received_at)
            self._wakeup.notify_all()


async def _run_commands(session: Session, commands: list[str]) -> None:
    if commands:
        with session.watchdog:
            await session.driver.execute(";".join(commands))
