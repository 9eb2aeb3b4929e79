"""A client's query sessions: acquire, release, and what happens to a free entry."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.errors import (
    create_connection_lost_error,
)
from .._config.options import Connection
from .._connect.connector import Connector
from .._connect.health import start_session_task
from .._connect.slots import SlotArbiter
from .._connect.stale_backends import StaleBackendTerminator
from .._connect.supervisor import Supervisor
from .._connect.topology import TopologyTracker
from .._runtime.context import ClientContext, ClientState
from .._session.session import Session
from .admission import AdmissionControl
from .entry import (
    HELD_STATES,
    EntryState,
    EvictionReason,
    PendingWork,
    PoolEntry,
    decide_next_state,
)
from .failover import FailoverHandler
from .init_settings import run_setup_on_shared_backend
from .maintenance import Job, run_maintenance
from .sharing import PipelineRequest, SharingPolicy
from .sizing import PoolSizer
from .timers import EntryTimers

MAX_SESSION_ATTEMPTS = 10  # the sessions that one call may go through
_IDLE, _IN_USE, _SHARED = EntryState.IDLE, EntryState.IN_USE, EntryState.SHARED
# After these errors the session may be unusable, for example because its role was dropped.
_SUSPICIOUS_ERRORS = (asyncpg.InsufficientPrivilegeError, asyncpg.UndefinedObjectError)


class SessionPool:
    """Owns the query sessions. A `ResilientConnection` is a pool of one that is never reset.

    Args:
        context: The client's context.
        connector: Opens sessions.
        topology: Reports failovers.
        slots: Shares the server's connection slots with the listener.
        sharing: Decides which calls are pipelined.
        prepare_session: Runs on each new session, after `init`.

    Attributes:
        entries: Each entry that is neither CONNECTING nor CLOSED.
        last_shared_entry: The SHARED entry that a new call may join.
        size_changed: Notified when the pool may need more sessions, or has lost one.
    """

    def __init__(
        self,
        context: ClientContext,
        connector: Connector,
        topology: TopologyTracker,
        slots: SlotArbiter,
        sharing: SharingPolicy,
        prepare_session: Job,
    ) -> None:
        self.context = context
        self.options = context.options
        self.connector = connector
        self.entries: set[PoolEntry] = set()
        self.idle_entries: deque[PoolEntry] = deque()  # the last is the most recently used
        self.admission = AdmissionControl(self)
        self.waiters = self.admission.waiters
        self.stale_backends = StaleBackendTerminator()
        self.size_changed = BroadcastEvent()
        self.sizer = PoolSizer(self, connector, topology, slots, prepare_session)
        self.failover = FailoverHandler(self, connector, topology)
        self.supervisor = Supervisor(context, "query", self.sizer.reconnect, self.update_state)
        self._topology = topology
        self._sharing = sharing
        self._timers = EntryTimers(self)
        self._jobs: dict[Job, None] = {}
        self.last_shared_entry: PoolEntry | None = None
        self._removed_response_time = 0.0

    def start(self) -> None:
        """Start to open sessions."""
        self.supervisor.begin_opening()
        self.supervisor.start()
        self.context.tasks.start_service(self.sizer.run_growth, "pool growth")

    @property
    def is_closed(self) -> bool:
        """True once the client has begun to close its sessions."""
        return self.context.state >= ClientState.CLOSING

    # Acquire.

    def try_acquire_entry(self, request: PipelineRequest | None = None) -> PoolEntry | None:
        """The usual case of `acquire_entry`, without the cost of a coroutine."""
        options, idle_entries = self.options, self.idle_entries
        if options.setup or options.meters:
            return None
        if request is not None and (shared_entry := self._try_join_pipeline(request)):
            return shared_entry
        if not idle_entries or idle_entries[-1].transport.has_unread_data():
            return None
        if not options.min_size and self._is_ping_overdue(idle_entries[-1]):
            return None
        entry = self._take_idle_entry()
        entry.record_owner()
        return entry

    async def acquire_entry(
        self,
        request: PipelineRequest | None = None,
        *,
        timeout: float | None = None,
        is_retry: bool = False,
        skip_setup: bool = False,
    ) -> PoolEntry:
        """Return a working entry, which must be passed to `release_entry`.

        Args:
            request: If given, the entry may be SHARED, and must be used only for this statement.
            timeout: The limit of the wait and of the pool's `setup`, in seconds.
            is_retry: Go before new calls, and ignore `max_waiting`.
            skip_setup: Do not run the pool's `setup`.

        Raises:
            DatabaseUnavailableError: No session was available in time.
        """
        if timeout is not None:
            acquiring = self.acquire_entry(request, is_retry=is_retry, skip_setup=skip_setup)
            return await self.admission.limit_wait(acquiring, timeout, f"timeout={timeout:g}")
        options = self.options
        started_at = monotonic() if options.meters else 0.0
        if not options.min_size:
            for entry in list(filter(self._is_ping_overdue, self.idle_entries)):
                self.schedule_ping(entry)
        for _ in range(MAX_SESSION_ATTEMPTS):
            if request and (shared_entry := self._try_join_pipeline(request)):
                entry = shared_entry
            elif self.idle_entries:
                entry = self._take_idle_entry()
            else:
                try:
                    entry = await self.admission.wait_for_entry(request, is_retry)
                except BaseException:
                    if started_at:
                        options.record_measurement("failed_wait_time", monotonic() - started_at)
                    raise
            if entry.state is _SHARED or await self._prepare_for_caller(entry, skip_setup):
                if started_at:
                    options.record_measurement("wait_time", monotonic() - started_at)
                return entry
            is_retry = True
        when = f"{MAX_SESSION_ATTEMPTS} times before the call began"
        raise create_connection_lost_error(when, entry.transport.error)

    def _is_ping_overdue(self, entry: PoolEntry) -> bool:
        delay = entry.session.get_ping_delay(self.options.health_check_interval)
        return delay is not None and delay <= 0

    def _take_idle_entry(self) -> PoolEntry:
        entry = self.idle_entries.pop()
        entry.transition_to(_IN_USE)
        entry.holder_count = 1
        return entry

    def _try_join_pipeline(self, request: PipelineRequest) -> PoolEntry | None:
        entry, sharing, waiters = self.last_shared_entry, self._sharing, self.waiters
        # A pool that can grow lets the call wait, which makes it grow.
        if entry is None or len(self.entries) < self.options.max_size:
            return None
        if self.idle_entries and sharing.prefers_idle_entry(entry, len(self.idle_entries)):
            return None
        now = monotonic()
        while len(waiters):  # they go first
            waiting_request = waiters.get_next_request()
            if waiting_request is None or not sharing.can_join(entry, waiting_request, now):
                return None
            sharing.add_holder(entry, waiting_request)
            waiters.wake_next_waiter(entry)
        if not sharing.can_join(entry, request, now):
            return None
        sharing.add_holder(entry, request)
        return entry

    async def _prepare_for_caller(self, entry: PoolEntry, skip_setup: bool) -> bool:
        """Run `setup`. If the session turns out to be lost, release it and return False."""
        session, setup = entry.session, self.options.setup
        entry.record_owner()
        try:
            if entry.transport.poll_socket():
                await entry.transport.process_pending_io()
            if setup is not None and not skip_setup and not session.is_lost:
                if session.has_shared_backend:
                    await run_setup_on_shared_backend(session, setup, self.get_proxy(entry))
                else:
                    await setup(self.get_proxy(entry))
            if not session.is_lost:
                return True
        except BaseException as error:
            if not session.is_disconnect_error(error):
                self.release_entry(entry)
                raise
        self.release_entry(entry)
        return False

    def get_proxy(self, entry: PoolEntry) -> Connection:
        """Return a connection object for the holder of `entry`. It works until the release."""
        if entry.proxy is None:
            entry.proxy = entry.session.driver.create_proxy(self, self._iter_connections)
        return entry.proxy

    def _iter_connections(self) -> Iterator[Connection]:
        return (entry.session.conn for entry in self.entries)

    # Release.

    def release_entry(
        self, entry: PoolEntry, error: BaseException | None = None, needs_reset: bool = True
    ) -> None:
        """Take an entry back. Its rollback and reset run in the background.

        Args:
            entry: The entry from `acquire_entry`.
            error: The error that its holder got, if any.
            needs_reset: False if only the library's own statements have run.
        """
        if error is not None:
            self._record_caller_error(entry, error)
        entry.holder_count -= 1
        if entry.holder_count:
            self.last_shared_entry = entry
            return
        now = monotonic()
        if self.options.meters:
            self.options.record_measurement("use_time", now - entry.acquired_at)
        entry.record_release(now)
        has_proxy = entry.proxy is not None or entry.acquired_proxy is not None
        proxy, entry.proxy, entry.acquired_proxy = entry.proxy, None, None
        if entry.state in HELD_STATES:
            self._record_pending_work(entry, needs_reset)
            self.dispatch_entry(entry)
        if has_proxy:
            entry.session.driver.detach_proxy()  # last, because it can issue a warning
        del proxy

    def _record_caller_error(self, entry: PoolEntry, error: BaseException) -> None:
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            entry.pending.add(PendingWork.CHECK_ROLE)
        elif isinstance(error, _SUSPICIOUS_ERRORS):
            entry.pending.add(PendingWork.VALIDATE)

    def _record_pending_work(self, entry: PoolEntry, needs_reset: bool) -> None:
        session, max_queries = entry.session, self.options.max_queries
        driver, transport = session.driver, entry.transport
        session.has_been_used = True
        if transport.interceptor.is_active:
            transport.interceptor.end_block()
        if entry.state is _SHARED:
            multiplexer = driver.multiplexer
            needs_rollback = multiplexer.is_busy() or multiplexer.is_in_transaction
            needs_reset = True  # the last statement of an earlier batch has no reset behind it
        else:
            needs_rollback = driver.needs_rollback()
        if needs_rollback:
            entry.pending.add(PendingWork.ROLLBACK)
        else:
            entry.drain_count += 1
        if needs_reset and entry.reset is not None:
            driver.clear_listeners()
            if needs_rollback or not entry.reset.has_succeeded():
                entry.pending.add(PendingWork.RESET)
        if max_queries is not None and transport.command_count >= max_queries:
            entry.mark_evicted(EvictionReason.MAX_QUERIES)

    async def release_and_wait(self, entry: PoolEntry, error: BaseException | None) -> None:
        """Release an entry. Unless the caller is cancelled, wait until its locks are released."""
        self.release_entry(entry, error)
        if isinstance(error, Exception | None):
            await entry.wait_for_cleanup()

    # A free entry.

    def dispatch_entry(self, entry: PoolEntry) -> None:
        """Decide who owns an entry that has become free."""
        pending = entry.pending
        if self._jobs and not any(PendingWork.RUN_JOBS in e.pending for e in self.entries):
            pending.add(PendingWork.RUN_JOBS)
        if entry.state is _SHARED:
            # The reset can precede the next pipelined statement.
            is_reusable = pending <= {PendingWork.RESET} and entry.eviction_reason is None
            if is_reusable and self._share_with_waiters(entry):
                return
            entry.session.driver.multiplexer.disable()
            if entry is self.last_shared_entry:
                self.last_shared_entry = None
        if not pending and entry.eviction_reason is None:
            self._make_available(entry)
            return
        can_start_reset = entry.reset is not None and entry.reset.can_run_without_task()
        is_held = entry.state in HELD_STATES
        state = decide_next_state(
            pending, entry.eviction_reason is not None, is_held and can_start_reset
        )
        entry.transition_to(state)
        if state is EntryState.RESETTING:
            assert entry.reset is not None
            entry.reset.start()
        elif state is EntryState.MAINTENANCE:
            steps = self._maintain_entry(entry)
            start_session_task(self.context, entry.session, steps, "session maintenance")
        else:
            self._start_closing(entry, self.options.health_check_timeout)

    def _make_available(self, entry: PoolEntry) -> None:
        if len(self.waiters):
            if self._share_with_waiters(entry):
                return
            if self.waiters.wake_next_waiter(entry):
                entry.transition_to(_IN_USE)
                entry.holder_count, entry.acquired_at = 1, monotonic()
                return
        entry.transition_to(_IDLE)
        idle_entries = self.idle_entries
        # A health check does not update `released_at`. Such an entry goes to the bottom of the
        # stack, so that `max_inactive_connection_lifetime` can expire it.
        if idle_entries and (
            entry.released_at < idle_entries[-1].released_at or entry.has_slow_reset
        ):
            idle_entries.appendleft(entry)
        else:
            idle_entries.append(entry)

    def _share_with_waiters(self, entry: PoolEntry) -> bool:
        """Give `entry` to the next waiters whose statements can be pipelined, if there are any."""
        waiters, sharing, now = self.waiters, self._sharing, monotonic()
        for _ in range(sharing.get_batch_size(len(waiters), len(self.entries))):
            request = waiters.get_next_request()
            if request is None or not sharing.can_share(entry, request, now):
                break
            if not entry.holder_count:
                sharing.begin_sharing(entry)
                entry.acquired_at, self.last_shared_entry = now, entry
            sharing.add_holder(entry, request)
            waiters.wake_next_waiter(entry)
        return entry.holder_count > 0

    def on_reset_complete(self, entry: PoolEntry) -> None:
        """Act on the response to a reset that ran without a task."""
        reset = entry.reset
        if entry.state is EntryState.RESETTING and reset is not None:
            if reset.has_succeeded():
                entry.pending.discard(PendingWork.RESET)
            elif reset.is_in_flight():
                return  # the response to an earlier reset
            elif reset.can_run_without_task():  # a call that outlived its block was sent after it
                entry.pending.add(PendingWork.ROLLBACK)
            self.dispatch_entry(entry)

    async def _maintain_entry(self, entry: PoolEntry) -> None:
        if await run_maintenance(self.context, entry, self.stale_backends, self._take_jobs):
            await self.failover.handle_role_change(entry)
        if entry.state is EntryState.MAINTENANCE:
            self.dispatch_entry(entry)

    def schedule_work(self, entry: PoolEntry, work: PendingWork) -> None:
        """Have `work` done before the next caller of `entry`, and at once if it is idle."""
        entry.pending.add(work)
        self._dispatch_if_idle(entry)

    def schedule_ping(self, entry: PoolEntry) -> None:
        """Check the session. If its backend is shared, the pooler may have changed the server."""
        is_shared = entry.session.has_shared_backend
        self.schedule_work(entry, PendingWork.CHECK_ROLE if is_shared else PendingWork.VALIDATE)

    def _dispatch_if_idle(self, entry: PoolEntry) -> None:
        if entry.state is _IDLE:
            self.idle_entries.remove(entry)
            self.dispatch_entry(entry)

    def schedule_job(self, job: Job) -> None:
        """Run `job` once, on the next free session."""
        self._jobs[job] = None
        if self.idle_entries:
            self.schedule_work(self.idle_entries[0], PendingWork.RUN_JOBS)

    def _take_jobs(self) -> list[Job]:
        jobs, self._jobs = list(self._jobs), {}
        return jobs

    # Entries come and go.

    def add_entry(self, entry: PoolEntry) -> None:
        """Add an entry whose session is ready."""
        self.entries.add(entry)
        entry.transport.set_callbacks(partial(self._on_disconnect, entry))
        self._timers.check_entry(entry)
        self.dispatch_entry(entry)

    def evict_entries(
        self,
        is_affected: Callable[[PoolEntry], bool],
        reason: EvictionReason,
        error: BaseException | None = None,
    ) -> None:
        """Close entries as they become free. With `error`, evicting the last starts an outage."""
        had_usable_entry = bool(self.get_usable_entries())
        evicted = [entry for entry in self.entries if is_affected(entry)]
        for entry in evicted:
            entry.mark_evicted(reason)
        for entry in evicted:
            self._dispatch_if_idle(entry)
        if error is not None and evicted and had_usable_entry and not self.get_usable_entries():
            session = evicted[0].session
            self.supervisor.record_disconnect(session, error, session.has_been_used)
        self.update_state()

    def _start_closing(self, entry: PoolEntry, timeout: float) -> asyncio.Task[None]:
        def finish_closing(_: object) -> None:
            entry.session.abort()
            self._remove_entry(entry)
            self.update_state()

        async def close_session() -> None:
            if not await entry.session.close(timeout, cancel_query=self.is_closed):
                self.stale_backends.add(entry.session)
                self.require_validation()

        task = self.context.start_task(close_session(), "session closing")
        task.add_done_callback(finish_closing)
        return task

    def _remove_entry(self, entry: PoolEntry) -> None:
        response_time = entry.get_last_response_time()
        self._removed_response_time = max(self._removed_response_time, response_time)
        if entry.state is _IDLE:
            self.idle_entries.remove(entry)
        entry.transition_to(EntryState.CLOSED)
        self.entries.discard(entry)
        if entry.timer is not None:
            entry.timer.cancel()
        if entry is self.last_shared_entry:
            self.last_shared_entry = None

    def _on_disconnect(self, entry: PoolEntry) -> None:
        if entry.state is EntryState.CLOSING:
            return
        session = entry.session
        is_stable = any(other.session.has_been_used for other in self.entries)
        # A serverless database closes idle sessions when it suspends. A login would resume it.
        is_needed = self.options.min_size or entry.state is not _IDLE or self.get_held_entries()
        self._remove_entry(entry)
        self.stale_backends.add(session)
        session.driver.dispose()
        if self.is_closed:
            return
        if session.driver.was_closed_by_caller:
            message = "a caller closed its connection to %s; the session will be replaced"
            self.context.log(logging.WARNING, message, session.target.address)
        elif not is_needed:
            self.context.log(
                logging.INFO, "an idle session at %s was closed", session.target.address
            )
        else:
            assert session.transport.error is not None
            self.supervisor.record_disconnect(session, session.transport.error, is_stable)
        self._topology.record_session_loss()  # a caller may have closed it because of a fault
        self.update_state()

    def require_validation(self) -> None:
        """Have each session checked before its next use."""
        if not self.is_closed:
            for entry in (*self.entries, *self.sizer.connecting_entries):
                self.schedule_work(entry, PendingWork.VALIDATE)

    def update_state(self) -> None:
        """Call after any change: update the waiters' outage clock, and request sessions."""
        supervisor, has_usable_entry = self.supervisor, bool(self.get_usable_entries())
        is_outage = supervisor.outage is not None and (
            not has_usable_entry or supervisor.last_failure is not None
        )
        if self.is_closed or (is_outage and self.context.is_closing):
            self.waiters.fail_all(self.context.create_closed_error)
            self.waiters.cancel_timer()
        self.waiters.set_outage(is_outage)
        if not has_usable_entry and self.sizer.count_missing_sessions() > 0:
            supervisor.request_connection()
        self.size_changed.notify_all()

    async def close(self, timeout: float) -> None:
        """Cancel the running statements, and close each session within `timeout` seconds."""
        self.idle_entries.clear()
        self.update_state()
        tasks = []
        for entry in self.entries:
            if entry.state is not EntryState.CLOSING:
                entry.transition_to(EntryState.CLOSING)
                tasks.append(self._start_closing(entry, timeout))
        if tasks:
            await asyncio.wait(tasks)

    def abort_sessions(self) -> None:
        """Close each socket at once."""
        for entry in list(self.entries):
            entry.session.abort()

    # Queries about the pool.

    def get_usable_entries(self) -> list[PoolEntry]:
        """Return the entries that are not evicted."""
        return [entry for entry in self.entries if entry.eviction_reason is None]

    def get_held_entries(self) -> list[PoolEntry]:
        """Return the entries that callers hold. Any thread may call it."""
        return [entry for entry in list(self.entries) if entry.state in HELD_STATES]

    def get_last_response_time(self) -> float:
        """Return a time at or after the last response to a caller, also on a closed session."""
        latest = self._removed_response_time
        for entry in self.entries:
            if (response_time := entry.get_last_response_time()) > latest:
                latest = response_time
        return latest

    def get_sessions_in_use(self) -> list[Session]:
        """Return the sessions that the stall detector monitors."""
        excluded_states = (_IDLE, EntryState.CLOSING)
        return [entry.session for entry in self.entries if entry.state not in excluded_states]

    @contextlib.contextmanager
    def borrow_idle_session(self, address: str) -> Iterator[Session | None]:
        """Reserve an idle session at `address` for the block. Yield None if there is none."""
        entry = next((e for e in self.idle_entries if e.session.target.address == address), None)
        if entry is None:
            yield None
            return
        self.idle_entries.remove(entry)
        entry.transition_to(EntryState.MAINTENANCE)
        try:
            yield entry.session
        finally:
            if entry.state is EntryState.MAINTENANCE:
                if entry.session.driver.needs_rollback():
                    entry.pending.add(PendingWork.ROLLBACK)
                self.dispatch_entry(entry)
