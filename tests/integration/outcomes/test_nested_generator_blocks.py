"""A generator's block on its consumer's session never ends or discards another block's work."""

import asyncio
import contextlib
import io

import asyncpg
import pytest
from support import create_single_session_client, get_sorted_values

from asyncpg_resilient import ResilientConnection, ResilientPool

INSERT = "INSERT INTO t VALUES ($1)"


@pytest.fixture
def postgres(server):
    server.sql("DROP TABLE IF EXISTS t; CREATE TABLE t (n int)")
    return server


@pytest.fixture
async def db(client_class, postgres):
    async with create_single_session_client(client_class, postgres.dsn) as client:
        yield client


async def generate_in_transaction(db):
    async with db.transaction() as conn:
        await conn.execute(INSERT, 1)
        yield
        await asyncio.create_task(conn.execute(INSERT, 2))
        yield


async def generate_in_acquire(db):
    async with db.acquire() as conn, conn.transaction():
        await conn.execute(INSERT, 1)
        yield
        await asyncio.create_task(conn.execute(INSERT, 2))
        yield


@pytest.fixture(params=[generate_in_transaction, generate_in_acquire])
def generate(request):
    return request.param


CONSUMER_WRITES = {
    "client": lambda db, conn, statement: db.execute(INSERT, 10),
    "conn": lambda db, conn, statement: conn.execute(INSERT, 10),
    "task": lambda db, conn, statement: asyncio.create_task(conn.execute(INSERT, 10)),
    "copy": lambda db, conn, statement: conn.copy_to_table("t", source=io.BytesIO(b"10\n")),
    "prepared": lambda db, conn, statement: statement.fetch(10),
}


@pytest.mark.parametrize("client_class", [ResilientPool])
@pytest.mark.parametrize(
    ("write", "is_closed"), [("conn", False), ("task", True), ("copy", True), ("prepared", True)]
)
async def test_commit_after_write_in_unfinished_generator_savepoint_raises(
    postgres, db, generate, write, is_closed
):
    async with contextlib.aclosing(generate(db)) as items:
        with pytest.raises(asyncpg.InterfaceError, match=r"rolled back.*generator"):
            async with db.transaction() as conn:
                statement = await conn.prepare(INSERT)
                await conn.execute(INSERT, 20)
                await anext(items)
                await CONSUMER_WRITES[write](db, conn, statement)
                if is_closed:
                    await items.aclose()
    async with db.transaction():
        await db.execute(INSERT, 30)
    assert get_sorted_values(postgres, "t") == [30]


async def test_client_write_before_leaving_generator_raises(postgres, db, generate):
    with pytest.raises(asyncpg.InterfaceError, match="generator"):
        async with db.transaction():
            async for _ in generate(db):
                await db.execute(INSERT, 10)
                break
    assert get_sorted_values(postgres, "t") == []


async def test_commit_after_write_during_cleanup_of_abandoned_generator_raises(postgres, db):
    is_written, is_closed = asyncio.Event(), asyncio.Event()

    async def generate_with_cleanup():
        try:
            async with db.transaction():
                try:
                    yield
                finally:
                    await is_written.wait()
        finally:
            is_closed.set()

    with pytest.raises(asyncpg.InterfaceError, match=r"rolled back.*generator"):
        async with db.transaction() as conn:
            async for _ in generate_with_cleanup():
                break
            await conn.execute(INSERT, 10)
            is_written.set()
            await is_closed.wait()


async def test_commit_with_unfinished_savepoint_of_task_raises(postgres, db):
    is_written = asyncio.Event()

    async def write_and_wait(conn):
        async with conn.transaction():
            await conn.execute(INSERT, 1)
            is_written.set()
            await asyncio.Event().wait()

    with pytest.raises(asyncpg.InterfaceError, match=r"rolled back.*task"):
        async with db.transaction() as conn:
            task = asyncio.create_task(write_and_wait(conn))
            await is_written.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert get_sorted_values(postgres, "t") == []


