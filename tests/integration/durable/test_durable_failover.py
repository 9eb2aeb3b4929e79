"""The `Gap` that each kind of reader gets after a failover."""

import asyncio

import pytest
from durable_support import (
    create_detached_standby,
    describe_items,
    dump_schema,
    fail_over,
    get_results,
    insert_results,
    publish_payloads,
    read_items,
)
from support import (
    FAST_HEALTH_CHECK,
    count_rows,
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    ResilientPool,
    durable,
)
from asyncpg_resilient.testing import Postgres

pytestmark = pytest.mark.usefixtures("installed_schema")


async def test_failover_losing_delivered_messages_gives_one_gap_and_skips_none(
    client_class, postgres, proxy
):
    named = []
    async with client_class(proxy.dsn) as db, durable.subscribe(db, "c") as stream:
        await durable.listen(db, "c", named.append, name="n", on_gap=named.append)
        publish_payloads(postgres, "kept")
        await anext(stream)
        standby = await create_detached_standby(postgres)
        publish_payloads(postgres, "lost 1", "lost 2")
        lost = [await anext(stream), await anext(stream)]
        await wait_until(lambda: len(named) == 3)
        postgres.crash()
        standby.promote()
        new = [f"new {n}" for n in range(5)]
        publish_payloads(standby, *new)
        # Another reader numbers more messages than were lost, before `db` reconnects.
        async with (
            client_class(standby.dsn) as other,
            durable.subscribe(other, "c", after=lost[0].id) as resumed,
        ):
            assert await read_items(resumed, 6) == ["[failover]", *new]
        proxy.retarget(standby.dsn)
        assert await read_items(stream, 6) == ["[failover]", *new]
        await wait_until(lambda: len(named) >= 9)
    assert describe_items(named) == ["kept", "lost 1", "lost 2", "[failover]", *new]
    assert named[4].id > lost[1].id


async def test_failover_discards_shared_batches(postgres, proxy):
    standby = await create_detached_standby(postgres)
    async with (
        ResilientConnection(proxy.dsn, listen_dsn=postgres.dsn) as db,  # LISTEN is never restored.
        durable.subscribe(db, "c") as stream,
        durable.subscribe(db, "c"),
    ):
        publish_payloads(postgres, "lost")
        assert await read_items(stream, 1) == ["lost"]
        publish_payloads(postgres, "never read")
        await wait_until(lambda: not stream.is_current)
        postgres.crash()
        standby.promote()
        publish_payloads(standby, "new")
        proxy.retarget(standby.dsn)
        assert await read_items(stream, 2) == ["[failover]", "new"]


async def test_subscribe_after_id_from_former_primary_skips_no_new_message(postgres):
    standby = await create_detached_standby(postgres)
    standby.promote()
    ids = []
    for server, payload in [(standby, "new"), (postgres, "diverged")]:
        publish_payloads(server, payload)
        async with (
            ResilientConnection(server.dsn) as db,
            durable.subscribe(db, "c", after=0) as stream,
        ):
            ids.append((await anext(stream)).id)
    async with (
        ResilientConnection(standby.dsn) as db,
        durable.subscribe(db, "c", after=ids[1]) as stream,
    ):
        assert await read_items(stream, 2) == ["[failover]", "new"]


async def test_failover_gap_is_repeated_until_named_reader_handles_it(postgres, short_lease):
    received = []
    async with ResilientConnection(postgres.dsn) as db:
        await durable.listen(db, "c", received.append, name="n")
        standby = await create_detached_standby(postgres)
        publish_payloads(postgres, "lost")
        await wait_until(lambda: received)
    standby.promote()
    publish_payloads(standby, "new")

    def fail_on_gap(gap):
        received.append(gap)
        raise OSError

    async with ResilientConnection(standby.dsn) as db:
        subscription = await durable.listen(db, "c", received.append, name="n", on_gap=fail_on_gap)
        await wait_until(lambda: len(received) >= 3)
        await subscription.close()
        assert set(describe_items(received[1:])) == {"[failover]"}
        received.clear()  # The gap was not handled, so it is still pending.
        subscription = await durable.listen(
            db, "c", received.append, name="n", on_gap=received.append
        )
        await wait_until(lambda: len(received) >= 2)
        await subscription.close()
        await durable.listen(db, "c", received.append, name="n", on_gap=received.append)
        publish_payloads(standby, "later")
        await wait_until(lambda: len(received) >= 3)
    assert describe_items(received) == ["[failover]", "new", "later"]


