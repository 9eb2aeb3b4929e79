"""Errors state what the database contains, and nothing passes between callers or processes."""

import subprocess
import sys

import asyncpg
import pytest
from support import count_rows

from asyncpg_resilient import (
    DatabaseUnavailableError,
    OutcomeUnknownError,
    PoolTimeoutError,
    ResilientPool,
    WriteTimeoutError,
)

INSERT = "INSERT INTO payments VALUES (1)"
FORK_PROGRAM = """
import asyncio, os, sys
import asyncpg_resilient

loop = asyncio.new_event_loop()
db = loop.run_until_complete(getattr(asyncpg_resilient, sys.argv[1])(sys.argv[2]).open())
backend_pid = loop.run_until_complete(db.fetchval("SELECT pg_backend_pid()"))
if os.fork() == 0:
    for call in (db.fetchval("SELECT 1"), db.run_transaction(print), db.close()):
        try:
            loop.run_until_complete(call)
        except Exception as error:
            print(type(error).__name__, flush=True)
    os._exit(0)
os.wait()
print(loop.run_until_complete(db.fetchval("SELECT pg_backend_pid()")) == backend_pid, flush=True)
os._exit(0)
"""


@pytest.fixture
def postgres(server):
    server.sql(
        f"""DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE payments (n int);
        CREATE FUNCTION pay() RETURNS int LANGUAGE sql AS '{INSERT} RETURNING n';
        CREATE FUNCTION pay_stable() RETURNS int STABLE LANGUAGE sql AS 'SELECT pay()';
        CREATE VIEW next_payment AS SELECT pay_stable()"""
    )
    return server


async def test_lost_select_with_hidden_write_is_not_repeated(postgres, proxy, db):
    proxy.cut_at("Execute", containing="next_payment", when="answered")
    with pytest.raises(OutcomeUnknownError):
        await db.fetchval("TABLE next_payment")
    assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize(
    ("query", "expected_error"),
    [("TABLE next_payment", OutcomeUnknownError), ("SELECT 42", DatabaseUnavailableError)],
)
async def test_lost_select_with_lasting_outage_is_not_applied_only_on_proof(
    proxy, query, expected_error
):
    async with ResilientPool(proxy.dsn, wait_timeout=0.3, background=True) as pool:
        await pool.wait_connected()
        proxy.cut_at("Execute", containing=query, when="answered", then="refuse")
        with pytest.raises(expected_error):
            await pool.fetchval(query)


async def test_timeout_before_send_raises_pool_timeout_error(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool, pool.acquire():
        with pytest.raises(PoolTimeoutError):
            await pool.execute(INSERT, timeout=0.05)
    assert count_rows(postgres, "payments") == 0


@pytest.mark.parametrize("query", [INSERT, "TABLE next_payment"])
async def test_timeout_after_write_was_sent_raises_write_timeout_error(postgres, proxy, db, query):
    proxy.cut_at("Query", containing=query, when="answered", by="silence")
    with pytest.raises(WriteTimeoutError):
        await db.execute(query, timeout=1)
    assert count_rows(postgres, "payments") == 1


async def test_timeout_during_commit_raises_write_timeout_error(postgres, proxy, db):
    proxy.cut_at("Query", containing="COMMIT", when="answered", by="silence")
    with pytest.raises(WriteTimeoutError):
        await db.run_transaction(lambda conn: conn.execute(INSERT), timeout=1)
    assert count_rows(postgres, "payments") == 1


async def test_timeout_before_commit_raises_plain_timeout_error(postgres, db):
    with pytest.raises(TimeoutError) as caught:
        await db.run_transaction(
            lambda conn: conn.execute(f"{INSERT}; SELECT pg_sleep(60)"), timeout=0.5
        )
    assert type(caught.value) is TimeoutError
    assert count_rows(postgres, "payments") == 0


async def test_setting_made_by_replaced_view_does_not_reach_next_caller(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await pool.fetch("SELECT n FROM payments")
        postgres.sql(
            """DROP TABLE payments;
            CREATE VIEW payments AS SELECT length(set_config('app.tenant', 'acme', false)) AS n"""
        )
        await pool.fetch("SELECT n FROM payments")
        assert not await pool.fetchval("SELECT current_setting('app.tenant', true)")


async def test_run_transaction_with_read_only_error_and_eviction_runs_once(postgres):
    attempts = []

    async def pay(conn):
        attempts.append(await conn.fetchval("SELECT 1"))
        await conn.execute(INSERT)

    async with ResilientPool(postgres.dsn, max_queries=1) as pool:
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await pool.run_transaction(pay, readonly=True)
    assert len(attempts) == 1


def test_call_in_forked_child_raises_and_keeps_parent_session(client_class, postgres):
    command = [sys.executable, "-c", FORK_PROGRAM, client_class.__name__, postgres.dsn]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()
    assert (output[:2], output[-1]) == (["InterfaceError"] * 2, "True")
