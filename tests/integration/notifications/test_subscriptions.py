"""Subscriptions on a healthy server: order, names, limits, handlers, streams and closing."""

import asyncio
import contextlib
import logging
from contextvars import ContextVar

import anyio
import asyncpg
import pytest
from notification_support import flush_notifications, send_numbers
from support import count_backends, wait_until

from asyncpg_resilient import Gap, Notification, ResilientConnection, ResilientPool
from asyncpg_resilient.testing import Postgres


@pytest.fixture(scope="module")
def postgres():
    """These tests leave the server running, so they share one."""
    with Postgres() as server:
        yield server


@pytest.fixture
async def db(client_class, postgres):
    async with client_class(postgres.dsn) as client:
        yield client


def get_payloads(items):
    return [item.payload for item in items]


def format_numbers(count):
    return [str(number) for number in range(count)]


def get_log_records(caplog, level):
    return [record for record in caplog.records if record.levelno == level]


async def test_listen_notification_sent_immediately_arrives_with_sender_pid(db):
    received = []
    subscription = await db.listen("orders", received.append)
    pid = await db.fetchval("SELECT pg_backend_pid() FROM pg_notify('orders', '42')")
    await wait_until(lambda: received)
    assert received == [Notification("orders", "42", pid)]
    assert subscription.is_current
    assert (db.stats().channels, db.stats().gaps) == (1, 0)


async def test_listen_many_subscriptions_share_one_lazily_opened_session(client_class, postgres):
    client_filter = f"application_name = '{client_class.__name__}'"
    async with client_class(f"{postgres.dsn}?application_name={client_class.__name__}") as db:
        assert count_backends(postgres, client_filter) == 1
        await asyncio.gather(*(db.listen(f"c{n % 5}", print) for n in range(50)))
        assert count_backends(postgres, client_filter) == 2
        assert db.stats().channels == 5


async def test_listen_on_pool_with_min_size_zero_holds_no_query_session(postgres):
    received = []
    async with ResilientPool(f"{postgres.dsn}?application_name=listener_only", min_size=0) as db:
        await db.listen("orders", received.append)
        postgres.sql("NOTIFY orders")
        await wait_until(
            lambda: received and count_backends(postgres, "application_name = 'listener_only'") == 1
        )


async def test_subscribe_during_open_transaction_receives_notifications(db, postgres):
    async with db.transaction(), db.subscribe("orders") as stream:
        await db.execute("SELECT 1")
        postgres.sql("NOTIFY orders, 'meanwhile'")
        assert (await anext(stream)).payload == "meanwhile"


async def test_listen_in_rolled_back_transaction_stays_subscribed(db):
    received = []
    with contextlib.suppress(ZeroDivisionError):
        async with db.transaction():
            await db.listen("orders", received.append)
            await db.notify("orders", "rolled back")
            raise ZeroDivisionError
    await db.execute("UNLISTEN *")
    async with db.transaction():
        await db.notify("orders", "committed")
    await wait_until(lambda: received)
    assert get_payloads(received) == ["committed"]


async def test_subscribe_several_channels_preserves_send_order(db):
    sent = [("abc"[n % 3], str(n)) for n in range(900)]
    async with db.subscribe("a", "b") as ab_stream, db.subscribe("a", "b", "c", "a") as abc_stream:
        await db.execute(";".join(f"NOTIFY {channel}, '{n}'" for channel, n in sent))
        assert [(await anext(abc_stream))[:2] for _ in range(900)] == sent
        assert [(await anext(ab_stream))[:2] for _ in range(600)] == [
            s for s in sent if s[0] != "c"
        ]


async def test_subscribe_unusual_channel_names_match_exactly_after_reconnect(db, postgres):
    names = ["Orders.New", "orders.new", 'a"b', "x" * 63, "é" * 31, "a b", "*", "\\", "%s", "'"]
    names.append('x"; UNLISTEN *; --')
    async with db.subscribe(*names) as stream:
        for reconnected in (False, True):
            if reconnected:
                postgres.terminate_backends()
                assert isinstance(await anext(stream), Gap)
            for name in names:
                await db.notify(name, name)
                assert (await anext(stream))[:2] == (name, name)


@pytest.mark.parametrize(
    ("name", "limit"), [("x" * 64, "63"), ("é" * 32, "63"), ("", "empty"), ("a\0b", "NUL")]
)
async def test_listen_invalid_channel_name_raises_value_error(db, name, limit):
    with pytest.raises(ValueError, match=limit):
        await db.listen(name, print)
    with pytest.raises(ValueError, match=limit):
        await db.add_listener(name, print)
    with pytest.raises(ValueError, match=limit):
        db.subscribe("good", name)
    with pytest.raises(ValueError, match=limit):
        await db.notify(name)
    assert db.stats().channels == 0


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_notify_invalid_payload_raises_before_sending(db, in_transaction):
    async with db.subscribe("orders") as stream:
        async with db.transaction() if in_transaction else contextlib.nullcontext():
            for payload, limit in (("x" * 8000, "7,?999"), ("é" * 4000, "7,?999"), ("\0", "NUL")):
                with pytest.raises(ValueError, match=limit):
                    await db.notify("orders", payload)
            await db.notify("orders", "x" * 7999)
        assert (await anext(stream)).payload == "x" * 7999


