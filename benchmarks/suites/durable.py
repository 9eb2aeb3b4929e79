"""Throughput and latency of durable channels, with `fsync` on."""

import asyncio
import statistics
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from time import perf_counter

lazy import asyncpg
lazy import pgqueuer
lazy from pgqueuer.types import QueueExecutionMode

lazy from asyncpg_resilient import ResilientPool, durable

from ..harness.case import Case, Comparison, Scheduling
from ..harness.timing import require, sample_throughput
from ..query_clients import connect_asyncpg

PAYLOAD = "x" * 100
BATCH_SIZE = 100
STORED_MESSAGE_COUNT = 5000
BACKLOG_SIZE = 100_000
OLD_MESSAGE_COUNT = 150_000
LATENCY_SAMPLE_SIZE = 50
SCHEMA = """
    CREATE TABLE results (payload text);
    CREATE TABLE outbox (id bigserial PRIMARY KEY, channel text, payload text,
                         published_at timestamptz DEFAULT now())"""
PUBLISH_SERIES_QUERY = "SELECT count(resilient.publish('c', $1)) FROM generate_series(1, $2)"
OUTBOX_QUERY = """WITH inserted AS (INSERT INTO outbox (channel, payload) VALUES ($1, $2))
    SELECT pg_notify($1, '')"""


@asynccontextmanager
async def open_installed_pool(context):
    async with ResilientPool(context.dsn) as db:
        await durable.install(db)
        yield db


async def listen_for_batches(db, on_messages):
    """Start a named `listen`, which calls `on_messages(1)` for each message."""
    return await durable.listen(db, "c", lambda _: on_messages(1), name="reader")


async def consume_batches(db, on_messages):
    """Start a `consume` that stores nothing, and calls `on_messages` with each batch's size."""
    return await durable.consume(db, "c", lambda _, batch: on_messages(len(batch)), name="reader")


async def measure_backlog_rate(db, start_reader, message_count):
    """Publish a backlog. Return the messages per second from opening a reader to closing it."""
    remaining_count, finished = message_count, asyncio.Event()

    def count_messages(count):
        nonlocal remaining_count
        remaining_count -= count
        if remaining_count <= 0:
            finished.set()

    await db.execute(PUBLISH_SERIES_QUERY, PAYLOAD, message_count)
    started_at = perf_counter()
    subscription = await start_reader(db, count_messages)
    await finished.wait()
    await subscription.close()
    require(remaining_count == 0, "each message once")
    return message_count / (perf_counter() - started_at)


async def require_stored_results(db):
    row_count = await db.fetchval("SELECT count(*) FROM results")
    require(row_count == STORED_MESSAGE_COUNT, "one row for each message")
    await db.execute("TRUNCATE results")


async def sample_consume(context):
    """Yield the messages per second that `consume` inserts, with one INSERT for each."""

    async def start_consumer(db, on_messages):
        async def store_batch(conn, messages):
            rows = [(message.payload,) for message in messages]
            await conn.executemany("INSERT INTO results VALUES ($1)", rows)
            on_messages(len(rows))

        return await durable.consume(db, "c", store_batch, name="reader", batch_size=BATCH_SIZE)

    async with open_installed_pool(context) as db:
        while True:
            rate = await measure_backlog_rate(db, start_consumer, STORED_MESSAGE_COUNT)
            await require_stored_results(db)
            yield rate


async def sample_pgqueuer(context):
    """Yield the jobs per second that pgqueuer inserts. Its handlers receive one job each."""
    async with connect_asyncpg(context.dsn) as conn, asyncpg.create_pool(context.dsn) as pool:
        queries = pgqueuer.Queries(pgqueuer.AsyncpgDriver(conn))
        await queries.install()
        while True:
            count = STORED_MESSAGE_COUNT
            await queries.enqueue(["store"] * count, [PAYLOAD.encode()] * count, [0] * count)
            await conn.execute("VACUUM ANALYZE")
            manager = pgqueuer.QueueManager(queries)

            @manager.entrypoint("store")
            async def store_job(job):
                await pool.execute("INSERT INTO results VALUES ($1)", job.payload.decode())

            started_at = perf_counter()
            await manager.run(batch_size=BATCH_SIZE, mode=QueueExecutionMode.drain)
            rate = count / (perf_counter() - started_at)
            await require_stored_results(conn)
            yield rate


