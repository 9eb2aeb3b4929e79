"""Terminate or wait for the backends of lost sessions, which keep their locks and statement."""

import asyncio
import contextlib
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import asyncpg

from .._common.retry import poll_until
from .._session.identity import ACTIVITY, BackendIdentity
from .._session.session import Session
from .._sql.lexer import analyze_statement
from .connector import Connector

BACKEND_EXIT_TIMEOUT = 1.0  # how long callers wait for a terminated backend to release its locks
POOLER_DISPATCH_DELAY = 0.1  # from a pooler's write to the backend's report of the statement
MAX_COMPARED_QUERY_LENGTH = 4096
# At the start of a statement, this keeps Pgpool-II from sending it to a standby.
NO_LOAD_BALANCE = "/*NO LOAD BALANCE*/"

# Terminating a backend that waits for a synchronous standby would commit without the standby.
IS_TERMINABLE = "wait_event IS DISTINCT FROM 'SyncRep'"
# A backend whose start time is hidden belongs to another login, possibly this client's previous.
_FIND_BACKENDS_SQL = f"""{NO_LOAD_BALANCE}
    SELECT pid, started, backend_start IS NOT NULL AND {IS_TERMINABLE}
    FROM {ACTIVITY}
    JOIN unnest($1::oid[]::int4[], $2::text[]::timestamptz[]) AS lost (pid, started) USING (pid)
    WHERE coalesce(backend_start = started, true)"""
_HAS_SUBSCRIPTION_SQL = "SELECT EXISTS (SELECT FROM pg_subscription WHERE subenabled)"
# pg_stat_activity truncates the text, and a text in $1 may be only the start of the command.
# Each Bind and Execute message advances query_start, and each COMMIT in a script xact_start.
# Work that started after $2 is ignored, unless $2 is NULL or its pid is in $4.
_FIND_POOLED_STATEMENT_SQL = f"""{NO_LOAD_BALANCE}
    SELECT statement_timestamp(), pg_is_in_recovery(), ARRAY (
        SELECT pid::oid FROM {ACTIVITY}
        WHERE pid <> pg_backend_pid()
          AND datid = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND CASE
              WHEN state = 'disabled' THEN pid IN (SELECT pid FROM pg_locks)
              WHEN $3 AND (starts_with(state, 'idle in') OR wait_event = 'ClientRead')
                  THEN state <> 'idle' AND (state_change > $2) IS NOT TRUE
              WHEN state = 'active' THEN query <> ''
                  AND ((least(xact_start, query_start) > $2) IS NOT TRUE OR pid::oid = ANY ($4))
                  AND EXISTS (SELECT FROM unnest($1::text[]) AS lost (text)
                              WHERE starts_with(text, query) OR starts_with(query, text))
          END)"""


class SentStatement(NamedTuple):
    """What can identify the backend of a statement behind a pooler.

    Attributes:
        query: The text of the statement, or its first words.
        described_query: The text that the backend shows until it reads the statement, or None.
        was_in_transaction: True if the statement was sent in an open transaction.
    """

    query: str
    described_query: str | None
    was_in_transaction: bool

    @classmethod
    def from_session(cls, session: Session, query: str) -> SentStatement:
        """Describe `query`, the last statement that `session` has sent."""
        sql = session.transport.described_sql
        described_query = None if sql is None else sql.decode(errors="replace")
        return cls(query, described_query, session.driver.is_in_transaction())

    @property
    def has_assigned_backend(self) -> bool:
        """False if the statement can be delayed in the network without a trace on the server.

        A pooler assigns a backend when a request arrives, and keeps it up to a ReadyForQuery
        outside a transaction.
        """
        return self.was_in_transaction or self.described_query is not None


class StaleBackendTerminator:
    """The backends of lost sessions that have not been terminated yet. False if there are none."""

    def __init__(self) -> None:
        self._backends: set[BackendIdentity] = set()
        self._last_lost_session: Session | None = None

    def __bool__(self) -> bool:
        return bool(self._backends)

    def add(self, lost_session: Session) -> None:
        """Record the backend of `lost_session`. Behind a pooler it is unknown, and is skipped."""
        if lost_session.backend is not None:
            self._backends.add(lost_session.backend)
            self._last_lost_session = lost_session

    def adopt_backends(self, other: StaleBackendTerminator) -> None:
        """Also terminate the backends that `other` has not."""
        self._backends |= other._backends
        self._last_lost_session = self._last_lost_session or other._last_lost_session

    async def terminate_backends(
        self, session: Session, timeout: float = BACKEND_EXIT_TIMEOUT
    ) -> None:
        """Terminate the backends through `session`, and wait up to `timeout` for them to exit."""
        backends = set(self._backends)

        async def have_exited() -> bool:
            return not any(await _find_and_terminate(session, backends))

        # Without the privilege, the backends exit when the server notices the closed sockets.
        with contextlib.suppress(asyncpg.InsufficientPrivilegeError):
            await poll_until(have_exited, timeout)
        self._backends -= backends

    async def terminate_at_close(self, connector: Connector, timeout: float) -> None:
        """Terminate the backends through a temporary session. Errors and `timeout` are ignored."""
        if not self._backends or self._last_lost_session is None:
            return
        with contextlib.suppress(Exception):
            async with asyncio.timeout(timeout):
                session = await connector.open_auxiliary_session(self._last_lost_session)
                try:
                    await self.terminate_backends(session)
                    await session.close(timeout)
                finally:
                    session.abort()


