"""The identity of a session's server and backend, and the SQL that reads it."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import NamedTuple

import asyncpg

# pg_stat_activity as the login role sees it. Under another role, its own backends are hidden.
ACTIVITY = """pg_stat_get_activity(CASE WHEN set_config('session_authorization', NULL, true)
    || set_config('role', 'none', true) IS NULL THEN 0 END)"""
ACTIVITY_AS_CURRENT_ROLE = "pg_stat_get_activity(NULL)"

# A read-only mode that the client itself requested does not count.
_REQUIRED_COLUMNS = """pg_backend_pid() AS pid, pg_postmaster_start_time() AS started_at,
    pg_is_in_recovery() AS is_standby, inet_client_port() AS client_port,
    concat(inet_server_addr(), ' ', current_setting('port')) AS location,
    pg_is_in_recovery() OR CASE
        WHEN current_setting('default_transaction_read_only') = 'off' THEN false
        ELSE (SELECT source NOT IN ('client', 'session') FROM pg_show_all_settings()
              WHERE name = 'default_transaction_read_only') END AS read_only"""
BACKEND_START_COLUMN = "(SELECT backend_start FROM pg_stat_get_activity(pg_backend_pid()))"
_WAL_COLUMNS = """(pg_control_system()).system_identifier AS system_identifier,
    CASE WHEN NOT pg_is_in_recovery()
         THEN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8
    END AS timeline,
    pg_last_wal_replay_lsn() AS replay_lsn"""

# From the most to the least informative: Aurora has no WAL functions, and any function can be
# revoked. None of them calls set_config, at which RDS Proxy pins a session to its backend.
IDENTITY_QUERIES = tuple(
    f"SELECT {', '.join((_REQUIRED_COLUMNS, *optional_columns))}"
    for optional_columns in (
        (BACKEND_START_COLUMN, _WAL_COLUMNS),
        (BACKEND_START_COLUMN,),
        (_WAL_COLUMNS,),
        (),
    )
)


class BackendIdentity(NamedTuple):
    """One backend process. The start time is needed because a pid is soon reused."""

    pid: int
    started_at: datetime


@dataclass(frozen=True)
class ServerIdentity:
    """One server instance, from its start to its shutdown.

    Attributes:
        started_at: The start time of the postmaster.
        is_standby: True during recovery.
        location: The IP address and port, as the server sees them.
        system_identifier: Shared by physical copies. None if it is unavailable.
        timeline: None on a standby, or if it is unavailable.
        replay_lsn: The last WAL position replayed. Unlike `started_at`, crash recovery changes it.
    """

    started_at: datetime
    is_standby: bool
    location: str
    system_identifier: int | None = None
    timeline: int | None = None
    replay_lsn: int | None = None

    @classmethod
    def from_row(cls, row: asyncpg.Record) -> ServerIdentity:
        """Return the identity in a row of one of `IDENTITY_QUERIES`."""
        return cls(*(row.get(field.name) for field in fields(cls)))  # type: ignore[arg-type]

    def is_same(self, other: ServerIdentity) -> bool:
        """Return True if `other` is the same instance, even if it was promoted in between."""
        return (self.system_identifier, self.started_at) == (
            other.system_identifier,
            other.started_at,
        )

    def supersedes(self, other: ServerIdentity) -> bool:
        """Return True if this server is a primary that took over from `other`."""
        if self.timeline is None or other.timeline is None:
            return False
        return self.system_identifier == other.system_identifier and self.timeline > other.timeline
