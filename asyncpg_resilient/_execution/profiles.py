"""What the client has learned about each statement text: mainly, whether it can be pipelined.

A profile only decides how a statement is scheduled. The outcome of a lost statement never depends
on it.
"""

import contextlib
from collections.abc import Callable
from time import monotonic

import asyncpg

from .._config.options import Options
from .._pool.maintenance import Job
from .._session.session import Session
from .._sql.lexer import (
    MAX_CACHED_LENGTH,
    analyze_statement,
    only_sets_session_state,
    takes_session_advisory_lock,
)
from .read_analysis import is_read

MAX_PROFILES = 1024
CLASSIFICATION_LIFETIME = 10.0
# A statement is classified once this many of its calls have found no idle session, or, in a pool,
# have had a session to themselves.
MIN_WAIT_COUNT, MIN_CALL_COUNT = 4, 50
# Classifying takes at most this fraction of one session's time, after a burst of this duration.
CLASSIFICATION_TIME_SHARE = 0.05
CLASSIFICATION_BURST = 0.2
# In a pool, a statement is pipelined only if it has recently taken less than the first duration.
# After a stall, each call that takes longer than the second extends its pause.
FAST_DURATION, SLOW_DURATION = 0.01, 0.04
PAUSE_MULTIPLIER, MAX_PAUSE = 25, 10.0
_DURATION_WINDOW = 1.0


class StatementProfile:
    """The record of one statement text.

    Attributes:
        refusal: Why the statement cannot run outside a block, or None.
        is_read: True if it was a read when it was last classified.
        has_large_result: True if its last result was too large to parse twice.
        read_until: It may be pipelined as a read until this time.
        idempotent_until: The same, for a call with `idempotent=True`.
        paused_until: It is not pipelined before this time, because it was slow.
        is_fast: True if its shortest recent duration allows pipelining.
    """

    __slots__ = (
        "call_count",
        "fast_at",
        "has_large_result",
        "idempotent_until",
        "is_fast",
        "is_read",
        "paused_until",
        "query",
        "read_until",
        "refresh_at",
        "refusal",
        "wait_count",
    )

    def __init__(self, query: str, is_fast: bool) -> None:
        self.query = query
        self.refusal = _get_refusal(query)
        self.is_fast = is_fast
        self.has_large_result = self.is_read = False
        self.call_count = self.wait_count = 0
        self.read_until = self.idempotent_until = self.paused_until = 0.0
        self.refresh_at = self.fast_at = 0.0

    def record_duration(self, duration: float, now: float) -> None:
        """Record the duration of a call that had a session to itself, without round trips."""
        if duration < FAST_DURATION:
            self.is_fast, self.fast_at = True, now
            return
        if now - self.fast_at > _DURATION_WINDOW:
            self.is_fast = False
        # Only a stall starts a pause, because a busy event loop lengthens any duration.
        if duration > SLOW_DURATION and now < self.paused_until:
            self.paused_until = max(self.paused_until, now + _get_pause(duration))


def _get_pause(duration: float) -> float:
    return min(PAUSE_MULTIPLIER * duration, MAX_PAUSE)


def _get_refusal(query: str) -> str | None:
    if only_sets_session_state(query):
        return (
            "a lone SET or LISTEN would be lost with its session. Put settings in init= or "
            "server_settings=, or inside transaction() or acquire(); to listen, use listen()."
        )
    if takes_session_advisory_lock(query):
        return (
            "a session-level advisory lock outside a block would be released without notice. Use "
            "hold_lock(), or take the lock inside transaction() or acquire()."
        )
    return None


class ProfileCache:
    """Holds up to `MAX_PROFILES` profiles, and classifies the statements whose calls wait.

    Args:
        options: The client's options.
    """

    def __init__(self, options: Options) -> None:
        self.profiles: dict[str, StatementProfile] = {}
        self._is_pool = options.is_pool
        self._unclassified: dict[StatementProfile, None] = {}
        self._budget_used_until = 0.0

    def create_profile(self, query: str) -> StatementProfile:
        """Return a new profile for `query`, and keep it unless the text is long."""
        # A connection pipelines slow reads too, because no other session could run them.
        profile = StatementProfile(query, is_fast=not self._is_pool)
        if len(query) <= MAX_CACHED_LENGTH:
            if len(self.profiles) >= MAX_PROFILES:
                # Generated texts must not displace the statements that are worth pipelining.
                kept = [p for p in self.profiles.values() if p.wait_count >= MIN_WAIT_COUNT]
                self.profiles.clear()
                self.profiles.update((p.query, p) for p in kept[-MAX_PROFILES // 2 :])
            self.profiles[query] = profile
        return profile

    def record_stall(self, query: str) -> None:
        """Pause the pipelining of a statement that delayed others."""
        if (profile := self.profiles.get(query)) is not None:
            profile.paused_until = monotonic() + _get_pause(2 * SLOW_DURATION)

    def record_wait(self, profile: StatementProfile) -> bool:
        """Count a call that found no idle session. Return True if a classification is due."""
        profile.wait_count += 1
        now = monotonic()
        is_due = now >= profile.refresh_at and profile.wait_count >= MIN_WAIT_COUNT
        return is_due and self.request_classification(profile, now)

    def request_classification(self, profile: StatementProfile, now: float) -> bool:
        """Add `profile` to the next job, if the time budget allows. Return True if it was added."""
        if now < self._budget_used_until - CLASSIFICATION_BURST / CLASSIFICATION_TIME_SHARE:
            return False
        profile.refresh_at = now + CLASSIFICATION_LIFETIME / 2
        if not analyze_statement(profile.query).takes_snapshot:
            return False
        self._unclassified[profile] = None
        return True

    def create_classification_job(self, record_round_trip_time: Callable[[float], None]) -> Job:
        """Return the job that classifies the statements of `request_classification`."""

        async def classify_statements(session: Session) -> None:
            profiles, self._unclassified = self._unclassified, {}
            if not session.supports_pipelining:
                return
            started_at = monotonic()
            await session.driver.execute("SELECT")
            record_round_trip_time(monotonic() - started_at)
            allows_writes = self._is_pool and not await _has_synchronous_standby(session)
            for profile in profiles:
                await _classify_statement(session, profile, allows_writes)
            cost = (monotonic() - started_at) / CLASSIFICATION_TIME_SHARE
            self._budget_used_until = max(self._budget_used_until, started_at) + cost

        return classify_statements


async def _has_synchronous_standby(session: Session) -> bool:
    """A cancel request would make a pipelined write return before it is replicated."""
    (row,) = await session.driver.fetch("SHOW synchronous_standby_names")
    return bool(row[0])


async def _classify_statement(
    session: Session, profile: StatementProfile, allows_writes: bool
) -> None:
    is_known_read = False
    with contextlib.suppress(asyncpg.InsufficientPrivilegeError, asyncpg.QueryCanceledError):
        is_known_read = await is_read(session, analyze_statement(profile.query))
    expires_at = monotonic() + CLASSIFICATION_LIFETIME
    profile.is_read = is_known_read
    profile.read_until = expires_at if is_known_read else 0.0
    profile.idempotent_until = expires_at if is_known_read or allows_writes else 0.0