async def test_listen_invalid_arguments_raise_immediately(db):
    with pytest.raises(TypeError, match="handler"):
        await db.listen("orders", None)
    with pytest.raises(TypeError, match="on_gap"):
        await db.listen("orders", print, on_gap="reload")
    with pytest.raises(TypeError, match="channel"):
        db.subscribe(["a", "b"])
    with pytest.raises(TypeError, match="payload"):
        await db.notify("orders", 42)
    with pytest.raises(ValueError, match="max_buffer_bytes"):
        await db.listen("orders", print, max_buffer_bytes=0)
    with pytest.raises(ValueError, match="at least one channel"):
        db.subscribe()
    with pytest.raises(asyncpg.InterfaceError, match="async with"):
        await anext(db.subscribe("orders"))


async def test_listen_untranslatable_channel_name_fails_only_that_subscription(
    client_class, postgres
):
    name = f"latin_{client_class.__name__.lower()}"
    postgres.sql(f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    received = []
    async with client_class(postgres.dsn, database=name) as db:
        await db.listen("orders", received.append)
        with pytest.raises(asyncpg.UntranslatableCharacterError):
            await db.listen("заказы", print)
        await db.wait_connected()
        await db.notify("orders")
        await wait_until(lambda: received)


async def test_subscribe_undeliverable_payload_yields_gap(client_class, postgres):
    name = f"ascii_{client_class.__name__.lower()}"
    postgres.sql(f"CREATE DATABASE {name} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    async with (
        client_class(postgres.dsn, database=name, health_check_interval=None) as db,
        db.subscribe("orders") as stream,
        asyncio.timeout(10),
    ):
        await db.execute("SELECT pg_notify('orders', chr(233))")  # not UTF-8
        await db.notify("orders", "next")
        assert isinstance(await anext(stream), Gap)


# Handlers.


async def test_handler_calls_of_one_subscription_never_overlap(db):
    steps = []

    async def handler(notification):
        steps.append(notification.payload)
        await asyncio.sleep(0.001)
        steps.append(notification.payload)

    await db.listen("orders", handler)
    for number in format_numbers(50):
        await db.notify("orders", number)
    await wait_until(lambda: len(steps) == 100)
    assert steps[::2] == steps[1::2] == format_numbers(50)


async def test_handler_blocked_does_not_delay_other_subscriptions(db):
    received, delayed, unblocked = [], [], asyncio.Event()

    async def handle_when_unblocked(notification):
        await unblocked.wait()
        delayed.append(notification)

    await db.listen("orders", handle_when_unblocked)
    await db.listen("orders", received.append)
    await send_numbers(db, "orders", 100)
    await wait_until(lambda: len(received) == 100)
    unblocked.set()
    await wait_until(lambda: len(delayed) == 100)
    assert get_payloads(delayed) == get_payloads(received) == format_numbers(100)


@pytest.mark.parametrize("error", [RuntimeError, StopIteration, asyncio.CancelledError])
async def test_handler_error_is_logged_and_delivery_continues(db, caplog, error):
    received = []

    def handler(notification):
        received.append(notification)
        raise error

    await db.listen("orders", handler)
    await send_numbers(db, "orders", 3)
    await wait_until(lambda: len(received) == 3)
    assert [record.exc_info[0] for record in get_log_records(caplog, logging.ERROR)] == [error] * 3
    assert db.is_connected


async def test_handler_task_cancelled_backlog_is_still_delivered(db):
    received, running = [], []

    async def handler(notification):
        received.append(notification)
        if notification.payload == "0":
            running.append(asyncio.current_task())
            await asyncio.Event().wait()

    await db.listen("orders", handler)
    await send_numbers(db, "orders", 3)
    await flush_notifications(db)
    await wait_until(lambda: running)
    running[0].cancel()
    await wait_until(lambda: get_payloads(received) == format_numbers(3), timeout=5)


async def test_handler_uses_client_without_subscriber_context(db):
    request, results = ContextVar("request", default=None), []

    async def handler(notification):
        async with db.transaction():
            results.append((request.get(), await db.fetchval("SELECT $1", notification.payload)))

    request.set("first")
    async with db.transaction():
        await db.listen("orders", handler)
    await db.notify("orders", "42")
    assert await wait_until(lambda: results) == [(None, "42")]


async def test_handler_context_variable_is_invisible_to_other_subscriptions(db):
    variable, observed_values = ContextVar("variable", default=None), []

    def handler(notification):
        observed_values.append(variable.get())
        variable.set("set by a handler")

    for _ in range(3):
        await db.listen("orders", handler)
    await db.notify("orders")
    await wait_until(lambda: observed_values == [None] * 3)


async def test_handler_closes_client_before_suspending_later_handlers_are_not_called(
    db, postgres, caplog
):
    results = []

    async def close_client(notification):
        await db.close(timeout=None)
        results.append(db.state)

    await db.listen("orders", close_client)
    await db.listen("orders", results.append)
    postgres.sql("NOTIFY orders")
    assert await wait_until(lambda: results) == ["closed"]
    assert not get_log_records(caplog, logging.ERROR)


async def test_subscription_close_waits_for_handler_and_discards_backlog(db):
    started, finished, unblocked = [], [], asyncio.Event()

    async def handler(notification):
        started.append(notification.payload)
        await unblocked.wait()
        finished.append(notification.payload)

    subscription = await db.listen("orders", handler)
    await send_numbers(db, "orders", 5)
    await wait_until(lambda: started)
    close_task = asyncio.create_task(subscription.close())
    await flush_notifications(db)
    assert not close_task.done()
    assert not subscription.is_current
    unblocked.set()
    await close_task
    assert finished == ["0"]
    await subscription.close()
    await db.notify("orders", "late")
    await flush_notifications(db)
    assert started == ["0"]


async def test_subscription_close_from_two_handlers_does_not_deadlock(db):
    subscriptions, done, both_running = [], [], asyncio.Barrier(2)

    async def handler(notification):
        await both_running.wait()
        for subscription in reversed(subscriptions):
            await subscription.close()
        done.append(notification.payload)

    subscriptions += [await db.listen("orders", handler) for _ in range(2)]
    await send_numbers(db, "orders", 3)
    assert await wait_until(lambda: len(done) == 2 and done) == ["0", "0"]
    assert db.stats().channels == 0


async def test_subscription_close_unlistens_only_after_last_subscriber(db, postgres):
    received = []
    first, second = await db.listen("shared", print), await db.listen("shared", received.append)
    await first.close()
    await db.notify("shared")
    await wait_until(lambda: received)
    await second.close()
    await wait_until(lambda: count_backends(postgres, """query = 'UNLISTEN "shared"'"""))


async def test_subscribe_during_unlisten_receives_notifications(db):
    for step_count in range(40):
        async with db.subscribe("orders") as stream:
            await db.notify("orders", str(step_count))
            assert (await anext(stream)).payload == str(step_count)
        for _ in range(step_count % 8):
            await asyncio.sleep(0)


async def test_add_listener_matches_asyncpg_signature_and_set_semantics(db):
    calls = []

    async def callback(*arguments):
        calls.append(arguments)

    await asyncio.gather(db.add_listener("orders", callback), db.add_listener("orders", callback))
    await db.add_listener("orders", callback)
    pid = await db.fetchval("SELECT pg_backend_pid() FROM pg_notify('orders', '42')")
    await wait_until(lambda: calls)
    await db.remove_listener("orders", callback)
    await db.remove_listener("orders", callback)
    await db.notify("orders", "43")
    await flush_notifications(db)
    assert calls == [(db, pid, "orders", "42")]
    assert db.stats().channels == 0


# Cancellation and closing.


async def test_anext_cancelled_loses_no_notification(db):
    async def send_all():
        for number in format_numbers(300):
            await db.notify("orders", number)

    received, cancelled_count = [], 0
    async with db.subscribe("orders") as stream, asyncio.TaskGroup() as group:
        group.create_task(send_all())
        while len(received) < 300:
            read_task = asyncio.ensure_future(anext(stream))
            for _ in range((len(received) + cancelled_count) % 5):
                await asyncio.sleep(0)
            read_task.cancel()
            try:
                received.append(await read_task)
            except asyncio.CancelledError:
                cancelled_count += 1
    assert get_payloads(received) == format_numbers(300)
    assert cancelled_count


async def test_anext_timeout_leaves_stream_usable(db):
    async with db.subscribe("orders") as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        with anyio.move_on_after(0.01):
            await anext(stream)
        await db.notify("orders", "42")
        assert (await asyncio.wait_for(anext(stream), 20)).payload == "42"


async def test_subscribe_cancelled_at_any_step_leaks_no_channel(db):
    async def run_subscriber(scope, channel):
        with scope:
            async with db.subscribe(channel, "shared") as stream:
                await anext(stream)

    for step_count in range(100):
        scope = anyio.CancelScope()
        task = asyncio.create_task(run_subscriber(scope, f"c{step_count}"))
        for _ in range(step_count % 25):
            await asyncio.sleep(0)
        (scope if step_count % 2 else task).cancel()
        await asyncio.wait([task])
        assert db.stats().channels == 0
    await flush_notifications(db)
    assert db.stats().reconnects == 0


async def test_client_close_ends_streams_and_waits_for_running_handler(db):
    results, started = [], asyncio.Event()

    async def handler(notification):
        started.set()
        await wait_until(lambda: db.state == "closed")
        results.append(await db.fetchval("SELECT 1"))

    subscription = await db.listen("orders", handler)
    async with db.subscribe("idle") as stream:
        read_task = asyncio.ensure_future(anext(stream, "ended"))
        await send_numbers(db, "orders", 3)
        await started.wait()
        await db.close()
        assert await read_task == "ended"
        assert not stream.is_current
    assert results == [1]
    assert not subscription.is_current
    await subscription.close()
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        await db.listen("orders", print)


async def test_client_close_during_first_listen_leaks_no_backend(client_class, postgres):
    for step_count in range(0, 60, 3):
        db = await client_class(f"{postgres.dsn}?application_name=short_lived").open()
        listen_task = asyncio.create_task(db.listen("orders", print))
        for _ in range(step_count):
            await asyncio.sleep(0.0002)
        await db.close()
        with contextlib.suppress(asyncpg.InterfaceError):
            assert not (await listen_task).is_current
    await wait_until(lambda: count_backends(postgres, "application_name = 'short_lived'") == 0)


async def test_subscribe_and_unsubscribe_from_100_tasks_causes_no_gap(
    client_class, postgres, caplog
):
    async def notify_and_receive(channel, payload):
        async with db.subscribe(channel) as stream:
            await db.notify(channel, payload)
            while (await anext(stream)).payload != payload:
                pass

    async def run_worker(number):
        done = asyncio.Event()

        async def handler(notification):
            await notify_and_receive(f"shared{number % 7}", f"handler {number}")
            done.set()

        subscription = await db.listen(f"own{number}", handler)
        await db.notify(f"own{number}")
        for index in range(4):
            await notify_and_receive(f"shared{(number + index) % 7}", f"{number} {index}")
        await done.wait()
        await subscription.close()

    async with client_class(postgres.dsn, health_check_interval=0.01) as db:
        await asyncio.gather(*map(run_worker, range(100)))
        stats = db.stats()
    assert (stats.channels, stats.reconnects, stats.gaps) == (0, 0, 0)
    assert not get_log_records(caplog, logging.ERROR)


async def test_listen_from_500_concurrent_tasks_activates_every_channel(db):
    channels, received = [f"c{index}" for index in range(500)], []
    await asyncio.gather(*(db.listen(channel, received.append) for channel in channels))
    await db.execute("SELECT pg_notify(name, '') FROM unnest($1::text[]) name", channels)
    await wait_until(lambda: [notification.channel for notification in received] == channels)


async def test_fan_out_to_3000_subscribers_yields_to_event_loop(db):
    delivery_lists = [[] for _ in range(3000)]
    calls = []
    for deliveries in delivery_lists:
        await db.listen(
            "orders", lambda item, deliveries=deliveries: (deliveries.append(item), calls.append(1))
        )
    send_task = asyncio.create_task(send_numbers(db, "orders", 3))
    max_calls_per_iteration = 0
    while len(calls) < 9000:
        initial_count = len(calls)
        await asyncio.sleep(0)
        max_calls_per_iteration = max(max_calls_per_iteration, len(calls) - initial_count)
    await send_task
    assert all(get_payloads(deliveries) == format_numbers(3) for deliveries in delivery_lists)
    assert max_calls_per_iteration < 3000  # No single loop iteration called every handler.


async def test_stream_with_backlog_yields_to_event_loop(db):
    async with db.subscribe("orders") as stream:
        await send_numbers(db, "orders", 5000)
        await flush_notifications(db)
        await anext(stream)
        other_task = asyncio.create_task(asyncio.sleep(0))
        for _ in range(4999):
            await anext(stream)
            if other_task.done():
                break
            sum(range(5000))  # work that never awaits
        assert other_task.done()


async def test_subscription_close_holding_only_session_does_not_wait_for_handler(
    postgres,
):
    results = []

    async def handler(notification):
        results.append(await db.fetchval("SELECT 1"))

    async with ResilientConnection(postgres.dsn) as db:
        subscription = await db.listen("orders", handler)
        async with db.transaction():
            postgres.sql("NOTIFY orders")
            await wait_until(lambda: db.stats().waiting)
            await subscription.close()
        await wait_until(lambda: results)
    assert results == [1]
