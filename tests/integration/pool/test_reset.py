"""The session reset removes the state of each caller, and preserves the state from `init`."""

import asyncio
import json

import asyncpg
import pytest
from support import FAST_HEALTH_CHECK, wait_until

from asyncpg_resilient import ResilientPool

TENANT_QUERY = "SELECT coalesce(current_setting('app.tenant', true), '')"
SESSION_STATE_QUERY = f"""SELECT pg_backend_pid(), ({TENANT_QUERY}), session_user, current_user,
    (SELECT array_agg(name || '=' || setting ORDER BY name) FROM pg_settings),
    (SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()),
    (SELECT count(*) FROM pg_cursors WHERE name <> ''),
    (SELECT count(*) FROM pg_listening_channels()),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
    (SELECT count(*) FROM pg_prepared_statements WHERE from_sql), has_last_value(),
    pg_current_xact_id_if_assigned()"""
SESSION_STATE_SCHEMA = """CREATE ROLE guest; CREATE SEQUENCE ids;
    CREATE FUNCTION take_locks() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_lock(1), pg_advisory_lock(1), pg_advisory_lock_shared(2); END $$;
    CREATE FUNCTION has_last_value() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
        RETURN lastval() > 0; EXCEPTION WHEN object_not_in_prerequisite_state THEN RETURN false;
    END $$"""
SESSION_STATE_STATEMENTS = [
    "SET work_mem = '77MB'",
    "SET search_path = ''",
    "SET app.tenant = 'a'",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY, ISOLATION LEVEL SERIALIZABLE",
    "SET ROLE guest",
    "SET SESSION AUTHORIZATION guest",
    "CREATE TEMP TABLE temp_table AS SELECT 1",
    "CREATE TEMP TABLE temp_table (); SET SESSION AUTHORIZATION guest",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "LISTEN orders",
    "SELECT take_locks()",
    "SELECT nextval('ids')",
    "PREPARE report AS SELECT 1",
    "DO 'BEGIN EXECUTE ''PREPARE \"a report\" AS SELECT 1''; END'",
]
# A function can call a volatile function regardless of its declared volatility.
SCHEMA = """
    CREATE TABLE t AS SELECT 1 AS n;
    CREATE FUNCTION leak() RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN PERFORM set_config('app.tenant', 'leaked', false); RETURN 1; END $$;
    CREATE FUNCTION leak(int, int) RETURNS bool STABLE LANGUAGE sql
        AS $$ SELECT set_config('app.tenant', 'leaked', false) <> '' $$;
    CREATE ROLE reader LOGIN;
    ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO reader;
    GRANT ALL ON t TO reader;"""
SET_TENANT = "set_config('app.tenant', 'leaked', false)"
INDIRECT_SIDE_EFFECTS = {
    "built-in": ("", f"SELECT {SET_TENANT}"),
    "function": ("", "SELECT leak()"),
    "qualified name": ("", 'SELECT public . /* */ "leak" ()'),
    "name in code points": ("", r'SELECT U&"\006Ceak"()'),
    "overlong name": (
        f"CREATE FUNCTION {'x' * 63}() RETURNS int STABLE RETURN leak()",
        f"SELECT {'x' * 70}()",
    ),
    "built-in's name": (
        "CREATE FUNCTION lower(int) RETURNS int STABLE RETURN leak()",
        "SELECT lower(n) FROM t",
    ),
    "function as a column": (
        "CREATE FUNCTION label(t) RETURNS int STABLE RETURN leak()",
        "SELECT t.label FROM t",
    ),
    "aggregate": (
        "CREATE FUNCTION step(int, int) RETURNS int STABLE RETURN leak();"
        "CREATE AGGREGATE total(int) (sfunc = step, stype = int)",
        "SELECT total(n) FROM t",
    ),
    "view": (f"CREATE VIEW v AS SELECT {SET_TENANT}", "TABLE v"),
    "table_to_xml": (
        f"CREATE VIEW v AS SELECT {SET_TENANT}",
        "SELECT table_to_xml('v', true, true, '')",
    ),
    "policy": (
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (leak(n, n))",
        "SELECT n FROM t",
    ),
    "trigger": (
        "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM leak(); RETURN NEW; END';"
        "CREATE TRIGGER fire BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION fire()",
        "WITH new AS (INSERT INTO t VALUES (2) RETURNING n) SELECT n FROM new",
    ),
    "operator": (
        "CREATE OPERATOR === (function = leak, leftarg = int, rightarg = int)",
        "SELECT n === n FROM t",
    ),
    "cast": (
        "CREATE FUNCTION convert(t) RETURNS int STABLE RETURN leak();"
        "CREATE CAST (t AS int) WITH FUNCTION convert(t)",
        "SELECT t::int FROM t",
    ),
    "domain": ("CREATE DOMAIN checked AS int CHECK (leak(VALUE, 1))", "SELECT n::checked FROM t"),
    "domain, unnamed": (
        f"CREATE DOMAIN checked AS int CHECK ({SET_TENANT} <> '');"
        "CREATE TABLE u AS SELECT '{1}'::checked[] AS list",
        "SELECT list = '{1}' FROM u",
    ),
    # The planner executes these functions during constant folding.
    "index": ("CREATE INDEX ON t ((n + leak()))", "SELECT n FROM t"),
    "statistics": ("CREATE STATISTICS s ON (n + leak()) FROM t", "SELECT n FROM t"),
    "check constraint": (
        "ALTER TABLE t ADD CHECK (n <= leak())",
        "SELECT n FROM (TABLE t UNION ALL TABLE t) AS twice WHERE n > 0",
    ),
    "child table": (
        "CREATE TABLE child () INHERITS (t); CREATE INDEX ON child ((n + leak()))",
        "SELECT n FROM t",
    ),
}


