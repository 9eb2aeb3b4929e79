"""Collect the evidence about a COMMIT: a marker before it, and status queries after a loss."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

import asyncpg

from .._connect.stale_backends import NO_LOAD_BALANCE, terminate_backend
from .._session.identity import ACTIVITY, BackendIdentity
from .._session.session import Session
from .commit_proof import (
    CommitEvidence,
    CommitStatus,
    ServerInstance,
    TokenStatus,
    TransactionRecord,
    decide_commit_status,
)

__all__ = ["CommitMarker", "CommitStatus", "CommitVerifier", "XidVerifier"]

_REQUIRED_SERVER_COLUMNS = """pg_postmaster_start_time() AS started_at,
    concat(inet_server_addr(), ' ', current_setting('port')) AS location,
    pg_is_in_recovery() AS is_standby"""
# Hosted servers withhold some of these. Aurora has no WAL positions.
_OPTIONAL_SERVER_COLUMNS = (
    "(pg_control_system()).system_identifier",
    "(pg_stat_get_archiver()).stats_reset AS stats_reset_at",
    "pg_walfile_name(CASE WHEN NOT pg_is_in_recovery() THEN pg_lsn '0/1' END) AS wal_file_name",
    """coalesce(pg_last_wal_replay_lsn(), '0/0') AS replay_lsn,
    CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_insert_lsn() END AS lsn""",
)
# Each logical apply worker has a replication origin. A switchover may have dropped it, which the
# catalog's size and statistics still show.
_SUBSCRIPTION_TRACES_COLUMN = """ARRAY(
    SELECT roname FROM pg_replication_origin
    UNION ALL SELECT concat(name, amount) FROM CAST('pg_replication_origin' AS regclass) AS id,
        LATERAL (VALUES ('bytes ', pg_relation_size(id)),
            ('changes ', pg_stat_get_tuples_inserted(id) + pg_stat_get_tuples_deleted(id))
        ) AS counters (name, amount) WHERE amount > 0
    ) AS subscription_traces"""

# pg_current_xact_id() assigns an ID, so a transaction that only sends NOTIFY has one too.
_SHORT_MARKER_SQL = "SELECT pg_current_xact_id(), pg_current_wal_insert_lsn()"
_TRANSACTION_COLUMNS = """CASE WHEN NOT pg_is_in_recovery() THEN
        current_setting('transaction_read_only')::bool AND pg_current_xact_id_if_assigned() IS NULL
    END AS has_no_writes,
    CASE WHEN NOT pg_is_in_recovery() THEN pg_current_xact_id() END AS xid,
    pg_backend_pid() AS backend_pid"""

# The backend is looked up first: once it has released the ID, the status is final.
# pg_xact_status raises for an ID that has not been assigned yet.
_STATUS_SQL = f"""{NO_LOAD_BALANCE}
    SELECT to_json(server)::text, backend_start,
        current_setting('synchronous_standby_names') <> '',
        CASE WHEN pg_is_in_recovery() THEN NULL
             WHEN pid IS NOT NULL THEN 'running'
             WHEN $1::xid8 >= pg_current_xact_id() THEN 'aborted'
             ELSE pg_xact_status($1) END
    FROM (SELECT {{server_columns}}) AS server
    LEFT JOIN {ACTIVITY} ON pid = $2 AND backend_xid = xid($1::xid8) AND started_at = $3"""
# The commit of this statement waits for the synchronous standby, and so for all earlier WAL.
_WAIT_FOR_STANDBY_SQL = f"""{NO_LOAD_BALANCE}
    SELECT pg_postmaster_start_time(), pg_logical_emit_message(true, 'asyncpg_resilient', '')"""


class CommitMarker:
    """A statement to run inside a transaction, and the result that identifies the transaction.

    Attributes:
        sql: One statement without parameters, which returns one row. COMMIT may be sent only
            after `record` has received that row.
        can_precede_statements: True if `sql` may follow any statement that has taken the
            transaction's snapshot, outside a savepoint. Otherwise it must be the last statement.
        transaction: The recorded result. None before `record`, and on a standby.
        token: The transaction's row in the commit log, if it has one.
        has_nothing_to_commit: True if the transaction ran on a standby.
    """

    def __init__(
        self, sql: str, server: ServerInstance, backend_pid: int | None, *, is_server_known: bool
    ) -> None:
        self.sql = sql
        self.can_precede_statements = backend_pid is not None and not server.is_standby
        self.transaction: TransactionRecord | None = None
        self.token: Mapping[str, str] | None = None
        self.has_nothing_to_commit = False
        self._server = server
        self._backend_pid = backend_pid
        self._is_server_known = is_server_known

    def record(self, row: Sequence[str | None]) -> None:
        """Store the result row of `sql`, given in text format."""
        if self.sql is _SHORT_MARKER_SQL:
            xid, lsn = row
            assert xid is not None and self._backend_pid is not None
            self.transaction = TransactionRecord(
                self._server, int(xid), self._backend_pid, _parse_lsn(lsn)
            )
            return
        assert row[0] is not None
        columns = json.loads(row[0])
        if columns["xid"] is None:
            self.has_nothing_to_commit = True
            return
        server = self._server if self._is_server_known else _parse_server(columns)
        if server.started_at == self._server.started_at:
            server = replace(server, subscription_traces=self._server.subscription_traces)
        self.token = columns.get("token")
        self.transaction = TransactionRecord(
            server,
            xid=int(columns["xid"]),
            backend_pid=columns["backend_pid"],
            lsn=_parse_lsn(columns.get("lsn")),
            has_no_writes=columns["has_no_writes"],
        )


class CommitVerifier(Protocol):
    """Determines whether a COMMIT whose response was lost has taken effect."""

    maintenance_interval: float | None  # seconds between calls of `run_maintenance`

    async def prepare_session(self, session: Session) -> None:
        """Check what a new session's server provides. Call it after `init`."""

    def create_marker(self, session: Session, is_read_only: bool) -> CommitMarker | None:
        """Return the marker for one transaction, or None if its COMMIT cannot be verified."""

    async def query_status(self, session: Session, marker: CommitMarker) -> CommitStatus:
        """Query the status of the marker's transaction, and terminate its backend if it runs.

        Raises:
            OutcomeUnknownError: No proof exists.
        """

    async def run_maintenance(self, session: Session) -> None:
        """Remove evidence that is no longer needed."""


