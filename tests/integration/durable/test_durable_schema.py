"""Installing the schema, its grants, and its independence of session settings."""

import asyncio
import re
from datetime import timedelta
from pathlib import Path

import asyncpg
import pytest
from durable_support import (
    dump_schema,
    expire_messages,
    fetch_stored_payloads,
    read_items,
)
from support import (
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    durable,
)
from asyncpg_resilient.testing import Postgres

MANUAL_PAGE = Path(__file__).parents[3] / "docs/how-to/durable-channels.md"


async def run_all_operations(publisher, reader, admin):
    listened, consumed = [], []
    listener = await durable.listen(reader, "c", listened.append, name="n")
    consumer = await durable.consume(reader, "c", lambda _, batch: consumed.extend(batch), name="m")
    async with durable.subscribe(reader, "c") as stream:
        await durable.publish(publisher, "c", "hello")
        assert await read_items(stream, 1) == ["hello"]
    await wait_until(lambda: listened and consumer.is_current and consumed)
    await durable.seek(reader, "c", "m", after=0)
    await wait_until(lambda: len(consumed) == 2)
    await listener.close()
    await consumer.close()
    assert [lag.message_count for lag in await durable.get_lag(reader)] == [0, 0]
    await expire_messages(admin, "hello")
    await reader.execute("CALL resilient.prune()")
    assert await fetch_stored_payloads(admin) == []
    await durable.forget(reader, "c", "n")


async def test_call_before_install_raises_not_installed_error(db):
    for call in [
        lambda: durable.publish(db, "c", "p"),
        lambda: durable.subscribe(db, "c").__aenter__(),
        lambda: durable.subscribe(db, "c", after=1).__aenter__(),
        lambda: durable.listen(db, "c", print, name="n"),
        lambda: durable.consume(db, "c", print, name="n"),
        lambda: durable.get_lag(db),
        lambda: durable.seek(db, "c", "n", after=0),
        lambda: durable.forget(db, "c", "n"),
    ]:
        with pytest.raises(durable.NotInstalledError, match=r"durable\.install"):
            await call()


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_install_concurrently_succeeds(postgres, isolation):
    postgres.configure(default_transaction_isolation=isolation)
    conns = [await asyncpg.connect(postgres.dsn) for _ in range(6)]
    try:
        for _ in range(3):
            await conns[0].execute("DROP SCHEMA IF EXISTS resilient CASCADE")
            for conn in conns:  # Each backend caches that the schema is missing.
                await conn.execute("SELECT to_regclass('resilient.settings')")
            await asyncio.gather(
                *(conn.execute(durable.SCHEMA) for conn in conns[:3]),
                *(durable.install(conn, retention=timedelta(days=2)) for conn in conns[3:]),
            )
        await durable.install(conns[0])
    finally:
        for conn in conns:
            await conn.close()
    assert postgres.sql("SELECT version, retention FROM resilient.settings") == "2|2 days"


async def test_install_over_later_format_raises_with_its_version(postgres):
    postgres.sql(f"{durable.SCHEMA} UPDATE resilient.settings SET version = 3")
    async with ResilientConnection(postgres.dsn) as db:
        with pytest.raises(asyncpg.FeatureNotSupportedError, match="format version 3"):
            await durable.install(db)


async def test_documented_grants_allow_every_operation(postgres):
    page = MANUAL_PAGE.read_text()
    postgres.sql(
        "CREATE ROLE owner LOGIN; CREATE ROLE publisher LOGIN; CREATE ROLE reader LOGIN;"
        "CREATE SCHEMA resilient AUTHORIZATION owner"
    )
    async with (
        ResilientConnection(postgres.dsn, user="owner") as owner,
        ResilientConnection(postgres.dsn, user="publisher") as publisher,
        ResilientConnection(postgres.dsn, user="reader") as reader,
    ):
        await durable.install(owner)
        await owner.execute("".join(re.findall(r"^GRANT .*", page, re.MULTILINE)))
        await durable.install(reader, retention=timedelta(days=7))
        await run_all_operations(publisher, reader, owner)
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await durable.publish(reader, "c", "p")
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await fetch_stored_payloads(publisher)


