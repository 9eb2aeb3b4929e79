"""A pool with more callers than it can serve."""

import asyncio
import gc
import random
from array import array
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter

import psutil

from asyncpg_resilient import ResilientPool
lazy from asyncpg_resilient import TooManyRequestsError

from ..harness.case import Case, Comparison
from ..harness.timing import compute_p99, measure_throughput, require, start_calls_at_rate
from ..query_clients import CLIENT_FACTORIES, READ_QUERY, SCHEMA

POOL_SIZE = 10
MAX_WAITING = 100
OVERLOAD_FACTOR = 10
OVERLOAD_SECONDS = 30
RAMP_UP_SECONDS = 2
# The server limits the capacity, so that one process can generate ten times as many calls.
OVERLOAD_QUERY = "SELECT 1 FROM pg_sleep(0.02)"


async def offer_load(pool, calls_per_second, seconds):
    """Start calls at a fixed rate. Return the durations of those served, and the rejected count."""
    durations, rejected_count = array("d"), 0

    async def run_query():
        nonlocal rejected_count
        called_at = perf_counter()
        try:
            require(await pool.fetchval(OVERLOAD_QUERY) == 1, "the query's result")
        except TooManyRequestsError:
            rejected_count += 1
        else:
            durations.append(perf_counter() - called_at)

    await start_calls_at_rate(run_query, calls_per_second, seconds)
    return durations, rejected_count


async def sample_overload(context):
    """Yield the throughput, latency and memory growth at `OVERLOAD_FACTOR` times the capacity."""
    process = psutil.Process()
    async with ResilientPool(context.dsn, max_size=POOL_SIZE, max_waiting=MAX_WAITING) as pool:
        run_query = partial(pool.fetchval, OVERLOAD_QUERY)
        await measure_throughput(run_query, 2 * POOL_SIZE)
        capacity = (await measure_throughput(run_query, 2 * POOL_SIZE, seconds=1))["value"]
        await offer_load(pool, OVERLOAD_FACTOR * capacity, RAMP_UP_SECONDS)
        yield
        while True:
            initial_rss, started_at = process.memory_info().rss, perf_counter()
            durations, rejected_count = await offer_load(
                pool, OVERLOAD_FACTOR * capacity, OVERLOAD_SECONDS
            )
            elapsed, final_rss = perf_counter() - started_at, process.memory_info().rss
            throughput = len(durations) / elapsed
            yield {
                "value": throughput,
                "capacity_per_second": capacity,
                "rejected_per_second": rejected_count / elapsed,
                "throughput_loss_percent": max(0, 100 * (1 - throughput / capacity)),
                "p99_seconds": compute_p99(durations),
                "memory_growth_bytes": final_rss - initial_rss,
            }


async def sample_cancelled_waiters(client_factory, waiter_count, context):
    """Yield the seconds per caller, if `waiter_count` callers wait and half are cancelled."""

    async def acquire_all_connections(stack):
        for _ in range(POOL_SIZE):
            await stack.enter_async_context(pool.acquire(timeout=5))

    async with client_factory(context.dsn) as pool:
        while True:
            gc.collect()
            async with AsyncExitStack() as stack:
                await acquire_all_connections(stack)
                started_at = perf_counter()
                tasks = [
                    asyncio.create_task(pool.fetchval(READ_QUERY, 7)) for _ in range(waiter_count)
                ]
                await asyncio.sleep(0)
                for task in random.Random(0).sample(tasks, waiter_count // 2):
                    task.cancel()
                await asyncio.sleep(0)
            results = await asyncio.gather(*tasks, return_exceptions=True)
            seconds = perf_counter() - started_at
            require(results.count(7) == waiter_count // 2, "a row for each remaining caller")
            async with AsyncExitStack() as stack:
                await acquire_all_connections(stack)  # No connection has leaked.
            yield seconds / waiter_count


def build_cancelled_waiters_case(waiter_count):
    pools = "ResilientPool", "asyncpg.Pool"
    return Case(
        table="Time per waiting caller, half cancelled",
        name=f"{waiter_count:,} callers",
        unit="s",
        subjects={
            name: partial(sample_cancelled_waiters, CLIENT_FACTORIES[name], waiter_count)
            for name in pools
        },
        comparisons=[Comparison(*pools)],
        schema=SCHEMA,
        round_count=3,
    )


CASES = [
    Case(
        table="Overload",
        name=f"{OVERLOAD_FACTOR} times the capacity for {OVERLOAD_SECONDS} s",
        unit="/s",
        subjects={"ResilientPool": sample_overload},
        # A full queue takes MAX_WAITING / POOL_SIZE queries of 20 ms, and then the caller's own.
        limits={"throughput_loss_percent": 10, "p99_seconds": 0.3, "memory_growth_bytes": 5e6},
        round_count=1,
    ),
    build_cancelled_waiters_case(1000),
    build_cancelled_waiters_case(10_000),
]
