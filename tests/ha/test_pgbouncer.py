"""Queries, transactions and LISTEN through a real PgBouncer."""

import asyncio

import asyncpg
import pytest
from pgbouncer import PgBouncer
from support import wait_until

from asyncpg_resilient import Gap, OutcomeUnknownError, ResilientPool
from asyncpg_resilient.testing import FaultProxy, Postgres

both_modes = pytest.mark.parametrize("mode", ["session", "transaction"])


@pytest.fixture
def pgbouncer(postgres, mode):
    postgres.sql("CREATE TABLE t (n int)")
    # With round robin, consecutive transactions of a client rarely run on the same backend.
    settings = {"default_pool_size": 3, "server_round_robin": 1} if mode == "transaction" else {}
    with PgBouncer(postgres, mode, **settings) as pooler:
        yield pooler


async def get_next_item(stream):
    async with asyncio.timeout(20):
        return await anext(stream)


@both_modes
async def test_each_call_type_works_with_default_settings(client_class, postgres, pgbouncer):
    postgres.sql("CREATE TYPE mood AS ENUM ('fine')")  # asyncpg must introspect this type.

    async def run_calls(db, n):
        assert await db.fetchval("SELECT $1::int", n) == n
        assert await db.fetchval("SELECT $1::mood[]", ["fine"]) == ["fine"]
        await db.execute("INSERT INTO t VALUES ($1)", n)
        await db.executemany("INSERT INTO t VALUES ($1)", [(n,), (n,)])
        await db.copy_records_to_table("t", records=[(n,)])
        await db.run_transaction(lambda conn: conn.execute("INSERT INTO t VALUES ($1)", n))
        async with db.transaction() as conn:
            assert len([r async for r in conn.cursor("SELECT FROM t WHERE n = $1", n)]) == 5

    async with client_class(pgbouncer.dsn) as one, client_class(pgbouncer.dsn) as two:
        await asyncio.gather(*(run_calls((one, two)[n % 2], n) for n in range(20)))
        assert one.stats().reconnects == two.stats().reconnects == 0
    assert postgres.sql("SELECT count(*) FROM t") == "100"


@both_modes
@pytest.mark.parametrize("fault", ["terminate", "server restart", "pooler restart"])
async def test_read_in_flight_survives_fault(client_class, postgres, pgbouncer, fault):
    inject_fault = {
        "terminate": postgres.terminate_backends,
        "server restart": postgres.restart,
        "pooler restart": pgbouncer.restart,
    }[fault]
    async with client_class(pgbouncer.dsn) as db:
        read = asyncio.create_task(db.fetchval("SELECT 1 FROM pg_sleep(1)"))
        await wait_until(
            lambda: postgres.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        )
        await asyncio.to_thread(inject_fault)
        assert await read == 1
        await db.run_transaction(lambda conn: conn.execute("INSERT INTO t VALUES (1)"))
    assert postgres.sql("SELECT count(*) FROM t") == "1"


@both_modes
async def test_calls_wait_while_server_behind_pooler_is_down(client_class, postgres, pgbouncer):
    async with client_class(pgbouncer.dsn) as db:
        postgres.stop()
        calls = asyncio.gather(*(db.fetchval("SELECT 1") for _ in range(5)))
        await wait_until(lambda: "connect failed" in pgbouncer.log)
        await asyncio.to_thread(postgres.start)
        assert await calls == [1] * 5


@both_modes
@pytest.mark.parametrize(
    ("when", "expected_attempts"), [("before", [2]), ("after", [1, 2]), ("answered", [1])]
)
@pytest.mark.parametrize("link", ["client to pooler", "pooler to server"])
async def test_run_transaction_with_lost_commit_commits_once(
    client_class, postgres, proxy, mode, link, when, expected_attempts
):
    postgres.sql("CREATE TABLE t (n int)")
    attempt_count = 0

    async def insert(conn):
        nonlocal attempt_count
        attempt_count += 1
        return await conn.fetchval("INSERT INTO t VALUES ($1) RETURNING n", attempt_count)

    with PgBouncer(proxy, mode) as pgbouncer, FaultProxy(pgbouncer.dsn) as client_proxy:
        async with client_class(client_proxy.dsn) as db:
            faulty_proxy = client_proxy if link == "client to pooler" else proxy
            fault = faulty_proxy.cut_at("Query", containing="COMMIT", when=when)
            result = await db.run_transaction(insert)
    assert fault.is_set()
    assert result in expected_attempts
    assert postgres.sql("SELECT n FROM t") == str(result)


