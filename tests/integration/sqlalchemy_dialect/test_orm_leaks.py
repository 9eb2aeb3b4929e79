"""Cancelled and abandoned ORM sessions leak no pool slot and no backend."""

import asyncio
import gc
import random
from contextlib import AsyncExitStack

import anyio
import pytest
from orm_support import BACKEND_PID, INSERT_ORDER, Order
from sqlalchemy import NullPool, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from support import count_backends, count_rows, get_library_tasks, wait_until

from asyncpg_resilient.sqlalchemy import run_transaction

POOL_SIZE = 3
CANCELLATION_COUNT = 150
pytestmark = pytest.mark.filterwarnings("ignore:The garbage collector is trying to clean up")


async def assert_no_leak(engine, postgres):
    def is_released():
        gc.collect()
        return engine.pool.checkedout() == 0

    await wait_until(is_released)
    await wait_until(lambda: count_backends(postgres, "state <> 'idle'") == 0)
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(engine.connect()) for _ in range(POOL_SIZE)]
        assert len({await conn.scalar(BACKEND_PID) for conn in connections}) == POOL_SIZE
        await wait_until(lambda: count_backends(postgres) == POOL_SIZE)


async def cancel_with_asyncio(operation, step_count):
    task = asyncio.create_task(operation())
    for _ in range(2):  # The second cancellation interrupts the cleanup.
        for _ in range(step_count):
            await asyncio.sleep(0.0005)
        task.cancel()
        step_count %= 3
    await asyncio.wait([task])
    assert task.cancelled() or task.exception() is None


async def cancel_with_anyio(operation, step_count):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(operation)
        for _ in range(step_count):
            await asyncio.sleep(0.0005)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [cancel_with_asyncio, cancel_with_anyio])
async def test_sessions_cancelled_at_random_points_leak_nothing(create_engine, postgres, cancel):
    engine = create_engine(pool_size=POOL_SIZE, max_overflow=0)
    sessions, rng = async_sessionmaker(engine), random.Random(15)

    async def insert_pair(session):
        for _ in range(2):
            session.add(Order(item="tea"))
            await session.flush()

    async def write():
        await run_transaction(sessions, insert_pair)

    async def read():
        async with sessions() as session:
            await session.scalar(select(Order).limit(1))
            await session.execute(text("SELECT pg_sleep(0.002)"))

    async def cancel_repeatedly():
        for _ in range(CANCELLATION_COUNT // 5):
            await cancel(rng.choice([read, write]), rng.randrange(20))
            if rng.random() < 0.2:
                await write()

    await asyncio.gather(*(cancel_repeatedly() for _ in range(5)))
    await assert_no_leak(engine, postgres)
    assert count_rows(postgres, "orders") % 2 == 0


async def test_cancel_stops_running_statement(create_engine, postgres):
    engine = create_engine(pool_size=POOL_SIZE, max_overflow=0)
    async with engine.connect() as conn:
        task = asyncio.create_task(conn.execute(text("SELECT pg_sleep(100)")))
        await wait_until(lambda: count_backends(postgres, "wait_event = 'PgSleep'"))
        task.cancel()
        await asyncio.wait([task])
    await assert_no_leak(engine, postgres)


@pytest.mark.parametrize("is_other_thread", [False, True])
@pytest.mark.parametrize("pool_class", [None, NullPool])
async def test_sessions_left_to_garbage_collector_leak_nothing(
    create_engine, postgres, pool_class, is_other_thread
):
    options = {"poolclass": NullPool} if pool_class else {"pool_size": POOL_SIZE, "max_overflow": 0}
    engine = create_engine(**options)
    abandoned = [async_sessionmaker(engine)() for _ in range(POOL_SIZE)]
    await asyncio.gather(*(session.execute(INSERT_ORDER) for session in abandoned))
    await asyncio.sleep(0)  # Until the task's next step, the event loop references the results.

    def collect_sessions():
        abandoned.clear()
        gc.collect()

    await asyncio.to_thread(collect_sessions) if is_other_thread else collect_sessions()
    if pool_class:
        await wait_until(lambda: count_backends(postgres) == 0 and not get_library_tasks())
    else:
        await assert_no_leak(engine, postgres)
    assert count_rows(postgres, "orders") == 0


async def test_detached_connection_releases_its_slot_when_closed(create_engine, postgres):
    engine = create_engine(pool_size=POOL_SIZE, max_overflow=0)
    async with engine.connect() as conn:
        await conn.run_sync(lambda sync_connection: sync_connection.detach())
        await conn.execute(INSERT_ORDER)
    await assert_no_leak(engine, postgres)
