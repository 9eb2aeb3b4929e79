"""Reconnecting, reopening and cancelling leak no objects, tasks, sockets or backends.

Set `RECONNECTS=2000` in the environment for a long run.
"""

import asyncio
import gc
import logging
import os
import sys
import weakref

import psutil
import pytest
from support import count_backends, wait_until

from asyncpg_resilient import Backoff, ResilientPool

RECONNECT_COUNT = int(os.environ.get("RECONNECTS", 60))
WARM_UP_STEP_COUNT = 20
FAST_BACKOFF = Backoff(0.001, 1)


@pytest.fixture(autouse=True)
def disable_logging(caplog):
    """pytest retains each log record, and with it the exception and its frames."""
    caplog.set_level(logging.CRITICAL, "asyncpg_resilient")


def count_tasks_and_descriptors():
    return len(asyncio.all_tasks()), psutil.Process().num_fds()


def count_memory_blocks():
    gc.collect()
    return sys.getallocatedblocks()


async def assert_no_resource_growth(step, step_count, postgres):
    """Run `step` repeatedly. A short run detects a leaked session, a long run any object."""
    for _ in range(WARM_UP_STEP_COUNT):
        await step()
    (task_count, descriptor_count), backend_count, initial_block_count = (
        count_tasks_and_descriptors(),
        count_backends(postgres),
        count_memory_blocks(),
    )
    for _ in range(step_count):
        await step()
    await wait_until(
        lambda: (
            count_tasks_and_descriptors()[0] <= task_count
            and count_tasks_and_descriptors()[1] <= descriptor_count
        )
    )
    await wait_until(lambda: count_backends(postgres) <= backend_count)

    async def is_memory_stable():
        # A stale backend is tracked until a new session has terminated it.
        await asyncio.sleep(0.25)
        growth = count_memory_blocks() - initial_block_count
        print(f"{growth} more blocks of memory after {step_count} steps")
        return growth < 400 + step_count / 2

    await wait_until(is_memory_stable, timeout=5)


@pytest.mark.timeout(120 + RECONNECT_COUNT)
async def test_reconnect_leaks_no_resources(client_class, postgres, proxy):
    gaps = asyncio.Queue()

    async def init(conn):
        await conn.execute("SET work_mem = '2MB'")

    async with client_class(
        proxy.dsn, backoff=FAST_BACKOFF, init=init, on_event=lambda event: None
    ) as db:

        async def reconnect():
            proxy.cut()
            await gaps.get()
            assert await db.fetchval("SELECT $1::int", 1) == 1

        await db.listen("orders", print, on_gap=gaps.put_nowait)
        await assert_no_resource_growth(reconnect, RECONNECT_COUNT, postgres)
        assert db.stats().reconnects >= RECONNECT_COUNT


@pytest.mark.timeout(120 + RECONNECT_COUNT)
async def test_reconnect_of_listen_only_pool_leaks_no_resources(postgres, proxy):
    gaps = asyncio.Queue()
    async with ResilientPool(proxy.dsn, min_size=0, backoff=FAST_BACKOFF) as db:

        async def reconnect():
            proxy.cut()
            await gaps.get()

        await db.listen("orders", print, on_gap=gaps.put_nowait)
        await assert_no_resource_growth(reconnect, RECONNECT_COUNT, postgres)


async def test_long_outage_with_cancelled_calls_leaks_no_resources(client_class, postgres, proxy):
    attempt_finished = asyncio.Event()
    async with client_class(
        proxy.dsn, backoff=FAST_BACKOFF, on_event=lambda event: attempt_finished.set()
    ) as db:

        async def cancel_waiting_call():
            attempt_finished.clear()
            call = asyncio.create_task(db.fetchval("SELECT 1"))
            await attempt_finished.wait()
            call.cancel()
            await asyncio.wait([call])

        proxy.refuse()
        await wait_until(lambda: db.stats().size == 0)
        await assert_no_resource_growth(cancel_waiting_call, 3 * RECONNECT_COUNT, postgres)


async def test_closed_client_and_its_handlers_are_garbage_collected(client_class, postgres):
    def handler(_):
        pass

    async with client_class(postgres.dsn, on_event=handler) as db:
        await db.listen("orders", handler, on_gap=handler)
        async with db.transaction():
            await db.notify("orders")
        postgres.terminate_backends()
        await db.fetchval("SELECT 1")
        await db.wait_connected()
    references = weakref.ref(db), weakref.ref(handler)
    del db, handler

    async def is_collected():
        await asyncio.sleep(0.25)  # The health check timer may fire once more.
        gc.collect()
        return not any(reference() for reference in references)

    await wait_until(is_collected, timeout=5)


async def test_lifecycle_cancelled_at_any_time_leaks_no_resources(client_class, postgres):
    db = client_class(postgres.dsn)

    async def run_lifecycle():
        async with db:
            await db.listen("orders", print)
            async with db.transaction():
                await db.execute("SELECT 1")

    loop = asyncio.get_running_loop()
    start_time = loop.time()
    await run_lifecycle()
    duration, (task_count, descriptor_count) = (
        loop.time() - start_time,
        count_tasks_and_descriptors(),
    )
    for step in range(40):
        task = asyncio.create_task(run_lifecycle())
        await asyncio.sleep(duration * step / 40)
        cancelled = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() if cancelled else task.result() is None
        assert db.state == "closed"
        assert count_tasks_and_descriptors()[0] <= task_count
    await wait_until(
        lambda: (
            count_tasks_and_descriptors()[1] <= descriptor_count and count_backends(postgres) == 0
        )
    )