@both_modes
async def test_write_with_lost_response_is_not_retried(client_class, postgres, pgbouncer):
    async with FaultProxy(pgbouncer.dsn) as proxy, client_class(proxy.dsn) as db:
        proxy.cut_at("Execute", containing="INSERT", when="answered")
        with pytest.raises(OutcomeUnknownError):
            await db.execute("INSERT INTO t VALUES ($1)", 1)
        assert await db.fetchval("SELECT count(*) FROM t") == 1


@both_modes
async def test_server_settings_survive_reset(pgbouncer):
    settings = {"application_name": "shop", "timezone": "Asia/Tokyo"}
    async with ResilientPool(pgbouncer.dsn, max_size=1, server_settings=settings) as pool:
        async with pool.acquire():
            pass
        assert {name: await pool.fetchval(f"SHOW {name}") for name in settings} == settings


@pytest.mark.parametrize("mode", ["session"])
async def test_reset_in_session_mode_clears_caller_settings_and_keeps_init_settings(pgbouncer):
    def init(conn):
        return conn.execute("SET app.tenant = 'init'")

    async with ResilientPool(pgbouncer.dsn, max_size=1, init=init) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SET app.tenant = 'caller'")
        assert await pool.fetchval("SHOW app.tenant") == "init"


@pytest.mark.parametrize("mode", ["session"])
async def test_listen_in_session_mode_is_restored_after_restart(client_class, postgres, pgbouncer):
    async with client_class(pgbouncer.dsn) as db, db.subscribe("orders") as stream:
        await db.notify("orders", "before")
        assert (await get_next_item(stream)).payload == "before"
        await asyncio.to_thread(pgbouncer.restart)
        assert isinstance(await get_next_item(stream), Gap)
        await db.notify("orders", "after")
        assert (await get_next_item(stream)).payload == "after"


@pytest.mark.parametrize("round_robin", [0, 1])
async def test_listen_in_transaction_mode_raises_error_naming_listen_dsn(
    client_class, postgres, round_robin
):
    with PgBouncer(postgres, "transaction", server_round_robin=round_robin) as pgbouncer:
        async with ResilientPool(pgbouncer.dsn) as warmup_pool:  # Start several backends.
            await asyncio.gather(*(warmup_pool.execute("SELECT pg_sleep(0.1)") for _ in range(4)))
        async with client_class(pgbouncer.dsn, health_check_timeout=1) as db:
            with pytest.raises(asyncpg.InterfaceError, match="listen_dsn"):
                await db.listen("orders", print)
            assert await db.fetchval("SELECT 1") == 1
            assert db.is_connected


@pytest.mark.parametrize("mode", ["transaction"])
async def test_listen_dsn_bypasses_pooler(client_class, postgres, pgbouncer):
    async with (
        client_class(pgbouncer.dsn, listen_dsn=postgres.dsn) as db,
        db.subscribe("orders") as stream,
    ):
        await db.notify("orders", "through the pooler")
        assert (await get_next_item(stream)).payload == "through the pooler"

        pgbouncer.stop()
        await wait_until(lambda: not db.is_connected)
        postgres.sql("NOTIFY orders, 'without the pooler'")
        assert (await get_next_item(stream)).payload == "without the pooler"
        pgbouncer.start()

        await asyncio.to_thread(postgres.restart)
        assert isinstance(await get_next_item(stream), Gap)
        await wait_until(lambda: db.is_connected)
        await db.run_transaction(lambda conn: db.notify("orders", "after a restart"))
        while isinstance(item := await get_next_item(stream), Gap):
            pass
        assert item.payload == "after a restart"


async def test_open_with_wrong_password_fails_immediately(client_class):
    with Postgres(password="right") as postgres, PgBouncer(postgres, "transaction") as pgbouncer:
        with pytest.raises(asyncpg.PostgresError, match="authentication failed") as caught:
            await client_class(pgbouncer.dsn, password="wrong", wait_timeout=None).open()
        assert "wrong" not in str(caught.value)
