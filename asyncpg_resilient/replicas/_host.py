"""One host of a `ReplicaPool`: its role, its replay position and its sessions."""

import contextlib
import logging
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

from .._client.auxiliary import AuxiliaryClient, PlanLoader
from .._client.lifecycle import ClientLifecycle
from .._common.concurrency import BroadcastEvent
from .._config.options import Options
from .._driver.transport import MonitoredTransport
from .._pool.entry import PoolEntry
from .._session.session import Session
from ._monitor import ServerMonitor
from ._position import FlushHistory, WalPosition, create_position
from ._values import HostStats, Role

# A host that reads do not wait for is polled at most this often on their behalf.
RECHECK_INTERVAL = 0.02
# No function returns the timeline under replay. Each of these is a lower bound. Only the last is
# current, and it is NULL without pg_read_all_stats.
_REPLAY_SQL = """SELECT pg_is_in_recovery(), (pg_control_system()).system_identifier,
    greatest((pg_control_checkpoint()).timeline_id,
             (pg_control_recovery()).min_recovery_end_timeline,
             (pg_stat_get_wal_receiver()).received_tli),
    pg_last_wal_replay_lsn()"""


class Measurement(NamedTuple):
    """A standby's replay position, from a query that started after `measured_at`.

    It stays true for a session, unless a pooler can move that session to another backend.
    """

    position: WalPosition
    measured_at: float
    is_transient: bool

    def satisfies(self, required: WalPosition, called_at: float) -> bool:
        """Return True if a call made at `called_at` will see each commit before `required`."""
        return self.position.has_reached(required) and (
            not self.is_transient or self.measured_at > called_at
        )


