"""The metrics of `otel.instrument`, read through the real OpenTelemetry SDK."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest
from opentelemetry.sdk.metrics.export import Gauge
from support import wait_until

from asyncpg_resilient import (
    DatabaseUnavailableError,
    Gap,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
    TooManyRequestsError,
    durable,
)
from asyncpg_resilient._client.lifecycle import ClientLifecycle
from asyncpg_resilient._pool.pool import SessionPool
from asyncpg_resilient._pool.wait_queue import WaitQueue
from asyncpg_resilient.otel import instrument


async def force_reconnect(db, proxy):
    reconnect_count = db.stats().reconnects
    proxy.cut()
    await wait_until(lambda: db.stats().reconnects > reconnect_count and db.is_connected)


async def test_metric_names_units_and_attributes_follow_semantic_conventions(sdk, postgres):
    async with sdk.instrument(ResilientPool(postgres.dsn, name="shop")) as db:
        await db.fetchval("SELECT 1")
        metrics = sdk.get_metrics()

    def get_instrument_kind(data):
        if isinstance(data, Gauge):
            return "gauge"
        return {True: "counter", False: "up-down counter"}.get(
            getattr(data, "is_monotonic", None), "histogram"
        )

    assert {
        name: (get_instrument_kind(metric.data), metric.unit) for name, metric in metrics.items()
    } == {
        "db.client.connection.count": ("up-down counter", "{connection}"),
        "db.client.connection.limit": ("up-down counter", "{connection}"),
        "db.client.connection.max": ("up-down counter", "{connection}"),
        "db.client.connection.idle.max": ("up-down counter", "{connection}"),
        "db.client.connection.idle.min": ("up-down counter", "{connection}"),
        "db.client.connection.pending_requests": ("up-down counter", "{request}"),
        "db.client.connection.timeouts": ("counter", "{timeout}"),
        "db.client.connection.create_time": ("histogram", "s"),
        "db.client.connection.wait_time": ("histogram", "s"),
        "db.client.connection.use_time": ("histogram", "s"),
        "db.client.operation.duration": ("histogram", "s"),
        "asyncpg_resilient.clients": ("up-down counter", "{client}"),
        "asyncpg_resilient.reconnects": ("counter", "{reconnect}"),
        "asyncpg_resilient.gaps": ("counter", "{gap}"),
        "asyncpg_resilient.retries": ("counter", "{retry}"),
        "asyncpg_resilient.unknown_outcomes": ("counter", "{call}"),
        "asyncpg_resilient.rejected": ("counter", "{call}"),
        "asyncpg_resilient.longest_wait": ("gauge", "s"),
        "asyncpg_resilient.longest_hold": ("gauge", "s"),
    }
    assert [dict(p.attributes) for p in metrics["db.client.connection.count"].data.data_points] == [
        {"db.client.connection.pool.name": "shop", "db.client.connection.state": state}
        for state in ("idle", "used")
    ]
    assert sdk.get_point("wait_time").explicit_bounds[0] < 0.001


async def test_connection_counts_track_idle_exhausted_and_closed_pool(sdk, postgres):
    def get_usage():
        idle, used = sdk.get_value("count", "idle"), sdk.get_value("count", "used")
        return idle, used, sdk.get_value("pending_requests")

    def get_limits():
        return [sdk.get_value(name) for name in ("idle.min", "idle.max", "max", "limit")]

    async with sdk.instrument(ResilientPool(postgres.dsn, min_size=2, max_size=3)) as db:
        assert get_usage() == (2, 0, 0)
        assert get_limits() == [2, 3, 3, 3]
        async with db.acquire(), db.acquire(), db.acquire():
            waiter = asyncio.create_task(db.fetchval("SELECT 1"))
            await wait_until(lambda: get_usage() == (0, 3, 1))
            with pytest.raises(TimeoutError):
                await db.acquire(timeout=0.01)
        await waiter
        assert get_usage() == (3, 0, 0)
        assert sdk.get_value("timeouts") == 1
        assert sdk.get_point("create_time").count == 3
    assert get_usage() == (0, 0, 0)
    assert get_limits() == [0, 0, 0, 0]
    assert sdk.get_value("clients", "closed") == 1


async def test_use_time_and_wait_time_record_queued_calls(sdk, postgres):
    async with sdk.instrument(ResilientConnection(postgres.dsn)) as db:
        start_time = time.monotonic()
        await asyncio.gather(db.execute("SELECT pg_sleep(0.2)"), db.execute("SELECT 1"))
        elapsed = time.monotonic() - start_time
    for histogram in (sdk.get_point("use_time"), sdk.get_point("wait_time")):
        assert histogram.count == 2
        assert 0.19 < histogram.max <= elapsed


async def test_outage_updates_client_state_and_records_downtime(sdk, client_class, postgres):
    async with sdk.instrument(client_class(postgres.dsn, wait_timeout=1)) as db:
        assert (sdk.get_value("clients", "connected"), sdk.get_value("reconnects")) == (1, 0)
        start_time = time.monotonic()
        await asyncio.to_thread(postgres.stop)
        with pytest.raises(DatabaseUnavailableError):
            await db.fetchval("SELECT 1")
        assert (
            sdk.get_value("clients", "connected"),
            sdk.get_value("clients", "reconnecting"),
        ) == (0, 1)
        assert sdk.get_value("timeouts") == 1
        await asyncio.to_thread(postgres.start)
        await db.wait_connected()
        assert (sdk.get_value("clients", "connected"), sdk.get_value("reconnects")) == (1, 1)
        assert 0.9 < sdk.get_point("downtime").sum <= time.monotonic() - start_time


async def test_lost_responses_increment_retry_and_unknown_outcome_counters(sdk, db, proxy):
    await sdk.instrument(db).execute("CREATE TABLE items (value int)")
    assert (sdk.get_value("retries"), sdk.get_value("unknown_outcomes")) == (0, 0)
    proxy.cut_at("DataRow", containing="first attempt")
    assert await db.fetchval("SELECT 'first attempt'") == "first attempt"
    proxy.cut_at("CommandComplete", containing="INSERT")
    with pytest.raises(OutcomeUnknownError):
        await db.execute("INSERT INTO items VALUES (1)")
    assert (sdk.get_value("retries"), sdk.get_value("unknown_outcomes")) == (1, 1)


async def test_exhausted_pool_reports_longest_wait_longest_hold_and_rejections(sdk, postgres):
    async with sdk.instrument(ResilientPool(postgres.dsn, max_size=1, max_waiting=1)) as db:
        async with db.acquire():
            waiter = asyncio.create_task(db.fetchval("SELECT 1"))
            await wait_until(lambda: sdk.get_value("longest_wait") > 0.05)
            assert sdk.get_value("longest_wait") < sdk.get_value("longest_hold")
            with pytest.raises(TooManyRequestsError):
                await db.fetchval("SELECT 1")
        await waiter
        assert sdk.get_value("rejected") == 1
        assert (sdk.get_value("longest_wait"), sdk.get_value("longest_hold")) == (0, 0)


async def test_gauge_of_clients_with_same_name_is_their_maximum(sdk, postgres):
    async with (
        sdk.instrument(ResilientPool(postgres.dsn)) as first,
        sdk.instrument(ResilientPool(postgres.dsn)) as second,
        first.acquire(),
        second.acquire(),
    ):
        await wait_until(lambda: second.stats().longest_hold > 0.1)
        assert first.stats().longest_hold < sdk.get_value("longest_hold")
        assert sdk.get_value("longest_hold") < first.stats().longest_hold


async def test_instrument_called_twice_counts_client_once(sdk, db, proxy):
    sdk.instrument(sdk.instrument(db))
    await db.fetchval("SELECT 1")
    assert sdk.get_point("use_time").count == 1
    await force_reconnect(db, proxy)
    assert sdk.get_value("reconnects") == 1
    assert sdk.get_value("clients", "connected") == 1


async def test_reconnect_counter_accumulates_across_reopen(sdk, client_class, proxy):
    db = sdk.instrument(client_class(proxy.dsn))
    for _ in range(2):
        async with db:
            await force_reconnect(db, proxy)
    assert sdk.get_value("reconnects") == sdk.get_point("downtime").count == 2


async def test_gap_counter_accumulates_across_reopen(sdk, client_class, proxy):
    db = sdk.instrument(client_class(proxy.dsn))
    for _ in range(2):
        async with db, db.subscribe("a") as first, db.subscribe("b") as second:
            proxy.cut()
            assert isinstance(await anext(first), Gap)
            assert isinstance(await anext(second), Gap)
    assert sdk.get_value("gaps") == 4


async def test_gap_counter_includes_durable_gaps(sdk, db):
    await durable.install(sdk.instrument(db))
    await durable.publish(db, "orders", "1")
    async with durable.subscribe(db, "orders", after=2**62) as stream:
        assert isinstance(await anext(stream), Gap)
    assert sdk.get_value("gaps") == 1


async def test_metrics_are_grouped_and_summed_by_client_name(sdk, postgres):
    async with (
        sdk.instrument(ResilientPool(postgres.dsn, min_size=2, name="shop")),
        sdk.instrument(ResilientConnection(postgres.dsn)),
        sdk.instrument(ResilientPool(postgres.dsn, min_size=3)),
    ):
        assert sdk.get_value("count", "shop", "idle") == 2
        assert sdk.get_value("count", "asyncpg_resilient", "idle") == 4
        assert sdk.get_value("clients", "asyncpg_resilient", "connected") == 2


def test_meter_provider_reports_only_its_own_clients(sdk):
    other_sdk = type(sdk)()
    clients = (
        sdk.instrument(ResilientPool(name="first")),
        other_sdk.instrument(ResilientPool(name="second")),
    )
    for owner_sdk, db in zip((sdk, other_sdk), clients, strict=True):
        assert [*owner_sdk.get_point("limit").attributes.values()] == [db.name]


async def test_unreferenced_client_is_collected_and_no_longer_reported(sdk, client_class, postgres):
    async with sdk.instrument(client_class(postgres.dsn)) as db:
        await db.fetchval("SELECT 1")
        assert sdk.get_points("count")
    client_reference = weakref.ref(db)
    del db
    gc.collect()
    assert client_reference() is None
    assert not sdk.get_points("count")
    assert sdk.get_point("use_time").count == 1


async def test_collection_from_another_thread_during_pool_changes_reports_valid_counts(
    sdk, postgres
):
    """A periodic reader collects on its own thread, which can lose the GIL at any line."""
    stop, traced_functions = threading.Event(), set()

    traced_modules = (SessionPool.__module__, WaitQueue.__module__, ClientLifecycle.__module__)

    def yield_at_each_line(frame, event, arg):
        if frame.f_globals["__name__"].startswith(traced_modules):
            traced_functions.add(frame.f_code.co_name)
            time.sleep(0.001)
            return yield_at_each_line
        return None

    def collect_values():
        sys.settrace(yield_at_each_line)
        try:
            values = []
            while not stop.is_set():
                values += [point.value for point in sdk.get_points("count")]
            return values
        finally:
            sys.settrace(None)

    async with sdk.instrument(ResilientPool(postgres.dsn, min_size=4, max_size=4)) as db:
        collector = asyncio.create_task(asyncio.to_thread(collect_values))
        try:
            for _ in range(10):
                await asyncio.gather(*(db.execute("SELECT pg_sleep(0.01)") for _ in range(12)))
                await db.expire_connections()
        finally:
            stop.set()
        values = await collector
    assert values and min(values) >= 0
    assert {"get_stats", "get_held_entries", "get_longest_wait"} <= traced_functions


def test_instrument_with_non_client_raises_type_error():
    with pytest.raises(TypeError, match="ResilientConnection or ResilientPool, not str"):
        instrument("postgresql://")


def test_global_provider_set_between_instrument_calls_reports_all_clients():
    script = """