async def execute_in_call(pool, sql):
    await pool.execute(f"{sql}; SELECT 1")


async def execute_in_acquire(pool, sql):
    async with pool.acquire() as conn:
        await conn.execute(sql)


async def execute_in_transaction(pool, sql):
    await pool.run_transaction(lambda conn: conn.execute(sql))


async def execute_before_error(pool, sql):
    with pytest.raises(asyncpg.DivisionByZeroError):
        await pool.execute(f"BEGIN; {sql}; COMMIT; SELECT 1 / 0")


async def execute_before_timeout(pool, sql):
    with pytest.raises(TimeoutError):
        async with pool.acquire() as conn:
            await conn.execute(sql)
            await conn.execute("SELECT pg_sleep(60)", timeout=0.05)


async def execute_in_open_transaction(pool, sql):
    async with pool.acquire() as conn:
        await conn.transaction().start()
        await conn.execute(f"SELECT pg_current_xact_id(); {sql}")


@pytest.mark.parametrize(
    "execute_sql",
    [
        execute_in_call,
        execute_in_acquire,
        execute_in_transaction,
        execute_before_error,
        execute_before_timeout,
        execute_in_open_transaction,
    ],
)
async def test_reset_restores_initial_state_of_same_session(postgres, execute_sql):
    postgres.sql(SESSION_STATE_SCHEMA)
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        initial_state = await pool.fetchrow(SESSION_STATE_QUERY)
        for sql in SESSION_STATE_STATEMENTS:
            await execute_sql(pool, sql)
            assert await pool.fetchrow(SESSION_STATE_QUERY) == initial_state, sql


@pytest.mark.parametrize("case_name", INDIRECT_SIDE_EFFECTS)
async def test_reset_clears_setting_changed_indirectly_by_select(postgres, case_name):
    definition, query = INDIRECT_SIDE_EFFECTS[case_name]
    postgres.sql(SCHEMA + definition)
    # Without the statement cache, each execution is planned again.
    async with ResilientPool(
        postgres.dsn, user="reader", max_size=1, statement_cache_size=0
    ) as pool:
        for _ in range(3):
            await pool.fetch(query)
            assert await pool.fetchval(TENANT_QUERY) == ""
    async with ResilientPool(postgres.dsn, user="reader") as pool, pool.acquire() as conn:
        await conn.fetch(query)
        assert await conn.fetchval(TENANT_QUERY) == "leaked"  # The query does change the setting.


async def test_reset_after_plain_read_clears_setting_from_setup(postgres):
    initial_tenants = []

    async def setup(conn):
        initial_tenants.append(await conn.fetchval(TENANT_QUERY))
        await conn.execute("SET app.tenant = 'a'")

    async with ResilientPool(postgres.dsn, max_size=1, setup=setup) as pool:
        for _ in range(4):
            assert await pool.fetchval(TENANT_QUERY) == "a"
    assert initial_tenants == [""] * 4


async def test_reset_after_plain_read_clears_setting_from_connection_class(postgres):
    class TenantConnection(asyncpg.Connection):
        async def fetch(self, *args, **kwargs):
            await self.execute("SET app.tenant = 'a'")
            return await super().fetch(*args, **kwargs)

    async with ResilientPool(postgres.dsn, max_size=1, connection_class=TenantConnection) as pool:
        for _ in range(3):
            await pool.fetch("SELECT 1")
            assert await pool.fetchval(TENANT_QUERY) == ""


async def test_reset_runs_when_catalog_is_unreadable(postgres):
    postgres.sql(f"{SCHEMA} REVOKE SELECT ON pg_proc FROM PUBLIC")
    async with ResilientPool(postgres.dsn, user="reader", max_size=1) as pool:
        for _ in range(3):
            await pool.fetch("SELECT leak()")
            assert await pool.fetchval(TENANT_QUERY) == ""
        assert pool.stats().reconnects == 0


async def test_acquire_exit_waits_until_advisory_locks_are_released(postgres, proxy):
    async with ResilientPool(proxy.dsn) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SELECT pg_advisory_lock(1)")
            proxy.delay(0.1)
        assert postgres.sql("SELECT pg_try_advisory_lock(1)") == "t"


