"""Try the hosts of a plan concurrently, and select the first suitable one."""

import asyncio
import random
from collections import deque
from contextvars import copy_context

import asyncpg

from .._common.errors import format_error
from .._common.values import Purpose
from .._config.options import DEFAULT_TIMEOUT
from .._config.plan import ConnectPlan, HostTarget
from .._runtime.context import ClientContext
from .._session.session import Session
from .errors import ConnectAttemptError, is_login_rejected, is_permanent_error, is_slot_shortage
from .resolver import resolve_target
from .session_factory import SessionFactory
from .topology import TopologyTracker, matches_session_attrs

# Seconds before the next host is tried while the previous one has not responded (RFC 8305).
CONNECTION_ATTEMPT_DELAY = 0.2


class HostSelection:
    """One connection attempt over all hosts. Each IP address of a host name counts as a host."""

    def __init__(
        self,
        context: ClientContext,
        factory: SessionFactory,
        topology: TopologyTracker,
        plan: ConnectPlan,
        purpose: Purpose,
        target_session_attrs: str | None,
        timeout: float | None,
    ) -> None:
        self._context = context
        self._factory = factory
        self._topology = topology
        self._plan = plan
        self._purpose = purpose
        self._attrs = target_session_attrs
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._untried_targets = deque(self._move_current_host_first(plan.targets))
        self._retryable_targets: deque[HostTarget] = deque()
        self._endpoints = {target.endpoint for target in plan.targets}
        self._errors: dict[tuple[str, str | None], BaseException] = {}
        self._sessions: list[Session] = []  # Logged in, and not rejected so far.
        self._started_at = context.loop.time()

    async def select_host(self) -> Session:
        """Return a bare session on a suitable host. The caller sets the timeout.

        After any exception, `summarize_errors` gives the reason for each host.
        """
        running: set[asyncio.Task[None]] = set()
        finished: set[asyncio.Task[None]] = set()
        try:
            while (session := self._choose_session(bool(running))) is None:
                # While one host is unresponsive, the others are retried: one may be promoted.
                if self._untried_targets or (running and self._retryable_targets and not finished):
                    target = (self._untried_targets or self._retryable_targets).popleft()
                    login = self._try_host(target)
                    running.add(self._context.start_task(login, "connect", copy_context()))
                if not running:
                    raise ConnectionError("could not connect to any host")
                finished, running = await asyncio.wait(
                    running, timeout=CONNECTION_ATTEMPT_DELAY, return_when=asyncio.FIRST_COMPLETED
                )
            self._sessions.remove(session)
            return session
        finally:
            for task in running:
                task.cancel()
            for unused_session in self._sessions:
                unused_session.abort()

    def summarize_errors(self) -> ConnectAttemptError | None:
        """Return one error with the reason for each host, or None if no host was tried."""
        if not self._errors:
            return None
        (address, _), error = max(
            self._errors.items(),
            key=lambda item: (is_permanent_error(item[1]), is_slot_shortage(item[1])),
        )
        if len(self._errors) > 1:
            addresses = [address for address, _ in self._errors]
            reasons = "; ".join(
                f"{name}{f' ({hostaddr})' if addresses.count(name) > 1 else ''}: "
                + format_error(reason)
                for (name, hostaddr), reason in self._errors.items()
            )
            if not is_permanent_error(error):
                condition = f" with target_session_attrs={self._attrs!r}" if self._attrs else ""
                summary = ConnectionError(f"could not connect to any host{condition}: {reasons}")
                summary.__cause__ = error
                all_addresses = ",".join(dict.fromkeys(addresses))
                return ConnectAttemptError(summary, all_addresses, is_permanent=False)
            error.add_note(f"Hosts tried: {reasons}")
        target = next(target for target in self._plan.targets if target.address == address)
        return self._factory.create_attempt_error(error, target)

    async def _try_host(self, target: HostTarget) -> None:
        timeout_error = TimeoutError("no response within the timeout")
        self._errors.setdefault(target.endpoint, timeout_error)
        try:
            target = await self._expand_host_name(target)
            self._errors.setdefault(target.endpoint, timeout_error)
            loop_proxy = self._factory.create_loop_proxy(target)
            self._sessions.append(await self._factory.open_session(self._purpose, loop_proxy))
        except Exception as error:
            self._record_failure(target, error)

    async def _expand_host_name(self, target: HostTarget) -> HostTarget:
        """Return the first IP address of `target`, and queue the others."""
        targets = await resolve_target(target)
        if targets[0] is not target:
            if self._plan.is_load_balanced:
                random.shuffle(targets)
            targets = self._move_current_host_first(targets)
            self._errors.pop(target.endpoint, None)
            self._endpoints -= {target.endpoint}
            self._endpoints |= {resolved.endpoint for resolved in targets}
            self._untried_targets.extendleft(reversed(targets[1:]))
        return targets[0]

    def _move_current_host_first(self, targets: list[HostTarget]) -> list[HostTarget]:
        if (current := self._topology.query_target) is None:
            return targets
        return sorted(
            targets,
            key=lambda host: (host.address != current.address, host.hostaddr != current.hostaddr),
        )

    def _record_failure(self, target: HostTarget, error: BaseException) -> None:
        self._errors[target.endpoint] = error
        if is_login_rejected(error):
            # The other IP addresses of the name would count towards the same provider's lockout.
            self._untried_targets = deque(
                other for other in self._untried_targets if other.address != target.address
            )
        elif not is_permanent_error(error):
            self._retryable_targets.append(target)

    def _choose_session(self, has_running_logins: bool) -> Session | None:
        """Close the unsuitable sessions, and return the one to use, or None to continue."""
        for session in list(self._sessions):
            if (reason := self._get_rejection_reason(session)) is not None:
                self._sessions.remove(session)
                session.abort()
                error = asyncpg.TargetServerAttributeNotMatched(reason)
                self._record_failure(session.target, error)
            elif self._is_preferred(session):
                return session
        if not self._sessions:
            return None
        fallback = self._sessions[0]
        is_exhausted = not (has_running_logins or self._untried_targets)
        is_overdue = self._context.loop.time() - self._started_at >= self._get_fallback_delay()
        return fallback if is_exhausted or is_overdue else None

    def _is_preferred(self, session: Session) -> bool:
        if self._attrs == "prefer-standby":
            return session.server.is_standby
        if self._attrs is None and session.read_only:
            current = self._topology.query_target
            return current is not None and current.endpoint == session.target.endpoint
        return True

    def _get_fallback_delay(self) -> float:
        """Return the seconds that the other hosts get to provide a preferred session."""
        server = self._topology.query_server
        if self._attrs == "prefer-standby" and server is not None and server.is_standby:
            # One slow login must not move the client from a working standby to the primary.
            return self._timeout / 2
        return min(CONNECTION_ATTEMPT_DELAY * (len(self._endpoints) + 1), self._timeout / 2)

    def _get_rejection_reason(self, session: Session) -> str | None:
        primary, current = self._topology.primary, self._topology.query_target
        if primary is not None and primary.supersedes(session.server):
            return (
                f"it is a former primary, on timeline {session.server.timeline}, and this client "
                f"has seen timeline {primary.timeline}; open the client again to accept it"
            )
        if not matches_session_attrs(session, self._attrs):
            state = "read-only" if session.read_only else "writable"
            return f"it is {state}, and target_session_attrs is {self._attrs}"
        if primary is None or current is None or session.read_only:
            return None
        # The client does not leave a host that is only slow or full, while the plan includes it.
        other_endpoints = self._endpoints - {session.target.endpoint}
        is_current_host_listed = not other_endpoints.isdisjoint(
            [current.endpoint, (current.address, None)]
        )
        is_other_primary = not primary.is_same(session.server)
        if is_other_primary and is_current_host_listed and self._topology.is_primary_in_use():
            return f"this client writes to {current.address}, which still works"
        return None
