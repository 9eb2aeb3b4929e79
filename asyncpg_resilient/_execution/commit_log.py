"""The commit log: a token row in each transaction, which is present exactly if it committed."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib.resources import files
from typing import override

import asyncpg

from .._connect.stale_backends import NO_LOAD_BALANCE
from .._session.session import Session
from .commit_proof import TokenStatus
from .commit_status import XidVerifier

COMMIT_LOG_SCHEMA = files(__package__).joinpath("commit_log.sql").read_text(encoding="utf-8")
"""The SQL that creates the tables of `commit_log=True`, for migration tools. It is idempotent."""

FORMAT_VERSION = 1
PRUNE_INTERVAL = 30.0
PRUNE_BATCH_SIZE = 10_000

# These override the session's defaults for the statements that follow in the same simple query.
# It is lowercase so that a test's `cut_at(containing="COMMIT")` does not match it.
_WRITE_PREFIX = "set transaction isolation level read committed, read write;"
_ROLE_SQL = "SELECT quote_ident(current_user), quote_ident(current_database())"
_CHECK_SQL = f"""{NO_LOAD_BALANCE}
    SELECT version, has_table_privilege('resilient.commit_log', 'SELECT')
        AND has_table_privilege('resilient.commit_log', 'DELETE')
        AND has_table_privilege('resilient.commit_log_state', 'UPDATE')
        AND has_function_privilege('resilient.log_commit()', 'EXECUTE')
    FROM resilient.commit_log_state"""
# One snapshot shows both tables, and a token is deleted only below a committed horizon.
_FIND_TOKEN_SQL = f"""{NO_LOAD_BALANCE}
    SELECT pg_postmaster_start_time(),
        EXISTS (SELECT FROM resilient.commit_log
                WHERE logged_at = $1::text::timestamptz AND token = $2::text::uuid),
        EXISTS (SELECT FROM resilient.commit_log_state WHERE horizon <= $1::text::timestamptz)"""
# The horizon moves in two steps, `retention` apart, so that retention counts from the end of a
# transaction, however long that ran.
_PRUNE_SQL = f"""{_WRITE_PREFIX} SET LOCAL synchronous_commit = off;
    UPDATE resilient.commit_log_state
    SET horizon = greatest(horizon, next_horizon), advanced_at = now(), next_horizon = least(
        now(), (SELECT min(xact_start) FROM pg_stat_activity JOIN pg_locks USING (pid)
                WHERE relation = 'resilient.commit_log'::regclass))
    WHERE (SELECT now() NOT BETWEEN advanced_at AND advanced_at + retention
           FROM resilient.commit_log_state FOR UPDATE SKIP LOCKED);
    DELETE FROM resilient.commit_log WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM resilient.commit_log
        WHERE logged_at < (SELECT horizon FROM resilient.commit_log_state FOR UPDATE SKIP LOCKED)
        ORDER BY logged_at LIMIT {PRUNE_BATCH_SIZE}))"""


class CommitLog(XidVerifier):
    """Verifies a COMMIT by its token. A read-only transaction, which has none, uses its ID."""

    maintenance_interval: float | None = PRUNE_INTERVAL

    def __init__(self) -> None:
        super().__init__()
        self._is_installed = False

    @override
    async def prepare_session(self, session: Session) -> None:
        """Create the tables if they are missing, and check their version and privileges.

        Raises:
            asyncpg.InsufficientPrivilegeError: The message names the missing grant.
            asyncpg.FeatureNotSupportedError: A later release created the tables.
        """
        await super().prepare_session(session)
        try:
            await _check_schema(session)
        except asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError:
            if session.read_only:
                return
            await _install_schema(session)
            await _check_schema(session)
        self._is_installed = True

    @override
    async def run_maintenance(self, session: Session) -> None:
        """Delete the tokens that are older than the retention period, in batches."""
        if self._is_installed and not session.read_only:
            while await session.driver.execute(_PRUNE_SQL) == f"DELETE {PRUNE_BATCH_SIZE}":
                pass

    @override
    def _get_token_columns(self) -> Sequence[str]:
        return ["resilient.log_commit() AS token"] if self._is_installed else []

    @override
    async def _find_token(
        self, session: Session, token: Mapping[str, str]
    ) -> tuple[TokenStatus, datetime]:
        ((started_at, is_present, is_log_complete),) = await session.driver.fetch(
            _FIND_TOKEN_SQL, token["logged_at"], token["token"]
        )
        if is_present:
            return TokenStatus.PRESENT, started_at
        return TokenStatus.ABSENT if is_log_complete else TokenStatus.EXPIRED, started_at


async def _install_schema(session: Session) -> None:
    try:
        await session.driver.execute(_WRITE_PREFIX + COMMIT_LOG_SCHEMA)
    except asyncpg.InsufficientPrivilegeError as error:
        ((role, database),) = await session.driver.fetch(_ROLE_SQL)
        is_schema_denied = "schema" in str(error)
        target = "SCHEMA resilient" if is_schema_denied else f"DATABASE {database}"
        raise asyncpg.InsufficientPrivilegeError(
            f"commit_log=True cannot create the table resilient.commit_log ({error}). Run "
            f"GRANT CREATE ON {target} TO {role}; or run asyncpg_resilient.COMMIT_LOG_SCHEMA as "
            f"another role, and then {_format_grants(role)}"
        ) from error


async def _check_schema(session: Session) -> None:
    try:
        ((version, has_privileges),) = await session.driver.fetch(_CHECK_SQL)
    except asyncpg.InsufficientPrivilegeError:
        version, has_privileges = FORMAT_VERSION, False
    if version != FORMAT_VERSION:
        raise asyncpg.FeatureNotSupportedError(
            f"resilient.commit_log has format version {version}, but this release supports only "
            f"version {FORMAT_VERSION}: upgrade asyncpg-resilient"
        )
    if not has_privileges:
        ((role, _),) = await session.driver.fetch(_ROLE_SQL)
        raise asyncpg.InsufficientPrivilegeError(
            f"commit_log=True needs privileges that role {role} lacks. Run {_format_grants(role)}"
        )


def _format_grants(role: str) -> str:
    return (
        f"GRANT USAGE ON SCHEMA resilient TO {role}; "
        f"GRANT SELECT, DELETE ON resilient.commit_log TO {role}; "
        f"GRANT SELECT, UPDATE ON resilient.commit_log_state TO {role}; "
        f"GRANT EXECUTE ON FUNCTION resilient.log_commit() TO {role};"
    )
