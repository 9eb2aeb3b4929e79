"""Prepared statements, type information and codecs follow a migration without an error."""

import asyncio
import contextvars
import itertools
import json
from datetime import date, datetime
from decimal import Decimal

import asyncpg
import pytest
from support import create_single_session_client, wait_until

from asyncpg_resilient import ResilientPool
from asyncpg_resilient._driver import schema_repair

INSERT = "INSERT INTO items VALUES ($1)"
RECREATE_ENUM = """ALTER TYPE phase RENAME TO previous; CREATE TYPE phase AS ENUM ('a', 'b');
    ALTER TABLE items ALTER value TYPE {type} USING value::text::{type}"""
CREATE_ENUM = "CREATE TYPE phase AS ENUM ('a');"
# The column's type, what it needs, the migration, and a value for before and after it.
MIGRATIONS = {
    "enum replaced": ("phase", CREATE_ENUM, RECREATE_ENUM.format(type="phase"), "a", "b"),
    "enum dropped": (
        "phase",
        CREATE_ENUM,
        RECREATE_ENUM.format(type="phase") + "; DROP TYPE previous",
        "a",
        "b",
    ),
    "enum array": (
        "phase[]",
        CREATE_ENUM,
        RECREATE_ENUM.format(type="phase[]") + "; DROP TYPE previous",
        ["a"],
        ["b"],
    ),
    "composite": (
        "pair",
        "CREATE TYPE pair AS (a int);",
        "ALTER TYPE pair ADD ATTRIBUTE b int",
        (1,),
        (1, 2),
    ),
    "int to bigint": ("int", "", "ALTER TABLE items ALTER value TYPE bigint", 1, 2**40),
    "int to text": ("int", "", "ALTER TABLE items ALTER value TYPE text", 1, "a"),
    "text to jsonb": (
        "text",
        "",
        "ALTER TABLE items ALTER value TYPE jsonb USING value::jsonb",
        "1",
        "2",
    ),
    "int to numeric": ("int", "", "ALTER TABLE items ALTER value TYPE numeric", 1, Decimal("1.5")),
    "real to float8": ("real", "", "ALTER TABLE items ALTER value TYPE float8", 1.0, 123456.789012),
    "date to timestamp": (
        "date",
        "",
        "ALTER TABLE items ALTER value TYPE timestamp",
        date(2027, 1, 2),
        datetime(2027, 1, 2, 3),
    ),
}
WRITE_METHODS = {
    "execute": lambda client, value: client.execute(INSERT, value),
    "executemany": lambda client, value: client.executemany(INSERT, [(value,)]),
    "executemany with iterator": lambda client, value: client.executemany(INSERT, iter([(value,)])),
    "copy": lambda client, value: client.copy_records_to_table("items", records=[(value,)]),
    "run_transaction": lambda client, value: client.run_transaction(
        lambda c: c.execute(INSERT, value)
    ),
}


@pytest.fixture
def postgres(server):
    server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server


@pytest.fixture
def skip_reprepare_delay(monkeypatch):
    monkeypatch.setattr(schema_repair, "MAX_INEXACT_STATEMENT_AGE", 0)


@pytest.mark.usefixtures("skip_reprepare_delay")
@pytest.mark.parametrize("method", WRITE_METHODS)
@pytest.mark.parametrize("name", MIGRATIONS)
async def test_write_after_migration_stores_exact_value(postgres, name, method):
    type_name, schema, migration, old_value, new_value = MIGRATIONS[name]
    postgres.sql(f"{schema} CREATE TABLE items (value {type_name})")
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await WRITE_METHODS[method](pool, old_value)
        await pool.fetch("TABLE items")
        postgres.sql(f"{migration}; TRUNCATE items")
        await WRITE_METHODS[method](pool, new_value)
        assert [row[0] for row in await pool.fetch("TABLE items")] == [new_value]


async def test_widened_column_is_noticed_within_one_second(client_class, postgres):
    postgres.sql("CREATE TABLE items (value real)")
    async with create_single_session_client(client_class, postgres.dsn) as client:
        await client.execute(INSERT, 1.0)
        postgres.sql("ALTER TABLE items ALTER value TYPE float8; TRUNCATE items")
        await asyncio.sleep(1)
        await client.execute(INSERT, 123456.789012)
    assert postgres.sql("TABLE items") == "123456.789012"


@pytest.mark.usefixtures("skip_reprepare_delay")
async def test_statement_with_exact_arguments_stays_prepared(client_class, postgres):
    query = """SELECT prepare_time FROM pg_prepared_statements
        WHERE statement = current_query() AND $1::int = ANY ($2::int[])"""
    async with create_single_session_client(client_class, postgres.dsn) as client:
        assert len({await client.fetchval(query, 1, [1, 2]) for _ in range(3)} - {None}) == 1


async def test_error_during_execution_is_not_retried(client_class, postgres):
    postgres.sql("CREATE SEQUENCE calls")
    query = "SELECT (nextval('calls') || $1)::int"
    async with create_single_session_client(client_class, postgres.dsn) as client:
        assert await client.fetchval(query, "0") == 10
        with pytest.raises(asyncpg.InvalidTextRepresentationError):
            await client.fetchval(query, "x")
    assert postgres.sql("SELECT last_value FROM calls") == "2"


