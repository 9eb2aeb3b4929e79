"""One query session in the pool, and its state machine."""

import asyncio
import weakref
from collections.abc import Callable, Set
from enum import IntEnum, auto
from time import monotonic

from .._common.concurrency import BroadcastEvent
from .._config.options import Connection
from .._session.session import Session
from .reset import SessionReset


class EntryState(IntEnum):
    """Who owns an entry."""

    CONNECTING = auto()  # the connector
    IDLE = auto()  # the idle stack
    IN_USE = auto()  # one caller
    SHARED = auto()  # several callers, whose statements are pipelined
    RESETTING = auto()  # the callback of the reset's response; no task runs
    MAINTENANCE = auto()  # a task
    CLOSING = auto()  # a task
    CLOSED = auto()


class PendingWork(IntEnum):
    """What must happen before an entry's next caller."""

    ROLLBACK = auto()  # a transaction or a cancelled statement was left behind
    RESET = auto()
    VALIDATE = auto()  # a ping is due, or another session was lost
    CHECK_ROLE = auto()  # the server may have become read-only or writable
    RUN_JOBS = auto()  # the pool has background queries to run


class EvictionReason(IntEnum):
    """Why an entry is closed as soon as it is free."""

    MAX_QUERIES = auto()
    MAX_LIFETIME = auto()
    IDLE_TIMEOUT = auto()
    EXPIRED = auto()
    SLOT_NEEDED = auto()
    PRIMARY_CHANGED = auto()
    ROLE_CHANGED = auto()
    SERVER_SHUTDOWN = auto()


# After these, a statement that the server refused as read-only is retried on another server.
FAILOVER_REASONS = frozenset(
    {EvictionReason.PRIMARY_CHANGED, EvictionReason.ROLE_CHANGED, EvictionReason.SERVER_SHUTDOWN}
)

_State = EntryState
_AVAILABLE_STATES = frozenset({_State.IDLE, _State.IN_USE, _State.SHARED})
_DISPATCH_STATES = _AVAILABLE_STATES | {_State.MAINTENANCE, _State.CLOSING, _State.CLOSED}
ENTRY_TRANSITIONS: dict[EntryState, frozenset[EntryState]] = {
    _State.CONNECTING: _DISPATCH_STATES,
    _State.IDLE: _DISPATCH_STATES,
    _State.IN_USE: _DISPATCH_STATES | {_State.RESETTING},
    _State.SHARED: _DISPATCH_STATES | {_State.RESETTING},
    _State.RESETTING: _DISPATCH_STATES,
    _State.MAINTENANCE: _DISPATCH_STATES,
    _State.CLOSING: frozenset({_State.CLOSED}),
    _State.CLOSED: frozenset(),
}
HELD_STATES = frozenset({_State.IN_USE, _State.SHARED})
_CLEANUP_STATES = frozenset({_State.RESETTING, _State.MAINTENANCE, _State.CLOSING})


def decide_next_state(
    pending: Set[PendingWork], is_evicted: bool, can_reset_without_task: bool
) -> EntryState:
    """Return the next state of an entry without an owner. IDLE means that a caller can have it."""
    # The role is checked even before closing, because its change concerns all sessions.
    if PendingWork.ROLLBACK in pending or PendingWork.CHECK_ROLE in pending:
        return EntryState.MAINTENANCE
    if is_evicted:
        return EntryState.CLOSING
    if PendingWork.RESET in pending and can_reset_without_task:
        return EntryState.RESETTING
    return EntryState.MAINTENANCE if pending else EntryState.IDLE


class PoolEntry:
    """A query session, and what the pool knows about it.

    An IDLE entry has no pending work and no eviction reason.

    Attributes:
        reset: None for a `ResilientConnection`.
        has_slow_reset: True for a client's first session, whose reset must restore the server's
            keepalive settings. Later logins include them, so other idle entries are preferred.
        holder_count: The number of callers that hold the entry.
        get_owner_task: Returns the task that acquired the entry alone, unless it was collected.
        drain_count: Increases whenever all earlier statements are known to have ended.
        proxy: The connection object of a block or of `setup`.
        acquired_proxy: The connection object of `acquire()`.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.transport = session.transport
        self.state = EntryState.CONNECTING
        self.pending: set[PendingWork] = set()
        self.eviction_reason: EvictionReason | None = None
        self.reset: SessionReset | None = None
        self.has_slow_reset = session.backend is not None and not session.has_server_keepalive
        self.holder_count = self.drain_count = 0
        self.acquired_at = self.released_at = monotonic()
        self.get_owner_task: Callable[[], asyncio.Task[object] | None] = _get_no_task
        self.proxy: Connection | None = None
        self.acquired_proxy: weakref.ref[Connection] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self._cleanup_finished = BroadcastEvent()

    def transition_to(self, state: EntryState) -> None:
        """Change the state. This is the only place that does."""
        previous = self.state
        assert state in ENTRY_TRANSITIONS[previous], f"{previous.name} to {state.name}"
        self.state = state
        if state is EntryState.RESETTING:
            self.session.watchdog.arm()
        elif previous in _CLEANUP_STATES:
            self.session.watchdog.disarm()
            if state not in _CLEANUP_STATES:
                self._cleanup_finished.notify_all()

    def record_owner(self) -> None:
        """Record that the current task holds the entry alone, from now."""
        self.acquired_at = monotonic()
        self.get_owner_task = weakref.ref(asyncio.current_task())

    def record_release(self, now: float) -> None:
        """Record that the last holder has released the entry."""
        self.released_at, self.get_owner_task = now, _get_no_task

    def mark_evicted(self, reason: EvictionReason) -> None:
        """Set the eviction reason. A failover replaces a routine reason."""
        if self.eviction_reason is None or reason in FAILOVER_REASONS:
            self.eviction_reason = reason

    @property
    def has_failed_over(self) -> bool:
        """True if the session was lost, or the client is leaving its server."""
        if self.eviction_reason is None:
            return self.session.is_lost
        return self.eviction_reason in FAILOVER_REASONS

    @property
    def is_validated(self) -> bool:
        """True if the session has worked since the last loss of another."""
        return PendingWork.VALIDATE not in self.pending and self.state is not EntryState.MAINTENANCE

    def get_last_response_time(self) -> float:
        """Return a time at or after the last response to a caller. A health check is none."""
        return self.transport.last_received_at if self.state in HELD_STATES else self.released_at

    async def wait_for_cleanup(self) -> None:
        """Wait until the rollback and the reset that follow a release have finished."""
        if self.state in _CLEANUP_STATES:
            await self._cleanup_finished.wait()


def _get_no_task() -> None:
    return None
