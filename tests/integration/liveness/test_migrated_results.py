"""Cursors and composite values follow a migration."""

import asyncio
from datetime import datetime

import asyncpg
import pytest
from support import count_rows, create_single_session_client

from asyncpg_resilient import OutcomeUnknownError, ResilientConnection, ResilientPool
from asyncpg_resilient._driver import schema_repair

RECREATE_ENUM = """ALTER TYPE phase RENAME TO previous; CREATE TYPE phase AS ENUM ('a', 'b');
    ALTER TABLE items ALTER value TYPE phase USING value::text::phase; DROP TYPE previous"""
# The column's type, the migration, and a value for before and after it.
MIGRATIONS = {
    "int to bigint": ("int", "ALTER TABLE items ALTER value TYPE bigint", 1, 2**40),
    "real to float8": ("real", "ALTER TABLE items ALTER value TYPE float8", 1.0, 123456.789012),
    "column added": ("int", "ALTER TABLE items ADD note text", 1, 2),
    "enum recreated": ("phase", RECREATE_ENUM, "a", "b"),
    "attribute added": ("pair", "ALTER TYPE pair ADD ATTRIBUTE b int", (1,), (1, 2)),
}
INSERT_ROW = "INSERT INTO items VALUES ($1) RETURNING items"


@pytest.fixture
def postgres(server):
    server.sql("""DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TYPE phase AS ENUM ('a'); CREATE TYPE pair AS (a int)""")
    return server


@pytest.fixture
def skip_reprepare_delay(monkeypatch):
    monkeypatch.setattr(schema_repair, "MAX_INEXACT_STATEMENT_AGE", 0)
    monkeypatch.setattr(schema_repair, "MAX_COMPOSITE_TYPE_AGE", 0)


@pytest.fixture
def extend_reprepare_delay(monkeypatch):
    monkeypatch.setattr(schema_repair, "MAX_COMPOSITE_TYPE_AGE", 3600)


async def iterate_cursor(conn, query, value):
    return [row async for row in conn.cursor(query, value)]


async def fetch_from_cursor(conn, query, value):
    return await (await conn.cursor(query, value)).fetch(10)


async def fetch_prepared(conn, query, value):
    return await (await conn.prepare(query)).fetch(value)


@pytest.mark.parametrize("fetch", [iterate_cursor, fetch_from_cursor, fetch_prepared])
@pytest.mark.parametrize("name", MIGRATIONS)
async def test_cursor_or_prepared_statement_after_migration_returns_exact_value(
    postgres, name, fetch
):
    type_name, migration, old_value, new_value = MIGRATIONS[name]
    postgres.sql(f"CREATE TABLE items (value {type_name})")
    query = "INSERT INTO items VALUES ($1) RETURNING *"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.transaction() as conn:
            await conn.fetch(query, old_value)
            await fetch(conn, query, old_value)
        postgres.sql(migration)
        async with pool.transaction() as conn:
            assert [row[0] for row in await fetch(conn, query, new_value)] == [new_value]


async def insert_in_block(db):
    async with db.transaction() as conn:
        return await conn.fetchval(INSERT_ROW, 1)


async def insert_batch(db):
    first_row, second_row = await db.fetchmany(INSERT_ROW, [(1,), (2,)])
    assert second_row[0]["value"] == 2
    return first_row[0]


async def insert_without_result(db):
    assert await db.execute(INSERT_ROW, 1) == "INSERT 0 1"
    return await db.fetchval("SELECT items FROM items")


ROW_WRITES = {
    "fetchval": lambda db: db.fetchval(INSERT_ROW, 1),
    "timeout": lambda db: db.fetchval(INSERT_ROW, 1, timeout=30),
    "function": lambda db: db.fetchval("SELECT insert_item()"),
    "block": insert_in_block,
    "fetchmany": insert_batch,
    "execute": insert_without_result,
}


@pytest.mark.usefixtures("extend_reprepare_delay")
@pytest.mark.parametrize(
    ("client_class", "cache_size"), [(ResilientConnection, 0), (ResilientPool, 100)]
)
@pytest.mark.parametrize("method", ROW_WRITES)
async def test_write_that_returns_changed_row_type_runs_once_and_returns_it(
    client_class, postgres, method, cache_size
):
    postgres.sql("""CREATE TABLE items (value int); CREATE FUNCTION insert_item() RETURNS items
        LANGUAGE sql AS 'INSERT INTO items VALUES (1) RETURNING *'""")
    async with create_single_session_client(
        client_class, postgres.dsn, statement_cache_size=cache_size
    ) as db:
        await ROW_WRITES[method](db)
        row_count = count_rows(postgres, "items")
        postgres.sql("ALTER TABLE items ADD state phase DEFAULT 'a'")
        assert dict(await ROW_WRITES[method](db)) == {"value": 1, "state": "a"}
    assert count_rows(postgres, "items") == 2 * row_count


