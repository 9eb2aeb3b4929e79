"""Abort a session that is awaiting a response that will never arrive.

Aborting healthy work is worse than detecting a loss late, so without evidence nothing is aborted.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import NamedTuple, Protocol
from weakref import WeakSet

import asyncpg

from .._common.errors import format_error
from .._config.options import DEFAULT_TIMEOUT
from .._runtime.context import ClientContext
from .._session.session import Session
from .connector import Connector, UnresponsiveHostError
from .errors import ConnectAttemptError
from .stall_probe import BackendProbe, Observation, StallReason

# The server shows no progress within one message, and a proxy can buffer megabytes of it.
MIN_UPLOAD_BYTES_PER_SECOND = 64 * 1024
MAX_PROXY_BUFFER_BYTES = 8 * 1024 * 1024


class SessionSource(Protocol):
    """The pool, as the stall detector uses it."""

    def get_sessions_in_use(self) -> list[Session]:
        """Return the sessions to monitor."""

    def borrow_idle_session(self, address: str) -> AbstractContextManager[Session | None]:
        """Reserve an idle session at `address` for the block. Yield None if there is none."""


class _Suspicion(NamedTuple):
    """The evidence against a session, and the time at which it was first observed."""

    evidence: object
    observed_at: float


class StallDetector:
    """Aborts a session after two probes found the same evidence, with no byte moved in between."""

    def __init__(self, context: ClientContext, connector: Connector, source: SessionSource) -> None:
        self._context = context
        self._connector = connector
        self._source = source
        self._timeout = context.options.health_check_timeout
        self._probe = BackendProbe()
        self._suspicions: dict[Session, _Suspicion] = {}
        self._logged_sessions: WeakSet[Session] = WeakSet()

    async def run(self, interval: float) -> None:
        """Probe whenever a session has been awaiting a response for `interval` seconds."""
        while True:
            await asyncio.sleep(await self._check_sessions(interval))

    async def _check_sessions(self, interval: float) -> float:
        """If any session is overdue, probe all that wait. Return the seconds to the next check."""
        sessions = [
            session
            for session in self._source.get_sessions_in_use()
            if session.transport.is_awaiting_response
        ]
        self._suspicions = {
            session: self._suspicions[session]
            for session in sessions
            if session in self._suspicions
        }
        oldest_activity = min(
            (session.transport.last_activity_at for session in sessions), default=monotonic()
        )
        if (delay := oldest_activity + interval - monotonic()) > 0:
            return delay
        sessions_by_endpoint = defaultdict(list)
        for session in sessions:
            sessions_by_endpoint[session.target.endpoint].append(session)
        delay = interval
        for group in sessions_by_endpoint.values():
            for session, observation in (await self._observe_sessions(group)).items():
                if (
                    session.is_lost
                    or not session.transport.is_awaiting_response
                    or observation.reason is None
                ):
                    self._suspicions.pop(session, None)
                    self._log_obstacle(session, observation, interval)
                else:
                    self._abort_if_stalled(session, observation, interval)
                    # The login to an unresponsive host has already taken its timeout.
                    is_unresponsive = observation.reason is StallReason.HOST_UNRESPONSIVE
                    delay = min(delay, 0 if is_unresponsive else self._timeout)
        return delay

    def _abort_if_stalled(
        self, session: Session, observation: Observation, interval: float
    ) -> None:
        assert observation.reason is not None
        transport, now = session.transport, monotonic()
        acked_byte_count = transport.get_acked_byte_count()
        evidence = (observation, transport.last_activity_at, acked_byte_count)
        suspicion = self._suspicions.get(session)
        if suspicion is None or suspicion.evidence != evidence:
            self._suspicions[session] = _Suspicion(evidence, now)
            return
        buffered_bytes = transport.max_write_size
        if observation.reason is StallReason.BACKEND_MISSING:
            buffered_bytes = 0
        elif acked_byte_count is not None:
            buffered_bytes = min(buffered_bytes, MAX_PROXY_BUFFER_BYTES)
        min_duration = 0.9 * self._timeout + round(buffered_bytes / MIN_UPLOAD_BYTES_PER_SECOND, 1)
        idle_seconds = now - transport.last_activity_at
        if now - suspicion.observed_at >= min_duration and idle_seconds >= interval:
            reason = observation.reason.value
            transport.abort_with_error(
                TimeoutError(f"no response for {idle_seconds:.1f} s, and {reason}")
            )

    def _log_obstacle(self, session: Session, observation: Observation, interval: float) -> None:
        """Log an undecided probe: as a warning the first time for each session."""
        idle_seconds = monotonic() - session.transport.last_activity_at
        if (
            observation.obstacle
            and session.transport.is_awaiting_response
            and idle_seconds >= interval
        ):
            self._context.log(
                logging.DEBUG if session in self._logged_sessions else logging.WARNING,
                "cannot determine whether a session at %s is stalled, after %.1f s without a "
                "response: %s",
                session.target.address,
                idle_seconds,
                observation.obstacle,
            )
            self._logged_sessions.add(session)

    async def _observe_sessions(self, sessions: list[Session]) -> dict[Session, Observation]:
        """Probe `sessions`, which have one endpoint, through an idle session or a new login."""
        self._context.log(logging.DEBUG, "probing %d sessions that await a response", len(sessions))
        newest = max(sessions, key=lambda session: session.opened_at)
        # Behind a pooler a probe can wait in the queue, and an idle session would be tied up there.
        if newest.backend is not None:
            if len(self._source.get_sessions_in_use()) > 1:
                # An idle session's ping has the same interval as the probe, and is often running.
                await asyncio.sleep(self._timeout / 10)
            with self._source.borrow_idle_session(newest.target.address) as idle_session:
                if idle_session is not None and idle_session.server.is_same(newest.server):
                    with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                        return await self._run_probe(idle_session, sessions)
        try:
            return await self._observe_through_login(newest, sessions)
        except ConnectAttemptError as failure:
            if isinstance(failure.error, UnresponsiveHostError):
                return dict.fromkeys(sessions, Observation(StallReason.HOST_UNRESPONSIVE))
            obstacle = f"the probe could not log in ({format_error(failure.error)})"
        except Exception as error:
            obstacle = f"the probe failed ({format_error(error)})"
        return dict.fromkeys(sessions, Observation(obstacle=obstacle))

    async def _observe_through_login(
        self, peer: Session, sessions: list[Session]
    ) -> dict[Session, Observation]:
        probe_session = await self._connector.open_probe_session(peer)
        try:
            async with asyncio.timeout(DEFAULT_TIMEOUT + 2 * self._timeout):
                return await self._run_probe(probe_session, sessions)
        finally:
            await probe_session.close(0)

    async def _run_probe(
        self, probe_session: Session, sessions: list[Session]
    ) -> dict[Session, Observation]:
        with probe_session.watchdog:
            return await self._probe.observe_backends(probe_session, sessions, self._timeout / 2)