class XidVerifier:
    """Verifies a COMMIT by transaction ID and WAL position. It needs no table."""

    maintenance_interval: float | None = None

    def __init__(self) -> None:
        self._server: ServerInstance | None = None  # of the latest new session
        self._marker_columns = self._status_columns = _REQUIRED_SERVER_COLUMNS

    async def prepare_session(self, session: Session) -> None:
        known, actual = self._server, session.server
        if known and (known.started_at, known.is_standby) == (actual.started_at, actual.is_standby):
            is_read_by_marker = session.backend is None or actual.timeline is None
            if is_read_by_marker or self._is_server_known(session):
                return
        columns = [*_OPTIONAL_SERVER_COLUMNS, _SUBSCRIPTION_TRACES_COLUMN]
        server = await _try_fetch_server(session, columns)
        if server is None:
            columns = [column for column in columns if await _try_fetch_server(session, [column])]
            server = await _fetch_server(session, columns)
        marker_columns = [column for column in columns if column in _OPTIONAL_SERVER_COLUMNS]
        self._server = server
        self._status_columns = ", ".join([_REQUIRED_SERVER_COLUMNS, *columns])
        self._marker_columns = ", ".join([_REQUIRED_SERVER_COLUMNS, *marker_columns])

    def create_marker(self, session: Session, is_read_only: bool) -> CommitMarker | None:
        if self._server is None:
            return None
        is_server_known = self._is_server_known(session)
        token_columns = self._get_token_columns()
        if is_server_known and not is_read_only and not token_columns:
            sql = _SHORT_MARKER_SQL
        else:
            # Behind a pooler, or through a promotion, the server changes during a session.
            lsn_column = "pg_current_wal_insert_lsn() AS lsn"
            server_columns = lsn_column if is_server_known else self._marker_columns
            sql = _build_json_query([_TRANSACTION_COLUMNS, server_columns, *token_columns])
        is_direct_primary = session.backend is not None and not session.server.is_standby
        backend_pid = session.backend.pid if session.backend and is_direct_primary else None
        return CommitMarker(sql, self._server, backend_pid, is_server_known=is_server_known)

    async def query_status(self, session: Session, marker: CommitMarker) -> CommitStatus:
        if marker.has_nothing_to_commit:
            return CommitStatus.COMMITTED
        transaction = marker.transaction
        assert transaction is not None, "COMMIT was sent before the marker's result was recorded"
        # One statement, so that a pooler cannot mix the responses of two servers.
        (
            (server_json, backend_started_at, has_synchronous_standby, xid_status),
        ) = await session.query_activity(
            session.driver.fetch,
            _STATUS_SQL.format(server_columns=self._status_columns),
            transaction.xid,
            transaction.backend_pid,
            transaction.server.started_at,
        )
        server = _parse_server(json.loads(server_json))
        token_status = TokenStatus.NOT_LOGGED
        if backend_started_at is not None:
            backend = BackendIdentity(transaction.backend_pid, backend_started_at)
            await terminate_backend(session, backend)
        elif marker.token is not None and not server.is_standby:
            token_status, started_at = await self._find_token(session, marker.token)
            if started_at != server.started_at:
                return CommitStatus.PENDING
        status = decide_commit_status(transaction, CommitEvidence(server, xid_status, token_status))
        needs_standby = has_synchronous_standby and not transaction.has_no_writes
        if status is CommitStatus.COMMITTED and needs_standby:
            ((started_at, _),) = await session.driver.fetch(_WAIT_FOR_STANDBY_SQL)
            if started_at != server.started_at:
                return CommitStatus.PENDING
        return status

    async def run_maintenance(self, session: Session) -> None:
        """Do nothing: the server prunes transaction statuses itself."""

    def _get_token_columns(self) -> Sequence[str]:
        """Return the marker's columns that insert a token."""
        return ()

    async def _find_token(
        self, session: Session, token: Mapping[str, str]
    ) -> tuple[TokenStatus, datetime]:
        """Return the status of `token`, and the start time of the server that responded."""
        raise NotImplementedError

    def _is_server_known(self, session: Session) -> bool:
        """Return True if `session` is on the primary in `self._server`, for its whole life."""
        known, actual = self._server, session.server
        return (
            known is not None
            and session.backend is not None
            and actual.timeline is not None  # a primary that reports its WAL positions
            and not known.is_standby
            and (known.started_at, known.replay_lsn) == (actual.started_at, actual.replay_lsn or 0)
        )


