"""Host selection and failover, with a primary and a standby that the test promotes."""

import asyncio
import contextlib
import itertools

import asyncpg
import pytest
from support import count_backends, wait_until

from asyncpg_resilient import (
    ConnectionLostError,
    DatabaseUnavailableError,
    Gap,
    ResilientPool,
)
from asyncpg_resilient.testing import FaultProxy, Postgres

PORT = "SELECT inet_server_port()"
WRITE = "INSERT INTO t VALUES (0) RETURNING inet_server_port()"
COUNT = "SELECT count(*) FROM t"


def build_dsn(*servers, user="postgres"):
    addresses = (server.dsn.partition("@")[2].partition("/")[0] for server in servers)
    return f"postgresql://{user}@{','.join(addresses)}/postgres"


@pytest.fixture
def postgres(postgres):
    postgres.sql("CREATE TABLE t (n int)")
    return postgres


@pytest.fixture
def standby(postgres):
    return postgres.standby()


@pytest.fixture
def other():
    """A writable server that is unrelated to `postgres`."""
    with Postgres() as server:
        server.sql("CREATE TABLE t (n int)")
        yield server


async def assert_listens_on(server, stream):
    async with asyncio.timeout(20):
        assert isinstance(await anext(stream), Gap)
        server.sql("NOTIFY orders, 'moved'")
        assert (await anext(stream)).payload == "moved"


# Choosing a host.


@pytest.mark.parametrize(
    ("attrs", "expected_role"),
    [
        (None, "primary"),
        ("read-write", "primary"),
        ("primary", "primary"),
        ("standby", "standby"),
        ("read-only", "standby"),
        ("prefer-standby", "standby"),
    ],
)
async def test_target_session_attrs_selects_host_in_either_order(
    postgres, standby, attrs, expected_role
):
    expected, unused = (postgres, standby) if expected_role == "primary" else (standby, postgres)
    for order in ((expected, unused), (unused, expected)):
        async with ResilientPool(build_dsn(*order), min_size=3, target_session_attrs=attrs):
            await wait_until(lambda: (count_backends(expected), count_backends(unused)) == (3, 0))


async def test_prefer_standby_without_standby_uses_primary(client_class, postgres, standby):
    standby.stop()
    async with client_class(
        build_dsn(standby, postgres), target_session_attrs="prefer-standby"
    ) as db:
        assert await db.fetchval(PORT) == postgres.port


async def test_open_with_unresponsive_first_host_uses_second(client_class, postgres, proxy):
    proxy.black_hole(new=True)
    # A topology check would keep a login of its own open.
    options = {"timeout": 600, "wait_timeout": 20, "health_check_interval": None}
    async with client_class(build_dsn(proxy, postgres), **options) as db:
        assert await db.fetchval(PORT) == postgres.port
        await wait_until(lambda: proxy.open_connections == 0)


async def test_open_with_unresponsive_host_detects_promotion_of_other(
    client_class, postgres, proxy, standby
):
    proxy.black_hole(new=True)
    with FaultProxy(standby.dsn) as second:
        async with client_class(build_dsn(proxy, second), timeout=600, background=True) as db:
            await wait_until(lambda: second.accepted and not second.open_connections)
            standby.promote()
            assert await db.fetchval(WRITE, timeout=20) == standby.port


async def test_open_without_suitable_host_reports_each_reason(client_class, proxy, standby, other):
    proxy.black_hole(new=True)
    other.stop()
    with pytest.raises(DatabaseUnavailableError) as caught:
        await client_class(build_dsn(proxy, standby, other), timeout=2, wait_timeout=0).open()
    for reason in ("no response", f"{standby.port}: .*read-only", f"{other.port}: .*Refused"):
        assert caught.match(reason)


# Following a failover.


