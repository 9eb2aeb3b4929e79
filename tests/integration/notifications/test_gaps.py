"""Each notification is delivered, or a `Gap` marks the position of its loss."""

import asyncio
import contextlib
import itertools
import logging
import random
import tracemalloc
from datetime import UTC, datetime

import asyncpg
import pytest
from notification_support import DeliveryLog, send_numbers
from support import FAST_HEALTH_CHECK, count_backends, wait_until

from asyncpg_resilient import Backoff, DatabaseUnavailableError, Gap, ResilientConnection

DISCONNECT_COUNT = 25
FLOOD_SIZE = 20_000


@pytest.fixture
async def sender(postgres):
    conn = await asyncpg.connect(postgres.dsn)
    yield conn
    await conn.close()


@pytest.mark.parametrize("fault", ["terminate", "reset", "mid_stream"])
async def test_delivery_under_repeated_disconnects_is_ordered_with_gap_at_each_loss(
    client_class, proxy, sender, fault
):
    fast, slow, streamed, rng = DeliveryLog(), DeliveryLog(), DeliveryLog(), random.Random(1)

    async def handle_slowly(item):
        await asyncio.sleep(0)
        slow.record(item)

    async with (
        client_class(proxy.dsn, backoff=Backoff(0.002)) as db,
        db.subscribe("orders", "other") as stream,
    ):
        await fast.listen(db)
        await db.listen("orders", handle_slowly, on_gap=handle_slowly)
        read_task = asyncio.create_task(streamed.read_stream(stream))
        counter = itertools.count()

        async def send_next():
            await sender.execute(f"NOTIFY orders, '{(number := next(counter))}'")
            return str(number)

        for _ in range(DISCONNECT_COUNT):
            initial_gap_count = db.stats().gaps
            if fault == "terminate":
                await sender.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
                )
            elif fault == "reset":
                proxy.cut()
            else:
                proxy.cut_at("Notification", skip=rng.randrange(5))
            async with asyncio.timeout(15):
                while db.stats().gaps == initial_gap_count or not db.is_connected:
                    await send_next()
            for _ in range(rng.randrange(10)):
                await send_next()
        last = await send_next()
        await wait_until(lambda: all(log[-1:] == [last] for log in (fast, slow, streamed)))
        assert stream.is_current
        assert fast.subscription.is_current
    await read_task
    assert fast.count_missed() == slow.count_missed() == streamed.count_missed() > 0


async def test_reconnect_notification_in_listen_response_follows_gap(db, proxy, postgres, sender):
    log = await DeliveryLog().listen(db)
    proxy.delay(0.05)
    proxy.cut()
    postgres.sql("NOTIFY orders, 'missed'")
    counter = itertools.count(1)
    async with asyncio.timeout(20):
        while len(log) < 2:
            await sender.execute(f"NOTIFY orders, '{next(counter)}'")
    assert log.summary[0] == "reconnect"
    assert "missed" not in log


async def test_gap_spans_outage_and_arrives_after_listen_is_active(db, proxy, postgres):
    log = await DeliveryLog().listen(db)
    await db.notify("orders", "before")
    await wait_until(lambda: log)
    proxy.refuse()
    lost_at = datetime.now(UTC)
    await wait_until(lambda: not log.subscription.is_current)
    postgres.sql("NOTIFY orders, 'missed'")
    attempts = proxy.accepted
    await wait_until(lambda: proxy.accepted >= attempts + 3)
    assert log == ["before"]
    assert not db.is_connected
    healed_at = datetime.now(UTC)
    proxy.heal()
    await wait_until(lambda: log.subscription.is_current)
    postgres.sql("NOTIFY orders, 'after'")
    await wait_until(lambda: len(log) == 3)
    assert log.summary == ["before", "reconnect", "after"]
    assert log[1].since <= lost_at <= healed_at <= log[1].until
    assert (log[1].dropped, db.stats().gaps) == (0, 1)


@pytest.mark.parametrize("fault", ["restart", "crash", "silence"])
async def test_listen_after_server_fault_is_restored(client_class, postgres, proxy, fault):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        log = await DeliveryLog().listen(db)
        if fault == "silence":
            proxy.black_hole()
        else:
            await asyncio.to_thread(postgres.crash if fault == "crash" else postgres.stop)
            await asyncio.to_thread(postgres.start)
        await wait_until(lambda: log and db.is_connected)
        postgres.sql("NOTIFY orders, 'after'")
        await wait_until(lambda: log[-1] == "after")
        assert log.summary[0] == "reconnect"
        # A stale listening backend would block the server's notification queue.
        await wait_until(lambda: count_backends(postgres) == 2)


