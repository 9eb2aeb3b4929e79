"""A call that outlives the block of its connection affects no later caller."""

import asyncio
import io

import asyncpg
import pytest
from support import count_rows, create_single_session_client

from asyncpg_resilient import ResilientPool

INSERT_QUERY = "INSERT INTO ledger VALUES (1)"


@pytest.fixture(autouse=True)
def create_table(postgres):
    postgres.sql("CREATE TABLE ledger (id int)")


LATE_CALLS = {
    "execute": lambda conn: conn.execute(INSERT_QUERY),
    "copy_records_to_table": lambda conn: conn.copy_records_to_table("ledger", records=[(1,)]),
    "copy_to_table": lambda conn: conn.copy_to_table("ledger", source=io.BytesIO(b"1\n")),
    "add_listener": lambda conn: conn.add_listener("channel", print),
    "reset": lambda conn: conn.reset(),
}


@pytest.mark.parametrize("method", LATE_CALLS)
async def test_task_that_starts_after_release_raises_and_runs_nothing(
    client_class, postgres, method
):
    async with create_single_session_client(client_class, postgres.dsn) as db, asyncio.timeout(10):
        async with db.acquire() as conn:
            task = asyncio.create_task(LATE_CALLS[method](conn))
        with pytest.raises(asyncpg.InterfaceError, match="released"):
            await task
        assert await db.fetchval("SELECT 1") == 1
    assert count_rows(postgres, "ledger") == 0


async def test_prepared_statement_call_that_starts_after_release_raises(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool, asyncio.timeout(10):
        async with pool.acquire() as conn:
            statement = await conn.prepare("SELECT set_config('app.tenant', 'a', false)")
            await statement.fetch()
            task = asyncio.create_task(statement.fetch())
        with pytest.raises(asyncpg.InterfaceError, match="released"):
            await task
        assert not await pool.fetchval("SELECT current_setting('app.tenant', true)")