class ReplicaHost:
    """Monitors one host, and has a pool for the reads that go there.

    A position is recorded for each session and not only for the host: a restarted standby can be
    behind its earlier position, and a load balancer can lead to several standbys.

    Args:
        primary: The primary client.
        options: The options of the host's pool.
        load_plan: Returns a plan with only this host.
        address: The host and port.
        history: The primary's positions.
        max_lag: The lag in seconds beyond which the host is skipped.
        interval: The longest time between two measurements, in seconds.
        measured: Notified after each measurement.

    Attributes:
        calls_in_flight: The number of calls that have chosen this host, and have not ended.
        call_count: The number of calls that got a suitable session.
        selected_at: The time at which the last of those got it.
        session_measurements: The last measurement that is valid for each session.
    """

    def __init__(
        self,
        primary: ClientLifecycle,
        options: Options,
        load_plan: PlanLoader,
        address: str,
        history: FlushHistory,
        max_lag: float,
        interval: float,
        measured: BroadcastEvent,
    ) -> None:
        # With wait_timeout=0 a call fails at once in an outage, and goes to another host.
        self.client = AuxiliaryClient(
            primary,
            options,
            load_plan,
            wait_timeout=0,
            init_size=0,
            min_size=0,
            meters=options.meters,
        )
        self.monitor = ServerMonitor(primary, options, load_plan, self._poll, interval, measured)
        self.calls_in_flight = self.call_count = 0
        self.selected_at = 0.0
        self.session_measurements: dict[MonitoredTransport, Measurement] = {}
        self._address = address
        self._history = history
        self._max_lag = max_lag
        self._min_size = options.min_size
        self._role: Role | None = None
        self._lag: float | None = None
        self._skip_reason: str | None = None
        self._measurement: Measurement | None = None  # None while the host is skipped
        self._missed_position: WalPosition | None = None

    def start(self) -> None:
        """Start to connect."""
        self.client.start()
        self.monitor.start()

    def get_measurement(self) -> Measurement | None:
        """Return the last measurement, or None if the host is not available for reads."""
        client = self.client
        is_open = client.pool.supervisor.outage is None and not client.context.is_closing
        return self._measurement if is_open and self.monitor.is_up else None

    @contextlib.contextmanager
    def count_open_block(self) -> Iterator[None]:
        """Count a `transaction()` or `acquire()` block as a call in flight, until it ends."""
        self.calls_in_flight += 1
        try:
            yield
        finally:
            self.calls_in_flight -= 1

    def record_missed_position(self, position: WalPosition) -> None:
        """Record that a read waited in vain. No other waits until the host reaches `position`."""
        self._missed_position = self._missed_position or position

    def request_measurement(self) -> bool:
        """Request a new measurement. Return True if a read should wait for it."""
        if self.get_measurement() is None:
            return False
        should_wait = self._missed_position is None
        if should_wait or monotonic() - self.monitor.polled_at >= RECHECK_INTERVAL:
            self.monitor.request_poll()
        return should_wait

    def is_monitored(self, transport: MonitoredTransport) -> bool:
        """Return False if the session of `transport` is on another server than the monitor."""
        monitor_session = self.monitor.session
        return monitor_session is None or all(
            monitor_session.server.is_same(entry.session.server)
            for entry in self.client.pool.entries
            if entry.transport is transport
        )

    async def measure_next_session(self) -> None:
        """Measure the server of the session that the next call is likely to get."""
        pool = self.client.pool
        entry = await pool.acquire_entry(is_retry=True, skip_setup=True)
        try:
            await self._measure_server(entry.session, monotonic())
        except Exception as error:
            if not entry.session.is_disconnect_error(error):
                raise
        finally:
            pool.release_entry(entry, needs_reset=False)

    def get_stats(self) -> HostStats:
        """Return a snapshot."""
        is_up = self.monitor.is_up
        return HostStats(
            self._address,
            self._role if is_up else None,
            self._lag if is_up else None,
            self.get_measurement() is not None,
            self.calls_in_flight,
            self.call_count,
            self.client.get_stats(),
        )

    async def _poll(self, entry: PoolEntry, started_at: float) -> None:
        session = entry.session
        measurement = await self._measure_server(session, started_at)
        self.client.set_min_size(self._min_size if measurement else 0)
        if session is not self.monitor.session:  # the host has come back
            self.client.pool.supervisor.reset_backoff()
        self._role = "standby" if measurement else "primary"
        self._lag = measurement and self._history.compute_lag(measurement.position, started_at)
        is_usable = self._lag is not None and self._lag <= self._max_lag
        self._measurement = measurement if is_usable else None
        if measurement is not None:
            missed, position = self._missed_position, measurement.position
            if missed is not None and (
                position.lsn >= missed.lsn or not position.is_comparable(missed)
            ):
                self._missed_position = None
            self._log_change(None if is_usable else self._describe_skip_reason())

    def _describe_skip_reason(self) -> str:
        if self._lag is None:
            return "it is not known to follow the timeline of the primary"
        return f"its lag exceeds max_lag={self._max_lag:g}"

    def _log_change(self, skip_reason: str | None) -> None:
        if skip_reason != self._skip_reason:
            self._skip_reason = skip_reason
            if skip_reason is None:
                self.client.context.log(logging.INFO, "the standby receives reads again")
            else:
                self.client.context.log(logging.WARNING, "the standby is skipped: %s", skip_reason)

    async def _measure_server(self, session: Session, started_at: float) -> Measurement | None:
        """Return the position of a standby, and record it for each session on that server."""
        ((is_standby, cluster, timeline, lsn),) = await session.driver.fetch(_REPLAY_SQL)
        measurement = None
        if is_standby:
            is_transient, previous = session.has_shared_backend, self._measurement
            if previous is not None and session is self.monitor.session and not is_transient:
                timeline = max(timeline, previous.position.timeline)  # the WAL receiver can stop
            measurement = Measurement(
                create_position(cluster, timeline, lsn), started_at, is_transient
            )
        measurements = {}
        for entry in self.client.pool.entries:
            # A session that was open before the query, and still works, has seen no crash since.
            is_covered = entry.session.opened_at < started_at and session.server.is_same(
                entry.session.server
            )
            value = measurement if is_covered else self.session_measurements.get(entry.transport)
            if value is not None:
                measurements[entry.transport] = value
        self.session_measurements = measurements
        return measurement