@pytest.mark.parametrize("addressing", ["host list", "function", "address"])
async def test_queries_and_listen_follow_promotion(
    client_class, postgres, proxy, standby, addressing
):
    current = postgres

    async def get_dsn():
        return current.dsn

    dsn = {"host list": build_dsn(postgres, standby), "function": get_dsn, "address": proxy.dsn}[
        addressing
    ]
    async with client_class(dsn) as db, db.subscribe("orders") as stream:
        postgres.crash()
        await wait_until(lambda: not db.is_connected)
        write = asyncio.create_task(db.fetchval(WRITE))
        await asyncio.to_thread(standby.promote)
        current = standby
        proxy.retarget(standby.dsn)
        assert await write == standby.port
        await assert_listens_on(standby, stream)


async def test_listen_leaves_running_old_primary_with_queries(
    client_class, postgres, proxy, standby
):
    async with client_class(proxy.dsn) as db, db.subscribe("orders") as stream:
        pid = await db.fetchval("SELECT pg_backend_pid()")
        standby.promote()
        proxy.retarget(standby.dsn)
        postgres.sql(f"SELECT pg_terminate_backend({pid}, 10000)")
        assert await db.fetchval(WRITE) == standby.port
        await assert_listens_on(standby, stream)
        await wait_until(lambda: count_backends(postgres) == 0)


async def test_listen_dsn_selects_primary_for_client_on_standby(client_class, postgres, standby):
    async with (
        client_class(standby.dsn, listen_dsn=build_dsn(standby, postgres)) as db,
        db.subscribe("orders") as stream,
    ):
        postgres.sql("NOTIFY orders, 'first'")
        assert (await anext(stream)).payload == "first"
        assert await db.fetchval(PORT) == standby.port
        postgres.crash()
        await asyncio.to_thread(standby.promote)
        await assert_listens_on(standby, stream)


async def test_reconnect_rejects_former_primary(client_class, postgres, standby):
    standby.promote()
    postgres.stop()
    async with client_class(build_dsn(postgres, standby), wait_timeout=1) as db:
        postgres.start()
        standby.stop()
        with pytest.raises(DatabaseUnavailableError):
            await db.execute(WRITE)
        await wait_until(lambda: "former primary" in str(db.stats().last_error))
    assert postgres.sql(COUNT) == "0"


@pytest.mark.parametrize("old_primary", ["in a smart shutdown", "up"])
async def test_transaction_on_old_primary_cannot_commit_after_write_to_new_primary(
    postgres, proxy, standby, old_primary
):
    async with ResilientPool(
        build_dsn(postgres, standby) if old_primary != "up" else proxy.dsn
    ) as pool:
        has_begun, may_commit = asyncio.Event(), asyncio.Event()

        async def run_open_transaction():
            async with pool.transaction() as conn:
                await conn.execute(WRITE)
                has_begun.set()
                await may_commit.wait()

        transaction_task = asyncio.create_task(run_open_transaction())
        await has_begun.wait()
        standby.promote()
        if old_primary == "up":
            proxy.retarget(standby.dsn)
        else:
            postgres.stop("smart", wait=False)
        assert await pool.fetchval(WRITE) == standby.port
        may_commit.set()
        with pytest.raises(ConnectionLostError):
            await transaction_task
    postgres.start()
    assert postgres.sql(COUNT) == "0"


async def test_writers_use_one_primary_during_smart_shutdown(postgres, standby):
    ports = []

    async def write_row():
        while ports.count(standby.port) < 100:
            ports.append(await pool.run_transaction(lambda conn: conn.fetchval(WRITE)))

    blocking_client = await asyncpg.connect(postgres.dsn)
    async with (
        ResilientPool(build_dsn(postgres, standby), min_size=4, max_size=20) as pool,
        pool.subscribe("orders") as stream,
    ):
        standby.promote()
        postgres.stop("smart", wait=False)
        await asyncio.gather(*(write_row() for _ in range(8)))  # More writers than sessions.
        await assert_listens_on(standby, stream)

        async def is_only_client():
            query = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
            return await blocking_client.fetchval(query) == 1

        await wait_until(is_only_client)
    assert set(ports[ports.index(standby.port) :]) == {standby.port}
    await blocking_client.close()


