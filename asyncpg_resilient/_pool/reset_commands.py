"""The SQL of the pool's reset."""

from collections.abc import Sequence
from typing import NamedTuple

from .._session.session import Session
from .._sql.quoting import quote_literal
from .._sql.settings import build_set_statement

# Not BEGIN and COMMIT, which users' tests match with `cut_at`.
START_TRANSACTION, END_TRANSACTION = "START TRANSACTION", "END"
# RESET ALL leaves the role alone. DISCARD ALL would drop asyncpg's prepared statements.
_RESET_COMMANDS = (
    "RESET SESSION AUTHORIZATION",
    "RESET ROLE",
    "RESET ALL",
    "CLOSE ALL",
    "UNLISTEN *",
    "DISCARD TEMP",
    "DISCARD SEQUENCES",
)
_UNLOCK_QUERY = "SELECT pg_catalog.pg_advisory_unlock_all()"
_PREPARED_STATEMENTS = "pg_catalog.pg_prepared_statement() WHERE from_sql"


class ResetCommands(NamedTuple):
    """The statements that reset one session. No command drops only those from `PREPARE`.

    Attributes:
        unchecked: Resets everything else.
        checked: The same, but fails if a caller has left a statement from `PREPARE`.
        leftovers: The FROM and WHERE clauses of a query for such statements.
        deallocate: A PL/pgSQL block that drops them.
    """

    unchecked: Sequence[str]
    checked: Sequence[str]
    leftovers: str
    deallocate: str


def build_reset_commands(session: Session, kept_statements: Sequence[str]) -> ResetCommands:
    """Return the commands that restore `session.settings`, and keep `kept_statements`."""
    kept = "".join(f" AND name <> {_quote_as_ascii(name)}" for name in kept_statements)
    leftovers = _PREPARED_STATEMENTS + kept
    check = f"SELECT ('prepared statement to reset: ' || name)::int FROM {leftovers}"
    # Not set_config, which can be revoked, and which Pgpool-II sends only to the primary.
    encoding = session.conn.get_settings().server_encoding
    settings = [build_set_statement(*setting, encoding) for setting in session.settings.items()]
    deallocate_body = (
        f"DECLARE leftover text; BEGIN FOR leftover IN SELECT name FROM {leftovers} "
        "LOOP EXECUTE 'DEALLOCATE ' || pg_catalog.quote_ident(leftover); END LOOP; END"
    )
    return ResetCommands(
        unchecked=[*_RESET_COMMANDS, _UNLOCK_QUERY, *settings],
        checked=[*_RESET_COMMANDS, f"{_UNLOCK_QUERY}, ({check})", *settings],
        leftovers=leftovers,
        deallocate=f"DO {quote_literal(deallocate_body)}",
    )


async def fetch_prepared_statement_names(session: Session) -> list[str]:
    """Return the names of the session's SQL-level prepared statements."""
    rows = await session.driver.fetch(f"SELECT name FROM {_PREPARED_STATEMENTS}")
    return [row[0] for row in rows]


def _quote_as_ascii(text: str) -> str:
    """The server reads the reset in whichever client encoding the last caller has left."""
    if text.isascii():
        return quote_literal(text)
    return f"pg_catalog.convert_from(pg_catalog.decode('{text.encode().hex()}', 'hex'), 'UTF8')"
