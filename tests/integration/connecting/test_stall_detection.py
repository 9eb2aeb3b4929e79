"""A session that awaits a response is aborted only if the response will never arrive."""

import asyncio
import contextlib
import io
import time

import asyncpg
import pytest
from support import FAST_HEALTH_CHECK, count_backends, wait_until

from asyncpg_resilient import (
    ConnectionLostError,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
)
from asyncpg_resilient.testing import Postgres

# Twice the seconds in which FAST_HEALTH_CHECK aborts a stalled session.
STALL_SECONDS = 2.0
PID = "SELECT pg_backend_pid()"


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql(
        """DROP SCHEMA public CASCADE; DROP ROLE IF EXISTS app, reader; CREATE SCHEMA public;
        CREATE TABLE files (body text);
        CREATE TABLE accounts AS SELECT 1 AS id, 0 AS balance"""
    )
    return server


@contextlib.asynccontextmanager
async def assert_session_survives(dsn, **options):
    """Yield a connection with FAST_HEALTH_CHECK, and assert that it keeps its session."""
    async with ResilientConnection(dsn, **FAST_HEALTH_CHECK | options) as db:
        pid = await db.fetchval(PID)
        yield db
        assert await db.fetchval(PID) == pid
        assert db.stats().reconnects == 0


@contextlib.asynccontextmanager
async def lock_table(postgres, table):
    holder = await asyncpg.connect(postgres.dsn)
    try:
        await holder.execute(f"BEGIN; LOCK {table}")
        yield
    finally:
        await holder.close()


# Stalled sessions are aborted.


async def test_read_into_black_hole_is_retried_with_default_settings(proxy):
    async with ResilientConnection(proxy.dsn) as db:
        proxy.black_hole()
        assert await db.fetchval("SELECT count(*) FROM accounts") == 1
        assert "its backend is waiting for the client" in str(db.stats().last_error)


async def test_session_with_missing_backend_is_aborted(client_class, postgres, proxy):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        call = asyncio.create_task(db.execute("SELECT pg_sleep(60)", idempotent=False))
        await wait_until(lambda: count_backends(postgres, "wait_event = 'PgSleep'"))
        proxy.black_hole()
        postgres.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query ~ '^SELECT pg_sl'"
        )
        with pytest.raises(OutcomeUnknownError):
            await call
        assert "its backend is gone" in str(db.stats().last_error)


async def test_call_to_unresponsive_host_fails_at_wait_timeout(client_class, proxy):
    async with client_class(
        proxy.dsn, **FAST_HEALTH_CHECK, background=True, wait_timeout=0.1, timeout=1
    ) as db:
        await db.wait_connected()
        proxy.cut_at("Execute", containing="accounts", by="silence", then="black_hole")
        # Without a server, the statement cannot be classified as a read.
        with pytest.raises(OutcomeUnknownError, match="its host does not respond"):
            await db.fetch("SELECT * FROM accounts")


async def test_read_with_stalled_large_result_is_retried(client_class, proxy):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        fault = proxy.cut_at("DataRow", containing="repeat", skip=2, by="silence")
        rows = await db.fetch("SELECT repeat('x', 100000) FROM generate_series(1, 200)")
    assert (fault.count, len(rows)) == (1, 200)


