"""Pruning expired messages."""

from datetime import timedelta

from durable_support import expire_messages, fetch_stored_payloads, publish_series, read_items
from support import wait_until

from asyncpg_resilient import durable


async def test_prune_keeps_recent_and_unhandled_messages(connection, admin):
    await (await durable.listen(connection, "c", print, name="away")).close()
    for channel, payload in [("c", "c1"), ("c", "c2"), ("c", "c3"), ("d", "d1"), ("d", "d2")]:
        await durable.publish(admin, channel, payload)
    await expire_messages(admin, "c1", "c3", "d1")
    await admin.execute("CALL resilient.prune()")
    assert await fetch_stored_payloads(admin) == ["c1", "c2", "c3", "d2"]
    await durable.forget(connection, "c", "away")
    await admin.execute("CALL resilient.prune()")
    assert await fetch_stored_payloads(admin) == ["c2", "c3", "d2"]


async def test_prune_gives_gap_only_to_reader_that_missed_message(client, admin):
    await publish_series(admin, 3)
    async with durable.subscribe(client, "c", after=0) as stream:
        first, second = await anext(stream), await anext(stream)
    await expire_messages(admin, "1", "2")
    await admin.execute("CALL resilient.prune()")
    for after, expected in [
        (0, ["[pruned]", "3"]),
        (first.id, ["[pruned]", "3"]),
        (second.id, ["3"]),
    ]:
        async with durable.subscribe(client, "c", after=after) as stream:
            assert await read_items(stream, len(expected)) == expected
    received = []
    await durable.listen(client, "c", received.append, name="new", on_gap=received.append)
    await wait_until(lambda: received)
    assert [message.payload for message in received] == ["3"]


async def test_open_reader_prunes_all_channels(connection, admin):
    await durable.install(connection, retention=timedelta(milliseconds=1))
    await publish_series(admin, 12_000)
    await admin.execute("SELECT resilient.publish(n::text, 'x') FROM generate_series(1, 100) n")
    async with durable.subscribe(connection, "unrelated"):
        await wait_until(lambda: admin.fetchval("SELECT NOT EXISTS (TABLE resilient.messages)"))
