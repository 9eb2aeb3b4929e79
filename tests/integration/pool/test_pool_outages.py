"""Concurrent callers during an outage get no errors, and cause few connection attempts."""

import asyncio
import contextlib

import pytest
from support import FAST_HEALTH_CHECK, count_backends, wait_until

from asyncpg_resilient import Backoff, DatabaseUnavailableError, ResilientPool


@contextlib.asynccontextmanager
async def run_readers(db, task_count=16):
    """Run `task_count` read loops, and yield a function that waits until each makes progress.

    An exception in a read loop fails the test.
    """
    read_counts, should_stop = [0] * task_count, False

    async def read_until_stopped(index):
        while not should_stop:
            assert await db.fetchval("SELECT $1::int", index) == index
            read_counts[index] += 1
            await asyncio.sleep(0.002)

    async def wait_for_progress():
        initial_counts = read_counts.copy()
        await wait_until(
            lambda: all(
                current > initial + 1
                for current, initial in zip(read_counts, initial_counts, strict=True)
            )
        )

    async with asyncio.TaskGroup() as group:
        for index in range(task_count):
            group.create_task(read_until_stopped(index))
        await wait_for_progress()
        yield wait_for_progress
        should_stop = True


@pytest.mark.parametrize(
    "fault", ["terminate", "restart", "crash", "black hole", "total black hole"]
)
async def test_concurrent_reads_during_fault_raise_no_error(client_class, postgres, proxy, fault):
    async with (
        client_class(proxy.dsn, timeout=2, **FAST_HEALTH_CHECK) as db,
        run_readers(db) as wait_for_progress,
    ):
        match fault:
            case "terminate":
                await asyncio.to_thread(postgres.terminate_backends)
            case "restart":
                await asyncio.to_thread(postgres.restart)
            case "crash":
                await asyncio.to_thread(postgres.crash)
                await wait_until(lambda: db.stats().waiting == 16)
                await asyncio.to_thread(postgres.start)
            case "black hole":
                proxy.black_hole()
            case "total black hole":
                proxy.black_hole(new=True)
                await wait_until(lambda: not db.is_connected)
                proxy.heal()
        await wait_until(lambda: db.stats().reconnects)
        await wait_for_progress()
        # No stale backend remains.
        await wait_until(lambda: count_backends(postgres) == db.stats().size)


async def test_five_second_outage_with_500_waiters_makes_at_most_60_attempts(proxy):
    async with (
        ResilientPool(proxy.dsn, min_size=10) as pool,
        run_readers(pool) as wait_for_progress,
    ):
        await pool.listen("orders", print, on_gap=lambda gap: None)
        accepted_count = proxy.accepted
        proxy.refuse()
        waiting_calls = asyncio.gather(*(pool.fetchval("SELECT 1") for _ in range(500)))
        await asyncio.sleep(5)
        attempt_count = proxy.accepted - accepted_count
        proxy.heal()
        assert await waiting_calls == [1] * 500
        await wait_for_progress()
    assert 0 < attempt_count <= 60


async def test_disconnect_of_one_session_validates_others_before_use(postgres, proxy):
    postgres.sql("CREATE TABLE t (n int)")
    async with ResilientPool(
        proxy.dsn, min_size=5, health_check_interval=None, health_check_timeout=0.5
    ) as pool:
        async with pool.acquire() as conn:
            proxy.black_hole()
            conn.terminate()
        writes = (pool.execute("INSERT INTO t VALUES (1)", timeout=20) for _ in range(10))
        await asyncio.gather(*writes)
    assert postgres.sql("SELECT count(*) FROM t") == "10"


async def test_acquire_after_unprocessed_disconnect_returns_live_session(postgres):
    async with ResilientPool(postgres.dsn, min_size=5) as pool:
        postgres.terminate_backends()  # Blocks the event loop.
        async with pool.acquire() as conn:
            assert await conn.fetchval("SELECT 1") == 1


async def test_disconnect_of_idle_session_does_not_affect_open_transaction(postgres):
    postgres.sql("CREATE TABLE t (n int)")
    async with ResilientPool(postgres.dsn, min_size=2) as pool, pool.transaction() as conn:
        await conn.execute("INSERT INTO t VALUES (1)")
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state = 'idle'")
        await wait_until(lambda: pool.stats().reconnects)
    assert postgres.sql("SELECT count(*) FROM t") == "1"


async def test_wait_timeout_does_not_apply_to_wait_for_busy_pool(postgres):
    async with ResilientPool(postgres.dsn, max_size=1, wait_timeout=0) as pool:
        await asyncio.gather(*(pool.execute("SELECT pg_sleep(0.02)") for _ in range(5)))
        postgres.stop()
        with pytest.raises(DatabaseUnavailableError):
            await pool.fetchval("SELECT 1")


@pytest.mark.parametrize("min_size", [0, 3])
async def test_pool_after_outage_longer_than_wait_timeout_recovers(postgres, min_size):
    async with ResilientPool(
        postgres.dsn, min_size=min_size, wait_timeout=0.5, backoff=Backoff(maximum=0.05)
    ) as pool:
        postgres.stop()
        with pytest.raises(TimeoutError):
            await pool.acquire(timeout=0)
        calls = (pool.fetchval("SELECT 1") for _ in range(20))
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, DatabaseUnavailableError)
            assert isinstance(error.__cause__, ConnectionRefusedError)
        postgres.start()
        await wait_until(lambda: pool.is_connected and pool.get_size() == min_size)
        assert await pool.fetchval("SELECT 1") == 1


async def test_health_check_keeps_pool_sessions_alive_through_nat_timeout(postgres, proxy):
    postgres.sql("CREATE TABLE t (n int)")
    proxy.forget_idle(1.5)
    async with (
        ResilientPool(proxy.dsn, min_size=3, health_check_interval=0.2) as pool,
        pool.subscribe("orders") as stream,
    ):
        await asyncio.sleep(3)
        await asyncio.gather(*(pool.execute("INSERT INTO t VALUES (1)") for _ in range(3)))
        postgres.sql("NOTIFY orders, 'new'")
        assert (await anext(stream)).payload == "new"
        assert pool.stats().reconnects == 0