async def test_stall_is_detected_when_query_text_resembles_copy(proxy):
    async with ResilientConnection(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        proxy.cut_at("Query", containing="FROM STDIN", by="silence")
        copying = db.copy_from_query("SELECT 'COPY t FROM STDIN '", output=io.BytesIO(), timeout=20)
        assert await copying == "COPY 1"


async def test_stale_backend_is_terminated_under_other_role(postgres, proxy):
    postgres.sql("CREATE ROLE reader; CREATE ROLE app LOGIN NOINHERIT IN ROLE reader")
    settings = {"role": "reader"}
    async with ResilientConnection(
        proxy.dsn, user="app", server_settings=settings, **FAST_HEALTH_CHECK
    ) as db:
        old_pid = await db.fetchval(PID)
        proxy.black_hole()
        assert await db.fetchval("SELECT current_user") == "reader"
        await wait_until(lambda: not count_backends(postgres, f"pid = {old_pid}"))


@pytest.mark.parametrize(
    "privilege",
    [
        "SELECT ON pg_stat_progress_copy",
        "SELECT ON pg_stat_activity",
        "EXECUTE ON FUNCTION set_config(text, text, bool)",
    ],
)
async def test_stall_is_detected_with_revoked_privilege(postgres, proxy, privilege):
    postgres.sql(f"CREATE ROLE app LOGIN; REVOKE {privilege} FROM PUBLIC")
    try:
        async with ResilientConnection(proxy.dsn, user="app", **FAST_HEALTH_CHECK) as db:
            fault = proxy.cut_at("Execute", containing="SELECT 2", by="silence")
            assert await db.fetchval("SELECT 2", timeout=20) == 2
        assert fault.is_set()
    finally:
        postgres.sql(f"GRANT {privilege} TO PUBLIC")


async def test_probe_prefers_idle_session_to_login(proxy):
    async with ResilientPool(proxy.dsn, min_size=2, max_size=2, **FAST_HEALTH_CHECK) as db:
        await db.execute("SELECT pg_sleep($1)", STALL_SECONDS)
        assert proxy.accepted == 2


async def test_probe_uses_one_connection_for_whole_pool(postgres, proxy):
    async with ResilientPool(proxy.dsn, min_size=6, max_size=6, **FAST_HEALTH_CHECK) as db:
        calls = asyncio.gather(
            *(db.execute("SELECT pg_sleep($1)", STALL_SECONDS) for _ in range(6))
        )
        max_connection_count = 0
        while not calls.done():
            max_connection_count = max(max_connection_count, proxy.open_connections)
            await asyncio.sleep(0.001)
        await calls
        assert proxy.accepted > 6
    assert max_connection_count <= 7


async def test_row_locks_of_black_holed_transaction_are_released_after_reconnect(
    client_class, postgres, proxy
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        with pytest.raises(ConnectionLostError):
            async with db.transaction():
                await db.execute("UPDATE accounts SET balance = 100")
                proxy.black_hole()
                with pytest.raises(RuntimeError, match="could not obtain lock"):
                    postgres.sql("SELECT FROM accounts FOR UPDATE NOWAIT")
                await db.execute("UPDATE accounts SET balance = 200")
        await db.wait_connected()
        assert postgres.sql("SELECT balance FROM accounts FOR UPDATE NOWAIT") == "0"


async def test_call_timeout_applies_when_all_sockets_are_frozen(client_class, postgres, proxy):
    async with client_class(proxy.dsn, health_check_interval=None) as db:
        proxy.cut_at("Query", containing="pg_sleep", when="after", by="silence", then="black_hole")
        with pytest.raises(TimeoutError):
            await db.execute("SELECT pg_sleep(60)", timeout=0.2)
    await wait_until(lambda: proxy.open_connections == 0)


# Healthy sessions are not aborted.


async def test_slow_query_is_not_aborted(proxy):
    async with assert_session_survives(proxy.dsn) as db:
        await db.execute("SELECT pg_sleep($1)", STALL_SECONDS)
        assert proxy.accepted > 1  # A probe has run.


async def test_slow_query_with_400_ms_round_trip_is_not_aborted(proxy):
    async with assert_session_survives(proxy.dsn, health_check_timeout=1) as db:
        proxy.delay(0.2)
        await db.execute(f"SELECT pg_sleep({2.5 * STALL_SECONDS})")  # Long enough for two probes.
        proxy.heal()
        assert proxy.accepted > 2


async def test_idle_transaction_is_not_aborted_or_pinged(postgres, proxy):
    async with (
        assert_session_survives(proxy.dsn) as db,
        db.transaction(isolation="repeatable_read"),
    ):
        await asyncio.sleep(STALL_SECONDS)
        postgres.sql("UPDATE accounts SET balance = 5")
        assert await db.fetchval("SELECT balance FROM accounts") == 5  # No snapshot was taken.


async def test_write_waiting_for_lock_is_not_aborted(postgres, proxy):
    """The bulk writes fill every socket buffer, and then no data is transferred."""
    rows = [("x" * 1000,)] * 10_000
    postgres.sql(
        """CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM FROM accounts; RETURN NULL; END';
        CREATE TRIGGER wait_for_lock BEFORE INSERT ON files
            FOR EACH ROW EXECUTE FUNCTION wait_for_lock()"""
    )

    async def write(call):
        async with assert_session_survives(proxy.dsn) as db:
            await call(db)

    async with lock_table(postgres, "accounts"):
        writes = asyncio.gather(
            write(lambda db: db.execute("UPDATE accounts SET balance = 1")),
            write(lambda db: db.executemany("INSERT INTO files VALUES ($1)", rows)),
            write(lambda db: db.copy_records_to_table("files", records=rows)),
        )
        await wait_until(lambda: count_backends(postgres, "wait_event_type = 'Lock'") == 3)
        await asyncio.sleep(STALL_SECONDS)
    await writes


async def test_large_transfer_over_slow_link_is_not_aborted(postgres, proxy):
    rate = 200_000
    size = int(1.5 * STALL_SECONDS * rate)
    rows = [("x" * 1000,)] * (size // 1000)

    async def transfer(call):
        async with assert_session_survives(proxy.dsn) as db:
            await call(db)

    proxy.throttle(rate)
    await asyncio.gather(
        transfer(lambda db: db.fetchval("SELECT repeat('x', $1)", size)),
        transfer(lambda db: db.execute("INSERT INTO files VALUES ($1)", "x" * size)),
        transfer(lambda db: db.executemany("INSERT INTO files VALUES ($1)", rows)),
        transfer(lambda db: db.copy_records_to_table("files", records=rows)),
        transfer(lambda db: db.copy_from_query(f"SELECT repeat('x', {size})", output=io.BytesIO())),
    )
    assert postgres.sql("SELECT sum(length(body)) FROM files") == str(3 * size)


async def test_copy_with_slow_source_or_sink_is_not_aborted(postgres, proxy):
    async def source():
        yield b"first\n"
        await asyncio.sleep(STALL_SECONDS)
        yield b"last\n"

    async def sink(chunk):
        await asyncio.sleep(delays.pop() if delays else 0)

    delays = [STALL_SECONDS]
    large = "SELECT repeat('x', 100000) FROM generate_series(1, 100)"
    async with assert_session_survives(proxy.dsn) as up, assert_session_survives(proxy.dsn) as down:
        assert await asyncio.gather(
            up.copy_to_table("files", source=source()), down.copy_from_query(large, output=sink)
        ) == ["COPY 2", "COPY 100"]


async def test_blocked_event_loop_aborts_nothing(proxy):
    async with (
        assert_session_survives(proxy.dsn) as idle,
        assert_session_survives(proxy.dsn) as busy,
    ):
        call = asyncio.create_task(busy.execute("SELECT pg_sleep($1)", STALL_SECONDS))
        for _ in range(2):  # Block during two consecutive probes.
            accepted = proxy.accepted
            while proxy.accepted == accepted and not call.done():
                await asyncio.sleep(0)
            time.sleep(0.6 * STALL_SECONDS)
        await call
        assert idle.is_connected


async def test_probe_without_free_slot_aborts_nothing_and_logs(postgres, proxy, caplog):
    postgres.sql("CREATE ROLE app LOGIN CONNECTION LIMIT 1")
    async with assert_session_survives(proxy.dsn, user="app") as db:
        await db.execute("SELECT pg_sleep($1)", STALL_SECONDS)
    assert 'too many connections for role "app"' in postgres.log
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "cannot determine" in warning and "too many connections" in warning


async def test_slow_login_aborts_nothing(postgres, proxy):
    async with assert_session_survives(proxy.dsn) as db:
        postgres.configure(pre_auth_delay=1)  # Twice `health_check_timeout`.
        try:
            await db.execute("SELECT pg_sleep($1)", 1.5 * STALL_SECONDS)
        finally:
            postgres.configure(pre_auth_delay=0)
        assert proxy.accepted > 2


async def test_refused_probe_aborts_nothing(proxy):
    async with assert_session_survives(proxy.dsn) as db:
        proxy.retarget(f"postgresql://{(gone := Postgres()).host}:{gone.port}")
        with contextlib.closing(gone):
            await db.execute("SELECT pg_sleep($1)", STALL_SECONDS)
        assert proxy.accepted > 2


async def test_probe_on_standby_aborts_nothing(postgres, proxy):
    with contextlib.closing(postgres.standby()) as standby:
        async with assert_session_survives(proxy.dsn) as db:
            proxy.retarget(standby.dsn)
            await db.execute("SELECT pg_sleep($1)", STALL_SECONDS)
            assert proxy.accepted > 2
