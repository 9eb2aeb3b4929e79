"""Adapters that give each measured client the same query operations.

An `open_*` function takes a DSN, and returns an async context manager of an adapter. Each
operation takes an item id. A peer library is imported only by the process that measures it.
"""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle

import asyncpg
lazy import psycopg_pool
lazy import sqlalchemy.ext.asyncio

from asyncpg_resilient import ResilientConnection, ResilientPool

ITEM_COUNT = 10_000
# A superuser bypasses row security, so the queries run as this role.
APPLICATION_ROLE = "application"
SCHEMA = f"""
    CREATE TABLE items (id int PRIMARY KEY, name text, price int);
    INSERT INTO items SELECT n, 'item ' || n, n FROM generate_series(1, {ITEM_COUNT}) n;
    CREATE VIEW priced_items AS SELECT * FROM items WHERE price > 0;
    CREATE TABLE partitioned_items (LIKE items INCLUDING ALL) PARTITION BY HASH (id);
    CREATE TABLE items_0 PARTITION OF partitioned_items FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE items_1 PARTITION OF partitioned_items FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO partitioned_items TABLE items;
    CREATE TABLE secured_items (LIKE items INCLUDING ALL, owner name DEFAULT '{APPLICATION_ROLE}');
    INSERT INTO secured_items TABLE items;
    ALTER TABLE secured_items ENABLE ROW LEVEL SECURITY;
    CREATE POLICY by_owner ON secured_items USING (owner = current_user);
    CREATE TABLE orders (id bigserial PRIMARY KEY, item int);
    CREATE TABLE viewed_items (item int PRIMARY KEY, is_viewed boolean);
    CREATE ROLE {APPLICATION_ROLE} LOGIN IN ROLE pg_read_all_data, pg_write_all_data;
    VACUUM ANALYZE;"""
READ_QUERIES = [
    f"SELECT id, name, price FROM {relation} WHERE id = $1"
    for relation in ("items", "priced_items", "partitioned_items", "secured_items")
]
READ_QUERY = READ_QUERIES[0]
WRITE_QUERY = "INSERT INTO orders (item) VALUES ($1)"
UPSERT_QUERY = (
    "INSERT INTO viewed_items VALUES ($1, true) ON CONFLICT (item) DO UPDATE SET is_viewed = true"
)


def use_application_role(dsn):
    """Return `dsn` with `APPLICATION_ROLE` in place of the superuser."""
    return dsn.replace("//postgres@", f"//{APPLICATION_ROLE}@")


class AsyncpgAdapter:
    """The operations on an asyncpg connection, for one task."""

    def __init__(self, client):
        self.client = client
        self._read_queries = cycle(READ_QUERIES)

    def read_row(self, item_id):
        return self.client.fetchrow(next(self._read_queries), item_id)

    def insert_row(self, item_id):
        return self.client.execute(WRITE_QUERY, item_id)

    def upsert_row(self, item_id):
        return self.client.execute(UPSERT_QUERY, item_id)


class LockedConnectionAdapter(AsyncpgAdapter):
    """The reads on an asyncpg connection that tasks share with a lock."""

    def __init__(self, client):
        super().__init__(client)
        self._lock = asyncio.Lock()

    async def read_row(self, item_id):
        async with self._lock:
            return await self.client.fetchrow(next(self._read_queries), item_id)


class AsyncpgPoolAdapter(AsyncpgAdapter):
    """The operations on an asyncpg.Pool."""

    async def read_in_acquire(self, item_id):
        async with self.client.acquire() as conn:
            return await conn.fetchrow(next(self._read_queries), item_id)

    async def insert_in_transaction(self, item_id):
        async with self.client.acquire() as conn, conn.transaction():
            await conn.execute(WRITE_QUERY, item_id)

    insert_in_run_transaction = insert_in_transaction


class ResilientAdapter(AsyncpgPoolAdapter):
    """The operations on a ResilientConnection or a ResilientPool."""

    def upsert_row(self, item_id):
        return self.client.execute(UPSERT_QUERY, item_id, idempotent=True)

    async def insert_in_transaction(self, item_id):
        async with self.client.transaction() as conn:
            await conn.execute(WRITE_QUERY, item_id)

    def insert_in_run_transaction(self, item_id):
        return self.client.run_transaction(lambda conn: conn.execute(WRITE_QUERY, item_id))


class PsycopgAdapter:
    """The operations on a psycopg_pool pool. Without autocommit, each is a transaction."""

    def __init__(self, pool):
        self._pool = pool
        self._read_queries = cycle(query.replace("$1", "%s") for query in READ_QUERIES)
        self._write_query = WRITE_QUERY.replace("$1", "%s")

    async def read_row(self, item_id):
        async with self._pool.connection() as conn:
            return await (await conn.execute(next(self._read_queries), (item_id,))).fetchone()

    async def insert_row(self, item_id):
        async with self._pool.connection() as conn:
            await conn.execute(self._write_query, (item_id,))


class SQLAlchemyAdapter:
    """The operations on a SQLAlchemy Core engine."""

    def __init__(self, engine):
        self._engine = engine
        self._write_query, *read_queries = (
            sqlalchemy.text(query.replace("$1", ":id")) for query in (WRITE_QUERY, *READ_QUERIES)
        )
        self._read_queries = cycle(read_queries)

    async def read_row(self, item_id):
        async with self._engine.connect() as conn:
            return (await conn.execute(next(self._read_queries), {"id": item_id})).one()

    async def insert_row(self, item_id):
        async with self._engine.begin() as conn:
            await conn.execute(self._write_query, {"id": item_id})


@asynccontextmanager
async def connect_asyncpg(dsn):
    conn = await asyncpg.connect(dsn)
    try:
        yield conn
    finally:
        await conn.close()


# The clients that have asyncpg's methods.
CLIENT_FACTORIES = {
    "ResilientConnection": ResilientConnection,
    "asyncpg": connect_asyncpg,
    "ResilientPool": ResilientPool,
    "asyncpg.Pool": asyncpg.create_pool,
}


@asynccontextmanager
async def _open_adapter(client_factory, adapter_class, dsn, **options):
    async with client_factory(dsn, **options) as client:
        yield adapter_class(client)


open_resilient_connection = partial(_open_adapter, ResilientConnection, ResilientAdapter)
open_resilient_pool = partial(_open_adapter, ResilientPool, ResilientAdapter)
open_asyncpg_connection = partial(_open_adapter, connect_asyncpg, AsyncpgAdapter)
open_locked_connection = partial(_open_adapter, connect_asyncpg, LockedConnectionAdapter)
open_asyncpg_pool = partial(_open_adapter, asyncpg.create_pool, AsyncpgPoolAdapter)


async def fill_statement_cache(conn):
    """Leave room in asyncpg's cache of 100 statements only for the measured ones."""
    for item_id in range(90):
        await conn.fetch(f"{READ_QUERY} AND price <> $2 AND name <> 'item {item_id}'", 1, 0)


@asynccontextmanager
async def open_psycopg_pool(dsn, *, check_connections=False, **options):
    pool_class = psycopg_pool.AsyncConnectionPool
    check = pool_class.check_connection if check_connections else None
    async with pool_class(dsn, check=check, **options) as pool:
        await pool.wait()
        yield PsycopgAdapter(pool)


@asynccontextmanager
async def open_sqlalchemy_engine(dsn, **options):
    url = dsn.replace("postgresql", "postgresql+asyncpg", 1)
    engine = sqlalchemy.ext.asyncio.create_async_engine(url, **options)
    yield SQLAlchemyAdapter(engine)
    await engine.dispose()