async def terminate_backend(session: Session, backend: BackendIdentity) -> bool:
    """Signal `backend`, unless it waits for a synchronous standby. Return False if not permitted.

    The pid is a literal in a simple query: in any other form Pgpool-II takes the backend's exit
    for a server shutdown, and starts a failover.
    """
    pid, started_at = backend
    try:
        await session.query_activity(
            session.driver.execute,
            f"SELECT pg_terminate_backend({pid:d}) FROM {ACTIVITY} WHERE pid = {pid:d} "
            f"AND backend_start = '{started_at.isoformat()}' AND {IS_TERMINABLE}",
        )
    except asyncpg.InsufficientPrivilegeError:
        return False
    return True


async def wait_for_statement_end(
    session: Session, lost_session: Session, statement: SentStatement, timeout: float | None
) -> bool:
    """Wait until the statement that `lost_session` sent can no longer commit.

    Args:
        session: A session outside a transaction, acquired after the loss.
        lost_session: The session that sent the statement.
        statement: The statement.
        timeout: Seconds to wait. None waits without limit.

    Returns:
        False if `timeout` expires, or if the server of `session` cannot show the statement's end.
    """
    backend, server, lost_server = lost_session.backend, session.server, lost_session.server
    if backend is None:
        has_ended = await _wait_for_pooled_statement_end(session, statement, timeout)
        if not (has_ended and statement.has_assigned_backend):
            return False
    elif server.started_at == lost_server.started_at:

        async def has_exited() -> bool:
            return not await _find_and_terminate(session, [backend])

        return await poll_until(has_exited, timeout)
    if lost_server.is_standby or server.is_standby:
        return lost_server.is_standby  # a standby commits nothing, and may receive a commit late
    if server.location == lost_server.location:
        return True  # a restart has ended every backend
    # A commit on the former primary reaches this server only if it still replicates from there.
    ((has_subscription,),) = await session.driver.fetch(_HAS_SUBSCRIPTION_SQL)
    return not has_subscription


async def _find_and_terminate(
    session: Session, backends: Collection[BackendIdentity]
) -> list[bool]:
    """Return one item for each of `backends` that still exists: True if it was signaled."""
    rows = await session.query_activity(
        session.driver.fetch,
        _FIND_BACKENDS_SQL,
        [pid for pid, _ in backends],
        [started_at.isoformat() for _, started_at in backends],
    )
    return [
        is_terminable and await terminate_backend(session, BackendIdentity(pid, started_at))
        for pid, started_at, is_terminable in rows
    ]


async def _wait_for_pooled_statement_end(
    session: Session, statement: SentStatement, timeout: float | None
) -> bool:
    """Wait for each backend that may be running the statement. None is known to be ours.

    The statement may still be in the pooler's queue. That queue is first in, first out, so the
    statement has been dispatched when a later query gets a response. Until it reads the statement,
    the backend of an open transaction shows the previous one.
    """
    prefix = statement.query[:MAX_COMPARED_QUERY_LENGTH]
    # When the pool's reset shares the statement's Sync, the last two commands commit it.
    texts = [prefix, f"COPY ({prefix}", "START TRANSACTION", "END"]
    if statement.described_query:
        texts.append(statement.described_query[:MAX_COMPARED_QUERY_LENGTH])
    is_atomic = analyze_statement(statement.query).is_atomic

    async def find_backends(started_before: datetime | None, pids: list[int]) -> asyncpg.Record:
        (row,) = await session.driver.fetch(
            _FIND_POOLED_STATEMENT_SQL, texts, started_before, statement.was_in_transaction, pids
        )
        return row

    _, is_standby, _ = await find_backends(None, [])
    if is_standby:
        return False
    await asyncio.sleep(POOLER_DISPATCH_DELAY)
    dispatched_at, _, pids = await find_backends(None, [])

    async def has_ended() -> bool:
        nonlocal pids
        # After a COMMIT inside the statement, no timestamp distinguishes it from a later one.
        _, is_standby, pids = await find_backends(dispatched_at, [] if is_atomic else pids)
        return not is_standby and not pids

    return await poll_until(has_ended, timeout)