async def test_listen_behind_nat_idle_timeout_stays_connected(client_class, proxy, postgres):
    proxy.forget_idle(1.5)
    async with client_class(proxy.dsn, health_check_interval=0.1) as db:
        log = await DeliveryLog().listen(db)
        await asyncio.sleep(2)  # The idle period is the fault.
        await db.notify("orders", "still here")
        assert await wait_until(lambda: log) == ["still here"]
        assert db.stats().reconnects == 0


async def test_listen_new_channel_on_unresponsive_session_does_not_hang(
    client_class, proxy, postgres
):
    async with client_class(proxy.dsn, health_check_interval=None, health_check_timeout=0.5) as db:
        old = await DeliveryLog().listen(db)
        proxy.cut_at("Query", containing='LISTEN "new"', by="silence")
        new = await DeliveryLog().listen(db, "new")
        await wait_until(lambda: old and new)
        postgres.sql("NOTIFY new, 'received'")
        await wait_until(lambda: new.summary == ["reconnect", "received"])


@pytest.mark.parametrize("when", ["before", "after", "answered"])
async def test_reconnect_interrupted_during_listen_yields_one_gap(db, proxy, postgres, when):
    log = await DeliveryLog().listen(db)
    cuts = proxy.cut_at("Query", containing="LISTEN", when=when, times=3)
    proxy.cut()
    await wait_until(lambda: cuts.count == 3 and log and db.is_connected)
    postgres.sql("NOTIFY orders, 'after'")
    await wait_until(lambda: log[-1] == "after")
    assert log.summary == ["reconnect", "after"]


@pytest.mark.parametrize("count", [1000, 2500])
async def test_reconnect_many_channels_are_active_before_their_gaps(db, proxy, sender, count):
    logs = await asyncio.gather(*(DeliveryLog().listen(db, f"c{n}") for n in range(count)))
    proxy.cut()
    await wait_until(lambda: all(logs))
    assert db.is_connected
    await sender.execute("SELECT pg_notify('c' || n, n::text) FROM generate_series(0, $1) n", count)
    await wait_until(lambda: all(len(log) == 2 for log in logs))
    assert [log.summary for log in logs] == [["reconnect", str(n)] for n in range(count)]


@pytest.mark.parametrize("state", ["down", "never_up", "listen_refused"])
async def test_listen_during_outage_returns_and_later_yields_gap(
    client_class, proxy, postgres, state
):
    if state == "never_up":
        proxy.refuse()
    async with client_class(
        postgres.dsn if state == "listen_refused" else proxy.dsn,
        listen_dsn=proxy.dsn if state == "listen_refused" else None,
        background=state == "never_up",
    ) as db:
        proxy.refuse()
        log = await DeliveryLog().listen(db)
        assert not log.subscription.is_current
        assert not db.is_connected
        proxy.heal()
        await db.wait_connected()
        postgres.sql("NOTIFY orders, 'after'")
        await wait_until(lambda: log.summary == ["reconnect", "after"])


async def test_subscription_closed_during_outage_gets_no_gap(db, proxy):
    closed, remaining = await DeliveryLog().listen(db, "closed"), await DeliveryLog().listen(db)
    proxy.refuse()
    await wait_until(lambda: not closed.subscription.is_current)
    await closed.subscription.close()
    proxy.heal()
    await wait_until(lambda: remaining and db.is_connected)
    assert (closed, db.stats().channels) == ([], 1)


async def test_query_session_disconnect_causes_no_gap(db, proxy):
    log = await DeliveryLog().listen(db)
    proxy.cut_at("Execute", containing="SELECT 42")
    assert await db.fetchval("SELECT 42") == 42
    await db.notify("orders", "after")
    assert await wait_until(lambda: log) == ["after"]


async def test_reconnect_registration_longer_than_connect_timeout_succeeds(proxy, postgres, sender):
    channels = [f"user_{index}" for index in range(16_000)]
    async with (
        ResilientConnection(postgres.dsn, listen_dsn=proxy.dsn, timeout=1.5) as db,
        db.subscribe(*channels) as stream,
    ):
        proxy.delay(0.05)  # The round trips of the LISTEN queries alone exceed the timeout.
        proxy.cut()
        async with asyncio.timeout(40):
            assert (await anext(stream)).reason == "reconnect"
        assert db.is_connected
        await sender.execute("SELECT pg_notify(name, '') FROM unnest($1::text[]) name", channels)
        assert [(await anext(stream)).channel for _ in channels] == channels


# Handling a gap.


async def test_on_gap_reload_misses_no_change(db, proxy, postgres):
    postgres.sql("CREATE TABLE orders (id int)")
    order_ids = set()

    async def reload(gap):
        order_ids.update(row["id"] for row in await db.fetch("TABLE orders"))
        postgres.sql("INSERT INTO orders VALUES (2); NOTIFY orders, '2'")

    await db.listen("orders", lambda item: order_ids.add(int(item.payload)), on_gap=reload)
    proxy.refuse()
    postgres.sql("INSERT INTO orders VALUES (1); NOTIFY orders, '1'")
    proxy.heal()
    await wait_until(lambda: order_ids == {1, 2})


