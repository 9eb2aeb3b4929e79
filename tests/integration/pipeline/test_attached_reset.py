"""The reset shares a write with a caller's statement, and the caller never sees its response."""

import asyncio

import asyncpg
import pytest
from support import wait_until

from asyncpg_resilient import ResilientPool

SCHEMA = """CREATE TABLE t (n int PRIMARY KEY, note bytea);
    CREATE FUNCTION change_session() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE NOTICE 'inserting %', NEW.n;
        PERFORM set_config('application_name', 'changed', false), pg_advisory_lock(NEW.n);
        RETURN NEW;
    END $$;
    CREATE TRIGGER change_session BEFORE INSERT ON t
        FOR EACH ROW EXECUTE FUNCTION change_session()"""
READY_FOR_QUERY = b"Z\0\0\0\5I"
LOCK_COUNT_QUERY = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"


@pytest.mark.parametrize("bytes_per_second", [None, 300], ids=["whole", "in-pieces"])
async def test_fetch_with_row_that_imitates_ready_for_query_returns_it(
    postgres, proxy, bytes_per_second
):
    postgres.sql(SCHEMA)
    insert = "INSERT INTO t VALUES ($1, $2) RETURNING note"
    async with ResilientPool(proxy.dsn, max_size=1, health_check_timeout=20) as pool:
        await pool.fetchval(insert, 0, b"")
        proxy.throttle(bytes_per_second)
        assert await pool.fetchval(insert, 1, READY_FOR_QUERY) == READY_FOR_QUERY
        async with pool.acquire() as conn:
            proxy.heal()
            assert conn.get_settings().application_name == ""
            assert await conn.fetchval(LOCK_COUNT_QUERY) == 0
        assert pool.stats().reconnects == 0


async def test_frequent_read_that_starts_to_write_still_commits_before_the_reset(postgres):
    postgres.sql("""CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        CREATE FUNCTION f(n int) RETURNS int LANGUAGE sql AS 'SELECT n'""")
    query = "SELECT f($1)"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:

        async def shares_sync_with_reset():
            await pool.fetchval(query, 1)
            return not any(entry.transport.interceptor.last_suffix.has_sync for entry in entries)

        entries = pool._pool.entries
        await wait_until(shares_sync_with_reset)
        postgres.sql("""CREATE OR REPLACE FUNCTION f(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
            PERFORM set_config('application_name', 'changed', false), pg_advisory_lock(n);
            IF n = 2 THEN EXECUTE 'DEALLOCATE ALL'; END IF;
            INSERT INTO t VALUES (n); RETURN n; END $$""")
        for value, expected in [(1, 1), (1, asyncpg.UniqueViolationError), (2, 2), (3, 3)]:
            (result,) = await asyncio.gather(pool.fetchval(query, value), return_exceptions=True)
            assert expected in (result, type(result))
            assert await pool.fetchval("SHOW application_name") == ""
            assert await pool.fetchval(LOCK_COUNT_QUERY) == 0
        assert pool.stats().reconnects == 0
    assert postgres.sql("SELECT sum(n) FROM t") == "6"


async def test_fetch_with_large_result_or_error_returns_it_whole(postgres):
    postgres.sql("CREATE TABLE t (n int PRIMARY KEY, note bytea)")
    note = READY_FOR_QUERY * 20
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        rows = await pool.fetch(
            "INSERT INTO t SELECT generate_series(1, 20000), $1 RETURNING *", note
        )
        assert [tuple(row) for row in rows] == [(n, note) for n in range(1, 20001)]
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.execute("INSERT INTO t VALUES ($1)", 1)
        assert await pool.fetchval("SELECT count(*) FROM t") == 20000
        assert pool.stats().reconnects == 0


@pytest.mark.parametrize("ending", ["BEGIN", "BEGIN; SELECT 1/0"])
async def test_reset_inside_open_transaction_is_repeated(postgres, ending):
    postgres.sql(SCHEMA)
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        with pytest.raises((asyncpg.InterfaceError, asyncpg.DivisionByZeroError)):
            await pool.execute(f"INSERT INTO t VALUES (1); COMMIT; {ending}")
        assert await pool.fetchval("SHOW application_name") == ""
        assert await pool.fetchval(LOCK_COUNT_QUERY) == 0
        assert pool.stats().reconnects == 0


