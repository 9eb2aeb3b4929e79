"""`force_rollback`: each call from any task joins one transaction, which is rolled back."""

import asyncio
import contextvars
from contextlib import suppress

import asyncpg
import pytest
from support import count_backends, wait_until

from asyncpg_resilient import ConnectionLostError, PoolTimeoutError, ResilientPool
from asyncpg_resilient.testing import force_rollback

INSERT = "INSERT INTO t VALUES ($1)"


async def fetch_numbers(db):
    return [row["i"] for row in await db.fetch("SELECT i FROM t ORDER BY i")]


async def test_force_rollback_discards_writes_of_each_method(db, postgres):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        await db.executemany(INSERT, [(2,)])
        await db.copy_records_to_table("t", records=[(3,)])
        await db.execute(INSERT, 4, idempotent=True)
        async with db.acquire() as conn:
            await conn.execute(INSERT, 5)
        async with db.transaction() as conn:
            await conn.execute(INSERT, 6)
        await db.run_transaction(lambda conn: conn.execute(INSERT, 7))
        with db.suspend_transaction():
            await db.execute(INSERT, 8)
        assert await fetch_numbers(db) == [1, 2, 3, 4, 5, 6, 7, 8]
        assert postgres.sql("TABLE t") == ""
    assert await fetch_numbers(db) == []
    await db.execute(INSERT, 9)
    assert postgres.sql("TABLE t") == "9"


async def test_force_rollback_covers_task_that_started_earlier_with_empty_context(db):
    start_event = asyncio.Event()

    async def insert_when_started():
        await start_event.wait()
        await db.execute(INSERT, 1)

    task = asyncio.create_task(insert_when_started(), context=contextvars.Context())
    async with force_rollback(db):
        start_event.set()
        await task
        assert await fetch_numbers(db) == [1]
    assert await fetch_numbers(db) == []


async def test_force_rollback_enters_and_exits_in_different_tasks(db):
    context_manager = force_rollback(db)
    await asyncio.create_task(context_manager.__aenter__())
    await db.execute(INSERT, 1)
    await asyncio.create_task(context_manager.__aexit__(None, None, None))
    assert await fetch_numbers(db) == []


async def test_concurrent_blocks_roll_back_only_their_own_writes(db):
    async def insert_number(number):
        async with db.transaction():
            await db.execute(INSERT, number)
            await asyncio.sleep(0)
            if number % 2:
                raise LookupError

    async with force_rollback(db):
        calls = [*map(insert_number, range(10)), *(db.execute(INSERT, n) for n in (10, 11))]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert sum(isinstance(result, LookupError) for result in results) == 5
        assert await fetch_numbers(db) == [0, 2, 4, 6, 8, 10, 11]


async def test_failed_statement_does_not_abort_later_calls(db):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        with pytest.raises(asyncpg.DivisionByZeroError):
            await db.execute("SELECT 1 / 0")
        with pytest.raises(asyncpg.DivisionByZeroError):
            await db.run_transaction(lambda conn: conn.execute("SELECT 1 / 0"))
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with db.acquire() as conn:
                await conn.execute("SELECT 1 / 0")
        with pytest.raises(TimeoutError):
            await db.fetchval("SELECT pg_sleep(60)", timeout=0.05)
        assert await fetch_numbers(db) == [1]


async def test_transaction_options_are_accepted(db):
    async with force_rollback(db):
        await db.run_transaction(lambda conn: conn.execute(INSERT, 1), isolation="serializable")
        async with db.transaction(readonly=True):
            assert await fetch_numbers(db) == [1]
        await db.execute(INSERT, 2)
    assert await fetch_numbers(db) == []


async def test_asyncpg_transaction_in_acquire_does_not_commit(db):
    async with force_rollback(db):
        async with db.acquire() as conn, conn.transaction():
            await conn.execute(INSERT, 1)
        assert await fetch_numbers(db) == [1]
    assert await fetch_numbers(db) == []


