"""A transaction that a statement in its block ends is never retried or reported as rolled back."""

import contextlib

import asyncpg
import pytest
from support import count_rows

from asyncpg_resilient import OutcomeUnknownError, ResilientPool
from asyncpg_resilient.testing import Postgres

INSERT = "INSERT INTO payments VALUES (1)"
RAISE_DEADLOCK = "DO 'BEGIN RAISE deadlock_detected; END'"


async def fetch_prepared(conn, sql):
    await (await conn.prepare(sql)).fetch()


COMMITS = {
    "commit": lambda conn: conn.execute("COMMIT"),
    "and chain": lambda conn: conn.execute("END AND CHAIN"),
    "script": lambda conn: conn.execute(r"SELECT 'C:\'; COMMIT; BEGIN"),
    "fetch": lambda conn: conn.fetch("COMMIT AND CHAIN"),
    "prepared": lambda conn: fetch_prepared(conn, "COMMIT AND CHAIN"),
    "executemany": lambda conn: conn.executemany("COMMIT AND CHAIN", [()]),
    "failing script": lambda conn: conn.execute(f"COMMIT; BEGIN; {RAISE_DEADLOCK}"),
}


@pytest.fixture(scope="module")
def server():
    with Postgres(settings={"max_prepared_transactions": 1}) as postgres:
        yield postgres


@pytest.fixture
def postgres(server):
    server.sql("DROP TABLE IF EXISTS payments; CREATE TABLE payments (n int)")
    return server


@pytest.fixture
async def pool(proxy):
    async with ResilientPool(proxy.dsn) as client:
        yield client


async def run_in_block(pool, function):
    async with pool.transaction() as conn:
        await function(conn)


@pytest.fixture(params=[run_in_block, ResilientPool.run_transaction], ids=["block", "function"])
def run(request):
    return request.param


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("last_statement", ["SELECT 1", "SELECT 'disconnect'", RAISE_DEADLOCK])
async def test_commit_inside_block_raises_interface_error_and_applies_once(
    postgres, proxy, pool, run, commit, last_statement
):
    async def pay(conn):
        await conn.execute(INSERT)
        await COMMITS[commit](conn)
        await conn.execute(last_statement)

    proxy.cut_at("Query", containing="'disconnect'")
    with pytest.raises(asyncpg.InterfaceError, match="inside"):
        await run(pool, pay)
    assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize("commit", COMMITS)
async def test_commit_inside_block_with_lost_response_raises_outcome_unknown(
    postgres, proxy, pool, run, commit
):
    async def pay(conn):
        await conn.execute(INSERT)
        proxy.cut_at("CommandComplete", containing="COMMIT")
        await COMMITS[commit](conn)

    with pytest.raises(OutcomeUnknownError):
        await run(pool, pay)
    assert count_rows(postgres, "payments") == 1


async def test_commit_inside_block_with_swallowed_disconnect_raises_outcome_unknown(
    postgres, proxy, pool, run
):
    async def pay(conn):
        await conn.execute(INSERT)
        proxy.cut_at("CommandComplete", containing="COMMIT")
        with contextlib.suppress(asyncpg.PostgresConnectionError):
            await conn.execute("COMMIT")

    with pytest.raises(OutcomeUnknownError):
        await run(pool, pay)
    assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize("statement", ["ROLLBACK AND CHAIN", "ROLLBACK; BEGIN", "ABORT"])
async def test_rollback_inside_block_is_not_reported_as_commit(postgres, pool, run, statement):
    async def pay(conn):
        await conn.execute(INSERT)
        await conn.execute(statement)

    with pytest.raises(asyncpg.InterfaceError, match="inside"):
        await run(pool, pay)
    assert count_rows(postgres, "payments") == 0


async def test_prepare_transaction_inside_block_raises_interface_error(postgres, pool, run):
    with pytest.raises(asyncpg.InterfaceError, match="inside"):
        await run(pool, lambda conn: conn.execute(f"{INSERT}; PREPARE TRANSACTION 'p'; BEGIN"))
    postgres.sql("COMMIT PREPARED 'p'")
    assert count_rows(postgres, "payments") == 1


async def test_savepoint_rollback_and_commit_as_data_do_not_end_transaction(postgres, pool, run):
    async def pay(conn):
        await conn.execute(f"SAVEPOINT s; {INSERT}; ROLLBACK TO s; {INSERT}")
        await conn.fetch("SELECT $1::bytea, 'COMMIT' AS commit", b"C\0\0\0\x0bCOMMIT\0")

    await run(pool, pay)
    assert count_rows(postgres, "payments") == 1
