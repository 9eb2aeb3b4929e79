"""Migrations that coincide with the preparation of a statement, or with a disconnect."""

import asyncio
import time

import asyncpg
import pytest
from support import create_single_session_client, wait_until


@pytest.mark.parametrize("migration_count", [1, 3])
async def test_fetch_with_ddl_between_parse_and_bind_returns_new_result(
    client_class, postgres, migration_count
):
    type_names = [f"type_{number}" for number in range(migration_count + 1)]
    postgres.sql("".join(f"CREATE TYPE {name} AS ENUM ('{name}');" for name in type_names))

    def replace_view():
        name = type_names.pop()
        postgres.sql(f"DROP VIEW IF EXISTS v; CREATE VIEW v AS SELECT ARRAY['{name}'::{name}]")

    class MigratingConnection(asyncpg.Connection):
        async def _introspect_types(self, *args):
            result = await super()._introspect_types(*args)  # It releases the locks of Parse.
            if type_names:
                replace_view()
            return result

    replace_view()
    async with client_class(postgres.dsn, connection_class=MigratingConnection) as db:
        assert await db.fetchval("TABLE v") == ["type_0"]


async def test_fetch_behind_pooler_with_ddl_between_parse_and_bind_decodes_new_type(
    client_class, postgres, start_pgbouncer
):
    postgres.sql("CREATE TYPE color AS ENUM ('red'); CREATE VIEW v AS SELECT ARRAY['red'::color]")

    class MigratingConnection(asyncpg.Connection):
        async def _introspect_types(self, *args):
            result = await super()._introspect_types(*args)
            postgres.sql("DROP VIEW v; CREATE VIEW v AS SELECT 7::int8")
            return result

    dsn = start_pgbouncer(postgres, "transaction").dsn
    async with client_class(dsn, connection_class=MigratingConnection) as db:
        assert await db.fetchval("TABLE v") == 7


@pytest.mark.parametrize("fault", ["FATAL behind the error", "reset during the second Parse"])
async def test_stale_write_whose_session_is_then_lost_runs_once(
    client_class, postgres, proxy, fault
):
    postgres.sql("CREATE TABLE t (i int)")
    query = "INSERT INTO t (i) VALUES ($1) RETURNING *"
    async with create_single_session_client(client_class, proxy.dsn) as db:
        await db.fetchval(query, 1)
        postgres.sql("ALTER TABLE t ADD j int")
        if fault == "reset during the second Parse":
            proxy.cut_at("Parse", containing=query)
        await wait_until(lambda: db._pool.idle_entries)  # so that the call is sent at once
        call = asyncio.create_task(db.fetchval(query, 2), eager_start=True)
        if fault == "FATAL behind the error":
            while "cached plan must not change result type" not in postgres.log:
                time.sleep(0.001)  # The event loop must not read the error yet.
            postgres.terminate_backends()
        assert await call == 2
    assert postgres.sql("SELECT i FROM t") == "1\n2"


@pytest.mark.parametrize("command", ["DEALLOCATE ALL", "deallocate prepare all", "DISCARD ALL"])
async def test_transaction_after_statements_were_deallocated_raises_no_error(db, command):
    async def read_in_transaction():
        async with db.transaction() as conn:
            return await conn.fetchval("SELECT $1::int", 7)

    await read_in_transaction()
    async with db.acquire() as conn:
        await conn.execute(command)
    assert await read_in_transaction() == 7