async def test_force_rollback_rolls_back_after_error_in_block(db):
    with pytest.raises(LookupError):
        async with force_rollback(db):
            await db.execute(INSERT, 1)
            raise LookupError
    assert await fetch_numbers(db) == []


async def test_nested_force_rollback_discards_only_inner_writes(db):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        async with force_rollback(db):
            await db.execute(INSERT, 2)
        assert await fetch_numbers(db) == [1]
    assert await fetch_numbers(db) == []


async def test_call_after_lost_session_fails_instead_of_committing(db, postgres, proxy):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        proxy.cut()
        for _ in range(2):
            with pytest.raises(ConnectionLostError):
                await db.execute(INSERT, 2)
        with pytest.raises(ConnectionLostError):
            await db.run_transaction(lambda conn: conn.execute(INSERT, 3))
    assert await fetch_numbers(db) == []


async def test_exit_waits_for_running_call_and_discards_its_write(db, postgres):
    async with force_rollback(db):
        task = asyncio.create_task(db.execute("INSERT INTO t SELECT 1 FROM pg_sleep(0.5)"))
        await wait_until(lambda: task.done() or count_backends(postgres, "wait_event = 'PgSleep'"))
    assert await task == "INSERT 0 1"
    assert await fetch_numbers(db) == []


@pytest.mark.parametrize("script", ["COMMIT", "SELECT 1; END", "COMMIT AND CHAIN"])
async def test_commit_statement_fails_and_ends_the_transaction(db, postgres, script):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        with pytest.raises(asyncpg.PostgresError, match="force_rollback does not allow COMMIT"):
            await db.execute(script)
        with pytest.raises(asyncpg.InterfaceError, match="has ended"):
            await db.execute(INSERT, 2)
    assert postgres.sql("TABLE t") == ""


async def test_child_tasks_of_block_do_not_deadlock(db):
    async with force_rollback(db):
        async with db.acquire():
            await asyncio.gather(db.execute(INSERT, 1), db.execute(INSERT, 2))
        assert await fetch_numbers(db) == [1, 2]


async def test_awaited_acquire_holds_session_until_release(postgres):
    async def insert_number(number):
        conn = await pool.acquire()
        await conn.execute(INSERT, number)
        await pool.release(conn)

    async with ResilientPool(postgres.dsn, max_size=2) as pool, force_rollback(pool):
        await asyncio.gather(*map(insert_number, range(3)))
        assert await fetch_numbers(pool) == [0, 1, 2]
    assert postgres.sql("TABLE t") == ""


async def test_call_behind_block_of_another_task_times_out(db):
    async with force_rollback(db), db.transaction():
        call = db.execute(INSERT, 1, timeout=0.01)
        with pytest.raises(PoolTimeoutError):
            await asyncio.create_task(call, context=contextvars.Context())


async def test_cancellation_at_any_step_keeps_earlier_writes(db):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        for step_count in range(0, 200, 3):
            task = asyncio.create_task(db.fetchval("SELECT $1::int", 1))
            for _ in range(step_count):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() == 1
        assert await fetch_numbers(db) == [1]


async def test_statement_is_prepared_again_after_ddl(db):
    async with force_rollback(db):
        await db.execute(INSERT, 1)
        assert tuple(await db.fetchrow("TABLE t")) == (1,)
        await db.execute("ALTER TABLE t ADD j int DEFAULT 2")
        assert tuple(await db.fetchrow("TABLE t")) == (1, 2)
    assert await db.fetch("TABLE t") == []


async def test_errors_of_ordinary_calls_are_preserved(db):
    async with force_rollback(db):
        with pytest.raises(asyncpg.InterfaceError, match="lone SET"):
            await db.execute("SET work_mem = '1MB'")
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await db.run_transaction(lambda conn: conn.execute(INSERT, 1), readonly=True)
        with pytest.raises(asyncpg.InFailedSQLTransactionError):
            async with db.transaction() as conn:
                await db.execute("SET LOCAL work_mem = '1MB'")
                with suppress(asyncpg.DivisionByZeroError):
                    await conn.execute("SELECT 1 / 0")
        assert await fetch_numbers(db) == []
