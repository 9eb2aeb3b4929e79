"""Session state, overload and faults behind a real PgBouncer."""

import asyncio
import contextlib
import io

import asyncpg
import pytest
from provider_proxy import ProviderProxy
from support import FAST_HEALTH_CHECK, count_sleeping_backends, wait_until

from asyncpg_resilient import Gap, ResilientConnection, ResilientPool
from asyncpg_resilient._connect import session_factory
from asyncpg_resilient.testing import FaultProxy

STATE_QUERY = """SELECT current_user::text, current_setting('work_mem'),
    coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch')::text,
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
    (SELECT count(*) FROM pg_prepared_statements WHERE from_sql)"""
CLEAN_STATE = ("postgres", "4MB", "", None, 0, 0)
SET_TENANT = "SELECT set_config('app.tenant', $1, false)"


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE t (n int);
        CREATE FUNCTION change_session() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
            CREATE TEMP TABLE scratch ();
            EXECUTE 'PREPARE hidden AS SELECT 1';
            PERFORM set_config('app.' || 'tenant', 'acme', false);
            PERFORM set_config('work_mem', '7MB', false);
            RETURN set_config('role', 'pg_monitor', false);
        END $$;
        CREATE FUNCTION set_tenant() RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            PERFORM set_config('app.tenant', 'acme', false), pg_advisory_lock(1);
            RETURN true;
        END $$;
        CREATE TABLE checked (n int CHECK (set_tenant()));
        CREATE PROCEDURE commit_tenant(n int) LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO checked VALUES (n);
            COMMIT;
        END $$"""
    )
    return server


@pytest.fixture
def pgbouncer(postgres, start_pgbouncer):
    """A transaction pooler with one backend, so that each client sees what another has left."""
    return start_pgbouncer(postgres, "transaction", default_pool_size=1)


@contextlib.asynccontextmanager
async def assert_no_state_leaks(dsn):
    """Read the session state from another client, between all transactions of the block."""
    observer = await asyncpg.connect(dsn, statement_cache_size=0)
    states, is_done = set(), False

    async def read_states():
        while True:
            was_done = is_done
            states.add(tuple(await observer.fetchrow(STATE_QUERY)))
            if was_done:
                return

    reader = asyncio.create_task(read_states())
    try:
        yield
    finally:
        is_done = True
        await reader
        await observer.close()
    assert states == {CLEAN_STATE}


# State from `init` and `setup`.


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("SET ROLE pg_monitor", "role"),
        ("SET work_mem = '7MB'", "work_mem"),
        ("SELECT set_config('app.tenant', 'acme', false)", "app.tenant"),
    ],
)
async def test_open_with_init_setting_in_transaction_mode_raises_and_leaks_nothing(
    client_class, pgbouncer, statement, name
):
    async with assert_no_state_leaks(pgbouncer.dsn):
        with pytest.raises(asyncpg.InterfaceError, match=f"{name}.*transaction mode"):
            await client_class(pgbouncer.dsn, init=lambda conn: conn.execute(statement)).open()


@pytest.mark.parametrize("round_robin", [0, 1])
@pytest.mark.parametrize("backend_count", [2, 3])
async def test_transaction_mode_is_detected_with_several_backends(
    postgres, start_pgbouncer, backend_count, round_robin
):
    dsn = start_pgbouncer(postgres, "transaction", server_round_robin=round_robin).dsn
    async with ResilientPool(dsn, min_size=backend_count) as pool:
        await asyncio.gather(*(pool.execute("SELECT pg_sleep(0.1)") for _ in range(backend_count)))
    with pytest.raises(asyncpg.InterfaceError, match="transaction mode"):
        await ResilientPool(dsn, init=lambda conn: conn.execute("SET ROLE pg_monitor")).open()


async def test_transaction_mode_is_detected_with_two_pooler_hosts(postgres, start_pgbouncer):
    # Over the Unix socket, the second pooler has another client address.
    poolers = [
        start_pgbouncer(postgres, "transaction", database_options=f"host={host}")
        for host in (postgres.host, postgres.socket_dir)
    ]
    async with ProviderProxy(*poolers) as load_balancer:
        pool = ResilientPool(load_balancer.dsn, init=lambda c: c.execute("SET ROLE pg_monitor"))
        with pytest.raises(asyncpg.InterfaceError, match="transaction mode"):
            await pool.open()
        assert load_balancer.login_count == 3


async def test_transaction_mode_is_remembered_when_second_login_is_refused(
    postgres, start_pgbouncer, monkeypatch
):
    monkeypatch.setattr(session_factory, "_POOLER_MODE_LIFETIME", 0)
    dsn = start_pgbouncer(postgres, "transaction", default_pool_size=1, max_client_conn=2).dsn
    async with ResilientPool(dsn, min_size=1, max_size=2) as pool:
        with pytest.raises(asyncpg.InterfaceError, match="pooler in transaction mode"):
            async with pool.hold_lock("job"):
                pass
        async with pool.acquire() as first, pool.acquire() as last:
            await last.execute(SET_TENANT, "acme")
            assert tuple(await first.fetchrow(STATE_QUERY)) == CLEAN_STATE


@pytest.mark.parametrize("backend_count", [1, 5])
async def test_init_setting_in_session_mode_holds(postgres, start_pgbouncer, backend_count):
    dsn = start_pgbouncer(postgres, "session", default_pool_size=backend_count).dsn
    async with ResilientPool(
        dsn, max_size=1, init=lambda conn: conn.execute("SET ROLE pg_monitor")
    ) as pool:
        assert [await pool.fetchval("SELECT current_user") for _ in range(3)] == ["pg_monitor"] * 3


async def test_init_without_session_state_works_in_transaction_mode(
    client_class, postgres, pgbouncer
):
    async def init(conn):
        await conn.set_type_codec("json", encoder=str, decoder=str.upper, schema="pg_catalog")
        async with conn.transaction():
            await conn.execute("INSERT INTO t VALUES (1)")

    async with client_class(pgbouncer.dsn, init=init) as db:
        assert await db.fetchval("SELECT 'true'::json") == "TRUE"
    assert postgres.sql("SELECT DISTINCT n FROM t") == "1"


async def test_setup_setting_in_transaction_mode_raises_and_leaks_nothing(pgbouncer):
    async with (
        assert_no_state_leaks(pgbouncer.dsn),
        ResilientPool(pgbouncer.dsn, setup=lambda conn: conn.execute(SET_TENANT, "acme")) as pool,
    ):
        with pytest.raises(asyncpg.InterfaceError, match=r"setup.*transaction mode"):
            await pool.fetchval("SELECT 1")


# State from callers.


async def change_in_transaction(db):
    async with db.transaction():
        await db.execute("SET app.tenant = 'acme'")
        assert await db.fetchval("SELECT current_setting('app.tenant')") == "acme"


async def change_in_acquire(db):
    async with db.acquire() as conn:
        await conn.execute("SET app.tenant = 'acme'")
        await conn.fetchval("SELECT change_session()")
        async with conn.transaction():
            await conn.execute(SET_TENANT, "acme")
            assert await conn.fetchval("SELECT current_setting('app.tenant')") == "acme"


async def prepare_in_transaction(db):
    async with db.transaction():
        await db.execute("PREPARE report AS SELECT 'acme'")
        assert await db.fetchval("EXECUTE report") == "acme"


async def commit_inside_block(db):
    with pytest.raises(asyncpg.InterfaceError, match="ended by a statement"):
        async with db.transaction():
            await db.execute("SET app.tenant = 'acme'")
            await db.execute("COMMIT")


INSERT_CHECKED = "INSERT INTO checked VALUES ($1) RETURNING n"
CALLS = {
    "fetchval": lambda db: db.fetchval(SET_TENANT, "acme"),
    "function": lambda db: db.fetch("SELECT change_session()"),
    "simple query": lambda db: db.execute("SELECT change_session() -- comment"),
    "script": lambda db: db.execute("SELECT 1; SELECT change_session();"),
    "run_transaction": lambda db: db.run_transaction(lambda c: c.fetch("SELECT change_session()")),
    "transaction": change_in_transaction,
    "acquire": change_in_acquire,
    "COMMIT inside block": commit_inside_block,
    "executemany": lambda db: db.executemany(INSERT_CHECKED, [(1,), (2,)]),
    "fetchmany": lambda db: db.fetchmany(INSERT_CHECKED, [(1,), (2,)]),
    "copy in": lambda db: db.copy_records_to_table("checked", records=[(1,)]),
    "copy out": lambda db: db.copy_from_query("SELECT change_session()", output=io.BytesIO()),
    "CALL": lambda db: db.execute("CALL commit_tenant(1)"),
    "CALL with argument": lambda db: db.execute("CALL commit_tenant($1)", 1),
    "DO": lambda db: db.execute("DO $$ BEGIN PERFORM change_session(); COMMIT; END $$"),
    "DDL": lambda db: db.execute("CREATE TEMP TABLE scratch ()"),
    "DDL script": lambda db: db.execute("SET ROLE pg_monitor; CREATE TEMP TABLE scratch ()"),
    "EXPLAIN": lambda db: db.fetch("EXPLAIN ANALYZE SELECT change_session()"),
    "PREPARE": lambda db: db.execute("PREPARE report AS SELECT 'acme'"),
    "PREPARE in transaction": prepare_in_transaction,
    "backslash": lambda db: db.execute(r"SELECT '\'; SELECT change_session(), '\'"),
    "keyword as name": lambda db: db.execute("BEGIN; SELECT change_session() AS chain; END"),
}


@pytest.mark.parametrize("call", CALLS)
async def test_caller_state_in_transaction_mode_reaches_no_other_client(pgbouncer, call):
    async with assert_no_state_leaks(pgbouncer.dsn), ResilientPool(pgbouncer.dsn) as pool:
        for _ in range(5):
            await CALLS[call](pool)


@pytest.mark.parametrize(
    "scripts",
    [
        ["BEGIN; INSERT INTO t VALUES (1); SET ROLE pg_monitor; COMMIT; SELECT 1 / 0"],
        ["BEGIN; SET app.tenant = 'acme'", "INSERT INTO t VALUES (1); COMMIT; SELECT 1 / 0"],
    ],
    ids=["one script", "open transaction"],
)
async def test_script_that_continues_after_committing_state_is_refused(
    postgres, pgbouncer, scripts
):
    async with assert_no_state_leaks(pgbouncer.dsn), ResilientPool(pgbouncer.dsn) as pool:
        async with pool.acquire() as conn:
            for script in scripts[:-1]:
                await conn.execute(script)
            with pytest.raises(asyncpg.InterfaceError, match="commits, and then continues"):
                await conn.execute(scripts[-1])
        await pool.execute("BEGIN; SET LOCAL app.tenant = 'acme'; COMMIT; INSERT INTO t VALUES (2)")
    assert postgres.sql("TABLE t") == "2"


STATEMENTS_WITH_OWN_RULES = [
    "VACUUM t",
    "CREATE INDEX CONCURRENTLY ON t (n);",
    "LOCK t",
    "DECLARE c CURSOR FOR SELECT 1",
    "SAVEPOINT s",
    "DISCARD ALL",
    "COMMIT PREPARED 'none'",
    "EXPLAIN SELECT 1",
    "DO $$ BEGIN INSERT INTO t VALUES (1); COMMIT; RAISE division_by_zero; END $$",
    "INSERT INTO t VALUES (2); VACUUM t",
    "INSERT INTO t VALUES (3); COMMIT; INSERT INTO t VALUES (4); SELECT 1 / 0",
    "CREATE RULE r AS ON DELETE TO t DO (SELECT 1; SELECT 2);; DROP RULE r ON t",
    """BEGIN; CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT CASE WHEN true THEN 2
        END; END; INSERT INTO t VALUES (5); CREATE PROCEDURE p() BEGIN ATOMIC END""",
    "CREATE FUNCTION g() RETURNS int BEGIN ATOMIC SELECT 1; END",
    "ROLLBACK",
    r"""SELECT '\' AS U&"a;b", E'\';'; SELECT 1 / 0""",
    "SELECT E'a'\n'\\'; SELECT 1'; TABLE t",
    "SET standard_conforming_strings = off; BEGIN",
    r"SELECT '\'; SELECT 1'; ROLLBACK",
    "RESET standard_conforming_strings",
    "SELECT 'unterminated",
    "SELEC 1",
    "TABLE t",
]


async def test_statement_that_carries_reset_behaves_as_in_asyncpg(postgres, pgbouncer):
    async def run_statements(conn):
        results = []
        for statement in STATEMENTS_WITH_OWN_RULES:
            try:
                result = await conn.execute(statement)
            except asyncpg.PostgresError as error:
                result = (error.sqlstate, error.position)
            results.append((statement, result, conn.is_in_transaction()))
        return results, await conn.fetchval(
            "WITH d AS (DELETE FROM t RETURNING n) SELECT sum(n) FROM d"
        )

    plain_conn = await asyncpg.connect(postgres.dsn, statement_cache_size=0)
    expected = await run_statements(plain_conn)
    await plain_conn.close()
    async with ResilientPool(pgbouncer.dsn) as pool, pool.acquire() as conn:
        assert await run_statements(conn) == expected


async def test_bulk_call_of_many_writes_carries_reset_and_stays_atomic(postgres, pgbouncer):
    postgres.sql("ALTER TABLE checked ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    insert = "INSERT INTO checked SELECT $1 WHERE $2 <> '' RETURNING n"
    # With this size, each row fills one of asyncpg's buffers, and the Sync is written alone.
    rows = [(n, "x" * 40_000) for n in range(8)]
    async with assert_no_state_leaks(pgbouncer.dsn), ResilientPool(pgbouncer.dsn) as pool:
        assert [row["n"] for row in await pool.fetchmany(insert, rows)] == list(range(8))
        assert await pool.copy_records_to_table("checked", records=[(8,), (9,)]) == "COPY 2"
    rows = [(n + 10, text) for n, text in rows]
    async with ResilientPool(pgbouncer.dsn) as pool:
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.executemany(insert, [*rows, rows[0]])
        with pytest.raises(asyncpg.DataError):
            await pool.executemany(insert, [*rows, ("invalid", "")])
        with pytest.raises(asyncpg.DivisionByZeroError):
            await pool.executemany(
                "INSERT INTO checked SELECT 100 / ($1 - 11) WHERE $2 <> ''", rows
            )
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.copy_records_to_table("checked", records=[(20,), (20,)])
        assert await pool.fetchval("SELECT count(*) FROM checked") == 10
        assert pool.stats().reconnects == 0


async def test_copy_out_that_carries_reset_delivers_all_rows_or_error(pgbouncer):
    query = "SELECT n + 0 / (n - $1) FROM generate_series(1, 50000) AS n"
    async with ResilientPool(pgbouncer.dsn) as pool:
        assert await pool.copy_from_query(query, 0, output=(output := io.BytesIO())) == "COPY 50000"
        assert list(map(int, output.getvalue().split())) == list(range(1, 50001))
        for failing_row in (3, 40000):
            with pytest.raises(asyncpg.DivisionByZeroError):
                await pool.copy_from_query(query, failing_row, output=io.BytesIO())
        assert pool.stats().reconnects == 0


async def test_copy_out_to_slow_output_behind_pooler_is_not_aborted(postgres, start_pgbouncer):
    delays = [2]  # longer than the detection of a stall

    async def write_chunk(chunk):
        await asyncio.sleep(delays.pop() if delays else 0)

    dsn = start_pgbouncer(postgres, "transaction").dsn
    async with ResilientPool(dsn, **FAST_HEALTH_CHECK) as pool:
        query = (
            "SELECT repeat('x', 1000), pg_sleep((n / 20)::int / 10.0) FROM generate_series(1, 20) n"
        )
        assert await pool.copy_from_query(query, output=write_chunk) == "COPY 20"


async def test_reset_in_transaction_mode_works_without_plpgsql(postgres, start_pgbouncer):
    options = "pool_size=1 connect_query='SET ROLE pg_monitor'"
    dsn = start_pgbouncer(postgres, "transaction", database_options=options).dsn
    postgres.sql("REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC")
    try:
        async with ResilientPool(dsn, max_size=1) as pool, pool.acquire() as conn:
            await conn.execute(SET_TENANT, "acme")
            assert await conn.fetchval("SELECT current_setting('app.tenant')") == ""
    finally:
        postgres.sql("GRANT USAGE ON LANGUAGE plpgsql TO PUBLIC")


async def test_reset_in_transaction_mode_follows_deferred_trigger(postgres, pgbouncer):
    postgres.sql(
        """CREATE TABLE audit (tenant text);
        CREATE FUNCTION write_audit() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN INSERT INTO audit SELECT current_setting('app.tenant'); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION write_audit()"""
    )
    async with ResilientPool(pgbouncer.dsn) as pool:
        await pool.execute(
            "INSERT INTO t SELECT length(set_config('app.tenant', $1, true))", "acme"
        )
        await pool.execute("VACUUM t")
    assert postgres.sql("TABLE audit") == "acme"


async def insert_in_transaction(pool):
    async with pool.transaction():
        await pool.execute("INSERT INTO t VALUES (1), (1)")


@pytest.mark.parametrize(
    "call",
    [
        insert_in_transaction,
        lambda pool: pool.execute("INSERT INTO t VALUES (1), (1)"),
        lambda pool: pool.execute("INSERT INTO t VALUES (1), ($1)", 1),
        lambda pool: pool.execute("BEGIN; INSERT INTO t VALUES (1), (1); COMMIT"),
        lambda pool: pool.execute("SELECT 1; INSERT INTO t VALUES (1), (1); SELECT 2"),
    ],
    ids=["transaction", "simple query", "prepared", "script with COMMIT", "script"],
)
@pytest.mark.parametrize("timing", ["IMMEDIATE", "DEFERRED"])
async def test_error_in_request_that_carries_reset_reaches_caller(
    postgres, pgbouncer, call, timing
):
    postgres.sql(f"ALTER TABLE t ADD UNIQUE (n) DEFERRABLE INITIALLY {timing}")
    async with ResilientPool(pgbouncer.dsn, max_size=1) as pool:
        for _ in range(2):
            with pytest.raises(asyncpg.UniqueViolationError):
                await call(pool)
            assert await pool.execute("SELECT 1; TABLE t") == "SELECT 0"
        assert pool.stats().reconnects == 0


async def test_reset_in_transaction_mode_does_not_commit_open_transaction(postgres, pgbouncer):
    async with ResilientPool(pgbouncer.dsn) as pool, pool.acquire() as conn:
        for statement in (
            "SELECT 1; BEGIN",
            "COMMIT AND CHAIN",
            "INSERT INTO t VALUES (1)",
            "SAVEPOINT s",
            "ROLLBACK TO s",
        ):
            await conn.execute(statement)
            assert conn.is_in_transaction()
        await conn.execute("ROLLBACK")
    assert postgres.sql("SELECT count(*) FROM t") == "0"


@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_reset_keeps_settings_that_pooler_applied(postgres, start_pgbouncer, mode):
    connect_query = 'SET search_path = a, "B c"; SET work_mem = 9000; SET ROLE pg_monitor'
    connect_query += "; PREPARE answer AS SELECT 42"
    options = f"pool_size=1 connect_query='{connect_query}'"
    dsn = start_pgbouncer(postgres, mode, database_options=options).dsn
    names = ["role", "search_path", "work_mem", "application_name"]
    async with ResilientPool(dsn, max_size=1, server_settings={"application_name": "shop"}) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET work_mem = '7MB'; RESET ROLE; SET application_name = other")
            await conn.execute("PREPARE other AS SELECT 1")
        assert await pool.fetchval("EXECUTE answer") == 42
        values = [await pool.fetchval("SELECT current_setting($1)", name) for name in names]
    assert values == ["pg_monitor", 'a, "B c"', "9000kB", "shop"]


# Overload and faults.


async def test_saturated_pooler_causes_no_disconnect(client_class, postgres, pgbouncer):
    other_client = await asyncpg.connect(pgbouncer.dsn)
    async with client_class(pgbouncer.dsn, timeout=1, **FAST_HEALTH_CHECK) as db:
        await other_client.execute("BEGIN")  # Holds the only backend, so pings wait in the queue.
        await asyncio.sleep(1)
        write = asyncio.create_task(db.execute("INSERT INTO t VALUES (1)"))
        await asyncio.sleep(2.5)
        await other_client.close()
        assert await write == "INSERT 0 1"
        assert db.stats().reconnects == 0


@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_slow_query_behind_pooler_is_not_aborted(postgres, start_pgbouncer, mode):
    options = "connect_query='SET ROLE pg_signal_backend'"  # This role cannot see the backend.
    dsn = start_pgbouncer(postgres, mode, database_options=options).dsn
    async with ResilientConnection(dsn, **FAST_HEALTH_CHECK) as db:
        await db.execute("SELECT pg_sleep(2)")
        assert db.stats().reconnects == 0


@pytest.mark.parametrize("mode", ["session", "transaction"])
@pytest.mark.parametrize("state", ["idle", "in use"])
async def test_black_hole_in_front_of_pooler_is_detected(postgres, start_pgbouncer, mode, state):
    dsn = start_pgbouncer(postgres, mode).dsn
    other_client = await asyncpg.connect(dsn)
    # An unrelated slow statement must not be mistaken for the lost one.
    slow_query = asyncio.create_task(other_client.execute("SELECT pg_sleep(60)"))
    await wait_until(lambda: count_sleeping_backends(postgres))
    with FaultProxy(dsn) as proxy:
        async with ResilientPool(proxy.dsn, max_size=1, **FAST_HEALTH_CHECK) as pool:
            if state == "idle":
                proxy.black_hole()
            else:
                proxy.cut_at("Execute", containing="SELECT 2", by="silence")
                assert await pool.fetchval("SELECT 2", timeout=20) == 2
            await wait_until(lambda: pool.stats().reconnects)
    slow_query.cancel()
    await other_client.close()


async def test_health_check_detects_that_pooler_has_switched_servers(postgres, start_pgbouncer):
    with contextlib.closing(postgres.standby()) as standby:
        pgbouncer = start_pgbouncer(postgres, "transaction")
        listen_dsn = f"host=127.0.0.1,127.0.0.1 port={postgres.port},{standby.port} user=postgres"
        async with (
            ResilientPool(pgbouncer.dsn, listen_dsn=listen_dsn, **FAST_HEALTH_CHECK) as pool,
            pool.subscribe("orders") as stream,
            asyncio.timeout(20),
        ):
            standby.promote()
            await pgbouncer.switch_server(standby)
            assert isinstance(await anext(stream), Gap)  # LISTEN leaves the old primary.
            await pool.notify("orders", "moved")
            assert (await anext(stream)).payload == "moved"