async def test_disconnect_during_on_gap_yields_second_gap(db, proxy):
    gaps, permits = [], asyncio.Semaphore(0)

    async def on_gap(gap):
        gaps.append(gap)
        await permits.acquire()

    subscription = await db.listen("orders", print, on_gap=on_gap)
    proxy.cut()
    await wait_until(lambda: gaps)
    assert not subscription.is_current
    proxy.cut()
    await wait_until(lambda: db.stats().gaps == 2)
    permits.release()
    await wait_until(lambda: len(gaps) == 2)
    assert not subscription.is_current
    permits.release()
    await wait_until(lambda: subscription.is_current)


async def test_on_gap_error_is_retried_before_later_notifications(db, proxy, postgres, caplog):
    calls = []

    def on_gap(gap):
        calls.append(("gap", subscription.is_current))
        if len(calls) == 1:
            postgres.sql("NOTIFY orders")
        if len(calls) < 3:
            raise RuntimeError("not yet")

    subscription = await db.listen(
        "orders", lambda _: calls.append(("received", subscription.is_current)), on_gap=on_gap
    )
    proxy.cut()
    await wait_until(lambda: len(calls) == 4)
    assert calls == [("gap", False)] * 3 + [("received", True)]
    assert caplog.text.count("on_gap for 'orders' failed") == 2


async def test_on_gap_task_cancelled_is_called_again(db, proxy):
    tasks = []

    async def on_gap(gap):
        tasks.append(asyncio.current_task())
        if len(tasks) == 1:
            await asyncio.Event().wait()

    subscription = await db.listen("orders", print, on_gap=on_gap)
    proxy.cut()
    await wait_until(lambda: tasks)
    tasks[0].cancel()
    await wait_until(lambda: subscription.is_current, timeout=5)
    assert len(tasks) == 2


@pytest.mark.parametrize("what", ["subscription", "client"])
async def test_close_with_failing_on_gap_does_not_wait(db, proxy, caplog, what):
    subscription = await db.listen("orders", print, on_gap=lambda gap: 1 / 0)
    proxy.cut()
    await wait_until(lambda: "on_gap for 'orders' failed" in caplog.text)
    await (subscription.close() if what == "subscription" else db.close(timeout=None))
    assert not subscription.is_current


async def test_add_listener_after_disconnect_is_restored_and_logs_warning(db, proxy, caplog):
    received = []
    await db.add_listener("orders", lambda *arguments: received.append(arguments[-1]))
    proxy.cut()
    (warning,) = await wait_until(
        lambda: [r for r in caplog.records if "'orders'" in r.getMessage()]
    )
    assert warning.levelno == logging.WARNING
    await db.notify("orders", "after")
    assert await wait_until(lambda: received) == ["after"]


async def test_stream_after_gap_is_current_at_next_anext(db, proxy):
    async with db.subscribe("orders") as stream, db.subscribe("orders") as other_stream:
        await db.notify("orders", "before")
        await anext(other_stream)
        assert stream.is_current
        proxy.cut()
        await wait_until(lambda: not stream.is_current)
        assert (await anext(stream)).payload == "before"
        assert (await anext(stream)).reason == "reconnect"
        assert not stream.is_current
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        assert stream.is_current


async def test_stream_after_max_attempts_raises_database_unavailable(client_class, proxy):
    async with client_class(proxy.dsn, backoff=Backoff(max_attempts=2)) as db:
        log = await DeliveryLog().listen(db)
        async with db.subscribe("orders") as stream:
            proxy.refuse()
            with pytest.raises(DatabaseUnavailableError, match="gave up"):
                await anext(stream)
        assert not log.subscription.is_current
        with pytest.raises(DatabaseUnavailableError):
            await db.listen("orders", print)


# Overflow.


async def test_flood_overflows_only_slow_subscribers(postgres, sender):
    limit, count, unblocked = 1024 * 1024, itertools.count(), asyncio.Event()
    stalled, unread, in_order = DeliveryLog(), DeliveryLog(), [0]

    def count_in_order(item):
        in_order[0] += int(item.payload) == next(count)

    async def handle_when_unblocked(item):
        stalled.append(item.payload)
        await unblocked.wait()

    async with (
        ResilientConnection(postgres.dsn) as db,
        db.subscribe("orders", max_buffer_bytes=limit) as stream,
    ):
        await db.listen("orders", count_in_order)
        slow = await db.listen(
            "orders", handle_when_unblocked, on_gap=stalled.append, max_buffer_bytes=limit
        )
        tracemalloc.start()
        try:
            for first in range(0, FLOOD_SIZE, 500):
                await send_numbers(sender, "orders", 500, first, width=1000)
                await wait_until(lambda first=first: in_order[0] == first + 500)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 4 * limit  # two buffers, one transaction, and one socket read
        assert not slow.is_current
        assert not stream.is_current
        unblocked.set()
        read_task = asyncio.create_task(unread.read_stream(stream))
        last = f"{FLOOD_SIZE - 1:01000}"
        await wait_until(lambda: stalled[-1:] == unread[-1:] == [last])
        assert slow.is_current
        assert stream.is_current
        assert db.stats().reconnects == 0
    await read_task
    for log in (stalled, unread):
        (gap,) = [item for item in log if isinstance(item, Gap)]
        assert (gap.reason, gap.dropped) == ("overflow", log.count_missed())


