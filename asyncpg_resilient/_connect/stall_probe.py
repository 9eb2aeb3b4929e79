"""Find out, through another session, whether the server is working for the waiting sessions."""

from collections.abc import Collection
from enum import Enum
from time import monotonic
from typing import NamedTuple

import asyncpg

from .._session.identity import ACTIVITY
from .._session.session import Session

_IS_WAITING_FOR_CLIENT = (
    "(starts_with(state, 'idle') OR wait_event IN ('ClientRead', 'ClientWrite'))"
)
_IS_COPY = r"query ~* '^\s*copy\M'"
_BACKEND_SQL = f"""SELECT pid, backend_start, state_change, {{}}
    FROM {ACTIVITY} {{}} WHERE pid::oid = ANY ($1::oid[])"""
_BACKEND_WITH_PROGRESS_SQL = _BACKEND_SQL.format(
    f"bytes_processed, {_IS_WAITING_FOR_CLIENT} AS is_waiting",
    "LEFT JOIN pg_stat_progress_copy USING (pid)",
)
# Without that view, a slow upload cannot be distinguished from a lost one.
_BACKEND_WITHOUT_PROGRESS_SQL = _BACKEND_SQL.format(
    f"""NULL AS bytes_processed, CASE WHEN state = 'active' AND wait_event = 'ClientRead'
        AND {_IS_COPY} THEN NULL ELSE {_IS_WAITING_FOR_CLIENT} END AS is_waiting""",
    "",
)
# A pooler hides the backend of a session. These are all that could be running its statement.
# The ages are NULL for a backend whose state is hidden or not tracked.
_POOLED_BACKENDS_SQL = f"""SELECT extract(epoch FROM now() - query_start)::float8 AS statement_age,
        extract(epoch FROM now() - least(xact_start, query_start))::float8 AS work_age
    FROM {ACTIVITY}
    WHERE pid <> pg_backend_pid()
      AND datid = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND CASE WHEN state IS NULL THEN pg_get_userbyid(usesysid) = session_user
          ELSE state = 'disabled' OR state = 'active' AND backend_type = 'client backend'
              AND (coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite') OR {_IS_COPY})
          END"""
# The server's clock may run slightly faster than the client's.
_CLOCK_TOLERANCE = 1.01


class StallReason(Enum):
    """Evidence that a session will get no response. The value is used in the error message."""

    HOST_UNRESPONSIVE = "its host does not respond"
    BACKEND_MISSING = "its backend is gone"
    BACKEND_WAITING = "its backend is waiting for the client"
    NO_POOLED_BACKEND = "no backend behind the pooler is running its statement"


class Observation(NamedTuple):
    """The result of one probe for one session. Without a `reason`, the session may be healthy.

    Attributes:
        reason: The evidence of a stall.
        progress: A value that changes when the backend makes progress.
        obstacle: Why the probe could not decide.
    """

    reason: StallReason | None = None
    progress: object = None
    obstacle: str | None = None


class BackendProbe:
    """Reads `pg_stat_activity`, and the progress of COPY if the login role may read it."""

    def __init__(self) -> None:
        self._is_progress_denied = False

    async def observe_backends(
        self, probe_session: Session, sessions: Collection[Session], min_work_age: float
    ) -> dict[Session, Observation]:
        """Return an observation for each of `sessions`, which have the peer of `probe_session`.

        Args:
            probe_session: The session that runs the queries.
            sessions: The sessions that are awaiting a response.
            min_work_age: Behind a pooler, the seconds for which a backend must have been working
                to count as a possible backend of one of `sessions`.
        """
        observations = {}
        if pids := [session.backend.pid for session in sessions if session.backend is not None]:
            rows = await self._fetch_backends(probe_session, pids)
            rows_by_pid = {row["pid"]: row for row in rows}
            for session in sessions:
                if session.backend is not None:
                    row = rows_by_pid.get(session.backend.pid)
                    observations[session] = _observe_backend(session, probe_session, row)
        if pooled_sessions := [session for session in sessions if session.backend is None]:
            rows = await probe_session.query_activity(
                probe_session.driver.fetch, _POOLED_BACKENDS_SQL
            )
            for session in pooled_sessions:
                observations[session] = _observe_pooled_backends(
                    session, probe_session, rows, min_work_age
                )
        if any(item.reason for item in observations.values()) and await _is_load_balancer(
            probe_session
        ):
            obstacle = "Pgpool-II may be running its statement on another server"
            return dict.fromkeys(sessions, Observation(obstacle=obstacle))
        return observations

    async def _fetch_backends(self, session: Session, pids: list[int]) -> list[asyncpg.Record]:
        fetch = session.driver.fetch
        if not self._is_progress_denied:
            try:
                return await session.query_activity(fetch, _BACKEND_WITH_PROGRESS_SQL, pids)
            except asyncpg.InsufficientPrivilegeError:
                self._is_progress_denied = True
        return await session.query_activity(fetch, _BACKEND_WITHOUT_PROGRESS_SQL, pids)


async def _is_load_balancer(session: Session) -> bool:
    """Return True if `session` is connected to a Pgpool-II that has several servers."""
    try:
        # Pgpool-II responds to this only in a simple query, with one row for each server.
        return await session.driver.execute("SHOW pool_nodes") != "SELECT 1"
    except asyncpg.UndefinedObjectError:
        return False


def _observe_backend(
    session: Session, probe_session: Session, row: asyncpg.Record | None
) -> Observation:
    assert session.backend is not None
    if row is None or row["backend_start"] not in (None, session.backend.started_at):
        # A load balancer may have routed the probe session to another standby.
        expected, actual = session.server, probe_session.server
        if expected.location == actual.location or not (expected.is_standby or actual.is_standby):
            return Observation(StallReason.BACKEND_MISSING)
        return Observation(obstacle="the probe reached another server")
    if row["state_change"] is None:
        return Observation(obstacle="pg_stat_activity does not show the state of its backend")
    if row["is_waiting"]:
        progress = (row["state_change"], row["bytes_processed"])
        return Observation(StallReason.BACKEND_WAITING, progress)
    return Observation()


def _observe_pooled_backends(
    session: Session,
    probe_session: Session,
    rows: list[asyncpg.Record],
    min_work_age: float,
) -> Observation:
    """A pooler's queue is first in, first out, so the statement of `session` has left it."""
    if not session.server.is_same(probe_session.server):
        return Observation(obstacle="the pooler routed the probe to another server")
    if probe_session.server.is_standby:
        return Observation(obstacle="the pooler may be running its statement on another standby")
    if any(row["statement_age"] is None for row in rows):
        return Observation(obstacle="pg_stat_activity does not show the state of each backend")
    max_age = (monotonic() - session.transport.command_sent_at) * _CLOCK_TOLERANCE
    if any(row["work_age"] >= min_work_age and row["statement_age"] <= max_age for row in rows):
        return Observation()
    return Observation(StallReason.NO_POOLED_BACKEND)
