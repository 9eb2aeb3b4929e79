"""Decide when callers share a session, so that their statements are pipelined."""

import math
from collections.abc import Callable
from typing import Protocol

from .._config.options import Options
from .entry import EntryState, PendingWork, PoolEntry

MAX_CONNECTION_DEPTH = 256
MAX_POOL_DEPTH = 64
# A new call does not join a pipeline whose first statement has waited longer, beyond a round trip.
MAX_QUEUEING_DELAY = 0.01
# A pipeline whose backend is further behind than this leaves new calls to the idle sessions.
MAX_BACKEND_BACKLOG = 0.001
# A free session takes this multiple of its equal share of the waiters. Deeper pipelines need fewer
# system calls, and shallower ones spread slow statements better.
SHARE_MULTIPLIER = 3


class PipelineRequest(Protocol):
    """A statement that may be able to share a session."""

    query: str
    record_class: type | None
    idempotent: bool | None

    def is_pipelinable(self, now: float) -> bool:
        """Return True if the statement can be retried, and is not known to be slow."""


class SharingPolicy:
    """Limits which statements share a session, and how many.

    Args:
        options: The client's options.
        on_stall: Receives the text of a statement that stalled a pool's pipeline.
    """

    def __init__(self, options: Options, on_stall: Callable[[str], None]) -> None:
        self.round_trip_time = 0.0
        self._is_pool = options.is_pool
        self._max_depth = MAX_POOL_DEPTH if options.is_pool else MAX_CONNECTION_DEPTH
        # A connection keeps the order of its calls, so it lets a slow statement finish.
        self._on_stall = on_stall if options.is_pool else None

    def record_round_trip_time(self, duration: float) -> None:
        """Record the duration of a ping. Load only lengthens one, so an increase counts slowly."""
        previous = self.round_trip_time
        self.round_trip_time = min(duration, 2 * previous) if previous else duration

    def get_batch_size(self, waiter_count: int, entry_count: int) -> int:
        """Return how many waiters a free session may take. 0 means one, without sharing."""
        if self._is_pool and waiter_count < 2:
            return 0
        return min(self._max_depth, math.ceil(SHARE_MULTIPLIER * waiter_count / entry_count))

    def can_share(self, entry: PoolEntry, request: PipelineRequest, now: float) -> bool:
        """Return True if `request` can run on `entry` together with other statements."""
        session = entry.session
        return (
            request.is_pipelinable(now)
            and session.supports_pipelining
            and session.driver.is_prepared(request.query, request.record_class)
        )

    def prefers_idle_entry(self, shared_entry: PoolEntry, idle_count: int) -> bool:
        """Return True if a new call should take an idle entry, and not join `shared_entry`."""
        # Otherwise the call would have to wait if each statement had a session to itself.
        if shared_entry.holder_count <= idle_count:
            return True
        return shared_entry.session.driver.multiplexer.get_backlog() > MAX_BACKEND_BACKLOG

    def can_join(self, entry: PoolEntry, request: PipelineRequest, now: float) -> bool:
        """Return True if `request` can be sent behind the statements that share `entry`."""
        return (
            entry.state is EntryState.SHARED
            and entry.holder_count < self._max_depth
            and not entry.pending
            and entry.eviction_reason is None
            and self.can_share(entry, request, now)
            and not entry.session.driver.multiplexer.is_congested(now, MAX_QUEUEING_DELAY)
        )

    def begin_sharing(self, entry: PoolEntry) -> None:
        """Make `entry` SHARED. In a pool, a reset then precedes each statement."""
        if not entry.session.driver.multiplexer.is_enabled:
            entry.transition_to(EntryState.SHARED)
            self._enable_multiplexer(entry, follows_write=False)
        entry.pending.discard(PendingWork.RESET)

    def add_holder(self, entry: PoolEntry, request: PipelineRequest) -> None:
        """Count one more caller of a SHARED entry."""
        entry.holder_count += 1
        if request.idempotent and self._is_pool:
            self._enable_multiplexer(entry, follows_write=True)

    def _enable_multiplexer(self, entry: PoolEntry, follows_write: bool) -> None:
        prefix = None if entry.reset is None else entry.reset.get_pipeline_prefix(follows_write)
        entry.session.driver.multiplexer.enable(prefix, self.round_trip_time, self._on_stall)
