"""With `commit_log=True`, each lost COMMIT is settled. The log is installed, checked and pruned."""

import asyncio
from pathlib import Path

import asyncpg
import pytest
from commit_faults import (
    Payment,
    crash_and_start,
    crash_one_backend,
    create_payments_server,
    disable_wal_functions,
    fail_over,
    lose_commit,
    parametrize_commit_delivery,
    reuse_xid,
    wait_for_replay,
)
from support import count_rows, get_sorted_values, wait_until

from asyncpg_resilient import (
    COMMIT_LOG_SCHEMA,
    ConnectionLostError,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
    durable,
)
from asyncpg_resilient._execution import commit_log
from asyncpg_resilient.testing import FaultProxy

FORMAT_1_DUMP = Path(__file__).parents[2] / "fixtures/commit-log-format-1.sql"
INSERT = "INSERT INTO payments VALUES (1)"


@pytest.fixture
def postgres():
    with create_payments_server() as server:
        yield server


@pytest.fixture
async def db(proxy):
    async with ResilientConnection(proxy.dsn, commit_log=True) as client:
        yield client


@pytest.fixture
def frequent_pruning(monkeypatch, postgres):
    monkeypatch.setattr(commit_log.CommitLog, "maintenance_interval", 0.05)
    postgres.sql(f"{COMMIT_LOG_SCHEMA} UPDATE resilient.commit_log_state SET retention = '0.1 s'")


# Outcomes.


@parametrize_commit_delivery
async def test_lost_commit_after_crash_and_failover_commits_once(
    db, postgres, proxy, when, expected_attempt
):
    standby = postgres.standby()
    call = await lose_commit(db, proxy, payment := Payment(), when, fault="silence")
    await crash_and_start(postgres)
    if when == "before":
        reuse_xid(postgres, payment.xid)
    await wait_for_replay(standby, postgres)
    fail_over(postgres, standby, proxy)
    proxy.heal()
    proxy.cut()
    assert await call == expected_attempt
    assert get_sorted_values(standby, "payments") == [expected_attempt]


async def test_lost_commit_without_wal_functions_and_with_reused_xid_is_retried(postgres, proxy):
    disable_wal_functions(postgres)
    async with ResilientConnection(proxy.dsn, commit_log=True) as db:
        call = await lose_commit(db, proxy, payment := Payment(), "before", fault="silence")
        await crash_one_backend(postgres)
        reuse_xid(postgres, payment.xid)
        proxy.heal()
        proxy.cut()
        assert await call == 2
    assert get_sorted_values(postgres, "payments") == [2]


async def test_lost_commit_of_transaction_block_reports_true_outcome(client_class, postgres, proxy):
    async with client_class(proxy.dsn, commit_log=True) as db:
        proxy.cut_at("Query", containing="COMMIT", when="before")
        with pytest.raises(ConnectionLostError):
            async with db.transaction():
                await db.execute(INSERT)
        assert count_rows(postgres, "payments") == 0
        cut = proxy.cut_at("Query", containing="COMMIT", when="answered")
        async with db.transaction():
            await db.execute(INSERT)
    assert (cut.count, count_rows(postgres, "payments")) == (1, 1)