@pytest.mark.usefixtures("extend_reprepare_delay")
async def test_concurrent_reads_that_become_writes_of_changed_row_type_run_once(postgres):
    postgres.sql("""CREATE TABLE items AS SELECT 1 AS value; CREATE TABLE calls (id int);
        CREATE FUNCTION get_item(id int) RETURNS items LANGUAGE sql AS 'TABLE items'""")
    query = "SELECT get_item($1)"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        for _ in range(10):
            await asyncio.gather(*(pool.fetchval(query, 0) for _ in range(20)))
        postgres.sql("""ALTER TABLE items ADD note text; CREATE OR REPLACE FUNCTION get_item(id int)
            RETURNS items LANGUAGE sql AS 'INSERT INTO calls VALUES (id); TABLE items'""")
        calls = (pool.fetchval(query, index) for index in range(20))
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(result, asyncpg.Record | OutcomeUnknownError) for result in results)
    assert count_rows(postgres, "calls") == 20


@pytest.mark.usefixtures("extend_reprepare_delay")
async def test_write_of_changed_row_type_that_fails_at_commit_raises_server_error(postgres):
    postgres.sql("CREATE TABLE items (value int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await pool.fetch(INSERT_ROW, 1)
        postgres.sql("ALTER TABLE items ADD note text")
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.fetch(INSERT_ROW, 1)
    assert count_rows(postgres, "items") == 1


@pytest.mark.usefixtures("extend_reprepare_delay")
async def test_write_of_changed_row_type_that_cannot_be_prepared_again_is_unknown(postgres):
    postgres.sql("""CREATE TABLE items (value int); CREATE FUNCTION insert_item(is_last bool)
        RETURNS items LANGUAGE plpgsql AS $$ DECLARE item items; BEGIN
            INSERT INTO items VALUES (1) RETURNING * INTO item;
            IF is_last THEN DROP FUNCTION insert_item; END IF;
            RETURN item;
        END $$""")
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await pool.fetch("SELECT insert_item($1)", False)
        postgres.sql("ALTER TABLE items ADD note text")
        with pytest.raises(OutcomeUnknownError, match="decoded"):
            await pool.fetch("SELECT insert_item($1)", True)
    assert count_rows(postgres, "items") == 2


async def test_prepare_with_name_after_attribute_rename_uses_new_name(postgres):
    async with ResilientConnection(postgres.dsn) as db, db.acquire() as conn:
        await conn.fetch("SELECT ARRAY[ROW(1)::pair]")
        postgres.sql("ALTER TYPE pair RENAME ATTRIBUTE a TO b")
        statement = await conn.prepare("SELECT ARRAY[ROW(1)::pair]", name="pairs")
        assert dict((await statement.fetchval())[0]) == {"b": 1}


@pytest.mark.usefixtures("skip_reprepare_delay")
async def test_composite_with_renamed_attributes_uses_new_names(client_class, postgres):
    postgres.sql("ALTER TYPE pair ADD ATTRIBUTE b int; CREATE TABLE items (value pair)")
    async with create_single_session_client(client_class, postgres.dsn) as db:
        await db.execute("INSERT INTO items VALUES ($1)", {"a": 1, "b": 2})
        await db.fetchval("TABLE items")
        postgres.sql("ALTER TYPE pair DROP ATTRIBUTE a; ALTER TYPE pair ADD ATTRIBUTE a int")
        assert dict(await db.fetchval("TABLE items")) == {"a": None, "b": 2}
        postgres.sql("ALTER TYPE pair DROP ATTRIBUTE b; ALTER TYPE pair ADD ATTRIBUTE b int")
        await db.execute("TRUNCATE items")
        await db.execute("INSERT INTO items VALUES ($1)", {"a": 1, "b": 2})
    assert postgres.sql("SELECT (value).a, (value).b FROM items") == "1|2"


@pytest.mark.usefixtures("skip_reprepare_delay")
@pytest.mark.parametrize(
    ("old_type", "new_type", "value"),
    [
        ("char(2)", "text", "a "),
        ("jsonb", "json", '{"b":1,"a":2}'),
        ("uuid", "text", "A" * 32),
        ("numeric", "text", "007"),
        ("inet", "text", "::0001"),
        ("timestamptz", "timestamp", datetime(2027, 1, 2, 3)),
    ],
)
async def test_write_after_change_from_converting_type_stores_exact_value(
    postgres, old_type, new_type, value
):
    postgres.sql(f"CREATE TABLE items (value {old_type})")
    settings = {"timezone": "Pacific/Chatham"}
    async with ResilientPool(postgres.dsn, max_size=1, server_settings=settings) as pool:
        await pool.execute("INSERT INTO items VALUES ($1)", value)
        postgres.sql(f"TRUNCATE items; ALTER TABLE items ALTER value TYPE {new_type}")
        await pool.execute("INSERT INTO items VALUES ($1)", value)
        assert await pool.fetchval("TABLE items") == value
