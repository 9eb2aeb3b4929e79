"""A handler that fails has missed its notification."""

import asyncio
from datetime import UTC, datetime

import pytest
from notification_support import DeliveryLog, flush_notifications, send_numbers
from support import wait_until

from asyncpg_resilient import ResilientConnection


@pytest.fixture
async def db(server):
    async with ResilientConnection(server.dsn) as client:
        yield client


def raise_sync(error):
    raise error


async def raise_async(error):
    raise error


async def raise_after_suspending(error):
    await asyncio.sleep(0)
    raise error


def raise_in_returned_task(error):
    return asyncio.create_task(raise_async(error))


@pytest.mark.parametrize("error", [ConnectionError, asyncio.CancelledError])
@pytest.mark.parametrize(
    "fail", [raise_sync, raise_async, raise_after_suspending, raise_in_returned_task]
)
async def test_handler_error_yields_gap_in_place_of_notification(db, fail, error):
    log, other_log = DeliveryLog(), await DeliveryLog().listen(db)

    def handler(notification):
        return fail(error) if notification.payload in "134" else log.record(notification)

    subscription = await db.listen("orders", handler, on_gap=log.record)
    await send_numbers(db, "orders", 5)
    await wait_until(lambda: len(log) == 5)
    assert log.summary == ["0", "handler_error", "2", "handler_error", "handler_error"]
    assert other_log == list("01234")
    assert subscription.is_current
    assert db.stats().gaps == 3


async def test_handler_error_is_current_is_false_until_on_gap_succeeds(db):
    gaps, can_reload = [], asyncio.Event()

    async def reload(gap):
        gaps.append((gap, subscription.is_current))
        if len(gaps) == 1:
            raise ConnectionError
        await can_reload.wait()

    subscription = await db.listen("prices", lambda _: raise_sync(ConnectionError), on_gap=reload)
    await flush_notifications(db)
    sent_at = datetime.now(UTC)
    await db.notify("prices")
    await wait_until(lambda: len(gaps) == 2)
    gap = gaps[0][0]
    assert gaps == [(gap, False)] * 2
    assert gap.since <= sent_at <= gap.until
    assert gap.dropped == 1
    assert not subscription.is_current
    can_reload.set()
    await wait_until(lambda: subscription.is_current)


async def test_handler_error_without_on_gap_records_no_gap(db, caplog):
    subscription = await db.listen("orders", lambda _: raise_sync(ConnectionError))
    await db.notify("orders")
    await wait_until(lambda: "the handler for 'orders' failed" in caplog.text)
    assert subscription.is_current
    assert db.stats().gaps == 0


async def test_handler_task_cancelled_yields_gap_before_backlog(db):
    log, tasks = DeliveryLog(), []

    async def handler(notification):
        if notification.payload == "0":
            tasks.append(asyncio.current_task())
            await asyncio.Event().wait()
        log.record(notification)

    await db.listen("orders", handler, on_gap=log.record)
    await send_numbers(db, "orders", 2)
    await wait_until(lambda: tasks)
    tasks[0].cancel()
    await wait_until(lambda: log.summary == ["handler_error", "1"])


async def test_handler_error_after_close_does_not_call_on_gap(db, caplog):
    gaps = []

    async def close_and_fail(notification):
        await subscription.close()
        raise ConnectionError

    subscription = await db.listen("orders", close_and_fail, on_gap=gaps.append)
    await db.notify("orders")
    await wait_until(lambda: "the handler for 'orders' failed" in caplog.text)
    await flush_notifications(db)
    assert gaps == []
