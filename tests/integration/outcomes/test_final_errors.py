"""After `OutcomeUnknownError` the write can no longer commit, so a lookup gives the answer."""

import asyncio

import asyncpg
import pytest
from support import count_backends, count_rows, count_sleeping_backends, wait_until

from asyncpg_resilient import OutcomeUnknownError, ResilientPool
from asyncpg_resilient.testing import FaultProxy, Postgres

# A write waits in this trigger, at COMMIT, for the advisory lock that the test holds.
SCHEMA = """
    CREATE TABLE payments (n int);
    CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER wait_for_lock AFTER INSERT ON payments INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION wait_for_lock()"""
INSERT = "INSERT INTO payments VALUES (1)"


async def insert_in_transaction(pool):
    async with pool.transaction() as conn:
        await conn.execute(INSERT)


WRITES = {
    "simple query": lambda pool: pool.execute(INSERT),
    "parameters": lambda pool: pool.execute("INSERT INTO payments VALUES ($1)", 1),
    "long text": lambda pool: pool.execute(f"/* {'é' * 5000} */ {INSERT}"),
    "executemany": lambda pool: pool.executemany("INSERT INTO payments VALUES ($1)", [(1,)]),
    "copy in": lambda pool: pool.copy_records_to_table("payments", records=[(1,)]),
    "copy out": lambda pool: pool.copy_from_query(f"{INSERT} RETURNING n", output="/dev/null"),
    "transaction": insert_in_transaction,
}


@pytest.fixture(scope="module")
def server():
    with Postgres(settings={"log_statement": "all"}) as postgres:
        yield postgres


@pytest.fixture
def postgres(server):
    server.sql(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {SCHEMA}")
    return server


@pytest.fixture
async def lock_holder(postgres):
    conn = await asyncpg.connect(postgres.dsn)
    await conn.execute("SELECT pg_advisory_lock(1)")
    yield conn
    await conn.close()


def count_blocked_backends(postgres):
    return count_backends(postgres, "wait_event = 'advisory'")


def count_polls(postgres):
    """Return how often a client has searched `pg_stat_activity` for its lost statement."""
    return postgres.log.count("starts_with(text, query)")


async def wait_for_polls(postgres, call):
    """Return when `call` has ended, or has polled the server several times."""
    initial_count = count_polls(postgres)
    await wait_until(lambda: call.done() or count_polls(postgres) > initial_count + 4)


@pytest.mark.parametrize("write", WRITES)
async def test_unknown_write_on_direct_session_is_terminated_before_error(
    postgres, proxy, lock_holder, write
):
    settings = {"client_connection_check_interval": "0"}
    async with ResilientPool(proxy.dsn, server_settings=settings) as pool:
        call = asyncio.create_task(WRITES[write](pool))
        await wait_until(lambda: count_blocked_backends(postgres))
        proxy.cut()
        with pytest.raises(OutcomeUnknownError):
            await call
        assert count_blocked_backends(postgres) == 0


@pytest.mark.parametrize("write", WRITES)
async def test_unknown_write_behind_pooler_ends_before_error(
    postgres, start_pgbouncer, lock_holder, write
):
    with FaultProxy(start_pgbouncer(postgres, "transaction").dsn) as proxy:
        async with ResilientPool(proxy.dsn) as pool:
            call = asyncio.create_task(WRITES[write](pool))
            await wait_until(lambda: count_blocked_backends(postgres))
            proxy.cut()
            await wait_for_polls(postgres, call)
            assert not call.done()
            await lock_holder.execute("SELECT pg_advisory_unlock(1)")
            with pytest.raises(OutcomeUnknownError):
                await call
            assert count_rows(postgres, "payments") == 1


async def test_unknown_write_in_pooler_queue_ends_before_error(postgres, start_pgbouncer):
    pgbouncer = start_pgbouncer(postgres, "transaction", default_pool_size=1)
    with FaultProxy(pgbouncer.dsn) as proxy:
        async with ResilientPool(proxy.dsn) as pool:
            other = await asyncpg.connect(pgbouncer.dsn)
            await other.execute("BEGIN")  # It occupies the only server connection.
            cut = proxy.cut_at("Query", containing="payments", when="after")
            call = asyncio.create_task(
                pool.execute("INSERT INTO payments SELECT 1 FROM pg_sleep(0.3)")
            )
            await wait_until(cut.is_set)
            await other.execute("COMMIT")
            await other.close()
            with pytest.raises(OutcomeUnknownError):
                await call
            assert count_sleeping_backends(postgres) == 0


async def test_unknown_write_that_outlasts_wait_timeout_raises(
    postgres, start_pgbouncer, lock_holder
):
    with FaultProxy(start_pgbouncer(postgres, "transaction").dsn) as proxy:
        async with ResilientPool(proxy.dsn, wait_timeout=1, background=True) as pool:
            await pool.wait_connected()
            call = asyncio.create_task(pool.execute(INSERT))
            await wait_until(lambda: count_blocked_backends(postgres))
            proxy.cut()
            with pytest.raises(OutcomeUnknownError, match="still"):
                await call
