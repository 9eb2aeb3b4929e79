"""A caller that cannot get a session receives an error that names the cause."""

import asyncio
import gc
import logging
import time

import pytest
from support import count_sleeping_backends, create_single_session_client, wait_until

from asyncpg_resilient import (
    DatabaseUnavailableError,
    PoolTimeoutError,
    ResilientPool,
    TooManyRequestsError,
)
from asyncpg_resilient.testing import FaultProxy


async def test_nested_calls_raise_error_that_names_each_holder(postgres):
    barrier = asyncio.Barrier(3)

    async def handle_request():
        async with pool.acquire():
            await barrier.wait()
            return await pool.fetchval("SELECT 1")

    async with ResilientPool(
        postgres.dsn, min_size=3, max_size=3, background=True, wait_timeout=0.5
    ) as pool:
        await wait_until(lambda: pool.get_size() == 3)
        tasks = [asyncio.create_task(handle_request(), name=f"request {i}") for i in range(3)]
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert await pool.fetchval("SELECT 1") == 1
    message = next(
        str(result) for result in results if isinstance(result, DatabaseUnavailableError)
    )
    line_number = handle_request.__code__.co_firstlineno + 3
    assert all(f"task 'request {index}' for " in message for index in range(3))
    assert message.count(f"test_overload.py:{line_number}") == 3
    assert "wait_timeout=0.5" in message


async def test_waiter_behind_running_statements_does_not_time_out(client_class, postgres):
    async def hold_session():
        async with client.transaction() as conn:
            await conn.execute("SELECT pg_sleep(1.5)")
            for _ in range(15):
                await asyncio.sleep(0.1)
                await conn.execute("SELECT 1")

    async with create_single_session_client(client_class, postgres.dsn, wait_timeout=1) as client:
        assert await asyncio.gather(hold_session(), client.fetchval("SELECT 2")) == [None, 2]


async def test_wait_timeout_applies_while_growth_is_refused(postgres):
    postgres.sql("CREATE ROLE app LOGIN CONNECTION LIMIT 1")
    options = {"user": "app", "wait_timeout": 1, "background": True}
    async with ResilientPool(postgres.dsn, **options) as pool:
        await pool.wait_connected()
        async with pool.acquire():
            with pytest.raises(DatabaseUnavailableError, match=r"1 of max_size=10.*too many"):
                await pool.fetchval("SELECT 1")


async def enter_block(block):
    async with block:
        pass


@pytest.mark.parametrize(
    ("options", "create_call"),
    [
        ({"acquire_timeout": 0.1}, lambda client: client.fetchval("SELECT 1")),
        ({"acquire_timeout": 0.1}, lambda client: enter_block(client.transaction())),
        ({}, lambda client: enter_block(client.transaction(timeout=0.1))),
        ({}, lambda client: enter_block(client.acquire(timeout=0.1))),
        ({}, lambda client: client.run_transaction(lambda _: asyncio.sleep(0), timeout=0.1)),
    ],
)
async def test_absolute_timeout_expires_behind_running_statement(
    client_class, postgres, options, create_call
):
    async with create_single_session_client(client_class, postgres.dsn, **options) as client:
        holder = asyncio.create_task(client.execute("SELECT pg_sleep(60)"))
        await wait_until(lambda: count_sleeping_backends(postgres))
        with pytest.raises(PoolTimeoutError, match=r"timeout=0\.1.*Nothing was applied"):
            await create_call(client)
        assert client.stats().waiting == 0
        holder.cancel()


@pytest.mark.parametrize("max_waiting", [0, 2])
async def test_max_waiting_rejects_further_callers_at_once(client_class, postgres, max_waiting):
    options = {"max_waiting": max_waiting}
    async with create_single_session_client(client_class, postgres.dsn, **options) as client:
        assert [await client.fetchval("SELECT 1") for _ in range(5)] == [1] * 5
        async with client.acquire():
            with client.suspend_transaction():
                tasks = [asyncio.create_task(client.fetchval("SELECT 1")) for _ in range(5)]
            await wait_until(lambda: client.stats().rejected == 5 - max_waiting)
            stats = client.stats()
            assert stats.waiting == max_waiting
            assert stats.longest_hold >= stats.longest_wait and bool(stats.longest_wait) == bool(
                max_waiting
            )
        results = await asyncio.gather(*tasks, return_exceptions=True)
    assert results[:max_waiting] == [1] * max_waiting
    assert {type(result) for result in results[max_waiting:]} == {TooManyRequestsError}


async def test_collected_connection_returns_to_pool_with_warning(postgres, caplog):
    async def leak_connection():
        conn = await pool.acquire()
        await conn.execute("BEGIN; CREATE TABLE t ()")
        cycle = [conn]
        cycle.append(cycle)

    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await asyncio.create_task(leak_connection())
        gc.collect()
        assert await pool.fetchval("SELECT to_regclass('t')") is None
    assert [r.levelno for r in caplog.records if "garbage-collected" in r.message] == [
        logging.WARNING
    ]


async def test_collected_connection_finishes_its_running_statement_first(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        assert await (await pool.acquire()).fetchval("SELECT 1 FROM pg_sleep(0.2)") == 1
        assert await pool.fetchval("SELECT 2") == 2


async def test_max_lifetime_moves_busy_pool_without_error_or_login_burst(postgres, proxy):
    login_times, dsn = [], proxy.dsn

    async def record_login(conn):
        login_times.append(time.monotonic())

    async def query_until_moved():
        while proxy.open_connections:
            assert await pool.fetchval("SELECT $1::int", 1) == 1

    with FaultProxy(postgres.dsn) as new_proxy:
        options = {"min_size": 5, "max_size": 5, "max_lifetime": 2, "init": record_login}
        async with ResilientPool(lambda: dsn, **options) as pool, asyncio.timeout(30):
            dsn = new_proxy.dsn
            calls = asyncio.gather(*(query_until_moved() for _ in range(20)))
            while not calls.done():
                assert len(pool._pool.sizer.connecting_entries) <= 2
                await asyncio.sleep(0.001)
            await calls
            assert (pool.stats().reconnects, pool.stats().last_error) == (0, None)
    assert login_times[5] - login_times[0] >= 1.7
