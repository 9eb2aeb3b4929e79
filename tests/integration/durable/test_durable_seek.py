"""`seek` and `get_lag`."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest
from durable_support import (
    create_series,
    describe_items,
    expire_messages,
    get_results,
    get_stored_position,
    insert_results,
    publish_series,
)
from support import (
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    ResilientPool,
    durable,
)


@pytest.fixture(params=["listen", "consume"])
def start_reader(request, long_lease):
    """Return a function that starts the reader "n", with a handler of single items."""

    async def start_listener(db, handler):
        return await durable.listen(db, "c", handler, name="n", on_gap=handler)

    async def start_consumer(db, handler):
        return await durable.consume(
            db, "c", lambda _, batch: handler(*batch), name="n", batch_size=1, on_gap=handler
        )

    return start_listener if request.param == "listen" else start_consumer


async def test_seek_backward_makes_active_reader_replay(server, client, admin, start_reader):
    received = []
    await publish_series(admin, 3)
    subscription = await start_reader(client, received.append)
    await wait_until(lambda: len(received) == 3)
    async with ResilientConnection(server.dsn) as operator:
        await durable.seek(operator, "c", "n", after=0)
        # Until the last batch commits, the stored position is still the target of the next seek.
        await wait_until(lambda: len(received) == 6 and subscription.is_current)
        await durable.seek(operator, "c", "n", after=received[1].id)
        await wait_until(lambda: len(received) == 7)
    assert describe_items(received) == ["1", "2", "3", "1", "2", "3", "3"]


async def test_seek_forward_skips_failing_message(connection, admin, start_reader):
    failed, received = [], []

    def handle_message(message):
        if message.payload == "1":
            failed.append(message)
            raise ValueError
        received.append(message)

    await publish_series(admin, 2)
    await start_reader(connection, handle_message)
    await wait_until(lambda: failed)
    await durable.seek(connection, "c", "n", after=failed[0].id)
    await wait_until(lambda: received)
    assert [(message.payload, message.attempt) for message in received] == [("2", 1)]


async def test_seek_during_handler_is_not_overwritten_at_close(server, admin, start_reader):
    received, may_return = [], asyncio.Event()

    async def handle_message(message):
        received.append(message)
        if message.payload == "2":
            await may_return.wait()

    await publish_series(admin, 2)
    async with ResilientPool(server.dsn) as db:
        subscription = await start_reader(db, handle_message)
        await wait_until(lambda: len(received) == 2)
        closing = asyncio.create_task(subscription.close())
        await durable.seek(db, "c", "n", after=0)
        may_return.set()
        await closing
    assert get_stored_position(server) == 0


async def test_seek_of_closed_reader_applies_when_it_resumes(connection, admin, start_reader):
    received = []
    await (await start_reader(connection, received.append)).close()
    await publish_series(admin, 2)
    await durable.seek(connection, "c", "n", after=None)
    await durable.publish(admin, "c", "3")
    await start_reader(connection, received.append)
    await wait_until(lambda: received)
    assert describe_items(received) == ["3"]


async def test_seek_before_pruned_messages_gives_gap(connection, admin, start_reader):
    received = []
    await publish_series(admin, 2)
    await start_reader(connection, received.append)
    await wait_until(lambda: admin.fetchval("SELECT message_count = 0 FROM resilient.get_lag()"))
    await expire_messages(admin, "1")
    await admin.execute("CALL resilient.prune()")
    await durable.seek(connection, "c", "n", after=0)
    await wait_until(lambda: len(received) == 4)
    assert describe_items(received) == ["1", "2", "[pruned]", "2"]


async def test_seek_in_transaction_rebuilds_table_atomically(server, client, admin):
    await publish_series(admin, 3)
    await durable.consume(client, "c", insert_results, name="n")
    await wait_until(lambda: get_results(server))
    with suppress(ZeroDivisionError):
        async with client.transaction():
            await durable.seek(client, "c", "n", after=0)
            raise ZeroDivisionError
    await durable.publish(admin, "c", "4")
    await wait_until(lambda: "4" in get_results(server))
    assert get_results(server) == create_series(4)
    async with client.transaction():
        await client.execute("TRUNCATE results")
        await durable.seek(client, "c", "n", after=0)
    assert await wait_until(lambda: get_results(server)) == create_series(4)


async def test_seek_with_invalid_target_raises_and_changes_nothing(server, connection, admin):
    errors = []

    async def seek_own_reader(conn, messages):
        with pytest.raises(asyncpg.InterfaceError, match="outside the handler") as error_info:
            await durable.seek(connection, "c", "n", after=0)
        errors.append(error_info.value)

    await publish_series(admin, 1)
    await durable.consume(connection, "c", seek_own_reader, name="n")
    position = await wait_until(lambda: errors and get_stored_position(server))
    with pytest.raises(ValueError, match="no reader with name='typo'"):
        await durable.seek(connection, "c", "typo", after=0)
    for after in (7, position + 1, 2**63 - 1):
        with pytest.raises(ValueError, match=f"after={after} is not a message id"):
            await durable.seek(connection, "c", "n", after=after)
    assert get_stored_position(server) == position


async def test_get_lag_counts_numbered_and_unnumbered_messages_of_each_name(client, admin):
    assert await durable.get_lag(client) == []
    await (await durable.listen(client, "c", print, name="closed")).close()
    await publish_series(admin, 2)
    consumer = await durable.consume(client, "c", insert_results, name="done")
    await wait_until(lambda: consumer.is_current)
    await consumer.close()
    await durable.publish(admin, "c", "3")
    await durable.listen(client, "empty", print, name="active")
    times = [
        row[0]
        for row in await admin.fetch("SELECT published_at FROM resilient.messages ORDER BY 1")
    ]
    async with admin.transaction(), client.transaction(readonly=True):
        await durable.publish(admin, "c", "uncommitted")
        assert await durable.get_lag(client) == [
            durable.ReaderLag("c", "closed", 3, times[0], False),
            durable.ReaderLag("c", "done", 1, times[2], False),
            durable.ReaderLag("empty", "active", 0, None, True),
        ]