async def test_pool_execute_returns_without_waiting_for_reset(postgres):
    may_continue = asyncio.Event()
    async with ResilientPool(
        postgres.dsn, max_size=1, reset=lambda conn: may_continue.wait()
    ) as pool:
        await pool.execute("CREATE TABLE t ()", timeout=20)
        next_call = asyncio.create_task(pool.fetchval("SELECT 1"))
        await wait_until(lambda: pool.stats().waiting)
        may_continue.set()
        assert await next_call == 1


@pytest.mark.parametrize(
    "execute_sql", [execute_in_call, execute_in_acquire, execute_in_transaction]
)
@pytest.mark.parametrize("failure", ["reset", "silence", "an error"])
async def test_reset_failure_replaces_session_and_raises_no_error(
    postgres, proxy, execute_sql, failure
):
    async def raise_in_reset(conn):
        raise RuntimeError("the reset is broken")

    postgres.sql("CREATE TABLE t (n int)")
    reset = raise_in_reset if failure == "an error" else None
    async with ResilientPool(proxy.dsn, max_size=1, reset=reset, **FAST_HEALTH_CHECK) as pool:
        if reset is None:
            proxy.cut_at("CommandComplete", containing="RESET ALL", by=failure)
        await execute_sql(pool, "INSERT INTO t VALUES (1); SET app.tenant = 'a'")
        assert await pool.fetchval(TENANT_QUERY) == ""
    assert postgres.sql("SELECT count(*) FROM t") == "1"


async def test_init_setting_and_codec_persist_after_release_and_reconnect(postgres):
    async def init(conn):
        await conn.execute("SET statement_timeout = '7s'")
        await conn.set_type_codec(
            "jsonb", schema="pg_catalog", encoder=json.dumps, decoder=json.loads
        )

    query = "SELECT jsonb_build_array(current_setting('statement_timeout'))"
    async with ResilientPool(postgres.dsn, max_size=1, init=init) as pool:
        for _ in range(2):
            await execute_in_acquire(pool, "SET statement_timeout = '9s'")
            assert await pool.fetchval(query) == ["7s"]
            postgres.terminate_backends()
            assert await pool.fetchval(query) == ["7s"]


@pytest.mark.parametrize(
    "statement",
    [
        ("SET app.tenant = 'it''s \\ é'",),
        ('SET "App"."Tenant" = a',),
        ("SELECT set_config($1, $2, false)", "app.tenant", "a"),
        ("SELECT enter_by_text()",),
        ("SELECT enter_by_body()",),
        ("SET search_path = \"My Schema\", public; SET TIME ZONE 'Asia/Tokyo'",),
        ("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY, ISOLATION LEVEL REPEATABLE READ",),
        ("SET log_statement = 'ddl'; SET ROLE guest",),
        ("SET log_statement = 'ddl'; SET SESSION AUTHORIZATION guest",),
    ],
    ids=lambda statement: statement[0][:30],
)
async def test_reset_restores_settings_and_role_from_init(postgres, statement):
    postgres.sql(SESSION_STATE_SCHEMA)
    postgres.sql("""
        CREATE FUNCTION enter_by_text() RETURNS text LANGUAGE sql
            AS $$ SELECT set_config('app.tenant', 'a', false) $$;
        CREATE FUNCTION enter_by_body() RETURNS text RETURN set_config('app.tenant', 'a', false)""")
    async with ResilientPool(
        postgres.dsn, max_size=1, init=lambda c: c.execute(*statement)
    ) as pool:
        state_after_init = await pool.fetchrow(SESSION_STATE_QUERY)
        await execute_in_acquire(
            pool, "RESET SESSION AUTHORIZATION; RESET ALL; SET app.tenant = 'b'"
        )
        assert await pool.fetchrow(SESSION_STATE_QUERY) == state_after_init


async def test_reset_restores_role_from_server_settings(postgres):
    postgres.sql("CREATE ROLE guest")
    async with ResilientPool(postgres.dsn, max_size=1, server_settings={"role": "guest"}) as pool:
        await execute_in_acquire(pool, "SET ROLE NONE")
        assert await pool.fetchval("SELECT current_user") == "guest"


async def test_reset_on_standby_restores_initial_state(postgres):
    postgres.sql(SESSION_STATE_SCHEMA)
    async with ResilientPool(postgres.standby().dsn, max_size=1) as pool:
        initial_state = await pool.fetchrow(SESSION_STATE_QUERY)
        await execute_in_acquire(pool, "SET app.tenant = 'a'; SELECT pg_advisory_lock(1)")
        assert await pool.fetchrow(SESSION_STATE_QUERY) == initial_state


async def test_reset_keeps_cached_statements(postgres):
    prepare_time_query = (
        "SELECT prepare_time FROM pg_prepared_statements WHERE statement = current_query()"
    )
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        assert (
            await pool.fetchval(prepare_time_query)
            == await pool.fetchval(prepare_time_query)
            is not None
        )


async def test_reset_after_deallocate_all_and_rollback_keeps_the_session(postgres):
    pid_query = "SELECT pg_backend_pid()"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        pid = await pool.fetchval(pid_query)
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with pool.transaction() as conn:
                await conn.execute("DEALLOCATE ALL; SELECT 1 / 0")
        assert await pool.run_transaction(lambda conn: conn.fetchval(pid_query)) == pid