async def test_reset_follows_last_attempt_of_reprepared_statement(postgres):
    postgres.sql(SCHEMA)
    insert = "INSERT INTO t (n) VALUES ($1) RETURNING *"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await pool.fetchrow(insert, 1)
        postgres.sql("ALTER TABLE t ADD extra int")
        assert tuple(await pool.fetchrow(insert, 2)) == (2, None, None)
        assert await pool.fetchval("SHOW application_name") == ""


async def test_reset_follows_cancelled_write(postgres):
    postgres.sql(SCHEMA)
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        insert = "INSERT INTO t VALUES ($1) RETURNING pg_sleep(60)"
        write = asyncio.create_task(pool.execute(insert, 1))
        await wait_until(lambda: postgres.sql(LOCK_COUNT_QUERY) == "1")
        write.cancel()
        assert await pool.fetchval(LOCK_COUNT_QUERY) == 0
        assert pool.stats().reconnects == 0


async def test_reset_does_not_follow_type_introspection(postgres):
    """A statement too long to cache has no name, and a query in between would destroy it."""
    postgres.sql("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (m mood[])")
    insert = "INSERT INTO t VALUES ($1)" + ", ('{ok}')" * 2000
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        assert await pool.execute(insert, ["ok"]) == "INSERT 0 2001"


async def test_copy_to_slow_output_is_not_aborted(postgres):
    postgres.sql("CREATE TABLE t AS SELECT repeat('x', 100) FROM generate_series(1, 5000)")
    delays = [2]

    async def write_output(data):
        await asyncio.sleep(delays.pop() if delays else 0)

    checks = {"health_check_interval": 0.3, "health_check_timeout": 0.5}
    async with ResilientPool(postgres.dsn, max_size=1, **checks) as pool:
        assert (
            await pool.copy_from_query("DELETE FROM t RETURNING *", output=write_output)
            == "COPY 5000"
        )


@pytest.mark.parametrize("letter", ["x", "Z"])
async def test_execute_during_partly_received_notification_succeeds(postgres, proxy, letter):
    postgres.sql("CREATE TABLE t (n int)")
    async with ResilientPool(proxy.dsn, max_size=1, init=lambda c: c.execute("LISTEN c")) as pool:
        (entry,) = pool._pool.entries
        initial_byte_count = entry.transport.bytes_received
        proxy.throttle(10_000)
        postgres.sql(f"NOTIFY c, '{letter * 7000}'")
        await wait_until(lambda: entry.transport.bytes_received > initial_byte_count + 20)
        assert await pool.execute("INSERT INTO t VALUES (1)") == "INSERT 0 1"
        assert await pool.fetchval("SELECT count(*) FROM t") == 1
        assert pool.stats().reconnects == 0


async def test_reset_after_client_encoding_change_restores_init_setting(postgres):
    async def init(conn):
        await conn.execute("SET app.tenant = 'Zürich'")

    async with ResilientPool(postgres.dsn, max_size=1, init=init) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET client_encoding = 'LATIN1'")
        assert await pool.fetchval("SHOW app.tenant") == "Zürich"


async def test_reset_follows_parse_error(postgres):
    postgres.sql("CREATE DOMAIN d AS int CHECK (pg_try_advisory_lock(VALUE))")
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SELECT 1")
        async with pool.acquire() as conn:
            with pytest.raises(asyncpg.UndefinedColumnError):
                await conn.fetch("SELECT '{1}'::d[], nothing")
        assert postgres.sql(LOCK_COUNT_QUERY) == "0"


async def test_unresponsive_reset_after_rejected_copy_aborts_session(proxy):
    async with ResilientPool(proxy.dsn, max_size=1, health_check_timeout=0.3) as pool:
        async with asyncio.timeout(10), pool.acquire() as conn:
            with pytest.raises(asyncpg.UndefinedTableError):
                await conn.execute('COPY "nothing" FROM STDIN WITH csv')
            proxy.black_hole()
        assert isinstance(pool.stats().last_error, TimeoutError)
