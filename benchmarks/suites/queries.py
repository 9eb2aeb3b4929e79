"""Throughput and tail latency of single statements and short transactions."""

import os
from functools import partial
from itertools import count, cycle
from time import perf_counter

from .. import query_clients as clients
from ..harness.case import BOTH_LOOPS, Case, Comparison
from ..harness.timing import (
    compute_p99,
    measure_throughput,
    require,
    sample_throughput,
    start_calls_at_rate,
)

SLOW_QUERY = "SELECT pg_sleep(0.1)"
SLOW_QUERY_INTERVAL = 100
TAIL_LATENCY_ROUND_SECONDS = 0.5

CONNECTIONS = {
    "ResilientConnection": clients.open_resilient_connection,
    "asyncpg": clients.open_asyncpg_connection,
}
SHARED_CONNECTIONS = {
    "ResilientConnection": clients.open_resilient_connection,
    "asyncpg with a lock": clients.open_locked_connection,
}
# Every pool has ten connections, which is the default of these two.
POOLS = {"ResilientPool": clients.open_resilient_pool, "asyncpg.Pool": clients.open_asyncpg_pool}
ALL_POOLS = POOLS | {
    "psycopg_pool": partial(clients.open_psycopg_pool, min_size=10),
    "psycopg_pool, autocommit": partial(
        clients.open_psycopg_pool, min_size=10, kwargs={"autocommit": True}
    ),
    "SQLAlchemy": partial(clients.open_sqlalchemy_engine, pool_size=10, max_overflow=0),
}
POOLS_WITH_FULL_CACHES = {
    name: partial(open_pool, init=clients.fill_statement_cache) for name, open_pool in POOLS.items()
}
OPERATION_TITLES = {
    "read_row": "reads",
    "insert_row": "writes",
    "upsert_row": "idempotent writes",
    "read_in_acquire": "acquire() with a read",
    "insert_in_transaction": "transaction() with a write",
    "insert_in_run_transaction": "run_transaction with a write",
}


async def verify_operation(call, operation, context):
    """Require that each read returns its row, or that a write is visible to another session."""
    if operation.startswith("read"):
        for _ in clients.READ_QUERIES:
            require(tuple(await call(7)) == (7, "item 7", 7), "the row of item 7")
    else:
        item_id = -os.getpid()
        await call(item_id)
        table = "viewed_items" if operation == "upsert_row" else "orders"
        query = f"SELECT count(*) FROM {table} WHERE item = {item_id}"
        require(await context.call_environment("run_sql", query) == "1", "one committed row")


async def sample_operation(open_client, operation, task_count, has_delay, context):
    dsn = clients.use_application_role(context.delayed_dsn if has_delay else context.dsn)
    async with open_client(dsn) as adapter:
        call = getattr(adapter, operation)
        await verify_operation(call, operation, context)
        item_ids = cycle(range(1, clients.ITEM_COUNT + 1))
        async for sample in sample_throughput(lambda: call(next(item_ids)), task_count):
            yield sample


async def generate_load_from_tasks(task_count, call):
    return (await measure_throughput(call, task_count, TAIL_LATENCY_ROUND_SECONDS))["value"]


async def generate_load_at_rate(calls_per_second, call):
    await start_calls_at_rate(call, calls_per_second, TAIL_LATENCY_ROUND_SECONDS)
    return calls_per_second


async def sample_tail_latency(open_client, generate_load, context):
    """Yield the 99th percentile of the reads, while 1% of the calls are `SLOW_QUERY`.

    `generate_load` repeats a call for one round, and returns the calls per second.
    """
    call_numbers, read_durations = count(1), []

    async def run_next_query():
        call_number = next(call_numbers)
        if call_number % SLOW_QUERY_INTERVAL:
            started_at = perf_counter()
            await adapter.read_row(call_number % clients.ITEM_COUNT + 1)
            read_durations.append(perf_counter() - started_at)
        else:
            await adapter.client.fetchval(SLOW_QUERY)

    async with open_client(clients.use_application_role(context.dsn)) as adapter:
        await verify_operation(adapter.read_row, "read_row", context)
        while True:
            read_durations.clear()
            calls_per_second = await generate_load(run_next_query)
            yield {"value": compute_p99(read_durations), "calls_per_second": calls_per_second}


def build_case(table, openers, operation, task_count, target=None, *, has_delay=False, **options):
    """Return a throughput case that compares the first of `openers` with the second."""
    subject, peer, *_ = openers
    tasks = "1 task" if task_count == 1 else f"{task_count} tasks"
    return Case(
        table=f"{table}, {'1 ms delay' if has_delay else 'loopback'}",
        name=f"{OPERATION_TITLES[operation]}, {tasks}",
        unit="/s",
        subjects={
            name: partial(sample_operation, open_client, operation, task_count, has_delay)
            for name, open_client in openers.items()
        },
        comparisons=[Comparison(subject, peer, target)],
        schema=clients.SCHEMA,
        # With the delay, the round trips dominate and the rounds vary little.
        round_count=5 if has_delay else 11,
        **options,
    )


