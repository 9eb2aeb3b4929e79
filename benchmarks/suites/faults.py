"""Recovery time and errors of queries and of LISTEN after a fault."""

import asyncio
import time
from functools import partial
from urllib.parse import urlsplit

import asyncpg

from .. import listen_clients, query_clients
from ..harness.case import Case, Scheduling
from ..harness.timing import require
from ..query_clients import CLIENT_FACTORIES, READ_QUERY, SCHEMA, connect_asyncpg

READER_COUNT = 16
READ_RECOVERY_TIMEOUT = 15
LISTEN_RECOVERY_TIMEOUT = 40
STEADY_STATE_SECONDS = 0.3
# The period of each library's health check, over which the rounds spread their faults.
HEALTH_CHECK_INTERVAL = 3
ASYNCPG_LISTEN_CHECK_INTERVAL = 10

# A fault takes the worker context and a direct connection. It returns two Unix times: when the
# old backends became unreachable, and when recovery became possible.


async def terminate_backends(context, admin):
    started_at = await admin.fetchval(
        "SELECT min(date_part('epoch', clock_timestamp())), count(pg_terminate_backend(pid))"
        " FROM pg_stat_activity"
        " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    return time.time(), started_at


async def restart_server(downtime_seconds, context, admin):
    return await context.call_environment("restart_server", downtime_seconds)


async def start_black_hole(context, admin):
    await context.call_environment("start_black_hole")
    return time.time(), time.time()


class Reader:
    """Reads a row every 5 ms, and records the outcomes."""

    def __init__(self):
        self.error_count = 0
        self.successes = []  # the (start, end) of each read since the last error

    async def read_rows(self, adapter, stop_event):
        while not stop_event.is_set():
            started_at = time.time()
            try:
                await adapter.read_row(7)
            except Exception:
                self.error_count += 1
                self.successes.clear()
            else:
                self.successes.append((started_at, time.time()))
            await asyncio.sleep(0.005)

    def get_recovery_time(self, failed_at):
        """Return the end of the first success after `failed_at` and the last error, or None."""
        return next((end for start, end in self.successes if start > failed_at), None)


async def sample_read_recovery(open_client, inject_fault, context):
    """Yield the seconds until every reader has recovered from a fault."""
    count_attempts = partial(context.call_environment, "count_connect_attempts")
    yield
    while True:
        async with open_client(context.proxy_dsn) as adapter, connect_asyncpg(context.dsn) as admin:
            readers, stop_event = [Reader() for _ in range(READER_COUNT)], asyncio.Event()
            tasks = [asyncio.create_task(each.read_rows(adapter, stop_event)) for each in readers]
            while not all(reader.successes for reader in readers):
                await asyncio.sleep(0.01)
            await asyncio.sleep(STEADY_STATE_SECONDS)
            require(not any(reader.error_count for reader in readers), "no error before the fault")
            initial_attempt_count = await count_attempts()
            failed_at, recoverable_at = await inject_fault(context, admin)
            while True:
                await asyncio.sleep(0.2)  # Long enough to use each dead connection of a pool.
                recovery_times = [reader.get_recovery_time(failed_at) for reader in readers]
                has_recovered = all(recovery_times)
                if has_recovered or time.time() > recoverable_at + READ_RECOVERY_TIMEOUT:
                    break
            seconds = (
                max(recovery_times) - recoverable_at if has_recovered else READ_RECOVERY_TIMEOUT
            )
            sample = {
                "value": seconds,
                "timeouts": recovery_times.count(None),
                "errors": sum(reader.error_count for reader in readers),
                "connect_attempts": await count_attempts() - initial_attempt_count,
            }
            stop_event.set()
            await asyncio.wait(tasks, timeout=1)
            yield sample  # Before closing the client, which may block forever in a peer.


async def sample_listen_downtime(listen, check_interval, inject_fault, context):
    """Yield the seconds until a notification that was sent after a fault arrives."""
    arrival_times = []

    async def record_arrival(*arguments):
        if listen_clients.get_payload(arguments) == "after":
            arrival_times.append(time.time())

    yield
    async with (
        listen(context.proxy_dsn, ["c"], record_arrival),
        connect_asyncpg(context.dsn) as admin,
    ):
        await admin.execute("NOTIFY c, 'before'")
        await asyncio.sleep(0.1 + context.phase * check_interval)
        _, recoverable_at = await inject_fault(context, admin)
        publisher = await asyncpg.connect(context.dsn) if admin.is_closed() else admin
        deadline = recoverable_at + LISTEN_RECOVERY_TIMEOUT
        while not arrival_times and time.time() < deadline:
            await publisher.execute("NOTIFY c, 'after'")
            await asyncio.sleep(max(0.001, (time.time() - recoverable_at) / 200))
        yield {
            "value": min(arrival_times, default=deadline) - recoverable_at,
            "timeouts": int(not arrival_times),
        }


async def sample_channel_restore(client_class, context):
    """Yield the seconds until 1,000 subscriptions have their `Gap`, which follows LISTEN."""
    channels = [f"channel_{index}" for index in range(1000)]
    gaps, notifications = asyncio.Queue(), asyncio.Queue()
    async with client_class(context.dsn) as db, connect_asyncpg(context.dsn) as admin:
        for channel in channels:
            await db.listen(channel, notifications.put_nowait, on_gap=gaps.put_nowait)
        yield
        while True:
            await asyncio.sleep(STEADY_STATE_SECONDS)
            _, recoverable_at = await terminate_backends(context, admin)
            for _ in channels:
                await gaps.get()
            seconds = time.time() - recoverable_at
            await admin.execute("SELECT pg_notify(c, '') FROM unnest($1::text[]) c", channels)
            notified_channels = {(await notifications.get()).channel for _ in channels}
            require(notified_channels == set(channels), "a notification on every channel")
            yield seconds


async def sample_unresponsive_first_host(client_class, context):
    """Yield the seconds to open a client and read a row, if the first host never responds."""
    count_attempts = partial(context.call_environment, "count_connect_attempts")
    await context.call_environment("start_black_hole", True)
    unresponsive_address = urlsplit(context.proxy_dsn).netloc.partition("@")[2]
    yield
    while True:
        initial_attempt_count, started_at = await count_attempts(), time.time()
        async with client_class(context.dsn.replace("@", f"@{unresponsive_address},")) as db:
            await db.fetchrow(READ_QUERY, 7)
            seconds = time.time() - started_at
        require(await count_attempts() > initial_attempt_count, "an attempt on the first host")
        yield seconds


POOLS = {
    "ResilientPool": query_clients.open_resilient_pool,
    "asyncpg.Pool": query_clients.open_asyncpg_pool,
    "psycopg_pool": query_clients.open_psycopg_pool,
    "SQLAlchemy": query_clients.open_sqlalchemy_engine,
}
POOLS_WITH_CHECKS = POOLS | {
    "psycopg_pool, check": partial(query_clients.open_psycopg_pool, check_connections=True),
    "SQLAlchemy, pre-ping": partial(query_clients.open_sqlalchemy_engine, pool_pre_ping=True),
}


def build_read_case(name, inject_fault, pools, limits, **options):
    return Case(
        table=f"Recovery of {READER_COUNT} readers",
        name=name,
        unit="s",
        subjects={
            subject: partial(sample_read_recovery, open_client, inject_fault)
            for subject, open_client in pools.items()
        },
        limits={"errors": 0, **limits},
        schema=SCHEMA,
        **{"round_count": 1, "scheduling": Scheduling.SEPARATE_SERVERS, **options},
    )


def build_listen_case(name, inject_fault, limit_seconds, **options):
    listeners = {
        "ResilientConnection": (listen_clients.listen_with_handler, HEALTH_CHECK_INTERVAL),
        "asyncpg-listen": (
            listen_clients.listen_with_asyncpg_listen,
            ASYNCPG_LISTEN_CHECK_INTERVAL,
        ),
    }
    return Case(
        table="LISTEN downtime",
        name=name,
        unit="s",
        subjects={
            subject: partial(sample_listen_downtime, *arguments, inject_fault)
            for subject, arguments in listeners.items()
        },
        limits={"value": limit_seconds},
        round_count=3,
        scheduling=Scheduling.CONCURRENT,
        **options,
    )


def build_time_limit_case(name, sample, limit_seconds):
    return Case(
        table="Time limits",
        name=name,
        unit="s",
        subjects={"ResilientPool": partial(sample, CLIENT_FACTORIES["ResilientPool"])},
        limits={"value": limit_seconds},
        schema=SCHEMA,
        round_count=3,
    )


CASES = [
    build_read_case("terminated backends", terminate_backends, POOLS_WITH_CHECKS, {"value": 0.6}),
    build_read_case(
        "5 s outage",
        partial(restart_server, 5),
        POOLS,
        {"value": 0.6, "connect_attempts": 60},
        summary_label="Reads resume after a 5 s outage",
    ),
    build_read_case(
        "black hole",
        start_black_hole,
        POOLS_WITH_CHECKS,
        {"value": 7},
        scheduling=Scheduling.CONCURRENT,
        summary_label="Reads resume after a black hole",
    ),
    build_listen_case(
        "terminated backend",
        terminate_backends,
        0.05,
        summary_label="LISTEN resumes after a terminated backend",
    ),
    build_listen_case(
        "black hole", start_black_hole, 5.5, summary_label="LISTEN resumes after a black hole"
    ),
    build_time_limit_case("restore 1,000 channels", sample_channel_restore, 0.1),
    build_time_limit_case(
        "open with an unresponsive first host", sample_unresponsive_first_host, 0.5
    ),
]
