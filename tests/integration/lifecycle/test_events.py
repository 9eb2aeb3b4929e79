"""Events, log records, `state` and `stats()`, none of which may contain the password."""

import asyncio
import contextvars
import dataclasses
import logging
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import asyncpg
import pytest
from support import create_single_session_client, wait_until

from asyncpg_resilient import (
    Backoff,
    DatabaseUnavailableError,
    ResilientConnection,
    Stats,
)
from asyncpg_resilient._connect import supervisor
from asyncpg_resilient.testing import FaultProxy, Postgres

PASSWORD = "hunter2"


def get_log_records(caplog, minimum_level=logging.INFO):
    records = [
        r for r in caplog.records if r.name == "asyncpg_resilient" and r.levelno >= minimum_level
    ]
    return [(record.levelname, record.getMessage()) for record in records]


def get_event_kinds(events, purpose="query"):
    return [event.kind for event in events if event.purpose == purpose]


async def test_outage_emits_lost_retrying_and_connected_events_in_order(client_class, proxy):
    events = []

    def on_event(event):
        events.append(event)
        if event.attempt == 2:
            proxy.heal()

    async with client_class(proxy.dsn, backoff=Backoff(0.01, 2, jitter=0), on_event=on_event) as db:
        proxy.refuse()
        await wait_until(lambda: db.stats().reconnects)

    assert [(e.kind, e.attempt, e.delay, e.error is not None) for e in events] == [
        ("connected", 1, None, False),
        ("lost", 0, None, True),
        ("retrying", 1, 0.01, True),
        ("retrying", 2, 0.02, True),
        ("connected", 3, None, False),
        ("closed", 0, None, False),
    ]
    address = f"127.0.0.1:{urlsplit(proxy.dsn).port}"
    assert {(event.purpose, event.address) for event in events} == {("query", address)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].kind = "lost"


async def test_lost_event_for_each_purpose_contains_server_error(client_class, postgres):
    events = []
    async with client_class(postgres.dsn, on_event=events.append) as db:
        await db.listen("orders", print)
        postgres.terminate_backends()
        await wait_until(lambda: db.stats().reconnects == 2)
    assert get_event_kinds(events, "listen") == ["connected", "lost", "connected"]
    assert get_event_kinds(events, "query") == ["connected", "lost", "connected", "closed"]
    assert all("administrator command" in str(e.error) for e in events if e.kind == "lost")


async def test_open_with_permanent_error_emits_no_retrying_event(client_class, postgres, caplog):
    events = []
    with pytest.raises(asyncpg.InvalidCatalogNameError):
        await client_class(postgres.dsn, database="missing", on_event=events.append).open()
    assert "retrying" not in get_event_kinds(events)
    assert get_event_kinds(events)[-1] == "closed"


async def test_slow_on_event_blocks_no_call_and_receives_events_in_order(client_class, postgres):
    events, may_continue = [], asyncio.Event()

    async def on_event(event):
        await may_continue.wait()
        events.append(event)

    # A second session that is terminated while it connects would add events.
    async with create_single_session_client(client_class, postgres.dsn, on_event=on_event) as db:
        for _ in range(3):
            postgres.terminate_backends()
            assert await db.fetchval("SELECT 1") == 1
        may_continue.set()
    assert get_event_kinds(events) == ["connected", *["lost", "connected"] * 3, "closed"]


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_on_event_exception_is_logged_and_later_events_are_delivered(
    client_class, postgres, caplog, error
):
    events = []

    def on_event(event):
        events.append(event)
        raise error

    async with client_class(postgres.dsn, on_event=on_event) as db:
        postgres.terminate_backends()
        assert await db.fetchval("SELECT 1") == 1
    assert get_event_kinds(events) == ["connected", "lost", "connected", "closed"]
    assert get_log_records(caplog, logging.ERROR) == [("ERROR", "on_event failed")] * 4


