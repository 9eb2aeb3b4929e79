"""`listen`: retries and closing."""

import asyncio
import time

from durable_support import (
    publish_series,
    read_items,
)
from support import (
    get_library_tasks,
    wait_until,
)

from asyncpg_resilient import (
    durable,
)


async def test_listen_handler_error_retries_same_message(client, caplog):
    calls = []

    async def handler(message):
        calls.append((message.payload, message.attempt))
        await client.fetchval("SELECT 1")
        if calls[-1] == ("bad", 1):
            raise OSError("no mail server")
        if calls[-1] == ("bad", 2):
            raise asyncio.CancelledError

    subscription = await durable.listen(client, "c", handler)
    await durable.publish(client, "c", "bad")
    await durable.publish(client, "c", "good")
    await wait_until(lambda: len(calls) == 4 and subscription.is_current)
    assert calls == [("bad", 1), ("bad", 2), ("bad", 3), ("good", 1)]
    assert "no mail server" in caplog.text


async def test_subscription_close_from_handler_stores_position(client):
    received = []

    async def handler(message):
        await subscription.close()
        received.append(message.payload)

    subscription = await durable.listen(client, "c", handler, name="n")
    await publish_series(client, 2)
    await wait_until(lambda: received)
    await subscription.close()
    await durable.listen(
        client, "c", lambda message: received.append(f"then {message.payload}"), name="n"
    )
    await wait_until(lambda: len(received) > 1)
    assert received == ["1", "then 2"]


async def test_client_close_from_handler_completes(client):
    async def handler(message):
        await client.close(timeout=None)

    subscription = await durable.listen(client, "c", handler, name="n")
    await durable.publish(client, "c", "stop")
    async with asyncio.timeout(20):
        await client.wait_closed()
        await subscription.close()
    assert not subscription.is_active


async def test_listen_blocking_handler_with_backlog_stores_position(connection, admin):
    await publish_series(admin, 5000)
    received = []
    subscription = await durable.listen(
        connection, "c", lambda message: (received.append(message), time.sleep(0.002)), name="n"
    )
    await wait_until(lambda: admin.fetchval("SELECT handled_id FROM resilient.readers"))
    assert len(received) < 5000
    await subscription.close()


async def cancel_library_tasks():
    """Do what a signal handler that cancels all tasks does to the client."""
    tasks = [task for task in get_library_tasks() if task.cancel()]
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_cancelling_all_tasks_interrupts_no_reader_permanently(client, admin):
    listened, consumed = [], []
    await durable.listen(client, "c", listened.append)
    await durable.consume(client, "c", lambda _, batch: consumed.extend(batch), name="n")
    async with durable.subscribe(client, "c") as stream:
        await wait_until(lambda: client.stats().channels)
        await cancel_library_tasks()
        await durable.publish(admin, "c", "1")
        assert await read_items(stream, 1) == ["1"]
    await wait_until(lambda: listened and consumed)


async def test_client_close_after_cancelling_all_tasks_releases_lease(client, admin, long_lease):
    subscription = await durable.listen(client, "c", print, name="n")
    await wait_until(lambda: subscription.is_current)
    await cancel_library_tasks()
    await client.close()
    assert await admin.fetchval("SELECT holder FROM resilient.readers") is None
