"""Open sessions for a pool: the first after an outage, and more on demand."""

import asyncio
import contextlib
import logging
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._common.errors import format_error
from .._connect.connector import Connector
from .._connect.errors import ConnectAttemptError, get_retry_delay
from .._connect.health import validate_session
from .._connect.slots import SlotArbiter
from .._connect.topology import TopologyTracker
from .._session.session import Session
from .entry import EntryState, EvictionReason, PoolEntry
from .init_settings import record_pooler_settings, run_init
from .maintenance import Job
from .reset import SessionReset, get_custom_reset
from .reset_commands import fetch_prepared_statement_names

if TYPE_CHECKING:
    from .pool import SessionPool

# Without a recent login the password may be out of date, and many rejections cause a lockout.
_RECENT_LOGIN_SECONDS = 1.0
_MAX_UNVERIFIED_LOGINS = 3


class PoolSizer:
    """Keeps the number of sessions from `min_size` to `max_size`. It is the pool's `SlotHolder`.

    Attributes:
        connecting_entries: The entries that have logged in, but are not ready.
        opening_count: The number of growth attempts in progress.
        is_initial_fill_done: True after the pool's first attempt to reach `init_size`.
    """

    def __init__(
        self,
        pool: SessionPool,
        connector: Connector,
        topology: TopologyTracker,
        slots: SlotArbiter,
        prepare_session: Job,
    ) -> None:
        self.connecting_entries: set[PoolEntry] = set()
        self.opening_count = 0
        self.is_initial_fill_done = False
        self._pool = pool
        self._context = pool.context
        self._options = pool.options
        self._connector = connector
        self._topology = topology
        self._slots = slots
        self._prepare_session = prepare_session
        self._expired_at = self._logged_in_at = 0.0

    def can_grow(self) -> bool:
        """Return True if the pool and the attempts in progress are below `max_size`."""
        return len(self._pool.entries) + self.opening_count < self._options.max_size

    def count_missing_sessions(self) -> int:
        """Return how many sessions should be opened now."""
        pool = self._pool
        missing = max(self._get_target_size() - len(pool.get_usable_entries()), len(pool.waiters))
        return 0 if pool.is_closed else min(missing, self._options.max_size - len(pool.entries))

    def _get_target_size(self) -> int:
        return self._options.min_size if self.is_initial_fill_done else self._options.init_size

    def expire_sessions(self) -> None:
        """Replace each session as it becomes free, and each that is being opened."""
        self._expired_at = monotonic()
        self._pool.evict_entries(lambda _: True, EvictionReason.EXPIRED)

    async def reconnect(self) -> str:
        """Make one attempt for the supervisor, and return the address of a working session."""
        pool = self._pool
        try:
            if pool.entries:
                entry = await self._open_entry()
            else:
                entry = await self._slots.connect_with_priority("query", self._open_entry)
        except ConnectAttemptError:
            # Whatever prevents a login, queries can run on a session that is known to work.
            for usable_entry in pool.get_usable_entries():
                if usable_entry.is_validated:
                    return usable_entry.session.target.address
            raise
        if self._get_target_size() == 0 and not len(pool.waiters):
            await entry.session.close(self._options.health_check_timeout)
        else:
            self._add_if_needed(entry)
        return entry.session.target.address

    async def run_growth(self) -> None:
        """Open sessions whenever the pool has at least one, and needs more."""
        pool, backoff = self._pool, self._options.backoff
        delays, has_failed = backoff.waits(), False
        while True:
            await self._slots.wait_until_growth_allowed()
            is_available = pool.supervisor.gate.is_set()
            can_open = is_available and pool.get_usable_entries()
            count = max(self.count_missing_sessions(), 0) if can_open else 0
            if monotonic() - self._logged_in_at > _RECENT_LOGIN_SECONDS:
                count = min(count, _MAX_UNVERIFIED_LOGINS)
            failures = await self._open_entries(min(count, 1) if has_failed else count)
            if is_available and not self.is_initial_fill_done:
                self.is_initial_fill_done = True
                self._context.state_changed.notify_all()
            if failures:
                self._context.record_error(failures[0].error)
                level = logging.DEBUG if has_failed else logging.WARNING
                self._context.log(
                    level, "the pool cannot grow (%s)", format_error(failures[0].error)
                )
                has_failed = True
                await asyncio.sleep(get_retry_delay(failures[0], backoff, delays))
            elif count:
                delays, has_failed = backoff.waits(), False
            else:
                await pool.size_changed.wait()

    async def _open_entries(self, count: int) -> list[ConnectAttemptError]:
        failures: list[ConnectAttemptError] = []

        async def open_and_add() -> None:
            try:
                self._add_if_needed(await self._open_entry())
            except ConnectAttemptError as failure:
                failures.append(failure)
            finally:
                self.opening_count -= 1

        self.opening_count = count
        try:
            if count:
                await asyncio.gather(*(open_and_add() for _ in range(count)))
        finally:
            self.opening_count = 0
        return failures

    async def _open_entry(self) -> PoolEntry:
        while True:
            started_at, entries = monotonic(), list[PoolEntry]()
            try:
                await self._connector.connect(
                    "query", partial(self._prepare_entry, entries), self._pool.stale_backends.add
                )
            finally:
                self.connecting_entries.difference_update(entries)
            self._options.record_measurement("create_time", monotonic() - started_at)
            self._logged_in_at = monotonic()
            if started_at > self._expired_at:
                return entries[0]
            await entries[0].session.close(self._options.health_check_timeout)

    async def _prepare_entry(self, entries: list[PoolEntry], session: Session) -> None:
        """Create the entry of `session`, append it to `entries`, and run `init`."""
        pool, options = self._pool, self._options
        entries.append(entry := PoolEntry(session))
        self.connecting_entries.add(entry)
        if pool.stale_backends:  # before `init`, which may need their locks
            await validate_session(session, pool.stale_backends)
        if options.setup is not None:  # it may select another schema for each caller
            session.driver.expire_inexact_statements_at_once()
        kept_statements: list[str] = []
        is_session_reset = options.is_pool and get_custom_reset(options) is None
        if is_session_reset and session.backend is None:
            await record_pooler_settings(session)
        if options.init is not None:
            await run_init(session, options.init, is_session_reset)
        if is_session_reset and (options.init is not None or session.backend is None):
            kept_statements = await fetch_prepared_statement_names(session)
        await self._prepare_session(session)
        if options.is_read_only:
            await session.refuse_writes()
        if options.is_pool:
            on_complete = partial(pool.on_reset_complete, entry)
            entry.reset = SessionReset(session, options, kept_statements, on_complete)
            await entry.reset.attach_to_each_request()

    def _add_if_needed(self, entry: PoolEntry) -> None:
        pool, session, primary = self._pool, entry.session, self._topology.primary
        is_stale_primary = not session.read_only and primary and not primary.is_same(session.server)
        if pool.is_closed or is_stale_primary or len(pool.entries) >= self._options.max_size:
            entry.transition_to(EntryState.CLOSED)
            session.abort()
        else:
            pool.add_entry(entry)

    async def release_connection_slot(self) -> bool:
        """Close one session, so that LISTEN can have its slot. Return True if one was closed."""
        pool = self._pool
        usable_entries, idle_entries = pool.get_usable_entries(), pool.idle_entries
        if len(usable_entries) <= (0 if self._options.min_size == 0 and idle_entries else 1):
            return False
        evicted_entry = (
            idle_entries[0] if idle_entries else max(usable_entries, key=lambda e: e.released_at)
        )
        pool.evict_entries(lambda entry: entry is evicted_entry, EvictionReason.SLOT_NEEDED)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._options.health_check_timeout):
                while evicted_entry in pool.entries:
                    await pool.size_changed.wait()
        return evicted_entry not in pool.entries