async def test_write_on_conn_in_generator_savepoint_that_finishes_is_kept(postgres, db, generate):
    async with db.transaction() as conn:
        async for _ in generate(db):
            await conn.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == [1, 2, 10, 10]


async def test_error_after_abandoning_generator_keeps_session(postgres, db, generate):
    async with db.transaction():
        with pytest.raises(LookupError):
            async with db.transaction():
                async for _ in generate(db):
                    raise LookupError
        await db.execute(INSERT, 10)
    with pytest.raises(LookupError):
        async with db.transaction():
            async for _ in generate(db):
                raise LookupError
    await db.execute(INSERT, 20)
    assert get_sorted_values(postgres, "t") == [10, 20]
    assert db.stats().reconnects == 0


async def test_error_while_generator_rolls_back_keeps_session(postgres, db, generate):
    with pytest.raises(LookupError):
        async with db.transaction():
            items = generate(db)
            await anext(items)
            closing = asyncio.create_task(items.aclose(), eager_start=True)
            raise LookupError
    await closing
    await db.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == [10]
    assert db.stats().reconnects == 0


async def test_exhausted_generator_inside_transaction_commits(postgres, db, generate):
    async with db.transaction():
        assert len([item async for item in generate(db)]) == 2
    assert get_sorted_values(postgres, "t") == [1, 2]


async def test_connection_that_top_level_generator_yields_stays_usable(postgres, db):
    async def provide_connection():
        async with db.transaction() as conn, db.transaction():
            yield conn

    async for conn in provide_connection():
        await conn.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == [10]


@pytest.mark.parametrize("write", ["client", "conn"])
async def test_write_after_abandoning_generator_is_kept(postgres, db, generate, write):
    async with db.transaction() as conn:
        async for _ in generate(db):
            break
        await CONSUMER_WRITES[write](db, conn, None)
    assert get_sorted_values(postgres, "t") == [10]


async def test_commit_after_abandoning_generator_keeps_only_outer_write(postgres, db, generate):
    async with db.transaction():
        await db.execute(INSERT, 10)
        async for _ in generate(db):
            break
    assert get_sorted_values(postgres, "t") == [10]
    assert db.stats().reconnects == 0


async def test_commit_with_suspended_generator_discards_its_savepoint(postgres, db):
    async with contextlib.aclosing(generate_in_transaction(db)) as items, db.transaction():
        await db.execute(INSERT, 10)
        await anext(items)
    assert get_sorted_values(postgres, "t") == [10]


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_generator_that_outlives_acquire_leaves_next_transaction_intact(postgres, is_resumed):
    async def generate_once():
        async with db.transaction():
            await db.execute(INSERT, 1)
            yield

    async with ResilientConnection(postgres.dsn) as db:
        items = generate_once()
        async with db.acquire():
            await anext(items)
        async with db.transaction():
            await db.execute(INSERT, 10)
            if is_resumed:
                with pytest.raises(asyncpg.InterfaceError, match="enclosing block"):
                    await anext(items, None)
            await items.aclose()
            await db.execute(INSERT, 20)
    assert get_sorted_values(postgres, "t") == [10, 20]


@pytest.mark.parametrize("write", ["client", "conn"])
async def test_commit_after_write_of_generator_that_outlives_savepoint_raises(postgres, db, write):
    async def generate_late_write():
        async with db.transaction() as conn:
            yield
            await CONSUMER_WRITES[write](db, conn, None)

    items = generate_late_write()
    with pytest.raises(asyncpg.InterfaceError, match=r"rolled back.*generator"):
        async with db.transaction():
            async with db.transaction():
                await anext(items)
            with pytest.raises(asyncpg.InterfaceError, match="enclosing block"):
                await anext(items, None)
    assert get_sorted_values(postgres, "t") == []