async def sample_drain(context):
    """Yield the messages per second of a named `listen`, on a backlog that is not yet numbered."""
    async with open_installed_pool(context) as db:
        yield await measure_backlog_rate(db, listen_for_batches, BACKLOG_SIZE // 10)
        while True:
            yield await measure_backlog_rate(db, listen_for_batches, BACKLOG_SIZE)


async def sample_latency(start_reader, has_open_transaction, context):
    """Yield the median seconds from the publisher's COMMIT response to the handler call."""
    arrival_times = asyncio.Queue()
    async with AsyncExitStack() as stack:
        db = await stack.enter_async_context(open_installed_pool(context))
        publisher = await stack.enter_async_context(connect_asyncpg(context.dsn))
        if has_open_transaction:
            writer = await stack.enter_async_context(connect_asyncpg(context.dsn))
            await writer.execute("BEGIN; INSERT INTO results VALUES ('uncommitted')")
            await measure_backlog_rate(db, start_reader, OLD_MESSAGE_COUNT)
        await start_reader(db, lambda _: arrival_times.put_nowait(perf_counter()))
        while True:
            latencies = []
            for _ in range(LATENCY_SAMPLE_SIZE):
                await asyncio.sleep(0.003)
                await durable.publish(publisher, "c", PAYLOAD)
                committed_at = perf_counter()
                latencies.append(await arrival_times.get() - committed_at)
            yield statistics.median(latencies)


async def sample_publish(context):
    async with open_installed_pool(context), connect_asyncpg(context.dsn) as conn:
        async for sample in sample_throughput(lambda: durable.publish(conn, "c", PAYLOAD)):
            yield sample


async def sample_outbox(context):
    async with connect_asyncpg(context.dsn) as conn:
        async for sample in sample_throughput(lambda: conn.execute(OUTBOX_QUERY, "c", PAYLOAD)):
            yield sample


def build_case(table, name, unit, subjects, **options):
    return Case(
        table=table,
        name=name,
        unit=unit,
        subjects=subjects,
        schema=SCHEMA,
        server_settings={"fsync": True},
        scheduling=Scheduling.SEPARATE_SERVERS,
        **options,
    )


def build_latency_case(name, start_reader):
    idle, loaded = "ResilientPool", "ResilientPool, 150,000 messages behind an open transaction"
    subjects = {
        idle: partial(sample_latency, start_reader, False),
        loaded: partial(sample_latency, start_reader, True),
    }
    comparisons = [Comparison(loaded, idle, 0.5)]
    table = "Durable channels, commit to handler"
    return build_case(
        table, name, "s", subjects, comparisons=comparisons, target=0.002, round_count=7
    )


CASES = [
    build_case(
        "Durable channels, messages inserted into a table",
        "batches of 100",
        "/s",
        {"ResilientPool": sample_consume, "pgqueuer": sample_pgqueuer},
        comparisons=[Comparison("ResilientPool", "pgqueuer", 2)],
        target=20_000,
        round_count=5,
        summary_label="Durable messages inserted into a table",
    ),
    build_case(
        "Durable channels, draining a backlog",
        "100,000 messages",
        "/s",
        {"ResilientPool": sample_drain},
        target=100_000,
        round_count=5,
    ),
    build_latency_case("listen", listen_for_batches),
    build_latency_case("consume", consume_batches),
    build_case(
        "Durable channels, publishing",
        "one asyncpg connection",
        "/s",
        {"Resilient publish": sample_publish, "INSERT and NOTIFY": sample_outbox},
        comparisons=[Comparison("Resilient publish", "INSERT and NOTIFY")],
    ),
]