async def test_routines_ignore_search_path(postgres):
    """Every built-in function and operator that the schema uses has a shadow that raises."""
    words = ",".join(set(re.findall(r"(\w+)\(", durable.SCHEMA)))
    postgres.sql(rf"""
        CREATE SCHEMA shadows;
        SELECT format('CREATE FUNCTION shadows.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L',
                      proname, oidvectortypes(proargtypes), prorettype::regtype,
                      'BEGIN RAISE ''a shadow was called''; END')
        FROM pg_proc p
        WHERE (proname = ANY ('{{{words}}}') OR proname ~ '^(int[48]+|text)(eq|gt|lt|ge|le|pl)$')
          AND NOT EXISTS (SELECT FROM pg_type WHERE typtype = 'p' AND oid = ANY (proargtypes))
        \gexec
        SELECT format('CREATE OPERATOR shadows.%s (FUNCTION = shadows.%s, LEFTARG = %s,'
                      ' RIGHTARG = %s)', oprname, oprcode, oprleft::regtype, oprright::regtype)
        FROM pg_operator WHERE oprcode::text ~ '^(int[48]+|text)(eq|gt|lt|ge|le|pl)$' \gexec
        CREATE DOMAIN shadows.text AS integer;
        CREATE DOMAIN shadows.xid8 AS boolean;
        CREATE DOMAIN shadows.uuid AS boolean;
    """)
    conn = await asyncpg.connect(postgres.dsn)
    try:
        # asyncpg looks up the array types with SQL of its own.
        await conn.fetch("SELECT '{}'::int8[], '{}'::timestamptz[]")
        await conn.execute("SET search_path = shadows, pg_catalog")
        with pytest.raises(asyncpg.RaiseError, match="a shadow"):
            await conn.execute("SELECT 1 = 1")
        async with conn.transaction():
            await durable.install(conn, retention=timedelta(microseconds=1))
            assert await conn.fetchval("SHOW search_path") == "shadows, pg_catalog"
        await durable.publish(conn, "c", "hello")
        holder = "'00000000-0000-0000-0000-000000000001'"
        await conn.execute(f"CALL resilient.take_turn('c', 'n', {holder}, 7, 0, NULL, NULL, NULL)")
        await conn.execute(f"CALL resilient.keep_turn('c', 'n', {holder}, 0, 0, NULL)")
        row = await conn.fetchrow("CALL resilient.read('c', 0, NULL, NULL, NULL, NULL, NULL, NULL)")
        assert row["payloads"] == ["hello"]
        (message_id,) = row["ids"]
        key = f"'c', 'n', {holder}"
        for statement in [
            f"CALL resilient.read_packed('c', 0{', NULL' * 7})",
            f"CALL resilient.acquire_lease({key}, 7{', NULL' * 7})",
            f"CALL resilient.renew_lease({key}, 7{', NULL' * 7})",
            "SELECT resilient.describe_position('c', 1), resilient.get_lag()",
            "SELECT resilient.find_blocking_batches(1), resilient.seek('c', 'n', 0)",
        ]:
            await conn.execute(statement)
        async with conn.transaction():
            batch = f"{key}, NULL, 0, 1, {message_id}, 1"
            _, xid = await conn.fetchrow(f"SELECT * FROM resilient.begin_batch({batch})")
            _, is_holder = await conn.fetchrow(
                f"SELECT * FROM resilient.finish_batch({batch}, '{xid}', 7)"
            )
        assert is_holder
        await conn.execute("CALL resilient.forget('c', 'n')")
        await conn.execute("CALL resilient.prune()")
        assert await fetch_stored_payloads(conn) == []
    finally:
        await conn.close()


async def test_listen_after_dump_and_restore_resumes(postgres):
    received = []
    async with ResilientConnection(postgres.dsn) as db:
        await durable.install(db)
        await durable.listen(db, "c", received.append, name="n")
        for n in range(1, 50):  # Advances the xid beyond the new cluster's.
            await durable.publish(db, "c", str(n))
            await wait_until(lambda n=n: len(received) == n)
    postgres.sql("SELECT resilient.publish('c', '50')")
    async with Postgres() as restored:
        restored.sql(dump_schema(postgres))
        async with ResilientConnection(restored.dsn) as db:
            await durable.publish(db, "c", "51")
            await durable.listen(db, "c", received.append, name="n", on_gap=received.append)
            await durable.publish(db, "c", "52")
            await wait_until(lambda: len(received) >= 52)
    assert [message.payload for message in received] == [str(n) for n in range(1, 53)]
    assert received == sorted(received)