@pytest.mark.parametrize("command", ["DISCARD ALL", "DEALLOCATE ALL"])
async def test_calls_after_discard_all_succeed(client_class, postgres, command):
    postgres.sql("CREATE TABLE items (value int)")
    async with create_single_session_client(client_class, postgres.dsn) as client:
        for method in ["run_transaction"] * 3 + ["execute", "executemany"] * 2:
            for _ in range(3):
                await WRITE_METHODS[method](client, 1)
            async with client.acquire() as conn:
                await conn.execute(command)
        assert (await client.fetchval("SELECT count(*) FROM items"), client.stats().reconnects) == (
            21,
            0,
        )


async def test_codecs_from_init_follow_recreated_extension_and_type(client_class, postgres):
    schema = """DROP EXTENSION IF EXISTS hstore CASCADE; DROP TYPE IF EXISTS phase CASCADE;
        DROP TABLE IF EXISTS items; CREATE EXTENSION hstore; CREATE TYPE phase AS ENUM ('1');
        CREATE TABLE items (tags hstore, value phase)"""
    postgres.sql(schema)

    async def init(conn):
        await conn.set_builtin_type_codec("hstore", codec_name="pg_contrib.hstore")
        await conn.set_type_codec("phase", encoder=json.dumps, decoder=json.loads)

    async with create_single_session_client(client_class, postgres.dsn, init=init) as client:
        for index in range(3):
            # A new statement meets the new types without any error.
            assert await client.fetchval(f"SELECT 'a=>{index}'::hstore") == {"a": str(index)}
            await client.execute("INSERT INTO items VALUES ($1, $2)", {"a": "b"}, 1)
            postgres.sql(schema)
            await client.execute("INSERT INTO items VALUES ($1, $2)", {"a": "b"}, 1)
            assert tuple(await client.fetchrow("TABLE items")) == ({"a": "b"}, 1)
            postgres.sql(schema)


async def test_statement_follows_schema_that_setup_selects_for_each_tenant(postgres):
    tenant = contextvars.ContextVar("tenant")
    values = {"first": ("first", 0.5), "second": ("second", 123456.789012)}
    for name, number_type in (("first", "real"), ("second", "float8")):
        postgres.sql(f"""DROP SCHEMA IF EXISTS {name} CASCADE; CREATE SCHEMA {name};
            CREATE TYPE {name}.phase AS ENUM ('{name}');
            CREATE TABLE {name}.items (value {name}.phase);
            CREATE TABLE {name}.numbers (value {number_type})""")

    async def write_as_tenant(name):
        tenant.set(name)
        label, number = values[name]
        for _ in range(10):
            assert await pool.fetchval(f"{INSERT} RETURNING value", label) == label
            await pool.run_transaction(lambda conn: conn.execute(INSERT, label))
            await pool.execute("INSERT INTO numbers VALUES ($1)", number)

    async with ResilientPool(
        postgres.dsn,
        max_size=2,
        setup=lambda conn: conn.execute(f"SET search_path = {tenant.get()}"),
    ) as pool:
        await asyncio.gather(*(write_as_tenant(name) for name in [*values] * 2))
    assert postgres.sql("SELECT count(*), min(value), max(value) FROM second.numbers").split(
        "|"
    ) == ["20", *["123456.789012"] * 2]
    assert postgres.sql("SELECT count(*) FROM first.items") == "40"


async def test_series_of_migrations_under_load_causes_no_error(postgres):
    postgres.sql(f"{CREATE_ENUM} CREATE TABLE items (id int PRIMARY KEY, value phase)")
    migrations = [
        "ALTER TABLE items ADD note text",
        RECREATE_ENUM.format(type="phase") + "; DROP TYPE previous",
        "ALTER TABLE items ALTER id TYPE bigint",
        "ALTER TABLE items DROP note",
        "ALTER TABLE items ALTER value TYPE text",
        "CREATE TABLE copy AS TABLE items WITH NO DATA; LOCK items; INSERT INTO copy TABLE items;"
        "DROP TABLE items; ALTER TABLE copy RENAME TO items; CREATE UNIQUE INDEX ON items (id)",
    ]
    insert, item_ids, written_ids = "INSERT INTO items VALUES ($1, $2)", itertools.count(), []

    async def write_and_read():
        while migrations:
            item_id = next(item_ids)
            if item_id % 2:
                await pool.execute(insert, item_id, "a")
            else:
                await pool.run_transaction(lambda conn: conn.execute(insert, item_id, "a"))  # noqa: B023
            written_ids.append(item_id)
            row = await pool.fetchrow(
                "SELECT * FROM items WHERE id = $1 AND value = $2", item_id, "a"
            )
            assert tuple(row)[:2] == (item_id, "a")

    async def migrate():
        while migrations:
            await asyncio.to_thread(postgres.sql, f"BEGIN; {migrations[0]}; COMMIT")
            expected_count = len(written_ids) + 100
            await wait_until(lambda: len(written_ids) >= expected_count)  # noqa: B023
            del migrations[0]

    async with ResilientPool(postgres.dsn, max_size=4) as pool, asyncio.TaskGroup() as tasks:
        for work in [migrate] + [write_and_read] * 16:
            tasks.create_task(work())
    assert postgres.sql("SELECT count(*) FROM items") == str(len(written_ids))