async def test_smart_shutdown_completes_after_rejected_login(postgres):
    async with ResilientPool(postgres.dsn) as pool, pool.subscribe("orders") as stream:
        async with pool.acquire() as conn:
            postgres.stop("smart", wait=False)
            waiting = asyncio.create_task(pool.fetchval(WRITE))
            await wait_until(lambda: not pool.is_connected)
            await conn.execute(WRITE)  # A session in use may finish its work.
        await asyncio.to_thread(postgres.start)
        assert await waiting == postgres.port
        await assert_listens_on(postgres, stream)
    assert postgres.sql(COUNT) == "2"


@pytest.mark.parametrize("fault", ["slow", "full"])
async def test_pool_growth_does_not_move_to_other_writable_host(postgres, proxy, other, fault):
    for server in (postgres, other):
        server.sql("CREATE ROLE app LOGIN; GRANT ALL ON t TO app")
    other.stop()
    async with ResilientPool(build_dsn(proxy, other, user="app")) as pool:
        other.start()
        if fault == "slow":
            proxy.delay(0.15)
        else:
            postgres.sql("ALTER ROLE app CONNECTION LIMIT 1")
        async with pool.acquire() as conn:
            write = asyncio.create_task(pool.fetchval(WRITE))
            await wait_until(lambda: write.done() or pool.stats().last_error)
            assert await conn.fetchval(WRITE) == postgres.port
        assert await write == postgres.port


async def test_dsn_function_with_new_server_moves_whole_pool(postgres, other):
    current = postgres
    async with ResilientPool(lambda: current.dsn) as pool, pool.subscribe("orders") as stream:
        async with pool.acquire():
            current = other
            assert await pool.fetchval(WRITE) == other.port
        await assert_listens_on(other, stream)
        await wait_until(lambda: count_backends(postgres) == 0)


# Leaving a server that has turned read-only.


def demote_primary(postgres, standby, method="reload"):
    standby.promote()
    if method == "reload":
        postgres.configure(default_transaction_read_only=True)
    else:
        postgres.write_file("standby.signal", "")
        postgres.restart()


@pytest.mark.parametrize("method", ["reload", "restart as a standby"])
@pytest.mark.parametrize("addressing", ["host list", "address"])
async def test_write_on_read_only_server_is_retried_on_writable_host(
    client_class, postgres, proxy, standby, method, addressing
):
    dsn = build_dsn(postgres, standby) if addressing == "host list" else proxy.dsn
    async with (
        client_class(dsn, health_check_interval=None) as db,
        db.subscribe("orders") as stream,
    ):
        await wait_until(lambda: count_backends(standby) == 0)
        demote_primary(postgres, standby, method)
        proxy.retarget(standby.dsn)
        assert await db.fetchval(WRITE) == standby.port
        await assert_listens_on(standby, stream)
        await wait_until(lambda: count_backends(postgres) == 0)
    assert (postgres.sql(COUNT), standby.sql(COUNT)) == ("0", "1")


async def test_reading_client_leaves_read_only_server(client_class, postgres, standby):
    async with (
        client_class(build_dsn(postgres, standby), health_check_interval=0.1) as db,
        db.subscribe("orders") as stream,
    ):
        demote_primary(postgres, standby)
        await assert_listens_on(standby, stream)
        assert await db.fetchval(PORT) == standby.port


async def test_listening_pool_leaves_read_only_server(postgres, standby):
    async with (
        ResilientPool(build_dsn(postgres, standby), min_size=0, health_check_interval=0.1) as pool,
        pool.subscribe("orders") as stream,
    ):
        demote_primary(postgres, standby)
        await assert_listens_on(standby, stream)