async def test_empty_payloads_count_against_buffer_limit(db):
    async with db.subscribe("orders", max_buffer_bytes=10_000) as stream:
        for _ in range(200):
            await db.notify("orders")
        await wait_until(lambda: not stream.is_current)
        assert (await anext(stream)).reason == "overflow"


async def test_notification_larger_than_buffer_yields_gap(db):
    log = await DeliveryLog().listen(db, max_buffer_bytes=1000)
    await db.notify("orders", "x" * 2000)
    await wait_until(lambda: log)
    await db.notify("orders", "small")
    await wait_until(lambda: log.summary == ["overflow", "small"])
    assert log[0].dropped == 1


async def test_overflows_mixed_with_disconnects_yield_gap_at_each_loss(db, proxy, sender):
    log, rng, sent_count = DeliveryLog(), random.Random(2), 0
    async with db.subscribe("orders", max_buffer_bytes=8000) as stream:
        for _ in range(150):
            burst_size = rng.choice([1, 5, 60])
            await send_numbers(sender, "orders", burst_size, sent_count)
            sent_count += burst_size
            if rng.random() < 0.1:
                proxy.cut()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.005):
                    for _ in range(rng.randrange(30)):
                        log.record(await anext(stream))
        read_task = asyncio.create_task(log.read_stream(stream))
        await db.fetchval("SELECT 1")
        await db.wait_connected()
        await send_numbers(sender, "orders", 1, sent_count)
        await wait_until(lambda: log[-1] == str(sent_count))
        assert stream.is_current
    await read_task
    assert log.count_missed()


# Where LISTEN cannot work.


async def test_listen_on_standby_raises_interface_error_and_queries_work(client_class, postgres):
    standby = postgres.standby()
    async with client_class(standby.dsn) as db:
        with pytest.raises(asyncpg.InterfaceError, match=r"standby.*listen_dsn"):
            await db.listen("orders", print)
        with pytest.raises(asyncpg.InterfaceError, match=r"standby.*listen_dsn"):
            async with db.subscribe("orders"):
                pass
        assert await db.fetchval("SELECT pg_is_in_recovery()")
        assert db.is_connected
        assert db.stats().channels == 0
    async with client_class(standby.dsn, listen_dsn=postgres.dsn) as db:
        log = await DeliveryLog().listen(db)
        postgres.sql("NOTIFY orders, 'from the primary'")
        assert await wait_until(lambda: log) == ["from the primary"]
        assert await db.fetchval("SELECT pg_is_in_recovery()")


async def test_listen_after_promotion_ignores_earlier_standby_error(client_class, postgres):
    standby = postgres.standby()
    async with client_class(standby.dsn) as db:
        with pytest.raises(asyncpg.InterfaceError, match="standby"):
            await db.listen("orders", print)
        standby.promote()
        log = await DeliveryLog().listen(db)
        await wait_until(lambda: log.subscription.is_current)


async def test_reconnect_to_standby_is_reported_and_retried_until_promotion(
    client_class, postgres, proxy, caplog
):
    standby, events = postgres.standby(), []
    async with client_class(proxy.dsn, on_event=events.append) as db:
        log = await DeliveryLog().listen(db)
        proxy.retarget(standby.dsn)
        proxy.cut()
        await wait_until(
            lambda: any(e.purpose == "listen" and "standby" in str(e.error) for e in events)
        )
        assert any(r.levelno == logging.ERROR and "listen_dsn" in r.message for r in caplog.records)
        assert await db.fetchval("SELECT pg_is_in_recovery()")
        assert not db.is_connected
        assert not log.subscription.is_current
        await asyncio.to_thread(standby.promote)
        await db.wait_connected()
        standby.sql("NOTIFY orders, 'after'")
        await wait_until(lambda: log.summary == ["reconnect", "after"])


async def test_listen_with_invalid_listen_dsn_raises_its_error(client_class, postgres):
    async with client_class(postgres.dsn, listen_dsn=f"{postgres.dsn}_misspelt") as db:
        with pytest.raises(asyncpg.InvalidCatalogNameError):
            await db.listen("orders", print)
        await db.wait_connected()
