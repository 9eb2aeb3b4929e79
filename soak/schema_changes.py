"""DDL under load. No caller may see an error from a stale prepared statement."""

import asyncpg

from .caller import Caller
from .component import Component
from .operations import ASYNCPG_ERRORS

# `lock_timeout` keeps callers from queueing behind DDL that waits for a frozen transaction.
SCHEMA = """
    CREATE TYPE color AS ENUM ('red');
    CREATE VIEW changing_view AS SELECT 1;
    CREATE FUNCTION replace_view(select_list text) RETURNS void LANGUAGE plpgsql
        SET lock_timeout = '50ms' AS $$ BEGIN
            DROP VIEW changing_view;
            EXECUTE 'CREATE VIEW changing_view AS SELECT ' || select_list;
        END $$"""
SELECT_LISTS = ("1", "1::int8", "'text'", "'red'::color", "ARRAY['red'::color]", "1 AS a, 2 AS b")
READ_VIEW = "SELECT $1::int8, * FROM changing_view"
WRITE_AND_READ_VIEW = """WITH new AS (INSERT INTO entries VALUES ($1) RETURNING call_id)
    SELECT * FROM new, changing_view"""


async def replace_view(caller: Caller) -> None:
    with caller.record_call("DDL", not_applied_errors=(asyncpg.LockNotAvailableError,)):
        await caller.db.execute("SELECT replace_view($1)", caller.rng.choice(SELECT_LISTS))


async def deallocate_statements(caller: Caller) -> None:
    """On a connection, DISCARD ALL would also remove the settings that `init` made."""
    command = caller.rng.choice(("DEALLOCATE ALL", "DISCARD ALL")[: 1 + caller.is_pool])
    with caller.record_call(command, indeterminate_errors=ASYNCPG_ERRORS):
        async with caller.db.acquire() as conn:
            await conn.execute(command)


async def read_changing_view(caller: Caller) -> None:
    with caller.record_read("read of a changing view") as call:
        caller.check_result(call, await caller.db.fetchval(READ_VIEW, call.id), call.id)


async def write_with_changing_result(caller: Caller) -> None:
    with caller.record_call("write with a changing result", row_count=1) as call:
        caller.check_result(call, await caller.db.fetchval(WRITE_AND_READ_VIEW, call.id), call.id)


async def run_transaction_with_changing_result(caller: Caller) -> None:
    with caller.record_transaction("run_transaction with a changing result", row_count=1) as call:
        value = await caller.db.run_transaction(
            lambda conn: conn.fetchval(WRITE_AND_READ_VIEW, call.id)
        )
        caller.check_result(call, value, call.id)


class SchemaChanges(Component):
    """A view whose columns change while statements that use it are cached."""

    weights = frozendict(
        {
            replace_view: 1,
            deallocate_statements: 0.3,
            read_changing_view: 2,
            write_with_changing_result: 1,
            run_transaction_with_changing_result: 1,
        }
    )

    async def install(self, admin: asyncpg.Connection) -> None:
        await admin.execute(SCHEMA)
