"""Libraries that are written for asyncpg accept the clients."""

import asyncio
from types import SimpleNamespace

import aiosql
import asyncpg
import pydantic
import pytest
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, PgQueuer, Queries
from pgqueuer.types import QueueExecutionMode
from support import wait_until

from asyncpg_resilient import ResilientConnection, ResilientPool

QUERIES = aiosql.from_str(
    """
    -- name: create_items#
    CREATE TABLE items (value int);
    -- name: add_item(value)!
    INSERT INTO items VALUES (:value);
    -- name: add_items*!
    INSERT INTO items VALUES (:value);
    -- name: add_item_returning(value)<!
    INSERT INTO items VALUES (:value) RETURNING value;
    -- name: list_items()
    SELECT value FROM items ORDER BY 1;
    -- name: get_item(value)^
    SELECT value FROM items WHERE value = :value;
    -- name: count_items()$
    SELECT count(*) FROM items;
    """.replace("\n    ", "\n"),
    "asyncpg",
)


@pytest.fixture
def postgres(server):
    server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server


async def test_aiosql_runs_each_operation_type(db):
    await QUERIES.create_items(db)
    await QUERIES.add_item(db, value=1)
    await QUERIES.add_items(db, [{"value": 2}, {"value": 3}])
    assert await QUERIES.add_item_returning(db, value=4) == 4
    assert await QUERIES.get_item(db, value=2) == (2,)
    assert [row["value"] async for row in QUERIES.list_items(db)] == [1, 2, 3, 4]
    async with QUERIES.list_items_cursor(db) as cursor:
        assert len([row async for row in cursor]) == 4
    assert await asyncio.gather(*(QUERIES.count_items(db) for _ in range(20))) == [4] * 20
    assert db.stats().idle == db.stats().size


async def test_aiosql_call_joins_enclosing_transaction(db):
    await QUERIES.create_items(db)
    with pytest.raises(ZeroDivisionError):
        async with db.transaction():
            await QUERIES.add_item(db, value=1)
            assert await QUERIES.count_items(db) == 1
            raise ZeroDivisionError
    assert await QUERIES.count_items(db) == 0


async def test_aiosql_call_inside_acquire_block_leaves_connection_acquired(db):
    async with db.acquire() as conn:
        await QUERIES.create_items(db)
        assert await QUERIES.count_items(conn) == 0


async def test_aiosql_call_after_abandoned_iteration_succeeds(db):
    await QUERIES.create_items(db)
    await QUERIES.add_items(db, [{"value": 1}, {"value": 2}])
    async for _ in QUERIES.list_items(db):
        break
    assert await QUERIES.count_items(db) == 2
    await wait_until(lambda: db.stats().idle == db.stats().size)


async def test_aiosql_call_during_iteration_on_connection_raises_interface_error(postgres):
    async with ResilientConnection(postgres.dsn) as db:
        await QUERIES.create_items(db)
        await QUERIES.add_item(db, value=1)
        async for _ in QUERIES.list_items(db):
            with pytest.raises(asyncpg.InterfaceError, match="suspended async generator"):
                await QUERIES.count_items(db)
        assert await QUERIES.count_items(db) == 1


async def test_aiosql_read_through_query_methods_is_retried(db, proxy):
    names = ("execute", "executemany", "fetch", "fetchrow", "fetchval")
    query_methods = SimpleNamespace({name: getattr(db, name) for name in names})
    await QUERIES.create_items(query_methods)
    proxy.cut_at("Parse", containing="count(*)")
    assert await QUERIES.count_items(query_methods) == 0
    assert db.stats().retries == 1


async def test_connection_release_ignores_repeat_and_refuses_foreign_connection(postgres):
    async with ResilientConnection(postgres.dsn) as db, ResilientPool(postgres.dsn) as pool:
        conn = await db.acquire()
        await db.release(conn)
        async with db.acquire() as next_conn, pool.acquire() as foreign_conn:
            await db.release(conn)
            assert await next_conn.fetchval("SELECT 1") == 1
            with pytest.raises(asyncpg.InterfaceError, match="not acquired from this client"):
                await db.release(foreign_conn)


def test_pydantic_field_of_asyncpg_pool_type_accepts_pool():
    class Dependencies(pydantic.BaseModel, arbitrary_types_allowed=True):
        pool: asyncpg.Pool

    pool = ResilientPool()
    assert Dependencies(pool=pool).pool is pool


@pytest.mark.parametrize(
    ("client_class", "driver_class"),
    [
        (ResilientConnection, AsyncpgDriver),
        (ResilientPool, AsyncpgDriver),
        (ResilientPool, AsyncpgPoolDriver),
    ],
)
async def test_pgqueuer_runs_enqueued_job(db, driver_class):
    driver, payloads = driver_class(db), []
    await Queries(driver).install()
    await Queries(driver).enqueue("greet", b"world")
    queue = PgQueuer(driver)

    @queue.entrypoint("greet")
    async def record_payload(job):
        payloads.append(job.payload)

    await queue.qm.run(mode=QueueExecutionMode.drain)
    assert payloads == [b"world"]
