"""Track the position that a standby must reach to have the primary client's writes."""

import math
from time import monotonic

from .._client.auxiliary import PlanLoader
from .._client.lifecycle import ClientLifecycle
from .._common.concurrency import BroadcastEvent
from .._config.options import Options
from .._connect.stale_backends import NO_LOAD_BALANCE
from .._pool.entry import PoolEntry
from ._monitor import ServerMonitor
from ._position import FlushHistory, WalPosition, create_position, get_record_end

MIN_HISTORY_LENGTH = 4096
# The insert position, because a commit with synchronous_commit=off is acknowledged unflushed.
_SAMPLE_SQL = f"""{NO_LOAD_BALANCE} SELECT (pg_control_system()).system_identifier,
    ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8,
    pg_current_wal_flush_lsn(), pg_current_wal_insert_lsn(),
    wal_block_size, bytes_per_wal_segment, max_data_alignment FROM pg_control_init()"""
# The WAL of an open transaction or of page pruning is not flushed, and so not replicated, until
# the next commit. This is one.
_FLUSH_SQL = f"""{NO_LOAD_BALANCE}
    SELECT pg_current_xact_id() WHERE pg_current_wal_flush_lsn() < $1"""


class PrimaryTracker:
    """Samples the primary's WAL position after the primary client may have written.

    The client needs no hook: a write is acknowledged by a response, and its pool knows the time
    of the last response to a caller. A sample that starts later includes the write.

    Args:
        primary: The primary client.
        options: The options of the `ReplicaPool`.
        load_plan: Returns the primary's hosts.
        interval: The longest time between two samples, in seconds.
        max_lag: The history covers at least this many seconds.

    Attributes:
        latest_position: The last sample. It also includes the writes of other clients.
    """

    def __init__(
        self,
        primary: ClientLifecycle,
        options: Options,
        load_plan: PlanLoader,
        interval: float,
        max_lag: float,
    ) -> None:
        self.latest_position: WalPosition | None = None
        self.history = FlushHistory(max(MIN_HISTORY_LENGTH, math.ceil(4 * max_lag / interval)))
        self._sampled = BroadcastEvent()
        self.monitor = ServerMonitor(
            primary, options, load_plan, self._sample_position, interval, self._sampled
        )
        self._primary = primary
        self._interval = interval
        self._written_position: WalPosition | None = None
        self._sampled_at = self._recorded_at = 0.0
        self._unflushed_position: WalPosition | None = None

    def get_written_position(self, acknowledged_at: float) -> WalPosition | None:
        """Return a position after each write up to `acknowledged_at`, if one has been sampled."""
        return self._written_position if self._sampled_at > acknowledged_at else None

    async def sample_after(self, time: float, timeout: float | None, *, waits: bool) -> bool:
        """Return True once a sample has started after `time`.

        Return False if the server rejects the query, after `timeout` seconds, and unless `waits`
        is true also during an outage.
        """
        monitor, context = self.monitor, self.monitor.client.context
        deadline = math.inf if timeout is None else monotonic() + timeout
        while self._sampled_at <= time:
            context.check_open()
            is_rejected = monitor.error is not None and (monitor.polled_at > time or not waits)
            remaining = deadline - monotonic()
            if is_rejected or remaining <= 0 or (monitor.is_down and not waits):
                return False
            monitor.client.synchronize_primary()
            monitor.request_poll()
            await self._sampled.wait(min(remaining, self._interval))
        return True

    def request_flush(self, position: WalPosition) -> None:
        """Make the primary flush its WAL up to `position`, unless it has."""
        self._unflushed_position = position
        self.monitor.request_poll()

    async def _sample_position(self, entry: PoolEntry, started_at: float) -> None:
        session = entry.session
        self.monitor.client.synchronize_primary()
        if entry.has_failed_over:
            session.abort(ConnectionAbortedError("the primary client uses another server"))
        (row,) = await session.driver.fetch(_SAMPLE_SQL)
        cluster, timeline, flush_lsn, insert_lsn, *layout = row
        position = create_position(cluster, timeline, get_record_end(insert_lsn, *layout))
        previous = self._written_position
        has_new_write = self._primary.get_last_response_time() >= self._sampled_at
        if has_new_write or previous is None or not position.has_reached(previous):
            self._written_position = position
        has_new_timeline = previous is None or not position.is_comparable(previous)
        self.latest_position, self._sampled_at, now = position, started_at, monotonic()
        if has_new_timeline or now - self._recorded_at >= self._interval / 2:
            self.history.record_position(position._replace(lsn=flush_lsn), now)
            self._recorded_at = now
        unflushed, self._unflushed_position = self._unflushed_position, None
        if unflushed is not None and flush_lsn < unflushed.lsn:
            await session.driver.fetch(_FLUSH_SQL, unflushed.lsn)
