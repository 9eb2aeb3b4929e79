"""CPU time, latency, fan-out and memory of plain notifications."""

import asyncio
import gc
import statistics
import time
import tracemalloc
from functools import partial

from .. import listen_clients as clients
from ..harness.case import Case, Comparison, Scheduling
from ..harness.timing import measure_throughput
from ..query_clients import connect_asyncpg

BURST_SIZE = 20_000
LATENCY_SAMPLE_SIZE = 50
IDLE_SUBSCRIPTION_COUNT = 1000
BURST_QUERY = f"SELECT count(pg_notify('c', n::text)) FROM generate_series(1, {BURST_SIZE}) n"
# The server writes the time into each payload just before it commits, so the publishing client
# adds nothing to the latency.
TIMESTAMP_QUERY = f"""
    DO $$ BEGIN FOR n IN 1..{LATENCY_SAMPLE_SIZE} LOOP
        PERFORM pg_sleep(0.001);
        PERFORM pg_notify('c', extract(epoch FROM clock_timestamp())::text);
        COMMIT;
    END LOOP; PERFORM pg_sleep(0.001); END $$"""


def create_counting_handler(call_count, is_async):
    """Return a handler, and a semaphore that it releases after every `call_count` calls."""
    completed, remaining_count = asyncio.Semaphore(0), call_count

    def handle_sync(*_):
        nonlocal remaining_count
        if not (remaining_count := remaining_count - 1):
            remaining_count = call_count
            completed.release()

    async def handle_async(*_):
        nonlocal remaining_count
        if not (remaining_count := remaining_count - 1):
            remaining_count = call_count
            completed.release()

    return handle_async if is_async else handle_sync, completed


def create_channel_names(channel_count):
    return [f"channel_{index}" for index in range(channel_count)]


async def sample_burst_cpu(listen, is_async, context):
    """Yield the process's CPU seconds per notification of one large transaction."""
    handler, completed = create_counting_handler(BURST_SIZE, is_async)
    async with listen(context.dsn, ["c"], handler), connect_asyncpg(context.dsn) as publisher:
        while True:
            started_at = time.process_time()
            await publisher.execute(BURST_QUERY)
            await completed.acquire()
            yield (time.process_time() - started_at) / BURST_SIZE


async def sample_latency(listen, is_async, context):
    """Yield the median seconds from the commit to the handler call."""
    deliveries = []

    def handle_sync(*arguments):
        deliveries.append((time.time(), arguments))

    async def handle_async(*arguments):
        deliveries.append((time.time(), arguments))

    handler = handle_async if is_async else handle_sync
    async with listen(context.dsn, ["c"], handler), connect_asyncpg(context.dsn) as publisher:
        while True:
            deliveries.clear()
            cpu_started_at = time.process_time()
            await publisher.execute(TIMESTAMP_QUERY)
            while len(deliveries) < LATENCY_SAMPLE_SIZE:
                await asyncio.sleep(0.01)
            cpu_seconds = (time.process_time() - cpu_started_at) / LATENCY_SAMPLE_SIZE
            latency = statistics.median(
                received_at - float(clients.get_payload(arguments))
                for received_at, arguments in deliveries
            )
            yield {"value": latency, "cpu_seconds": cpu_seconds}


async def sample_fan_out(channels, listen, is_async, context):
    """Subscribe once per entry of `channels`. Yield the seconds to notify all subscriptions."""
    handler, completed = create_counting_handler(len(channels), is_async)
    distinct_channels = list(dict.fromkeys(channels))
    query = "SELECT count(pg_notify(channel, '')) FROM unnest($1::text[]) channel"

    async def notify_all():
        await publisher.execute(query, distinct_channels)
        await completed.acquire()

    async with listen(context.dsn, channels, handler), connect_asyncpg(context.dsn) as publisher:
        while True:
            sample = await measure_throughput(notify_all)
            yield sample | {"value": 1 / sample["value"]}


async def sample_memory(listen, is_async, context):
    """Yield the bytes that tracemalloc attributes to one more idle subscription."""
    handler, _ = create_counting_handler(1, is_async)

    async def measure_memory(channel_count):
        tracemalloc.start()
        async with listen(context.dsn, create_channel_names(channel_count), handler):
            await asyncio.sleep(0.05)
            gc.collect()
            byte_count, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return byte_count

    yield await measure_memory(1)  # Loads the modules and fills the caches.
    while True:
        added_bytes = await measure_memory(1 + IDLE_SUBSCRIPTION_COUNT) - await measure_memory(1)
        yield added_bytes / IDLE_SUBSCRIPTION_COUNT


def build_case(table, name, style, sample, targets, *, unit="s", **options):
    """Return a case with this library in `style`, and with each peer that is a key of `targets`.

    `style` is "sync handler", "async handler" or "stream". A stream is compared with the peers'
    async handlers.
    """
    listen = clients.listen_with_stream if style == "stream" else clients.listen_with_handler
    peers = {
        "add_listener": clients.listen_with_asyncpg,
        "asyncpg-listen": clients.listen_with_asyncpg_listen,
    }
    return Case(
        table=table,
        name=name,
        unit=unit,
        subjects={
            "ResilientConnection": partial(sample, listen, style == "async handler"),
            **{peer: partial(sample, peers[peer], style != "sync handler") for peer in targets},
        },
        comparisons=[Comparison("ResilientConnection", *pair) for pair in targets.items()],
        scheduling=Scheduling.SEPARATE_SERVERS,
        **options,
    )


def build_burst_case(style, targets, **options):
    table = "CPU per notification in a burst"
    return build_case(table, style, style, sample_burst_cpu, targets, round_count=7, **options)


def build_latency_case(style, **options):
    targets = {"add_listener": 1 / 1.1}
    return build_case("Commit to handler", style, style, sample_latency, targets, **options)


def build_fan_out_case(name, channels, style="async handler", **options):
    sample, targets = partial(sample_fan_out, channels), {"add_listener": 1}
    return build_case(
        "Fan-out", f"{name}, {style}", style, sample, targets, round_count=7, **options
    )


CASES = [
    build_burst_case("sync handler", {"add_listener": None}),
    build_burst_case(
        "async handler",
        {"asyncpg-listen": 6, "add_listener": None},
        summary_label="CPU per notification in a burst",
    ),
    build_burst_case("stream", {"asyncpg-listen": None, "add_listener": None}),
    build_latency_case("sync handler"),
    build_latency_case("async handler", summary_label="Time from commit to handler"),
    build_latency_case("stream"),
    build_fan_out_case(
        "1,000 subscribers",
        ["c"] * 1000,
        "sync handler",
        summary_label="One notification to 1,000 sync handlers",
    ),
    build_fan_out_case("1,000 subscribers", ["c"] * 1000),
    build_fan_out_case(
        "10,000 subscribers", ["c"] * 10_000, summary_label="One notification to 10,000 subscribers"
    ),
    build_fan_out_case("1,000 channels", create_channel_names(1000)),
    build_fan_out_case(
        "10,000 channels",
        create_channel_names(10_000),
        summary_label="One notification on each of 10,000 channels",
    ),
    build_case(
        "Memory per idle subscription",
        "async handler",
        "async handler",
        sample_memory,
        {"add_listener": None, "asyncpg-listen": None},
        unit="B",
        limits={"value": 2000},
        round_count=1,
    ),
]
