"""A lost session is detected and replaced, while callers wait in FIFO order."""

import asyncio
import json
import time

import asyncpg
import pytest
from support import FAST_HEALTH_CHECK, count_backends, create_single_session_client, wait_until

from asyncpg_resilient import (
    Backoff,
    DatabaseUnavailableError,
    ResilientConnection,
    ResilientPool,
)
from asyncpg_resilient.testing import Postgres

FAULTS = {
    "terminated": lambda postgres, proxy: postgres.terminate_backends(),
    "restart": lambda postgres, proxy: postgres.restart(),
    "crash": lambda postgres, proxy: (postgres.crash(), postgres.start()),
    "reset": lambda postgres, proxy: proxy.cut(),
    "silence": lambda postgres, proxy: proxy.black_hole(),
}


async def start_outage(db, proxy):
    proxy.refuse()
    await wait_until(lambda: db.state == "reconnecting")


@pytest.mark.parametrize("fault", FAULTS)
async def test_idle_client_after_fault_reconnects_and_runs_init(
    client_class, postgres, proxy, fault
):
    async def init(conn):
        await conn.execute("SET statement_timeout = 4321")
        await conn.set_type_codec(
            "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
        )

    async with client_class(proxy.dsn, init=init, **FAST_HEALTH_CHECK) as db:
        await asyncio.to_thread(FAULTS[fault], postgres, proxy)
        await wait_until(lambda: db.stats().reconnects and db.is_connected)
        row = await db.fetchrow("SELECT current_setting('statement_timeout'), '[1]'::jsonb")
        assert tuple(row) == ("4321ms", [1])
        await wait_until(lambda: count_backends(postgres) == db.stats().size)


async def test_write_after_unprocessed_disconnect_is_applied_once(client_class, postgres):
    """No proxy is used: its thread could still hold the FATAL message when the write is sent."""
    postgres.sql("CREATE TABLE t (n int)")
    async with client_class(postgres.dsn) as db:
        for n in range(5):
            postgres.terminate_backends()  # Blocks the event loop.
            await db.execute("INSERT INTO t VALUES ($1)", n)
    assert postgres.sql("SELECT array_agg(n ORDER BY n) FROM t") == "{0,1,2,3,4}"


async def test_call_during_init_waits_until_init_finishes(client_class, proxy):
    entered, may_continue = asyncio.Event(), asyncio.Event()

    async def init(conn):
        entered.set()
        await may_continue.wait()
        await conn.execute("SET application_name = ready")

    async with client_class(proxy.dsn, init=init, background=True) as db:
        await entered.wait()
        call = asyncio.create_task(db.fetchval("SHOW application_name"))
        await wait_until(lambda: db.stats().waiting)
        assert not db.is_connected
        may_continue.set()
        assert await call == "ready"


async def test_reconnect_with_failing_init_is_retried(client_class, postgres):
    init_calls = []

    async def init(conn):
        init_calls.append(True)
        if len(init_calls) in (2, 3):
            raise KeyError("transient failure")

    async with client_class(postgres.dsn, init=init) as db:
        postgres.terminate_backends()
        assert await db.fetchval("SELECT 1") == 1
        assert len(init_calls) == 4
        await wait_until(lambda: count_backends(postgres) == 1)


async def test_reconnect_after_password_rotation_calls_password_function_again(client_class):
    secret_store, notifications = {"password": "old"}, []
    async with (
        Postgres(password="old") as postgres,
        client_class(
            postgres.dsn, password=lambda: secret_store["password"], backoff=Backoff(maximum=0.05)
        ) as db,
    ):
        await db.listen("orders", notifications.append)
        postgres.sql("ALTER ROLE postgres PASSWORD 'new'")
        postgres.terminate_backends()
        await wait_until(lambda: isinstance(db.stats().last_error, asyncpg.InvalidPasswordError))
        secret_store["password"] = "new"
        await db.wait_connected()
        await db.notify("orders")
        await wait_until(lambda: notifications)


# Waiting for a session.


async def test_writes_queued_during_outage_are_applied_once_in_order(client_class, postgres):
    postgres.sql("CREATE TABLE t (position serial, n int)")
    async with create_single_session_client(client_class, postgres.dsn) as db:

        async def write(n):
            insert = "INSERT INTO t (n) VALUES ($1)"
            if n % 4 == 0:
                async with db.transaction():
                    await db.execute(insert, n)
            elif n % 4 == 1:
                async with db.acquire() as conn:
                    await conn.execute(insert, n)
            else:
                await db.execute(insert, n, timeout=60 if n % 4 == 2 else None)

        await asyncio.to_thread(postgres.stop)
        writes = [asyncio.create_task(write(n)) for n in range(200)]
        await wait_until(lambda: db.stats().waiting == 200)
        await asyncio.to_thread(postgres.start)
        await asyncio.gather(*writes, write(200))
    assert postgres.sql("SELECT n FROM t ORDER BY position").split() == [str(n) for n in range(201)]


