"""Reconnect with backoff, and report each outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from time import monotonic

from .._common.concurrency import BroadcastEvent
from .._common.errors import create_unavailable_error, format_error
from .._common.values import ConnectionEvent, EventKind, Purpose, get_utc_now
from .._runtime.context import ClientContext
from .._session.session import Session
from .errors import ConnectAttemptError, get_retry_delay

OUTAGE_LOG_INTERVAL = 30.0
# An unused session that is lost before this age does not reset the backoff.
MIN_STABLE_SESSION_AGE = 0.05


class SupervisorState(Enum):
    """The states of a supervisor. The gate is open in the first two."""

    AVAILABLE = auto()
    CONNECTING = auto()  # a session was requested, and none was lost
    RECONNECTING = auto()
    BACKOFF = auto()
    FAILED = auto()


_State = SupervisorState
SUPERVISOR_TRANSITIONS = {
    _State.AVAILABLE: {_State.CONNECTING, _State.RECONNECTING, _State.BACKOFF},
    _State.CONNECTING: {_State.AVAILABLE, _State.RECONNECTING, _State.BACKOFF, _State.FAILED},
    _State.RECONNECTING: {_State.AVAILABLE, _State.BACKOFF, _State.FAILED},
    # An attempt that began before a loss can end during the backoff of that loss.
    _State.BACKOFF: {_State.RECONNECTING, _State.AVAILABLE, _State.BACKOFF, _State.FAILED},
    _State.FAILED: set(),
}


@dataclass
class Outage:
    """A period without a working session."""

    started_at: datetime = field(default_factory=get_utc_now)
    failure_count: int = 0
    last_failure: ConnectAttemptError | None = None


class Supervisor:
    """Calls `connect` until it succeeds. It owns no session.

    Args:
        context: The client's context.
        purpose: The kind of session, for logs and events.
        connect: Makes one attempt. It returns the session's address, or None if no session is
            needed any more.
        on_change: Called after each change of state.

    Attributes:
        gate: Set while there is no outage.
        address: The host of the last session or attempt.
    """

    def __init__(
        self,
        context: ClientContext,
        purpose: Purpose,
        connect: Callable[[], Awaitable[str | None]],
        on_change: Callable[[], None] | None = None,
    ) -> None:
        self.state = SupervisorState.AVAILABLE
        self.outage: Outage | None = None
        self.gate = asyncio.Event()
        self.gate.set()
        self.address: str | None = None
        self.has_connected = False
        self.reconnect_count = 0
        self._context = context
        self._purpose = purpose
        self._connect = connect
        self._on_change = on_change
        self._backoff = context.options.backoff
        self._delays = self._backoff.waits()
        self._wakeup = BroadcastEvent()
        self._logged_at = 0.0

    def start(self) -> None:
        """Start the supervisor task."""
        self._context.tasks.start_service(self._run, f"{self._purpose} supervisor")

    @property
    def last_failure(self) -> ConnectAttemptError | None:
        """The error of the last attempt in the current outage."""
        return None if self.outage is None else self.outage.last_failure

    @property
    def is_unavailable(self) -> bool:
        """True during an outage, but not during the client's first attempt."""
        return self.outage is not None and (self.has_connected or self.last_failure is not None)

    def request_connection(self) -> None:
        """Request a session although none was lost. Only a failed attempt starts an outage."""
        if self.state is SupervisorState.AVAILABLE:
            self._transition_to(SupervisorState.CONNECTING)

    def begin_opening(self) -> None:
        """Close the gate until the first session is open."""
        self._transition_to(SupervisorState.RECONNECTING)

    def reset_backoff(self) -> None:
        """Forget the failed attempts, and end the current delay."""
        if self.outage is not None:
            self.outage = Outage(self.outage.started_at)
        self._wakeup.notify_all()

    def record_disconnect(self, session: Session, error: BaseException, is_stable: bool) -> None:
        """Begin an outage. `is_stable` is True if a session of this purpose has been used."""
        self._context.record_error(error)
        if self.outage is not None:
            return
        age = monotonic() - session.opened_at
        is_stable = is_stable or age >= max(MIN_STABLE_SESSION_AGE, self._backoff.initial)
        needs_delay = not is_stable and self.reconnect_count > 0
        if not needs_delay:
            self._delays = self._backoff.waits()
        self.address = session.target.address
        self._log(logging.WARNING, "was lost (%s); reconnecting", format_error(error))
        self._emit_event("lost", error)
        self._transition_to(_State.BACKOFF if needs_delay else _State.RECONNECTING)

    def _transition_to(self, state: SupervisorState) -> None:
        assert state in SUPERVISOR_TRANSITIONS[self.state], f"{self.state} to {state}"
        self.state = state
        if state in (SupervisorState.AVAILABLE, SupervisorState.CONNECTING):
            self.outage = None
            self.gate.set()
        else:
            self.outage = self.outage or Outage()
            self.gate.clear()
        self._wakeup.notify_all()
        if self._on_change is not None:
            self._on_change()
        self._context.state_changed.notify_all()

    async def _run(self) -> None:
        while self.state is not SupervisorState.FAILED:
            if self.state is SupervisorState.AVAILABLE:
                await self._wakeup.wait()
            elif self.state is SupervisorState.BACKOFF:
                await self._wait_backoff_delay()
                self._transition_to(SupervisorState.RECONNECTING)
            else:
                try:
                    address = await self._connect()
                except ConnectAttemptError as failure:
                    self._record_failure(failure)
                else:
                    self._record_success(address)

    async def _wait_backoff_delay(self) -> None:
        assert self.outage is not None
        if (failure := self.outage.last_failure) is None:
            delay, error = next(self._delays), self._context.last_error
        else:
            delay, error = get_retry_delay(failure, self._backoff, self._delays), failure.error
        self._log(logging.DEBUG, "will be retried in %.3f s (%s)", delay, format_error(error))
        self._emit_event("retrying", error, delay)
        await self._wakeup.wait(delay)

    def _record_failure(self, failure: ConnectAttemptError) -> None:
        is_new_outage = self.outage is None or not self.has_connected
        outage = self.outage = self.outage or Outage()
        previous_failure, outage.last_failure = outage.last_failure, failure
        outage.failure_count += 1
        self.address = failure.address or self.address
        self._context.record_error(failure.error)
        count, reason = outage.failure_count, format_error(failure.error)
        if self._should_fail_open(failure):
            self._transition_to(SupervisorState.FAILED)
            return
        if count == self._backoff.max_attempts:
            self._log(logging.ERROR, "is given up after %d attempts (%s)", count, reason)
            self._emit_event("gave_up", failure.error)
            error = create_unavailable_error(f"gave up after {count} attempts", failure.error)
            self._context.record_failure(error)
            self._transition_to(SupervisorState.FAILED)
            return
        is_new_reason = previous_failure is None or format_error(previous_failure.error) != reason
        if failure.is_permanent and is_new_reason:
            self._log(logging.ERROR, "cannot be made (%s)", reason)
        elif previous_failure is None and is_new_outage:
            self._log(logging.WARNING, "cannot be made yet (%s); retrying", reason)
        elif monotonic() - self._logged_at >= OUTAGE_LOG_INTERVAL:
            self._log(logging.WARNING, "is still down after %d attempts (%s)", count, reason)
        self._transition_to(SupervisorState.BACKOFF)

    def _should_fail_open(self, failure: ConnectAttemptError) -> bool:
        options = self._context.options
        is_opening = self._purpose == "query" and not (self.has_connected or options.background)
        return is_opening and (failure.is_permanent or options.wait_timeout == 0)

    def _record_success(self, address: str | None) -> None:
        outage = self.outage
        self.address = address or self.address
        if address is not None and (outage is not None or not self.has_connected):
            if self.has_connected and outage is not None:
                downtime = (get_utc_now() - outage.started_at).total_seconds()
                self.reconnect_count += 1
                self._context.options.record_measurement("downtime", downtime)
                self._log(logging.INFO, "is back after %.3f s", downtime)
            else:
                self._log(logging.INFO, "is open")
            self._emit_event("connected")
            self.has_connected = True
        self._transition_to(SupervisorState.AVAILABLE)

    def _log(self, level: int, message: str, *args: object) -> None:
        if level > logging.DEBUG:
            self._logged_at = monotonic()
        subject = (self._purpose, self.address or "the server")
        self._context.log(level, f"the %s connection to %s {message}", *subject, *args)

    def _emit_event(
        self, kind: EventKind, error: BaseException | None = None, delay: float | None = None
    ) -> None:
        attempt = (self.outage.failure_count if self.outage else 0) + (kind == "connected")
        event = ConnectionEvent(kind, self._purpose, self.address, error, attempt, delay)
        self._context.events.emit_event(event)
