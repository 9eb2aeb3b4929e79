"""Queries, transactions and stall detection through a real Pgpool-II."""

import asyncio

import pytest
from pgpool import Pgpool
from support import FAST_HEALTH_CHECK, count_backends, wait_until

from asyncpg_resilient import ConnectionLostError, ResilientPool
from asyncpg_resilient.testing import FaultProxy


@pytest.fixture(params=[0, 1], ids=["one server", "load balancing"])
def standbys(request, postgres):
    postgres.sql(
        """CREATE TABLE t (n int); CREATE TYPE mood AS ENUM ('fine');
        CREATE FUNCTION slow_read() RETURNS int STABLE LANGUAGE sql
            AS 'SELECT inet_server_port() FROM pg_sleep(3)'"""
    )
    return [postgres.standby() for _ in range(request.param)]


@pytest.fixture
def pgpool(postgres, standbys):
    with Pgpool(postgres, *standbys) as pooler:
        yield pooler


async def test_each_call_type_works_with_default_settings(client_class, postgres, pgpool):
    async def run_calls(number):
        assert await db.fetchval("SELECT $1::int", number) == number
        assert await db.fetchval("SELECT $1::mood[]", ["fine"]) == ["fine"]
        await db.execute("INSERT INTO t VALUES ($1)", number)
        await db.executemany("INSERT INTO t VALUES ($1)", [(number,), (number,)])
        await db.copy_records_to_table("t", records=[(number,)])
        await db.run_transaction(lambda conn: conn.execute("INSERT INTO t VALUES ($1)", number))

    async with client_class(pgpool.dsn) as db, asyncio.timeout(60):
        await asyncio.gather(*(run_calls(number) for number in range(40)))
        assert db.stats().reconnects == 0
    assert postgres.sql("SELECT count(*) FROM t") == "200"


async def test_transactions_on_new_sessions_do_not_stall(pgpool):
    """With one server the pid is the backend's, but a pipelined BEGIN would often hang."""
    for _ in range(10):
        async with ResilientPool(pgpool.dsn, **FAST_HEALTH_CHECK) as pool:
            await pool.run_transaction(lambda conn: conn.execute("INSERT INTO t VALUES (1)"))
            assert pool.stats().last_error is None


async def test_reset_clears_caller_settings_and_keeps_init_settings(pgpool):
    def init(conn):
        return conn.execute("SET app.tenant = 'init'")

    async with ResilientPool(pgpool.dsn, max_size=1, init=init) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET app.tenant = 'caller'")
        assert await pool.fetchval("SELECT current_setting('app.tenant')") == "init"


async def test_slow_read_on_any_server_is_not_aborted(client_class, postgres, standbys, pgpool):
    async with client_class(pgpool.dsn, **FAST_HEALTH_CHECK) as db:
        port = await db.fetchval("SELECT slow_read()", timeout=30)
        assert port == [postgres, *standbys][-1].port
        assert db.stats().last_error is None


@pytest.mark.parametrize("standbys", [0], indirect=True, ids=["one server"])
async def test_stale_backend_termination_starts_no_failover(client_class, postgres, pgpool):
    with FaultProxy(pgpool.dsn) as proxy:
        async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
            with pytest.raises(ConnectionLostError):
                async with db.transaction(), asyncio.timeout(30):
                    await db.execute("INSERT INTO t VALUES (1)")
                    proxy.black_hole()
                    await db.execute("INSERT INTO t VALUES (2)")
            await db.execute("INSERT INTO t VALUES (3)")
            await wait_until(lambda: not count_backends(postgres, "state ~ 'in transaction'"))
    assert postgres.sql("TABLE t") == "3"
    assert "degenerat" not in pgpool.log  # Its word for detaching a server.


@pytest.mark.parametrize("commit_log", [False, True])
@pytest.mark.parametrize("when", ["before", "answered"])
async def test_lost_commit_is_applied_once_without_failover(postgres, pgpool, commit_log, when):
    with FaultProxy(pgpool.dsn) as proxy:
        async with ResilientPool(proxy.dsn, commit_log=commit_log) as pool:
            cut = proxy.cut_at("Query", containing="COMMIT", when=when)
            await pool.run_transaction(lambda conn: conn.execute("INSERT INTO t VALUES (1)"))
    assert (cut.count, postgres.sql("TABLE t")) == (1, "1")
    assert "degenerat" not in pgpool.log