async def test_retried_read_keeps_its_queue_position(client_class, proxy):
    finished = []
    async with create_single_session_client(client_class, proxy.dsn) as db:

        async def read(n):
            finished.append(await db.fetchval(f"SELECT {n} AS index_{n}"))

        cut = proxy.cut_at("Execute", containing="index_2", when="after")
        await asyncio.gather(*map(read, range(6)))
    assert cut.is_set()
    assert finished == list(range(6))


async def test_concurrent_tasks_on_one_session_alternate(client_class, postgres):
    call_order = []
    async with create_single_session_client(client_class, postgres.dsn) as db:

        async def run_queries(name):
            for _ in range(5):
                call_order.append(await db.fetchval("SELECT $1::text", name))

        await asyncio.gather(run_queries("a"), run_queries("b"))
    assert "".join(call_order) == "ab" * 5


async def test_cancelled_or_timed_out_waiters_write_nothing_and_block_no_caller(
    db, postgres, proxy
):
    postgres.sql("CREATE TABLE t (n int)")
    await start_outage(db, proxy)
    writes = [asyncio.create_task(db.execute("INSERT INTO t VALUES ($1)", n)) for n in range(6)]
    await wait_until(lambda: db.stats().waiting == 6)
    for write in writes[::2]:
        write.cancel()
    with pytest.raises(TimeoutError):
        await db.execute("INSERT INTO t VALUES (6)", timeout=0.05)
    assert db.stats().waiting == 3
    proxy.heal()
    await asyncio.gather(*writes[1::2])
    assert postgres.sql("SELECT array_agg(n ORDER BY n) FROM t") == "{1,3,5}"


async def test_wait_timeout_applies_to_each_call_and_client_recovers(client_class, postgres):
    async with client_class(postgres.dsn, wait_timeout=0.4) as db:

        async def call(start_delay):
            await asyncio.sleep(start_delay)
            start_time = time.monotonic()
            with pytest.raises(DatabaseUnavailableError, match="ConnectionRefused") as caught:
                await db.fetchval("SELECT 1")
            assert isinstance(caught.value.__cause__, ConnectionRefusedError)
            return time.monotonic() - start_time

        await asyncio.to_thread(postgres.stop)
        await wait_until(lambda: isinstance(db.stats().last_error, ConnectionRefusedError))
        assert min(await asyncio.gather(call(0), call(0.2), call(0.5))) >= 0.39
        assert db.state == "reconnecting"
        await asyncio.to_thread(postgres.start)
        await db.wait_connected()
        assert await db.fetchval("SELECT 1") == 1


async def test_call_during_outage_with_zero_wait_timeout_fails_immediately(client_class, proxy):
    async with client_class(proxy.dsn, wait_timeout=0) as db:
        await start_outage(db, proxy)
        for call in (db.execute("SELECT 1"), db.transaction().__aenter__()):
            with pytest.raises(DatabaseUnavailableError):
                call.send(None)  # Raises without yielding to the event loop.


@pytest.mark.parametrize("wait_timeout", [0, 0.1])
async def test_wait_timeout_does_not_apply_to_wait_for_busy_session(
    client_class, postgres, wait_timeout
):
    async with create_single_session_client(
        client_class, postgres.dsn, wait_timeout=wait_timeout, background=True
    ) as db:
        await db.wait_connected()
        results = await asyncio.gather(db.execute("SELECT pg_sleep(0.3)"), db.fetchval("SELECT 1"))
        assert results == ["SELECT 1", 1]


async def test_call_timeout_covers_queue_time_and_execution(client_class, postgres):
    async with create_single_session_client(client_class, postgres.dsn) as db:
        first = db.execute("SELECT pg_sleep(0.3)")
        second = db.execute("SELECT pg_sleep(0.3)", timeout=0.45)
        results = await asyncio.gather(first, second, return_exceptions=True)
        assert isinstance(results[1], TimeoutError)
        assert await db.fetchval("SELECT 1") == 1


async def test_acquire_timeout_during_outage_raises_timeout_error(db, proxy):
    await start_outage(db, proxy)
    with pytest.raises(TimeoutError):
        await db.acquire(timeout=0.05).__aenter__()
    assert db.stats().waiting == 0


# Health checks of idle sessions.


def count_pings(postgres):
    return postgres.log.count("statement: SELECT 1, current_user\n")


