"""Publishing and streaming: order, start positions, payloads and cancellation."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import anyio
import asyncpg
import pytest
from durable_support import (
    fetch_stored_payloads,
    publish_series,
    read_items,
)
from support import (
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    ResilientPool,
    durable,
)


async def test_subscribe_starts_from_now_or_after_given_id(client):
    await durable.publish(client, "c", "before")
    async with durable.subscribe(client, "c") as stream:
        await durable.publish(client, "other", "elsewhere")
        await durable.publish(client, "c", "same")
        await durable.publish(client, "c", "same")
        first, second = await anext(stream), await anext(stream)
    assert (first.channel, first.payload, first.attempt) == ("c", "same", 1)
    assert abs(datetime.now(UTC) - first.published_at) < timedelta(minutes=1)
    assert first.id < second.id < 2**53
    assert [item async for item in stream] == []
    async with durable.subscribe(client, "c", after=first.id) as stream:
        assert await anext(stream) == second
    async with durable.subscribe(client, "c", after=0) as stream:
        oldest = await anext(stream)
    async with durable.subscribe(client, "c", after=oldest.id - 1) as stream:
        assert await read_items(stream, 3) == ["before", "same", "same"]


async def test_subscribe_from_now_skips_unnumbered_backlog(connection, admin):
    await publish_series(admin, 10_001)
    async with durable.subscribe(connection, "c") as stream:
        await durable.publish(admin, "c", "new")
        assert await read_items(stream, 1) == ["new"]


async def test_publish_inside_transaction_follows_its_outcome(client):
    async with durable.subscribe(client, "c") as stream:
        with suppress(ZeroDivisionError):
            async with client.transaction():
                await durable.publish(client, "c", "rolled back")
                raise ZeroDivisionError
        async with client.transaction() as conn:
            await durable.publish(client, "c", "1")
            with suppress(ZeroDivisionError):
                async with client.transaction():
                    await durable.publish(client, "c", "savepoint")
                    raise ZeroDivisionError
            await durable.publish(conn, "c", "2")
        assert await read_items(stream, 2) == ["1", "2"]


async def test_publish_in_open_transaction_delays_no_message_and_is_not_skipped(client, admin):
    async with durable.subscribe(client, "c") as stream:
        async with admin.transaction():
            await admin.execute("SET CONSTRAINTS ALL IMMEDIATE")
            await durable.publish(admin, "c", "slow")
            for n in range(10):
                await durable.publish(client, "c", str(n))
                assert await read_items(stream, 1) == [str(n)]
        await durable.publish(client, "c", "last")
        assert await read_items(stream, 2) == ["slow", "last"]


async def test_publish_in_older_transaction_follows_earlier_commit(connection, admin):
    async with admin.transaction():
        await admin.execute("SELECT pg_current_xact_id()")
        await durable.publish(connection, "c", "cause")
        await durable.publish(admin, "c", "effect")
    async with durable.subscribe(connection, "c", after=0) as stream:
        assert await read_items(stream, 2) == ["cause", "effect"]


@pytest.mark.parametrize("channel", ["Orders.New", "a\"b'; --", "é" * 31 + "x"])
async def test_publish_preserves_text_and_is_separate_from_plain_channel(connection, channel):
    async with (
        durable.subscribe(connection, channel) as stream,
        connection.subscribe(channel) as plain,
    ):
        payloads = ["", "NULL", '{a,"b\\"}\'\n🐘']
        for payload in payloads:
            await durable.publish(connection, channel, payload)
        await connection.notify(channel, "plain")
        assert await read_items(stream, 3) == payloads
        assert await read_items(plain, 1) == ["plain"]


async def test_invalid_argument_raises_and_leaves_transaction_usable(connection):
    async with connection.transaction():
        for error, text, call in [
            (ValueError, "63", lambda: durable.publish(connection, "x" * 64, "p")),
            (ValueError, "empty", lambda: durable.listen(connection, "", print)),
            (ValueError, "NUL", lambda: durable.publish(connection, "c", "\0")),
            (TypeError, "str", lambda: durable.publish(connection, "c", b"p")),
            (TypeError, "function", lambda: durable.listen(connection, "c", None)),
            (ValueError, "255", lambda: durable.listen(connection, "c", print, name="")),
            (TypeError, "int", lambda: durable.subscribe(connection, "c", after="7").__aenter__()),
            (ValueError, "-1", lambda: durable.subscribe(connection, "c", after=-1).__aenter__()),
            (
                ValueError,
                "batch_size",
                lambda: durable.consume(connection, "c", print, name="n", batch_size=0),
            ),
            (
                TypeError,
                "batch_size",
                lambda: durable.consume(connection, "c", print, name="n", batch_size=1.5),
            ),
            (TypeError, "name", lambda: durable.consume(connection, "c", print, name=None)),
            (TypeError, "after", lambda: durable.seek(connection, "c", "n", after=True)),
            (TypeError, "ResilientPool", lambda: durable.get_lag(None)),
            (
                asyncpg.InterfaceError,
                "after=None",
                lambda: durable.seek(connection, "c", "n", after=None),
            ),
            (TypeError, "timedelta", lambda: durable.install(connection, retention=7)),
            (ValueError, "zero", lambda: durable.install(connection, retention=timedelta(0))),
            (
                asyncpg.InterfaceError,
                "out of the block",
                lambda: durable.listen(connection, "c", print),
            ),
        ]:
            with pytest.raises(error, match=text):
                await call()
        await durable.publish(connection, "c", "fine")
    for channel in ("", "x" * 64):
        with pytest.raises(asyncpg.InvalidParameterValueError, match="1 to 63 bytes"):
            await connection.execute("SELECT resilient.publish($1, 'p')", channel)
    assert await fetch_stored_payloads(connection) == ["fine"]


async def test_anext_cancelled_loses_no_message(connection, admin):
    received = []
    async with durable.subscribe(connection, "c") as stream:
        for n in range(100):
            await durable.publish(admin, "c", str(n))
            with anyio.move_on_after(n % 10 / 10_000):
                received.append((await anext(stream)).payload)
        received += await read_items(stream, 100 - len(received))
    assert received == [str(n) for n in range(100)]


async def test_subscribe_cancelled_at_any_point_leaks_no_task_or_channel(client):
    before = asyncio.all_tasks()
    for n in range(30):
        with anyio.move_on_after(n / 5000):
            async with durable.subscribe(client, "c") as stream:
                await anext(stream)
    await wait_until(lambda: client.stats().channels == 0)
    await wait_until(
        lambda: not [t for t in asyncio.all_tasks() - before if "durable" in t.get_name()]
    )


@pytest.mark.parametrize("timeout", [10, 0])
async def test_client_close_ends_streams(client, timeout):
    async with durable.subscribe(client, "c") as stream:
        waiting = asyncio.ensure_future(anext(stream, "ended"))
        await wait_until(lambda: stream.is_current)
        await client.close(timeout)
        assert await waiting == "ended"


async def test_publish_10_mb_payload_is_delivered(client):
    payload = "".join(f"{n:x}é" for n in range(1_500_000))
    assert len(payload.encode()) > 10_000_000
    async with durable.subscribe(client, "c") as stream:
        await durable.publish(client, "c", payload)
        assert await read_items(stream, 1) == [payload]


async def test_anext_while_transactions_hold_every_session_returns_messages(client):
    async def read_in_transaction():
        async with durable.subscribe(client, "c", after=0) as stream:
            await barrier.wait()
            async with client.transaction():
                await barrier.wait()
                return await read_items(stream, 2)

    session_count = client.get_max_size() if isinstance(client, ResilientPool) else 1
    barrier = asyncio.Barrier(session_count)
    await publish_series(client, 2)
    results = await asyncio.gather(*(read_in_transaction() for _ in range(session_count)))
    assert results == [["1", "2"]] * session_count


async def test_custom_codecs_and_record_class_affect_no_operation(client_class, server, admin):
    class OpaqueRecord(asyncpg.Record):
        def __getitem__(self, key):
            raise AssertionError("the library used the user's record class")

    async def register_codecs(conn):
        for type_name in [
            "int4",
            "int8",
            "float8",
            "bool",
            "bytea",
            "uuid",
            "tid",
            "xid8",
            "timestamptz",
            "interval",
        ]:
            await conn.set_type_codec(type_name, schema="pg_catalog", encoder=str, decoder=str)
        await conn.set_type_codec("text", schema="pg_catalog", encoder=str, decoder=str.upper)

    listened, consumed = [], []
    async with client_class(server.dsn, init=register_codecs, record_class=OpaqueRecord) as db:
        await durable.install(db, retention=timedelta(days=1, microseconds=5))
        await durable.publish(db, "c", "lower")
        listener = await durable.listen(db, "c", listened.append, name="listener")
        await durable.consume(db, "c", lambda _, batch: consumed.extend(batch), name="consumer")
        await wait_until(lambda: listened and consumed)
        await listener.close()
        await durable.seek(db, "c", "listener", after=0)
        lag = (await durable.get_lag(db))[1]
    message_id, published_at = await admin.fetchrow(
        "SELECT id, published_at FROM resilient.messages"
    )
    assert listened == consumed == [durable.Message(message_id, "c", "lower", published_at)]
    assert lag == durable.ReaderLag("c", "listener", 1, published_at, False)
    retention = await admin.fetchval("SELECT retention FROM resilient.settings")
    assert retention == timedelta(days=1, microseconds=5)


@pytest.mark.parametrize(
    ("encoding", "payload_sql", "expected_payload"),
    [
        ("SQL_ASCII", r"E'a\xe9\xc3\xa9\xf0\x9f'", r"a\xe9é\xf0\x9f"),
        ("WIN1252", r"E'a\x81\xe9\x8d'", r"a\x81é\x8d"),
        ("EUC_JP", r"E'\xa4\xa2\xf5\xa1z'", r"あ\xf5\xa1z"),
    ],
)
async def test_payload_without_utf8_form_is_escaped_and_blocks_nothing(
    server, encoding, payload_sql, expected_payload
):
    database = encoding.lower()
    server.sql(f"CREATE DATABASE {database} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    async with ResilientConnection(server.dsn, database=database) as db:
        await durable.install(db)
        await durable.publish(db, "c", "first")
        await db.execute(f"SELECT resilient.publish('c', {payload_sql})")
        await durable.publish(db, "c", "last")
        async with durable.subscribe(db, "c", after=0) as stream:
            assert await read_items(stream, 3) == ["first", expected_payload, "last"]