@pytest.mark.parametrize(
    "statements",
    [
        ["SET LOCAL ROLE clerk", INSERT],
        [INSERT, "SET TRANSACTION READ ONLY"],
        ["SAVEPOINT s", "SELECT 1", "ROLLBACK TO s", INSERT],
        ["SET LOCAL work_mem = 999", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", INSERT],
        ["SET LOCAL DateStyle = German; SET LOCAL TimeZone = 'Asia/Kathmandu'", INSERT],
    ],
    ids=["role", "read-only", "savepoint", "isolation", "date style"],
)
async def test_lost_commit_with_changed_transaction_state_is_settled_after_crash(
    db, postgres, proxy, statements
):
    async def run_statements(conn):
        for statement in statements:
            await conn.execute(statement)

    postgres.sql("CREATE ROLE clerk; GRANT INSERT ON payments TO clerk")
    call = await lose_commit(db, proxy, run_statements, "answered")
    await crash_and_start(postgres)
    proxy.heal()
    await call
    assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize("when", ["before", "answered"])
async def test_lost_commit_of_write_that_cannot_log_token_commits_once(db, postgres, proxy, when):
    proxy.cut_at("Query", containing="COMMIT", when=when)
    await db.run_transaction(lambda conn: conn.execute(f"{INSERT}; SET TRANSACTION READ ONLY"))
    assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize("when", ["before", "answered"])
@pytest.mark.parametrize("readonly", [False, True])
async def test_lost_commit_of_notify_only_transaction_notifies_once(
    db, postgres, proxy, when, readonly
):
    async with ResilientConnection(postgres.dsn) as other, other.subscribe("news") as stream:
        proxy.cut_at("Query", containing="COMMIT", when=when)
        await db.run_transaction(lambda _: db.notify("news", "first"), readonly=readonly)
        await db.notify("news", "last")
        assert [(await anext(stream)).payload for _ in range(2)] == ["first", "last"]
    assert count_rows(postgres, "resilient.commit_log") == (not readonly)


@parametrize_commit_delivery
async def test_lost_commit_after_pooler_switched_server_commits_once(
    postgres, start_pgbouncer, when, expected_attempt
):
    pgbouncer = start_pgbouncer(postgres, "transaction")
    with FaultProxy(pgbouncer.dsn) as proxy:
        async with ResilientConnection(proxy.dsn, commit_log=True) as db:
            standby = postgres.standby()
            standby.promote()
            await pgbouncer.switch_server(standby)
            call = await lose_commit(db, proxy, Payment(), when)
            await pgbouncer.switch_server(postgres)  # The former primary has no token either way.
            postgres.configure(log_statement="all")
            proxy.heal()
            await wait_until(lambda: call.done() or postgres.log.count("pg_xact_status") > 1)
            assert not call.done()
            await pgbouncer.switch_server(standby)
            assert await call == expected_attempt
    assert get_sorted_values(standby, "payments") == [expected_attempt]


# Installation.


async def test_open_concurrently_with_durable_install_creates_schema_once(postgres):
    async def open_and_commit():
        async with ResilientConnection(postgres.dsn, commit_log=True) as db:
            await db.run_transaction(Payment())

    async with ResilientConnection(postgres.dsn) as other:
        await asyncio.gather(durable.install(other), *(open_and_commit() for _ in range(5)))
    assert count_rows(postgres, "resilient.commit_log") == 5


@pytest.mark.parametrize(
    ("setup", "expected_grant"),
    [
        ("", "GRANT CREATE ON DATABASE postgres TO app;"),
        ("CREATE SCHEMA resilient; GRANT USAGE ON SCHEMA resilient TO app",
         "GRANT CREATE ON SCHEMA resilient TO app;"),
        (COMMIT_LOG_SCHEMA, "GRANT SELECT, DELETE ON resilient.commit_log TO app;"),
    ],
    ids=["no schema", "no table", "no access"],
)  # fmt: skip
async def test_open_without_privilege_names_sufficient_grant(postgres, setup, expected_grant):
    postgres.sql(f"CREATE ROLE app LOGIN; GRANT ALL ON payments TO app; {setup}")
    with pytest.raises(asyncpg.InsufficientPrivilegeError, match=expected_grant) as caught:
        await ResilientPool(postgres.dsn, user="app", commit_log=True).open()
    postgres.sql(str(caught.value).partition("Run ")[2].partition(" or run")[0])
    with FaultProxy(postgres.dsn) as proxy:
        async with ResilientPool(proxy.dsn, user="app", commit_log=True) as pool:
            proxy.cut_at("Query", containing="COMMIT", when="answered")
            assert await pool.run_transaction(Payment()) == 1


async def test_open_with_later_format_version_raises(postgres):
    postgres.sql(f"{COMMIT_LOG_SCHEMA} UPDATE resilient.commit_log_state SET version = 2")
    with pytest.raises(asyncpg.FeatureNotSupportedError, match="format version 2"):
        await ResilientConnection(postgres.dsn, commit_log=True).open()


@pytest.mark.parametrize("is_installed", [False, True])
async def test_transaction_on_standby_needs_no_token(postgres, is_installed):
    if is_installed:
        postgres.sql(COMMIT_LOG_SCHEMA)
    async with ResilientConnection(postgres.standby().dsn, commit_log=True) as db:
        assert await db.run_transaction(lambda conn: conn.fetchval("SELECT 7")) == 7


async def test_open_with_format_1_dump_settles_commits(postgres, proxy):
    """Every release must pass this. Never edit the dump: a new format gets another one."""
    postgres.sql(FORMAT_1_DUMP.read_text(encoding="utf-8"))
    async with ResilientConnection(proxy.dsn, commit_log=True) as db:
        call = await lose_commit(db, proxy, Payment(), "answered")
        await crash_and_start(postgres)
        proxy.heal()
        assert await call == 1


# Pruning.


@pytest.mark.usefixtures("frequent_pruning")
async def test_pruning_deletes_backlog_larger_than_one_batch(postgres, db):
    row_count = 2 * commit_log.PRUNE_BATCH_SIZE + 1
    postgres.sql(f"INSERT INTO resilient.commit_log SELECT FROM generate_series(1, {row_count})")
    await db.run_transaction(Payment())
    await wait_until(lambda: count_rows(postgres, "resilient.commit_log") == 0)


@pytest.mark.usefixtures("frequent_pruning")
async def test_lost_commit_with_pruned_token_is_not_reported_as_rolled_back(postgres, proxy, db):
    call = await lose_commit(db, proxy, payment := Payment(), "answered")
    await crash_and_start(postgres)
    async with ResilientConnection(postgres.dsn, commit_log=True):
        await wait_until(lambda: count_rows(postgres, "resilient.commit_log") == 0)
    proxy.heal()
    with pytest.raises(OutcomeUnknownError, match="commit log"):
        await call
    assert (payment.attempt_count, count_rows(postgres, "payments")) == (1, 1)


@pytest.mark.usefixtures("frequent_pruning")
async def test_pruning_keeps_horizon_before_token_of_open_transaction(postgres):
    async with ResilientPool(postgres.dsn, commit_log=True) as pool, pool.transaction() as conn:
        await conn.execute(INSERT)
        logged_at = await conn.fetchval("SELECT logged_at FROM resilient.commit_log")
        query = f"SELECT advanced_at - '{logged_at}' > '0.5 s' FROM resilient.commit_log_state"
        await wait_until(lambda: postgres.sql(query) == "t")
        assert await conn.fetchval("SELECT horizon FROM resilient.commit_log_state") <= logged_at