async def test_on_event_can_use_client_and_inherits_no_context(client_class, postgres):
    request, results = contextvars.ContextVar("request", default=None), []

    async def on_event(event):
        if event.kind == "connected":
            results.append((request.get(), await db.fetchval("SELECT 1")))

    request.set("set before open()")
    db = client_class(postgres.dsn, on_event=on_event)
    async with db:
        assert await wait_until(lambda: results) == [(None, 1)]


async def test_close_with_blocked_on_event_returns_after_timeout(client_class, postgres):
    db = await client_class(postgres.dsn, on_event=lambda event: asyncio.Event().wait()).open()
    await db.close(0.05)
    assert db.state == "closed"


async def test_outage_logs_warning_on_disconnect_and_info_on_reconnect(client_class, proxy, caplog):
    async with client_class(proxy.dsn, name="shop 100%s") as db:
        caplog.set_level(logging.DEBUG, "asyncpg_resilient")
        proxy.refuse()
        await wait_until(lambda: proxy.accepted > 5)
        proxy.heal()
        await db.wait_connected()
    (loss_level, loss_message), (recovery_level, recovery_message) = get_log_records(caplog)
    assert (loss_level, recovery_level) == ("WARNING", "INFO")
    assert "was lost" in loss_message and "is back" in recovery_message
    assert sum("will be retried" in line for _, line in get_log_records(caplog, logging.DEBUG)) >= 5
    assert all(
        line.startswith("shop 100%s: ") for _, line in get_log_records(caplog, logging.DEBUG)
    )


async def test_long_outage_logs_periodic_reminders(db, proxy, caplog, monkeypatch):
    monkeypatch.setattr(supervisor, "OUTAGE_LOG_INTERVAL", 0.2)  # The default is 30 seconds.
    proxy.refuse()
    await wait_until(lambda: len(get_log_records(caplog)) >= 3)
    assert all("still down" in line for _, line in get_log_records(caplog)[1:])


async def test_health_check_logs_only_at_debug_level(client_class, postgres, caplog):
    async with client_class(postgres.dsn, health_check_interval=0.02):
        caplog.set_level(logging.DEBUG, "asyncpg_resilient")
        await wait_until(lambda: get_log_records(caplog, logging.DEBUG), timeout=5)
    assert not get_log_records(caplog)