def _build_json_query(columns: Sequence[str]) -> str:
    """Return a query for one JSON value, whose text is independent of `DateStyle`."""
    return f"{NO_LOAD_BALANCE} SELECT to_json(r)::text FROM (SELECT {', '.join(columns)}) AS r"


async def _fetch_server(session: Session, columns: Sequence[str]) -> ServerInstance:
    rows = await session.driver.fetch(_build_json_query([_REQUIRED_SERVER_COLUMNS, *columns]))
    return _parse_server(json.loads(rows[0][0]))


async def _try_fetch_server(session: Session, columns: Sequence[str]) -> ServerInstance | None:
    """Return None if the server rejects one of `columns`."""
    try:
        return await _fetch_server(session, columns)
    except asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError:
        raise
    except asyncpg.PostgresError:
        return None


def _parse_server(columns: Mapping[str, Any]) -> ServerInstance:
    wal_file_name, stats_reset_at = columns.get("wal_file_name"), columns.get("stats_reset_at")
    traces = columns.get("subscription_traces")
    return ServerInstance(
        started_at=datetime.fromisoformat(columns["started_at"]),
        location=columns["location"],
        is_standby=columns["is_standby"],
        system_identifier=columns.get("system_identifier"),
        timeline=wal_file_name and int(wal_file_name[:8], 16),
        replay_lsn=_parse_lsn(columns.get("replay_lsn")),
        stats_reset_at=stats_reset_at and datetime.fromisoformat(stats_reset_at),
        subscription_traces=None if traces is None else frozenset(traces),
    )


def _parse_lsn(text: str | None) -> int | None:
    if text is None:
        return None
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16)