async def test_concurrent_run_transaction_is_retried_on_writable_host(postgres, standby):
    async def write_row(conn):
        await asyncio.sleep(next(delays) * 0.003)  # The failover occurs at each stage.
        return await conn.fetchval(WRITE)

    delays = itertools.cycle(range(20))
    async with ResilientPool(build_dsn(postgres, standby), min_size=20, max_size=25) as pool:
        demote_primary(postgres, standby)
        ports = await asyncio.gather(*(pool.run_transaction(write_row) for _ in range(20)))
    assert ports == [standby.port] * 20
    assert standby.sql(COUNT) == "20"


async def test_run_transaction_is_retried_if_client_moved_before_error_is_raised(postgres, standby):
    refused, moved = asyncio.Event(), asyncio.Event()

    async def write_row(conn):
        try:
            return await conn.fetchval(WRITE)
        finally:
            refused.set()
            await moved.wait()

    async with ResilientPool(build_dsn(postgres, standby)) as pool:
        demote_primary(postgres, standby)
        writing = asyncio.create_task(pool.run_transaction(write_row))
        await refused.wait()
        assert await pool.fetchval(PORT) == standby.port
        moved.set()
        assert await writing == standby.port


async def write_in_transaction(db):
    async with db.transaction():
        await db.execute(WRITE)


async def write_in_acquire(db):
    async with db.acquire() as conn:
        await conn.execute(WRITE)


@pytest.mark.parametrize(
    "refused",
    [
        lambda db: db.execute(f"SELECT 1; {WRITE}"),
        lambda db: db.execute("DO 'BEGIN INSERT INTO t VALUES (0); END'"),
        lambda db: db.executemany("INSERT INTO t VALUES ($1)", iter([(1,), (2,)])),
        write_in_transaction,
        write_in_acquire,
    ],
    ids=["script", "DO", "iterator", "transaction", "acquire"],
)
async def test_non_retryable_call_raises_read_only_error_and_client_moves(
    client_class, postgres, other, refused
):
    other.stop()
    async with client_class(build_dsn(postgres, other), health_check_interval=None) as db:
        other.start()
        postgres.configure(default_transaction_read_only=True)
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await refused(db)
        assert await db.fetchval(PORT) == other.port
    assert other.sql(COUNT) == "0"


@pytest.mark.parametrize("source", ["transaction", "server_settings", "init"])
async def test_explicit_read_only_mode_does_not_move_client(
    client_class, postgres, standby, source
):
    options = {
        "server_settings": {"server_settings": {"default_transaction_read_only": "on"}},
        "init": {"init": lambda conn: conn.execute("SET default_transaction_read_only = on")},
    }.get(source, {})
    async with client_class(build_dsn(postgres, standby), **options) as db:
        pid = await db.fetchval("SELECT pg_backend_pid()")
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            async with db.transaction(readonly=True) if not options else contextlib.nullcontext():
                await db.execute(WRITE)
        assert await db.fetchval(PORT) == postgres.port
        assert count_backends(postgres, f"pid = {pid}") == 1
        assert db.stats().reconnects == 0


async def test_read_only_address_serves_reads_and_limits_search_rate(
    client_class, postgres, proxy, other
):
    async def write_row():
        with contextlib.suppress(asyncpg.ReadOnlySQLTransactionError):
            return await db.fetchval(WRITE)

    one_session = {"max_size": 1} if client_class is ResilientPool else {}
    async with client_class(proxy.dsn, **one_session) as db:
        postgres.configure(default_transaction_read_only=True)
        before, started = proxy.accepted, asyncio.get_running_loop().time()
        for _ in range(20):
            assert await write_row() is None
            assert await db.fetchval(PORT) == postgres.port
        assert 1 <= proxy.accepted - before <= 1 + asyncio.get_running_loop().time() - started
        assert db.is_connected
        proxy.retarget(other.dsn)
        assert await wait_until(write_row) == other.port
        await wait_until(lambda: count_backends(postgres) == 0)


async def test_promoted_standby_accepts_writes_of_connected_client(client_class, standby):
    async with client_class(standby.dsn) as db:
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await db.execute(WRITE)
        standby.promote()
        assert await db.fetchval(WRITE) == standby.port