def build_tail_latency_case(subject, open_client, *, task_count=None, calls_per_second=None):
    if task_count is None:
        load = f"{calls_per_second:,} calls a second"
        generate_load = partial(generate_load_at_rate, calls_per_second)
    else:
        load, generate_load = f"{task_count} tasks", partial(generate_load_from_tasks, task_count)
    openers = {
        subject: open_client,
        "pipeline=False": partial(open_client, pipeline=False),
    }
    return Case(
        table="p99 of reads, with 1% of 100 ms queries",
        name=f"{subject}, {load}",
        unit="s",
        subjects={
            name: partial(sample_tail_latency, opener, generate_load)
            for name, opener in openers.items()
        },
        comparisons=[Comparison(*openers, target=1)],
        schema=clients.SCHEMA,
        round_count=5,
    )


build_connection_case = partial(build_case, "Connection", CONNECTIONS)
build_shared_connection_case = partial(build_case, "Connection", SHARED_CONNECTIONS)
build_pool_case = partial(build_case, "Pool", POOLS)
build_full_cache_case = partial(
    build_case, "Pool with full statement caches", POOLS_WITH_FULL_CACHES
)

CASES = [
    build_connection_case("read_row", 1, 0.95, summary_label="Connection: reads, 1 task"),
    build_connection_case("insert_row", 1, 0.95, summary_label="Connection: writes, 1 task"),
    build_shared_connection_case("read_row", 32, 5, summary_label="Connection: reads, 32 tasks"),
    build_connection_case("read_row", 1, 0.95, has_delay=True),
    build_connection_case("insert_row", 1, 0.95, has_delay=True),
    build_shared_connection_case(
        "read_row", 32, 15, has_delay=True, summary_label="Connection: reads, 32 tasks, 1 ms delay"
    ),
    build_pool_case("read_row", 1, 2, summary_label="Pool: reads, 1 task"),
    build_case("Pool", ALL_POOLS, "read_row", 32, 3, summary_label="Pool: reads, 32 tasks"),
    build_pool_case("read_row", 128, 4, summary_label="Pool: reads, 128 tasks"),
    build_pool_case("insert_row", 1, 2, summary_label="Pool: writes, 1 task"),
    build_case("Pool", ALL_POOLS, "insert_row", 32, 1.7, summary_label="Pool: writes, 32 tasks"),
    build_pool_case("upsert_row", 128, 3, summary_label="Pool: idempotent writes, 128 tasks"),
    build_pool_case("insert_in_run_transaction", 1),
    build_pool_case(
        "insert_in_run_transaction", 32, 1, summary_label="Pool: run_transaction, 32 tasks"
    ),
    build_pool_case("read_in_acquire", 1, 1, loops=BOTH_LOOPS),
    build_pool_case(
        "read_in_acquire", 32, 1, loops=BOTH_LOOPS, summary_label="Pool: acquire(), 32 tasks"
    ),
    build_pool_case("insert_in_transaction", 1, 1, loops=BOTH_LOOPS),
    build_pool_case(
        "insert_in_transaction",
        32,
        1,
        loops=BOTH_LOOPS,
        summary_label="Pool: transaction(), 32 tasks",
    ),
    build_full_cache_case("read_row", 1),
    build_full_cache_case("read_row", 32),
    build_full_cache_case("insert_row", 32, summary_label="Pool: writes, 32 tasks, full caches"),
    build_full_cache_case("read_in_acquire", 32),
    build_pool_case("read_row", 1, has_delay=True),
    build_pool_case("read_row", 32, has_delay=True),
    build_pool_case(
        "read_row", 128, 8, has_delay=True, summary_label="Pool: reads, 128 tasks, 1 ms delay"
    ),
    build_pool_case("insert_row", 1, has_delay=True),
    build_pool_case("insert_row", 32, has_delay=True),
    build_pool_case("upsert_row", 128, has_delay=True),
    build_pool_case(
        "insert_in_run_transaction",
        1,
        1.9,
        has_delay=True,
        summary_label="Pool: run_transaction, 1 task, 1 ms delay",
    ),
    build_pool_case("read_in_acquire", 1, 1, has_delay=True),
    build_pool_case("insert_in_transaction", 1, 1, has_delay=True),
    build_tail_latency_case(
        "ResilientConnection", clients.open_resilient_connection, task_count=32
    ),
    build_tail_latency_case("ResilientPool", clients.open_resilient_pool, task_count=32),
    build_tail_latency_case("ResilientPool", clients.open_resilient_pool, task_count=128),
    build_tail_latency_case("ResilientPool", clients.open_resilient_pool, calls_per_second=3000),
    build_tail_latency_case("ResilientPool", clients.open_resilient_pool, calls_per_second=6000),
]
