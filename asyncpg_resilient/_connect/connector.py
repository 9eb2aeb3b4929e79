"""Run one connection attempt, from loading the plan to preparing the session."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

import asyncpg

from .._common.concurrency import is_failure
from .._common.errors import format_error
from .._common.values import Purpose
from .._config.options import DEFAULT_TIMEOUT
from .._config.plan import ConnectPlan, HostTarget, build_connect_plan
from .._driver.loop_proxy import EventLoopProxy, create_same_peer_loop
from .._runtime.context import ClientContext
from .._session.scope import ScopeKind, SessionScope
from .._session.session import Session
from .errors import ConnectAttemptError, is_login_rejected, is_permanent_error
from .host_selection import HostSelection
from .plan_loader import load_plan
from .session_factory import SessionFactory
from .topology import TopologyTracker

WRITABLE_HOST_SEARCH_INTERVAL = 1.0


class UnresponsiveHostError(TimeoutError):
    """A login received no data within its timeout."""


class Connector:
    """Opens the sessions of one client. Each method makes one attempt, and never retries."""

    def __init__(self, context: ClientContext, topology: TopologyTracker) -> None:
        self._context = context
        self._options = context.options
        self._topology = topology
        self._factory = SessionFactory(context.options, topology)
        self._query_plan = ConnectPlan([])  # The latest plan for `dsn`.
        self._next_search_at = 0.0

    @property
    def targets(self) -> list[HostTarget]:
        """The hosts of the latest attempt to open a query session."""
        return self._query_plan.targets

    @property
    def hosts(self) -> str:
        """The addresses of `targets`, for messages."""
        return ",".join(target.address for target in self.targets) or "the server"

    def validate_dsns(self) -> None:
        """Raise `asyncpg.ClientConfigurationError` if `dsn` or `listen_dsn` is invalid text."""
        for dsn in (self._options.dsn, self._options.listen_dsn):
            if isinstance(dsn, str) and self._options.connect is None:
                build_connect_plan(dsn, self._options.connect_kwargs)

    async def connect(
        self,
        purpose: Purpose,
        prepare: Callable[[Session], Awaitable[None]],
        on_aborted: Callable[[Session], None],
    ) -> Session:
        """Open a session on a suitable host and call `prepare` with it, within one timeout.

        Args:
            purpose: Selects the DSN and the connection class.
            prepare: Initializes the session.
            on_aborted: Receives a session that logged in, but was aborted before it was ready.

        Raises:
            ConnectAttemptError: The attempt failed.
        """
        session, deadline = await self._select_host(purpose)
        timeout_error = TimeoutError("the connection attempt was not complete within its timeout")
        # If `init` were only cancelled, its ROLLBACK could wait forever.
        abort_timer = deadline and self._context.loop.call_at(
            deadline, session.abort, timeout_error
        )
        try:
            with SessionScope(self._context, ScopeKind.CONNECTING):
                async with asyncio.timeout_at(deadline):
                    await self._factory.enable_server_keepalive(session)
                    if purpose == "query":
                        await self._factory.detect_pooler_mode(session)
                    await prepare(session)
            if session.is_lost:
                raise asyncpg.ConnectionDoesNotExistError(format_error(session.transport.error))
        except BaseException as error:
            is_transient = session.is_disconnect_error(error) or isinstance(error, TimeoutError)
            cause = (session.transport.error or error) if is_transient else error
            session.abort()
            on_aborted(session)
            if not is_failure(error):
                raise
            raise ConnectAttemptError(cause, session.target.address, not is_transient) from None
        finally:
            if abort_timer:
                abort_timer.cancel()
        return session

    async def find_writable_host(self) -> bool:
        """Return True if a host is writable, and record its server as the primary.

        After a failed search, return False for `WRITABLE_HOST_SEARCH_INTERVAL` seconds.
        """
        if self._context.loop.time() < self._next_search_at:
            return False
        try:
            session, _ = await self._select_host("query", "read-write")
        except ConnectAttemptError:
            self._next_search_at = self._context.loop.time() + WRITABLE_HOST_SEARCH_INTERVAL
            return False
        await session.close(0)
        return True

    async def open_auxiliary_session(self, session: Session) -> Session:
        """Open a bare session to the peer of `session`, even if DNS has changed since.

        The caller sets the timeout. Errors are those of `asyncpg.connect`.
        """
        return await self._open_bare_session(create_same_peer_loop(session.transport))

    async def open_probe_session(self, peer: Session | HostTarget) -> Session:
        """Open a bare session at a host, or to the peer of a session, within the login timeout.

        Raises:
            ConnectAttemptError: The login failed. Its `error` is an `UnresponsiveHostError` if
                the host sent no data.
        """
        if isinstance(peer, Session):
            loop_proxy = create_same_peer_loop(peer.transport)
        else:
            loop_proxy = self._factory.create_loop_proxy(peer)
        timeout = self._get_timeout(self._query_plan) or DEFAULT_TIMEOUT
        try:
            async with asyncio.timeout(timeout) as scope:
                return await self._open_bare_session(loop_proxy)
        except BaseException as error:
            if not is_failure(error):
                raise
            if (
                scope.expired()
                and loop_proxy.transport is not None
                and not loop_proxy.transport.bytes_received
            ):
                error = UnresponsiveHostError(f"a login received no data for {timeout:g} s")
            raise self._factory.create_attempt_error(error, loop_proxy.target) from None

    async def _open_bare_session(self, loop_proxy: EventLoopProxy) -> Session:
        stale_target = loop_proxy.target
        with SessionScope(self._context, ScopeKind.CONNECTING):
            try:
                return await self._factory.open_session("query", loop_proxy)
            except asyncpg.PostgresError as error:
                if not is_login_rejected(error):
                    raise
                # The DSN function or the password file may have a newer password.
                await self._load_plan(use_listen_dsn=False)
                for target in self.targets:
                    if target.address == stale_target.address and (
                        _get_credentials(target) != _get_credentials(stale_target)
                    ):
                        new_target = replace(target, hostaddr=stale_target.hostaddr)
                        new_proxy = self._factory.create_loop_proxy(new_target)
                        return await self._factory.open_session(
                            "query", new_proxy, has_new_credentials=True
                        )
                raise

    async def _select_host(
        self, purpose: Purpose, target_session_attrs: str | None = None
    ) -> tuple[Session, float | None]:
        """Return a bare session on a suitable host, and the deadline of the attempt."""
        context, started_at = self._context, self._context.loop.time()
        use_listen_dsn = purpose == "listen" and self._options.listen_dsn is not None
        selection = None
        try:
            with SessionScope(context, ScopeKind.CONNECTING):
                async with asyncio.timeout(self._options.timeout) as scope:
                    plan = await self._load_plan(use_listen_dsn)
                    if timeout := self._get_timeout(plan):
                        scope.reschedule(started_at + timeout)
                    attrs = target_session_attrs or plan.target_session_attrs
                    if purpose == "listen" and attrs == "prefer-standby":
                        attrs = "primary"  # A standby rejects LISTEN.
                    selection = HostSelection(
                        context, self._factory, self._topology, plan, purpose, attrs, timeout
                    )
                    session = await selection.select_host()
        except BaseException as error:
            if not is_failure(error):
                raise
            if selection is not None and (summary := selection.summarize_errors()):
                raise summary from None
            if scope.expired():
                error = TimeoutError("the dsn function did not return within the timeout")
            raise ConnectAttemptError(error, None, is_permanent_error(error)) from None
        session.target_session_attrs = plan.target_session_attrs
        is_on_query_host = not use_listen_dsn and (
            purpose == "query" or attrs == plan.target_session_attrs
        )
        self._topology.record_server(session, is_query_session=is_on_query_host)
        return session, scope.when()

    async def _load_plan(self, use_listen_dsn: bool) -> ConnectPlan:
        plan = await load_plan(self._options, use_listen_dsn)
        if not use_listen_dsn:
            self._query_plan = plan
            self._topology.record_session_attrs(plan.target_session_attrs)
        return plan

    def _get_timeout(self, plan: ConnectPlan) -> float | None:
        """Return the timeout of an attempt. The keyword argument overrides `connect_timeout`."""
        if plan.timeout and "timeout" not in self._options.connect_kwargs:
            return plan.timeout
        return self._options.timeout


def _get_credentials(target: HostTarget) -> tuple[object, ...]:
    return target.dsn, target.arguments.get("password")
