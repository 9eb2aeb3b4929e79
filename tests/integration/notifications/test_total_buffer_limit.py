"""`max_total_buffer_bytes` bounds all buffers of a client together."""

import asyncio
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from notification_support import DeliveryLog, flush_notifications, send_numbers
from support import wait_until

LIMIT = 1_000_000
WIDTH = 1000  # A notification takes about 1,200 bytes.


@pytest.fixture
async def db(client_class, server):
    async with client_class(server.dsn, max_total_buffer_bytes=LIMIT) as client:
        yield client


async def send_and_flush(db, channel, count, start=0):
    for offset in range(start, start + count, 100):
        await send_numbers(db, channel, 100, offset, WIDTH)
        await flush_notifications(db)


async def read_numbers(stream, count):
    return [int((await anext(stream)).payload) for _ in range(count)]


async def test_total_limit_exceeded_overflows_only_largest_backlog(db):
    async with db.subscribe("large") as large, db.subscribe("small") as small:
        await send_and_flush(db, "large", 600)
        assert large.is_current
        await send_and_flush(db, "small", 300)
        assert not large.is_current
        gap = await anext(large)
        assert (gap.reason, gap.dropped) == ("overflow", 600)
        assert await read_numbers(small, 300) == list(range(300))


@pytest.mark.parametrize("channel_count", [1, 10])
async def test_stalled_streams_stay_within_total_limit_and_handler_gets_all(db, channel_count):
    channels, handled_count = [f"c{index % channel_count}" for index in range(10)], 0

    def count_notification(notification):
        nonlocal handled_count
        handled_count += 1

    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(db.subscribe(name)) for name in channels]
        await db.listen("c0", count_notification)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for channel in channels:
            await send_and_flush(db, channel, 400)
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
        assert sum(stream.is_current for stream in streams) <= 2
        await wait_until(lambda: handled_count == 400 * channels.count("c0"))


async def test_backlog_shared_by_subscribers_counts_once(db):
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(db.subscribe("orders")) for _ in range(20)]
        await send_and_flush(db, "orders", 500)
        for stream in streams:
            assert await read_numbers(stream, 500) == list(range(500))


async def test_closed_and_drained_subscriptions_free_their_share(db):
    for is_drained in (False, True, False):
        async with db.subscribe("orders") as stream:
            await send_and_flush(db, "orders", 600)
            if is_drained:
                await read_numbers(stream, 600)
                await send_and_flush(db, "orders", 600)
    assert db.stats().gaps == 0


async def test_blocked_handler_over_total_limit_gets_gap_with_dropped_count(db):
    log, unblocked = DeliveryLog(), asyncio.Event()

    async def handle_when_unblocked(notification):
        log.record(notification)
        await unblocked.wait()

    await db.listen("orders", handle_when_unblocked, on_gap=log.record)
    await send_and_flush(db, "orders", 1200)
    unblocked.set()
    await wait_until(lambda: log[-1] == f"{1199:0{WIDTH}}")
    assert log.summary.count("overflow") == 1
    assert log.count_missed() == log[1].dropped


@pytest.mark.parametrize("value", [0, -1, "1 GB", None, float("nan")])
def test_constructor_invalid_total_limit_raises_with_option_name(client_class, value):
    with pytest.raises((TypeError, ValueError), match="max_total_buffer_bytes"):
        client_class(max_total_buffer_bytes=value)
