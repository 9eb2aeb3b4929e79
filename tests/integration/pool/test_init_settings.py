"""A setting from `init` survives the reset, or opening raises an error that names it."""

import asyncpg
import pytest

from asyncpg_resilient import ResilientPool


@pytest.fixture
def postgres(server):
    server.sql(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE config AS SELECT 'app.region' AS name, 'eu' AS value;
        CREATE FUNCTION set_option(name text, value text) RETURNS text LANGUAGE sql
            AS 'SELECT set_config(name, value, false)';
        CREATE FUNCTION set_app_option(name text) RETURNS void LANGUAGE plpgsql
            AS $$ BEGIN EXECUTE format('SET app.%I = eu', name); END $$"""
    )
    return server


async def fetch_setting_after_reset(dsn, name, *init_arguments):
    async with ResilientPool(
        dsn, max_size=1, init=lambda conn: conn.execute(*init_arguments)
    ) as pool:
        async with pool.acquire() as conn:
            await conn.execute("RESET ALL; SET client_encoding = LATIN1")
        return await pool.fetchval("SELECT current_setting($1)", name)


@pytest.mark.parametrize(
    "arguments",
    [
        ("SELECT set_config($1, 'eu', false)", "app.region"),
        ("SELECT set_config('app.region', value, false) FROM config",),
        ("SELECT set_option('app.region', 'eu')",),
        ("SELECT set_config(name, 'eu', false) FROM unnest($1::text[]) AS name", ["app.region"]),
    ],
)
async def test_setting_whose_name_was_sent_survives_reset(postgres, arguments):
    assert await fetch_setting_after_reset(postgres.dsn, "app.region", *arguments) == "eu"


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("SELECT set_config(name, value, false) FROM config", r"set_config\(name"),
        ("SELECT set_option(name, value) FROM config", r"set_config\(name"),
        ("SELECT set_config('app.' || 'region', 'eu', false)", r"'app\.' \|\| 'region'"),
        ("SELECT set_app_option('region')", r"SET app\.%I"),
    ],
)
async def test_open_with_computed_setting_name_raises(postgres, statement, expected):
    with pytest.raises(asyncpg.InterfaceError, match=expected):
        await fetch_setting_after_reset(postgres.dsn, "app.region", statement)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("search_path", '"$user", "a, ""b""", public'),
        ("search_path", '""'),
        ("DateStyle", "ISO, DMY"),
        ("app.text", "it's \\ é 🐘; --"),
        ("app.text", ""),
    ],
)
async def test_reset_restores_value_exactly(postgres, name, value):
    statement = "SELECT set_config($1, $2, false)"
    assert await fetch_setting_after_reset(postgres.dsn, name, statement, name, value) == value


async def test_reset_works_with_set_config_revoked(postgres):
    postgres.sql("CREATE DATABASE hardened; CREATE ROLE app LOGIN IN ROLE pg_signal_backend")
    postgres.sql("REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC", database="hardened")
    dsn = f"{postgres.dsn}?user=app&dbname=hardened&role=pg_signal_backend"
    assert await fetch_setting_after_reset(dsn, "work_mem", "SET work_mem = '7MB'") == "7MB"
