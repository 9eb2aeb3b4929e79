"""One open-to-close cycle of a client: its components, their wiring, and the opening."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from .._common.errors import create_unavailable_error
from .._common.values import ConnectionState, Stats
from .._config.options import Options
from .._connect.connector import Connector
from .._connect.slots import SlotArbiter
from .._connect.stall_detector import StallDetector
from .._connect.supervisor import SupervisorState
from .._connect.topology import TopologyTracker
from .._connect.topology_monitor import TopologyMonitor
from .._execution.commit_log import CommitLog
from .._execution.commit_resolver import CommitResolver
from .._execution.commit_status import XidVerifier
from .._execution.executor import PoolExecutor
from .._execution.profiles import ProfileCache
from .._notifications.hub import NotificationHub
from .._notifications.listener import Listener
from .._pool.pool import SessionPool
from .._pool.sharing import SharingPolicy
from .._runtime.context import ClientContext
from .._session.scope import get_current_scope, refuse_while_connecting
from .shutdown import Shutdown

FAILURE_CLOSE_TIMEOUT = 10.0


class ClientLifecycle:
    """Creates the components of an open client, and reports their combined state."""

    def __init__(self, options: Options) -> None:
        self.context = context = ClientContext(options, self._close_after_failure)
        self.topology = topology = TopologyTracker()
        self._connector = connector = Connector(context, topology)
        connector.validate_dsns()
        slots, profiles = SlotArbiter(), ProfileCache(options)
        sharing = SharingPolicy(options, profiles.record_stall)
        verifier = CommitLog() if options.commit_log else XidVerifier()
        self.pool = pool = SessionPool(
            context, connector, topology, slots, sharing, verifier.prepare_session
        )
        self.commit_resolver = CommitResolver(pool, verifier)
        self.executor = PoolExecutor(self.commit_resolver, profiles, sharing)
        self.notifications = hub = NotificationHub(
            context, partial(Listener, context, connector, topology, slots, pool.supervisor)
        )
        self.topology_monitor = TopologyMonitor(
            context, connector, topology, lambda: bool(pool.entries or hub.channel_count)
        )
        self.shutdown = Shutdown(context, connector, pool, hub)
        self.lock_pools: dict[object, SessionPool] = {}
        self._lock_released_at = 0.0
        topology.subscribe(pool.failover)
        topology.subscribe(hub.listener)
        slots.register_holder("query", pool.sizer)
        slots.register_holder("listen", hub.listener)

    def start(self) -> None:
        """Start the background tasks, which begin to connect."""
        context, pool, hub = self.context, self.pool, self.notifications
        start_service = context.tasks.start_service
        pool.start()
        hub.supervisor.start()
        if (interval := context.options.health_check_interval) is not None:
            detector = StallDetector(context, self._connector, pool)
            start_service(partial(detector.run, interval), "stall detector")
            start_service(partial(self.topology_monitor.run, interval), "topology monitor")
        if (interval := self.commit_resolver.verifier.maintenance_interval) is not None:
            start_service(partial(self.commit_resolver.run_maintenance, interval), "commit log")

    def _close_after_failure(self) -> None:
        self.shutdown.begin(FAILURE_CLOSE_TIMEOUT)

    @property
    def state(self) -> ConnectionState:
        """The public state, derived from those of the supervisors."""
        supervisor = self.pool.supervisor
        if self.context.is_closing:
            return ConnectionState.closed
        if not supervisor.has_connected:
            return ConnectionState.connecting
        if supervisor.gate.is_set() and self.notifications.is_active:
            return ConnectionState.connected
        return ConnectionState.reconnecting

    def get_stats(self) -> Stats:
        """Return a snapshot. It takes no lock, and a metrics thread may call it."""
        context, pool, hub, state = self.context, self.pool, self.notifications, self.state
        supervisors = (pool.supervisor, hub.supervisor)
        outages = [outage for supervisor in supervisors if (outage := supervisor.outage)]
        is_down = state in (ConnectionState.connecting, ConnectionState.reconnecting)
        held_entries, size, now = pool.get_held_entries(), len(pool.entries), monotonic()
        return Stats(
            state=state,
            size=size,
            idle=max(size - len(held_entries), 0),
            waiting=len(pool.waiters),
            channels=0 if context.is_closing else hub.channel_count,
            reconnects=sum(supervisor.reconnect_count for supervisor in supervisors),
            gaps=context.counts["gaps"],
            down_since=min((o.started_at for o in outages if is_down), default=None),
            last_error=context.last_error,
            longest_wait=pool.waiters.get_longest_wait(),
            longest_hold=max((now - entry.acquired_at for entry in held_entries), default=0.0),
            retries=context.counts["retries"],
            unknown_outcomes=context.counts["unknown_outcomes"],
            rejected=context.counts["rejected"],
        )

    @contextlib.contextmanager
    def track_lock(self, owner: object, pool: SessionPool) -> Iterator[None]:
        """Register the pool whose session holds a lock, under the key `owner`, for the block."""
        self.lock_pools[owner] = pool
        try:
            yield
        finally:
            del self.lock_pools[owner]
            self._lock_released_at = monotonic()

    def get_last_response_time(self) -> float:
        """Return a time at or after the last acknowledgement of a write by this client."""
        latest = max(self.pool.get_last_response_time(), self._lock_released_at)
        for pool in self.lock_pools.values():
            latest = max(latest, pool.get_last_response_time())
        return latest

    async def wait_until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        """Return when `condition` is true or `timeout` expires. Raise if the client closes."""
        context = self.context
        refuse_while_connecting(get_current_scope(context))
        deadline = None if timeout is None else monotonic() + timeout
        while not condition():
            if context.is_closing:
                raise context.create_closed_error()
            if deadline is not None and monotonic() >= deadline:
                return
            context.check_loop()
            await context.state_changed.wait(deadline and deadline - monotonic())

    async def wait_until_opened(self) -> None:
        """Wait for the first session and the initial fill. Raise the reason if there is none."""
        pool, timeout = self.pool, self.context.options.wait_timeout
        supervisor, started_at = pool.supervisor, monotonic()
        await self.wait_until(
            lambda: (
                supervisor.has_connected
                or (supervisor.state is SupervisorState.FAILED and not self.context.is_closing)
            ),
            timeout or None,
        )
        if not supervisor.has_connected:
            if (failure := supervisor.last_failure) is not None and failure.is_permanent:
                raise failure.error
            address = supervisor.address or self._connector.hosts
            reason = f"could not connect to {address} within wait_timeout={timeout:g}"
            raise create_unavailable_error(reason, self.context.last_error)
        primary = self.topology.primary
        await self.topology_monitor.verify_first_primary(monotonic() - started_at)
        if self.topology.primary is not primary:
            await self.wait_until(supervisor.gate.is_set, timeout)
        await self.wait_until(lambda: pool.sizer.is_initial_fill_done or supervisor.outage)
