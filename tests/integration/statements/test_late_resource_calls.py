"""A call on a cursor or a transaction object that starts after its block affects no later one."""

import asyncio

import asyncpg
import pytest
from support import create_single_session_client, get_sorted_values

QUERY = "INSERT INTO t VALUES (1) RETURNING n"


@pytest.fixture
def postgres(server):
    server.sql("DROP TABLE IF EXISTS t; CREATE TABLE t (n int)")
    return server


async def create_start_call(conn):
    return conn.transaction().start()


async def create_commit_call(conn):
    transaction = conn.transaction()
    await transaction.start()
    return transaction.commit()


async def create_fetch_call(conn):
    await conn.execute("BEGIN")
    return (await conn.cursor(QUERY)).fetch(1)


async def create_iterator_call(conn):
    return anext(aiter(conn.cursor(QUERY)))


async def create_prepared_iterator_call(conn):
    return anext(aiter((await conn.prepare(QUERY)).cursor()))


async def create_explain_call(conn):
    return (await conn.prepare(QUERY)).explain(analyze=True)


async def create_prepared_call(conn):
    return (await conn.prepare(QUERY)).executemany([()])


@pytest.mark.parametrize(
    "create_call",
    [
        create_start_call,
        create_commit_call,
        create_fetch_call,
        create_iterator_call,
        create_prepared_iterator_call,
        create_explain_call,
        create_prepared_call,
    ],
)
async def test_call_that_starts_in_later_transaction_raises_and_runs_nothing(
    client_class, postgres, create_call
):
    async with create_single_session_client(client_class, postgres.dsn) as db:
        async with db.acquire() as conn:
            call = await create_call(conn)
        async with db.transaction():
            await db.execute("INSERT INTO t VALUES (10)")
            with pytest.raises(asyncpg.InterfaceError, match="released"):
                await asyncio.ensure_future(call)
    assert get_sorted_values(postgres, "t") == [10]