async def test_failover_losing_undelivered_message_gives_each_running_reader_one_gap(
    postgres, proxy
):
    unnamed, named, consumed = [], [], []
    async with ResilientPool(proxy.dsn) as db, durable.subscribe(db, "c") as stream:
        await durable.listen(db, "c", unnamed.append, on_gap=unnamed.append)
        await durable.listen(db, "c", named.append, name="n", on_gap=named.append)
        await durable.consume(
            db, "c", lambda _, batch: consumed.extend(batch), name="m", on_gap=consumed.append
        )
        publish_payloads(postgres, "first")
        assert await read_items(stream, 1) == ["first"]
        await wait_until(
            lambda: count_rows(postgres, "resilient.get_lag() WHERE message_count = 0") == 2
        )
        standby = await create_detached_standby(postgres)
        proxy.refuse()
        publish_payloads(postgres, "lost")
        fail_over(postgres, standby, proxy)
        proxy.heal()
        assert await read_items(stream, 1) == ["[failover]"]  # It needs no new message.
        publish_payloads(standby, "last")
        assert await read_items(stream, 1) == ["last"]
        await wait_until(lambda: min(map(len, (unnamed, named, consumed))) >= 3)
    for received in (unnamed, named, consumed):
        assert describe_items(received) == ["first", "[failover]", "last"]


async def test_failover_while_reader_is_closed_gives_gap_when_it_resumes(postgres):
    async def listen_until(dsn, payload):
        received = []
        async with ResilientConnection(dsn) as db:
            await durable.listen(db, "c", received.append, name="n", on_gap=received.append)
            await wait_until(lambda: payload in describe_items(received))
        return received

    publish_payloads(postgres, "old")
    (old_message,) = await listen_until(postgres.dsn, "old")
    standby = await create_detached_standby(postgres)
    standby.promote()
    async with ResilientConnection(standby.dsn) as db:
        async with durable.subscribe(db, "c", after=old_message.id) as stream:
            assert await read_items(stream, 1) == ["[failover]"]
        publish_payloads(standby, "new")
        received = await listen_until(standby.dsn, "new")
        assert describe_items(received) == ["[failover]", "new"]
        publish_payloads(standby, "later")
        assert describe_items(await listen_until(standby.dsn, "later")) == ["later"]
        for after, expected_items in [
            (old_message.id, ["[failover]", "new"]),
            (received[-1].id, ["later"]),
            (0, ["old", "new"]),
        ]:
            async with durable.subscribe(db, "c", after=after) as stream:
                assert await read_items(stream, len(expected_items)) == expected_items


async def test_failover_to_restored_dump_gives_gap(postgres, proxy):
    async with Postgres() as copy, ResilientConnection(proxy.dsn) as db:
        copy.sql(dump_schema(postgres))
        async with durable.subscribe(db, "c") as stream:
            proxy.retarget(copy.dsn)
            proxy.cut()
            assert await read_items(stream, 1) == ["[failover]"]


@pytest.mark.parametrize("is_name_replicated", [True, False])
async def test_consume_after_failover_repeats_exactly_the_lost_transactions(
    postgres, proxy, short_lease, is_name_replicated
):
    """The standby lacks all effects, the id of message 3, and message 4."""
    async with ResilientPool(proxy.dsn) as db:
        if is_name_replicated:
            await (await durable.consume(db, "c", insert_results, name="n")).close()
        publish_payloads(postgres, "1", "2")
        await db.execute("CALL resilient.number('c', NULL)")
        publish_payloads(postgres, "3")
        standby = await create_detached_standby(postgres)
        publish_payloads(postgres, "4")
        await durable.consume(db, "c", insert_results, name="n")
        await wait_until(lambda: len(get_results(postgres)) == 4)
        fail_over(postgres, standby, proxy)
        publish_payloads(standby, "5")
        await wait_until(lambda: "5" in get_results(standby))
    assert get_results(standby) == ["1", "2", "3", "5"]


async def test_consume_after_failover_discards_batch_from_former_primary(postgres, proxy):
    has_started, may_continue = asyncio.Event(), asyncio.Event()

    async def insert_later(conn, messages):
        has_started.set()
        await may_continue.wait()
        await insert_results(conn, messages)

    async with ResilientPool(proxy.dsn) as db:
        await durable.consume(db, "c", insert_later, name="n")
        standby = await create_detached_standby(postgres)
        publish_payloads(postgres, "lost")
        await has_started.wait()
        fail_over(postgres, standby, proxy)
        may_continue.set()
        publish_payloads(standby, "new")
        await wait_until(lambda: "new" in get_results(standby))
    assert get_results(standby) == ["new"]


async def test_auxiliary_session_avoids_former_primary_that_is_still_running(postgres):
    standby = await create_detached_standby(postgres)
    hosts = {"host": [postgres.host, standby.host], "port": [postgres.port, standby.port]}
    async with ResilientConnection(postgres.dsn, **hosts, **FAST_HEALTH_CHECK) as db:
        standby.promote()
        await wait_until(lambda: db.fetchval("SELECT inet_server_port() = $1", standby.port))
        publish_payloads(postgres, "diverged")
        publish_payloads(standby, "new")
        async with durable.subscribe(db, "c", after=0) as stream, db.transaction():
            assert await read_items(stream, 1) == ["new"]