async def test_state_and_stats_track_open_outage_and_close(client_class, proxy):
    db = client_class(proxy.dsn, name="shop")
    assert db.stats() == Stats("closed")
    async with db:
        await db.listen("orders", print)
        await db.listen("orders", print)
        assert db.stats() == Stats("connected", size=1, idle=1, channels=1)
        assert repr(db) == f"<{client_class.__name__} 'shop' connected>"
        async with db.acquire():
            stats = db.stats()
            assert stats.longest_hold > 0
            assert stats == Stats(
                "connected", size=1, idle=0, channels=1, longest_hold=stats.longest_hold
            )

        outage_start = datetime.now(UTC)
        proxy.refuse()
        await wait_until(lambda: db.stats().size == 0)
        call = asyncio.create_task(db.fetchval("SELECT 1"))
        await wait_until(lambda: db.stats().waiting == 1 and proxy.accepted > 4)
        outage_stats = db.stats()
        assert (outage_stats.state, db.is_connected, outage_stats.channels) == (
            "reconnecting",
            False,
            1,
        )
        assert outage_start <= outage_stats.down_since <= datetime.now(UTC)
        assert outage_stats.down_since.utcoffset() == timedelta(0)
        assert outage_stats.last_error is not None

        proxy.heal()
        await asyncio.gather(call, db.wait_connected())
        recovered_stats = db.stats()
        assert (recovered_stats.state, recovered_stats.down_since, recovered_stats.reconnects) == (
            "connected",
            None,
            2,
        )
        assert recovered_stats.gaps == 2
    closed_stats = db.stats()
    assert (closed_stats.state, closed_stats.size, closed_stats.idle, closed_stats.channels) == (
        "closed",
        0,
        0,
        0,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        closed_stats.size = 1


async def test_is_connected_during_listen_only_outage_is_false(client_class, postgres, proxy):
    async with client_class(postgres.dsn, listen_dsn=proxy.dsn) as db:
        await db.listen("orders", print)
        proxy.refuse()
        await wait_until(lambda: db.state == "reconnecting")
        assert await db.fetchval("SELECT 1") == 1
        assert not db.is_connected and db.stats().down_since is not None
        proxy.heal()
        await db.wait_connected()


def format_full_error(error):
    return repr(error) + "".join(traceback.format_exception(error))


@pytest.mark.parametrize("password_source", ["url", "pairs", "keyword", "function", "dsn function"])
async def test_password_is_absent_from_reprs_logs_and_errors(client_class, caplog, password_source):
    caplog.set_level(logging.DEBUG, "asyncpg_resilient")
    events = []
    async with Postgres(password=PASSWORD) as postgres, FaultProxy(postgres.dsn) as proxy:
        base_dsn = f"host={postgres.host} port={urlsplit(proxy.dsn).port} user=postgres"
        arguments = {
            "url": {"dsn": proxy.dsn, "listen_dsn": proxy.dsn},
            "pairs": {"dsn": f"{base_dsn} password={PASSWORD}"},
            "keyword": {"dsn": base_dsn, "password": PASSWORD},
            "function": {"dsn": base_dsn, "password": lambda: PASSWORD},
            "dsn function": {"dsn": lambda: proxy.dsn},
        }[password_source]
        backoff = Backoff(maximum=0.02, max_attempts=3)
        async with client_class(**arguments, backoff=backoff, on_event=events.append) as db:
            objects = [db, db.stats(), await db.listen("orders", print), db.subscribe("orders")]
            async with db.acquire() as conn:
                text = repr([*objects, conn, db.acquire(), vars(db)])
            postgres.sql("ALTER ROLE postgres PASSWORD 'another'")
            postgres.terminate_backends()
            with pytest.raises(DatabaseUnavailableError, match="InvalidPassword") as caught:
                await db.wait_closed()
    errors = [caught.value, *(event.error for event in events if event.error)]
    text += repr([events, db.stats()]) + caplog.text + "".join(map(format_full_error, errors))
    assert PASSWORD not in text


@pytest.mark.parametrize(
    "dsn_template",
    [
        "postgresql://app:{secret}/x@{address}/shop",
        "postgresql://app:x@{secret}@{address}/shop",
        "postgresql://app:{secret}@{address}:{secret}/shop",
        "postgresql:/app:{secret}@{address}/shop",
        "app:{secret}@{address}/shop",
        "mysql://app:{secret}@{address}/shop",
        "postgresql://app:{secret}@{address}/shop?sslmode=maybe",
        "postgresql://{address}/shop?password=x&{secret}",
        "host={host} port={port} password=x {secret}",
        "host={host} port={port} password='{secret}",
        "host={host} port={port} pasword={secret}",
    ],
)
async def test_open_with_malformed_dsn_does_not_expose_password(
    postgres, caplog, client_class, dsn_template
):
    caplog.set_level(logging.DEBUG, "asyncpg_resilient")
    dsn = dsn_template.format(
        secret=PASSWORD,
        host=postgres.host,
        port=postgres.port,
        address=f"{postgres.host}:{postgres.port}",
    )
    with pytest.raises((asyncpg.ClientConfigurationError, asyncpg.PostgresError)) as caught:
        await client_class(dsn).open()
    assert PASSWORD not in format_full_error(caught.value) + caplog.text


async def test_lost_event_under_load_does_not_report_client_close(postgres):
    """Under load, the FATAL message arrives in the same packet as the end of a response."""
    events = []

    async def read_forever():
        while True:
            await db.fetchval("SELECT 1")

    async with ResilientConnection(postgres.dsn, on_event=events.append) as db:
        reader = asyncio.create_task(read_forever())
        for count in range(1, 11):
            await asyncio.to_thread(postgres.terminate_backends)
            await wait_until(lambda count=count: db.stats().reconnects == count)
        reader.cancel()
        await asyncio.wait([reader])
    reasons = [str(event.error) for event in events if event.kind == "lost"]
    assert len(reasons) == 10
    assert not [reason for reason in reasons if "client closed" in reason]