import sys
from asyncpg_resilient import ResilientPool, durable
assert "opentelemetry" not in sys.modules

from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from asyncpg_resilient.otel import instrument

early, late, explicit = (ResilientPool(name=name) for name in ("early", "late", "explicit"))
instrument(early)
provider = MeterProvider([reader := InMemoryMetricReader()])
set_meter_provider(provider)
instrument(late)
instrument(explicit, meter_provider=provider)
for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
    if metric.name == "db.client.connection.limit":
        print(*(name for point in metric.data.data_points for name in point.attributes.values()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("early late explicit\n", "")


async def test_durable_lag_is_reported_while_reader_is_open(sdk, db, monkeypatch):
    monkeypatch.setattr(durable._lag, "MIN_MONITOR_INTERVAL", 0.05)
    may_return = asyncio.Event()
    await durable.install(sdk.instrument(db))
    for payload in "12":
        await durable.publish(db, "orders", payload)
    consumer = await durable.consume(db, "orders", lambda *_: may_return.wait(), name="mailer")
    await wait_until(lambda: sdk.get_points("durable.lag.messages"))
    assert sdk.get_value("durable.lag.messages", "orders", "mailer") == 2
    assert 0 < sdk.get_value("durable.lag.age", "orders", "mailer") < 60
    may_return.set()
    await wait_until(lambda: sdk.get_value("durable.lag.messages") == 0)
    assert sdk.get_value("durable.lag.age") == 0
    await consumer.close()
    assert not sdk.get_points("durable.lag.messages")