async def test_health_check_pings_idle_session_but_not_busy_session(client_class, postgres):
    postgres.configure(log_statement="all")
    # A larger pool can open a second session, which is then idle.
    options = {"health_check_interval": 0.5}
    async with create_single_session_client(client_class, postgres.dsn, **options) as db:
        busy_until = time.monotonic() + 1.2
        while time.monotonic() < busy_until:
            await db.execute("SELECT pg_sleep(0.02)")
        assert count_pings(postgres) == 0
        await wait_until(lambda: count_pings(postgres))


async def test_disabled_health_check_sends_no_ping_and_disconnect_is_detected(
    client_class, postgres
):
    postgres.configure(log_statement="all")
    async with client_class(postgres.dsn, health_check_interval=None) as db:
        await db.listen("orders", print)
        async with client_class(
            postgres.dsn, health_check_interval=0.05, database="template1"
        ) as reference_client:
            await wait_until(lambda: count_pings(postgres) >= 3)
            assert reference_client.is_connected
        assert count_backends(postgres, "datname = 'postgres' AND query = 'SELECT 1'") == 0
        postgres.terminate_backends()
        await wait_until(lambda: db.stats().reconnects == 2)


async def test_health_check_does_not_ping_open_transaction(client_class, postgres):
    postgres.sql("CREATE TABLE t (n int)")
    async with (
        client_class(postgres.dsn, health_check_interval=0.01) as db,
        db.transaction(isolation="repeatable_read"),
    ):
        await asyncio.sleep(0.1)  # A ping would take the snapshot now.
        postgres.sql("INSERT INTO t VALUES (1)")
        assert await db.fetchval("SELECT count(*) FROM t") == 1


async def test_health_check_with_blocked_event_loop_aborts_no_session(client_class, proxy):
    arguments = {"health_check_interval": 0.01, "health_check_timeout": 0.5}
    async with client_class(proxy.dsn, **arguments) as db:
        await db.listen("orders", print)
        proxy.delay(0.03)  # A ping is then almost always in flight.
        for _ in range(2):
            await asyncio.sleep(0.1)
            time.sleep(0.6)
        await db.execute("SELECT 1")
        assert (db.stats().reconnects, db.stats().last_error) == (0, None)


async def test_health_check_keeps_idle_sessions_alive_through_nat_timeout(
    client_class, postgres, proxy
):
    notifications = []
    async with client_class(proxy.dsn, health_check_interval=0.1) as db:
        await db.listen("orders", notifications.append)
        proxy.forget_idle(0.7)
        await asyncio.sleep(1.5)
        await db.notify("orders")
        await wait_until(lambda: notifications)
        assert db.stats().reconnects == 0


async def test_server_keepalive_is_enabled_and_server_settings_override_it(client_class, postgres):
    async with client_class(postgres.dsn, server_settings={"tcp_keepalives_count": "7"}) as db:
        assert 0 < int(await db.fetchval("SHOW tcp_keepalives_idle")) <= 60
        assert await db.fetchval("SHOW client_connection_check_interval") != "0"
        assert await db.fetchval("SHOW tcp_keepalives_count") == "7"


async def test_reconnect_terminates_stale_backend_and_releases_its_locks(postgres, proxy):
    async with ResilientConnection(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        async with db.acquire() as conn:
            await conn.execute("SELECT pg_advisory_lock(1)")
        proxy.black_hole()
        await wait_until(lambda: db.stats().reconnects)
        assert await db.fetchval("SELECT pg_try_advisory_xact_lock(1)")


@pytest.mark.parametrize("min_size", [0, 1])
async def test_reconnect_terminates_stale_listen_backend(postgres, proxy, min_size):
    async with ResilientPool(proxy.dsn, min_size=min_size, **FAST_HEALTH_CHECK) as db:
        await db.listen("orders", print)
        proxy.black_hole()
        await wait_until(lambda: db.stats().gaps and db.is_connected)
        await wait_until(lambda: count_backends(postgres) == min_size + 1, timeout=10)


async def test_internal_queries_do_not_trigger_type_introspection(client_class, postgres, proxy):
    """Type introspection is slower than a login, and would delay each new session."""

    async def init(conn):
        await conn.execute("SET search_path = public")

    postgres.configure(log_statement="all")
    async with client_class(proxy.dsn, init=init, **FAST_HEALTH_CHECK) as db:
        await db.listen("orders", print)
        proxy.black_hole()
        assert await db.execute("SELECT abs(1)") == "SELECT 1"
        await wait_until(lambda: db.stats().gaps)
        await db.execute("SELECT pg_sleep(1)")
        await db.run_transaction(lambda conn: conn.execute("CREATE TABLE orders ()"))
    query_fragments = (
        "pg_terminate_backend",
        "pg_operator",
        "pg_stat_progress_copy",
        "typeinfo_tree",
    )
    assert [fragment in postgres.log for fragment in query_fragments] == [True, True, True, False]
