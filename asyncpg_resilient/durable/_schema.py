"""Installing and migrating the schema, and reporting that it is missing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.resources import files

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from .._client.base import ResilientClient
from .._common.errors import ResilientError
from .._config.options import Connection

type Database = ResilientClient | Connection | PoolConnectionProxy


def _read_sql_file(file_name: str) -> str:
    """Return a file of the `sql` directory, with its `-- include` lines expanded."""
    text = files(__package__).joinpath("sql", file_name).read_text(encoding="utf-8")
    return re.sub(r"(?m)^-- include (\S+)$", lambda match: _read_sql_file(match[1]), text)


SCHEMA = _read_sql_file("schema.sql")


class NotInstalledError(ResilientError):
    """The database has no schema for durable channels, or the schema has an earlier format."""

    __module__ = "asyncpg_resilient.durable"  # for tracebacks


async def install(db: Database, *, retention: timedelta | None = None) -> None:
    """Create the schema `resilient`, or migrate it from an earlier format.

    Any number of processes may call this concurrently, while others publish and read.

    Args:
        db: A client or an asyncpg connection.
        retention: How long handled messages are kept, in the whole database. None keeps the
            stored value, which is initially 7 days.

    Raises:
        asyncpg.FeatureNotSupportedError: A later release has installed the schema.
        asyncpg.InsufficientPrivilegeError: The role cannot create or migrate the schema.
        asyncpg.LockNotAvailableError: Another transaction blocked the migration for 60 seconds.
    """
    if retention is not None and not isinstance(retention, timedelta):
        raise TypeError(f"retention must be a timedelta, not {type(retention).__name__}")
    if retention is not None and retention <= timedelta(0):
        raise ValueError(f"retention must be greater than zero, not {retention}")

    async def run_statements(conn: Database) -> None:
        await conn.execute(SCHEMA)
        if retention is None:
            return
        # A literal is independent of the user's codecs. The comparison comes first, so that a role
        # with only SELECT privilege can pass the stored value.
        interval = (
            f"pg_catalog.make_interval(days => {retention.days}, "
            f"secs => {retention.seconds}.{retention.microseconds:06})"
        )
        status = await conn.execute(
            f"SELECT FROM resilient.settings WHERE retention OPERATOR(pg_catalog.=) {interval}"
        )
        if status == "SELECT 0":
            await conn.execute(f"UPDATE resilient.settings SET retention = {interval}")

    if isinstance(db, ResilientClient):
        await db.run_transaction(run_statements, isolation="read_committed")
    else:
        async with db.transaction(isolation=None if db.is_in_transaction() else "read_committed"):
            await run_statements(db)


@contextmanager
def translate_missing_schema() -> Iterator[None]:
    """Raise `NotInstalledError` in place of the server's error for a missing routine."""
    try:
        yield
    except (asyncpg.InvalidSchemaNameError, asyncpg.UndefinedFunctionError) as error:
        raise NotInstalledError(
            f"the schema for durable channels is missing or has an earlier format "
            f"({error.args[0]}): call durable.install(db), or run durable.SCHEMA in a migration"
        ) from error
