"""The memory, statements and row versions that reading costs."""

import asyncio
import random
import tracemalloc
from contextlib import AsyncExitStack

import asyncpg
import pytest
from durable_support import (
    publish_series,
    read_items,
)
from support import (
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    durable,
)


async def fetch_read_statistics(conn):
    """Return the number of reads since the last call, and the blocks that they accessed."""
    row = await conn.fetchrow(
        "SELECT coalesce(sum(calls), 0), sum(shared_blks_hit + shared_blks_read)"
        " FROM pg_stat_statements WHERE query LIKE 'CALL resilient.read%'"
    )
    await conn.execute("SELECT pg_stat_statements_reset()")
    return tuple(row)


@pytest.mark.parametrize(("count", "padding"), [(60_000, 100), (100, 1_000_000)])
async def test_subscribe_to_backlog_uses_bounded_memory(connection, admin, count, padding):
    await publish_series(admin, count, f"n || repeat(' ', {padding})")
    async with durable.subscribe(connection, "c", after=0) as stream:
        tracemalloc.start()
        try:
            for n in range(1, count + 1):
                assert (await anext(stream)).payload.startswith(f"{n} ")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 12_000_000


async def test_subscribe_1000_streams_share_reads_and_send_none_when_idle(client, admin):
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(durable.subscribe(client, "c", after=0))
            for _ in range(1000)
        ]
        await fetch_read_statistics(admin)
        for n in range(10):
            await durable.publish(admin, "c", str(n))
            assert await read_items(streams[n], n + 1) == list(map(str, range(n + 1)))
        for n, stream in enumerate(streams):
            start = n + 1 if n < 10 else 0
            assert await read_items(stream, 10 - start) == list(map(str, range(start, 10)))
        waiting = asyncio.gather(*map(anext, streams))
        await durable.publish(admin, "c", "all")
        assert {message.payload for message in await waiting} == {"all"}
        assert (await fetch_read_statistics(admin))[0] <= 22

        waiting = asyncio.gather(*(anext(stream, None) for stream in streams))
        await wait_until(lambda: streams[0].is_current)
        await fetch_read_statistics(admin)
        await asyncio.sleep(0.3)
        assert (await fetch_read_statistics(admin))[0] == 0
    assert set(await waiting) == {None}


@pytest.mark.parametrize(
    "open_statement",
    ["SELECT 1", "INSERT INTO results DEFAULT VALUES", "SELECT resilient.publish('c', 'open')"],
    ids=["no write", "unrelated write", "publish"],
)
async def test_read_after_many_messages_behind_open_transaction_accesses_few_blocks(
    server, connection, admin, open_statement
):
    async def measure_blocks_per_read():
        for _ in range(2):  # The first round creates the plans.
            await fetch_read_statistics(admin)
            for _ in range(10):
                await durable.publish(admin, "c", "x")
                await anext(stream)
        read_count, block_count = await fetch_read_statistics(admin)
        return block_count / read_count

    async with (
        ResilientConnection(server.dsn) as other,
        durable.subscribe(connection, "c") as stream,
    ):
        initial_block_count = await measure_blocks_per_read()
        async with other.transaction():
            await other.execute(open_statement)
            await publish_series(admin, 30_000)
            await read_items(stream, 30_000)
            assert await measure_blocks_per_read() < initial_block_count + 25  # A deeper index.
        await durable.publish(admin, "c", "last")
        expected_payloads = ["open", "last"] if "publish" in open_statement else ["last"]
        assert await read_items(stream, len(expected_payloads)) == expected_payloads


async def test_number_single_messages_rarely_updates_channel_row(admin):
    async with admin.transaction():
        await admin.execute(
            "CREATE FUNCTION resilient.count_update() RETURNS trigger LANGUAGE plpgsql AS"
            " 'BEGIN INSERT INTO public.results DEFAULT VALUES; RETURN NULL; END';"
            "CREATE TRIGGER count_update AFTER UPDATE ON resilient.channels"
            " EXECUTE FUNCTION resilient.count_update()"
        )
    for _ in range(600):
        await durable.publish(admin, "c")
        await admin.execute("CALL resilient.number('c', NULL)")
    assert await admin.fetchval("SELECT count(DISTINCT id) FROM resilient.messages") == 600
    assert await admin.fetchval("SELECT count(*) FROM results") < 10


async def test_number_with_overlapping_transactions_orders_every_commit(server, admin):
    """Transactions stay open for random periods, while the scan start advances past them."""
    rng, expected_payloads = random.Random(0), []
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(asyncpg.create_pool(server.dsn, max_size=10))
        conns = [await stack.enter_async_context(pool.acquire()) for _ in range(5)]
        uncommitted_payloads = {conn: [] for conn in conns}
        for step in range(400):
            conn = rng.choice(conns)
            if not conn.is_in_transaction():
                await conn.execute("BEGIN")
            await durable.publish(conn, "c", str(step))
            uncommitted_payloads[conn].append(str(step))
            await admin.execute(
                "SELECT nextval('resilient.messages_seq_seq') FROM generate_series(1, 150)"
            )
            if rng.random() < 0.9 / (1 + 4 * conns.index(conn)):
                await conn.execute("COMMIT")
                expected_payloads += uncommitted_payloads[conn]
                uncommitted_payloads[conn].clear()
                await admin.execute("CALL resilient.number('c', NULL)")
        for conn in conns:
            await conn.execute("ROLLBACK")
    rows = await admin.fetch("SELECT payload FROM resilient.messages WHERE id > 0 ORDER BY id")
    assert [row[0] for row in rows] == expected_payloads
