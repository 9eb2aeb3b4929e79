"""The time-based events of an entry: the idle ping, the idle timeout and the maximum lifetime."""

import random
from contextvars import Context
from time import monotonic
from typing import TYPE_CHECKING

from .entry import EntryState, EvictionReason, PendingWork, PoolEntry

if TYPE_CHECKING:
    from .pool import SessionPool

# Sessions are replaced one at a time, at least this fraction of `max_lifetime` apart.
_REPLACEMENT_SPACING = 0.01
_MAX_REPLACEMENT_SPACING_SECONDS = 0.1


class EntryTimers:
    """Runs one timer for each entry. A timer only marks the entry, and the pool acts on that."""

    def __init__(self, pool: SessionPool) -> None:
        self._pool = pool
        self._options = pool.options
        self._next_replacement_at = 0.0

    def check_entry(self, entry: PoolEntry, lifetime_fraction: float | None = None) -> None:
        """Mark what is due for `entry`, and schedule the next check."""
        if entry.session.is_lost:
            return
        if lifetime_fraction is None:
            lifetime_fraction = random.uniform(0.9, 1.0)
        if entry.session.has_reported_role_change():
            self._pool.schedule_work(entry, PendingWork.CHECK_ROLE)
        delays = (
            self._check_lifetime(entry, lifetime_fraction),
            self._check_idle_timeout(entry),
            self._check_ping(entry),
        )
        if delay := min(filter(None, delays), default=None):
            entry.timer = self._pool.context.loop.call_later(
                delay, self.check_entry, entry, lifetime_fraction, context=Context()
            )

    def _check_ping(self, entry: PoolEntry) -> float | None:
        interval = self._options.health_check_interval
        delay = entry.session.get_ping_delay(interval)
        if delay is None or delay > 0:
            return delay
        # With min_size=0 the ping waits for a caller, so that a serverless database can suspend.
        if entry.state is EntryState.IDLE and self._options.min_size:
            self._pool.schedule_ping(entry)
        return interval

    def _check_idle_timeout(self, entry: PoolEntry) -> float | None:
        timeout = self._options.max_inactive_connection_lifetime
        if not timeout:
            return None
        if (delay := entry.released_at + timeout - monotonic()) > 0:
            return delay
        exceeds_min_size = len(self._pool.get_usable_entries()) > self._options.min_size
        if entry.state is EntryState.IDLE and exceeds_min_size:
            self._pool.evict_entries(lambda other: other is entry, EvictionReason.IDLE_TIMEOUT)
        return timeout

    def _check_lifetime(self, entry: PoolEntry, fraction: float) -> float | None:
        lifetime, now = self._options.max_lifetime, monotonic()
        if lifetime is None or entry.eviction_reason is not None:
            return None
        if (delay := entry.session.opened_at + fraction * lifetime - now) > 0:
            return delay
        spacing = min(_REPLACEMENT_SPACING * lifetime, _MAX_REPLACEMENT_SPACING_SECONDS)
        is_replacing = self._pool.sizer.opening_count or any(
            other.state is EntryState.CLOSING for other in self._pool.entries
        )
        if now < self._next_replacement_at or is_replacing:
            return spacing
        self._next_replacement_at = now + spacing
        self._pool.evict_entries(lambda other: other is entry, EvictionReason.MAX_LIFETIME)
        return None
