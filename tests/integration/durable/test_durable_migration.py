"""Databases that earlier releases created, and their migration."""

import asyncio
import re
import uuid
from datetime import timedelta

import asyncpg
import pytest
from durable_support import (
    describe_items,
    dump_schema,
    read_fixture,
    read_items,
)
from support import (
    count_backends,
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    durable,
)

FORMAT_1_READ_SQL = "CALL resilient.read('c', $1, NULL, NULL, NULL, NULL, NULL, NULL)"
FORMAT_1_ACQUIRE_SQL = "CALL resilient.take_turn('c', $1, $2, 7, NULL, NULL, NULL, NULL)"
FORMAT_1_RENEW_SQL = "CALL resilient.keep_turn('c', $1, $2, 7, $3, NULL)"


@pytest.fixture
def postgres(server):
    server.sql("DROP SCHEMA IF EXISTS resilient CASCADE")
    return server


@pytest.mark.parametrize("format_version", [1, 2])
async def test_install_on_stored_format_preserves_all_data(postgres, format_version):
    dump = read_fixture(format_version)
    postgres.sql(dump)
    async with ResilientConnection(postgres.dsn) as db:
        await durable.install(db)
        settings = await db.fetchrow("SELECT version, retention FROM resilient.settings")
        assert tuple(settings) == (2, timedelta(36500))
        await durable.publish(db, "orders", "new")
        async with durable.subscribe(db, "orders", after=0) as stream:
            expected_items = ["[pruned]", "handled", "numbered", "waiting", "new"]
            assert await read_items(stream, 5) == expected_items
        async with durable.subscribe(db, "Größe", after=0) as stream:
            assert await read_items(stream, 2) == ["", "tab\t'quote'\n🐘"]
        received = []
        await durable.consume(
            db,
            "orders",
            lambda _, batch: received.extend(batch),
            name="mailer",
            on_gap=received.append,
        )
        await wait_until(lambda: len(received) >= 3)
        assert describe_items(received) == ["numbered", "waiting", "new"]
        assert f"\n{received[0].id}\t" in dump  # The message has kept its id.


async def test_install_on_format_1_equals_new_installation(postgres):
    def dump_definitions():
        return re.sub(r"(?m)^\\.*restrict .*", "", dump_schema(postgres, "--schema-only"))

    postgres.sql(durable.SCHEMA)
    new_definitions = dump_definitions()
    postgres.sql(f"DROP SCHEMA resilient CASCADE; {read_fixture(1)} {durable.SCHEMA}")
    assert dump_definitions() == new_definitions


async def test_format_1_without_migration_accepts_publishers_and_names_the_fix(postgres):
    postgres.sql(
        f"{read_fixture(1)} CREATE ROLE app LOGIN; GRANT USAGE ON SCHEMA resilient TO app;"
        "GRANT ALL ON ALL TABLES IN SCHEMA resilient TO app"
    )
    async with ResilientConnection(postgres.dsn, user="app") as db:
        await durable.publish(db, "c", "1")
        with pytest.raises(durable.NotInstalledError, match="earlier format"):
            await durable.listen(db, "c", print)
        with pytest.raises(asyncpg.InsufficientPrivilegeError, match="as the owner"):
            await durable.install(db)
        postgres.sql(durable.SCHEMA)
        await durable.install(db)
        async with durable.subscribe(db, "c", after=0) as stream:
            assert await read_items(stream, 1) == ["1"]


async def test_install_concurrently_with_format_1_clients_disturbs_none(postgres):
    """The clients send the statements of the release that introduced format 1."""
    postgres.sql(read_fixture(1))
    received = {name: [] for name in "abc"}
    publisher_count, published_counts, is_stopping = 2, [0, 0], False

    async def run_publisher(index):
        async with pool.acquire() as conn:
            while not is_stopping:
                await durable.publish(conn, "c", f"{index} {published_counts[index]}")
                published_counts[index] += 1

    async def run_format_1_reader(name):
        holder_id = uuid.uuid4()
        async with pool.acquire() as conn:
            while "end" not in dict(received[name][-1:]).values():
                position = await conn.fetchval(FORMAT_1_ACQUIRE_SQL, name, holder_id)
                row = await conn.fetchrow(FORMAT_1_READ_SQL, position)
                assert row["gap"] is None
                received[name] += zip(row["ids"] or (), row["payloads"] or (), strict=True)
                assert await conn.fetchval(FORMAT_1_RENEW_SQL, name, holder_id, row["reached_id"])

    async def wait_for_progress():
        target_count = len(received["a"]) + 300
        await wait_until(lambda: len(received["a"]) > target_count)

    async def install_with_isolation(isolation):
        async with pool.acquire() as conn, conn.transaction(isolation=isolation):
            await conn.execute(durable.SCHEMA)

    async with (
        asyncpg.create_pool(postgres.dsn, min_size=12, max_size=12) as pool,
        pool.acquire() as open_publisher,
        pool.acquire() as dump_conn,
        asyncio.TaskGroup() as group,
    ):
        publishers = [group.create_task(run_publisher(index)) for index in range(publisher_count)]
        for name in received:
            group.create_task(run_format_1_reader(name))
        await wait_for_progress()
        async with open_publisher.transaction():
            await durable.publish(open_publisher, "c", "open")
            async with dump_conn.transaction():
                await dump_conn.execute("LOCK resilient.readers IN ACCESS SHARE MODE")
                isolation_levels = ["read_committed", "serializable"] * 2
                installing = asyncio.gather(*map(install_with_isolation, isolation_levels))
                await wait_until(lambda: count_backends(postgres, "wait_event = 'PgSleep'"))
                await wait_for_progress()  # The blocked migration does not block the readers.
            await installing
            await wait_for_progress()
        is_stopping = True
        await asyncio.wait(publishers)
        await durable.publish(pool, "c", "end")

    assert postgres.sql("SELECT version FROM resilient.settings") == "2"
    assert received["a"] == received["b"] == received["c"]
    ids, payloads = zip(*received["a"], strict=True)
    assert list(ids) == sorted(set(ids))
    assert len(payloads) == sum(published_counts) + 2
    for index, count in enumerate(published_counts):
        own_payloads = [payload for payload in payloads if payload.startswith(f"{index} ")]
        assert own_payloads == [f"{index} {number}" for number in range(count)]
