"""After a disconnect during COMMIT, `run_transaction` determines the outcome or reports unknown."""

import asyncio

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
    stop_streaming,
    wait_for_replay,
)
from support import (
    FAST_HEALTH_CHECK,
    count_sleeping_backends,
    get_sorted_values,
    wait_until,
)

from asyncpg_resilient import ConnectionLostError, OutcomeUnknownError, ResilientConnection
from asyncpg_resilient.testing import FaultProxy, Postgres


@pytest.fixture
def postgres():
    with create_payments_server() as server:
        yield server


@pytest.fixture
async def db(proxy):
    """One client class suffices for the tests of server restarts and failovers."""
    async with ResilientConnection(proxy.dsn) as client:
        yield client


# The server keeps running.


@parametrize_commit_delivery
@pytest.mark.parametrize("fault", ["reset", "silence"])
async def test_lost_commit_after_network_fault_commits_once(
    client_class, postgres, proxy, when, expected_attempt, fault
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("Query", containing="COMMIT", when=when, by=fault)
        assert await db.run_transaction(Payment()) == expected_attempt
    assert cut.is_set()
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


@parametrize_commit_delivery
async def test_lost_commit_after_backend_termination_commits_once(
    db, postgres, proxy, when, expected_attempt
):
    call = await lose_commit(db, proxy, Payment(), when, fault="silence")
    assert postgres.terminate_backends() == 1
    proxy.heal()
    proxy.cut()
    assert await call == expected_attempt
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


async def test_lost_commit_still_in_progress_is_terminated_and_retried(db, postgres, proxy):
    postgres.sql(
        """CREATE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER delay_commit AFTER INSERT ON payments INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.attempt = 1) EXECUTE FUNCTION delay_commit()"""
    )
    proxy.cut_at("Query", containing="COMMIT", when="after")
    assert await db.run_transaction(Payment()) == 2
    assert get_sorted_values(postgres, "payments") == [2]
    assert count_sleeping_backends(postgres) == 0


@parametrize_commit_delivery
async def test_lost_commit_with_disconnect_during_status_query_commits_once(
    db, postgres, proxy, when, expected_attempt
):
    proxy.cut_at("Query", containing="COMMIT", when=when)
    cut = proxy.cut_at("Execute", containing="pg_xact_status", when="answered", times=3)
    assert await db.run_transaction(Payment()) == expected_attempt
    assert (cut.count, get_sorted_values(postgres, "payments")) == (3, [expected_attempt])


@parametrize_commit_delivery
async def test_lost_commit_of_unprivileged_user_under_another_role_commits_once(
    postgres, proxy, when, expected_attempt
):
    postgres.sql(
        "CREATE ROLE restricted; CREATE ROLE app LOGIN NOINHERIT IN ROLE restricted;"
        "GRANT ALL ON payments TO restricted"
    )
    settings = {"role": "restricted"}
    async with ResilientConnection(
        proxy.dsn, user="app", server_settings=settings, **FAST_HEALTH_CHECK
    ) as db:
        proxy.cut_at("Query", containing="COMMIT", when=when, by="silence")
        assert await db.run_transaction(Payment()) == expected_attempt
        assert await db.fetchval("SELECT current_user") == "restricted"
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


@pytest.mark.parametrize("when", ["before", "answered"])
@pytest.mark.parametrize("readonly", [False, True])
async def test_lost_commit_of_notify_only_transaction_notifies_once(
    db, postgres, proxy, when, readonly
):
    async with ResilientConnection(postgres.dsn) as listener, listener.subscribe("news") as stream:
        proxy.cut_at("Query", containing="COMMIT", when=when)
        await db.run_transaction(lambda _: db.notify("news", "first"), readonly=readonly)
        await db.notify("news", "last")
        assert (await anext(stream)).payload == "first"
        assert (await anext(stream)).payload == "last"


@parametrize_commit_delivery
async def test_lost_commit_without_wal_functions_commits_once(
    postgres, proxy, when, expected_attempt
):
    disable_wal_functions(postgres)
    async with ResilientConnection(proxy.dsn) as db:
        proxy.cut_at("Query", containing="COMMIT", when=when)
        assert await db.run_transaction(Payment()) == expected_attempt
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


@parametrize_commit_delivery
async def test_lost_commit_behind_pooler_under_another_role_commits_once(
    client_class, postgres, start_pgbouncer, when, expected_attempt
):
    async def pay_as_clerk(conn):
        await conn.execute("SET LOCAL ROLE clerk")
        return await payment(conn)

    payment = Payment()
    postgres.sql("CREATE ROLE clerk; GRANT ALL ON payments TO clerk")
    with FaultProxy(start_pgbouncer(postgres, "transaction").dsn) as proxy:
        async with client_class(proxy.dsn) as db:
            proxy.cut_at("Query", containing="COMMIT", when=when)
            assert await db.run_transaction(pay_as_clerk) == expected_attempt
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


async def test_lost_commit_on_standby_returns_result(postgres, proxy):
    proxy.retarget(postgres.standby().dsn)
    async with ResilientConnection(proxy.dsn) as db:
        cut = proxy.cut_at("Query", containing="COMMIT")
        assert await db.run_transaction(lambda conn: conn.fetchval("SELECT 7")) == 7
    assert cut.is_set()


async def test_lost_commit_on_every_attempt_stops_at_max_attempts(db, postgres, proxy):
    proxy.cut_at("Query", containing="COMMIT", times=10)
    with pytest.raises(ConnectionLostError):
        await db.run_transaction(payment := Payment(), max_attempts=3)
    assert (payment.attempt_count, get_sorted_values(postgres, "payments")) == (3, [])


# The commit status cannot be queried.


async def test_lost_commit_with_lasting_outage_raises_outcome_unknown(
    client_class, postgres, proxy
):
    async with client_class(proxy.dsn, background=True, wait_timeout=0.1) as db:
        await db.wait_connected()
        with pytest.raises(OutcomeUnknownError):
            await (await lose_commit(db, proxy, Payment(), "answered"))
    assert get_sorted_values(postgres, "payments") == [1]


async def test_lost_commit_with_client_close_raises_outcome_unknown(db, postgres, proxy):
    call = await lose_commit(db, proxy, Payment(), "answered")
    await db.close(0)
    with pytest.raises(OutcomeUnknownError):
        await call
    assert get_sorted_values(postgres, "payments") == [1]


async def test_lost_commit_with_reconnect_to_another_cluster_raises_outcome_unknown(db, proxy):
    call = await lose_commit(db, proxy, payment := Payment(), "answered")
    other_cluster = Postgres()
    # The test kit clones all servers from one cluster, and has no public API to create another.
    (other_cluster.data_dir / "pg_hba.conf").unlink()
    other_cluster._workspace.run_command(
        other_cluster.bin_dir / "initdb", "-N", "-U", "postgres", other_cluster.data_dir
    )
    async with other_cluster:
        proxy.retarget(other_cluster.dsn)
        proxy.heal()
        with pytest.raises(OutcomeUnknownError, match="another cluster"):
            await call
    assert payment.attempt_count == 1


# Restarts and crashes.


@parametrize_commit_delivery
async def test_lost_commit_after_clean_restart_commits_once(
    db, postgres, proxy, when, expected_attempt
):
    call = await lose_commit(db, proxy, Payment(), when)
    postgres.restart()
    proxy.heal()
    assert await call == expected_attempt
    assert get_sorted_values(postgres, "payments") == [expected_attempt]


async def test_lost_commit_discarded_by_crash_is_retried(db, postgres, proxy):
    call = await lose_commit(db, proxy, Payment(), "before", fault="silence")
    postgres.crash()
    postgres.start()
    proxy.heal()
    proxy.cut()
    assert await call == 2
    assert get_sorted_values(postgres, "payments") == [2]


async def test_lost_commit_applied_before_crash_raises_outcome_unknown(db, postgres, proxy):
    call = await lose_commit(db, proxy, Payment(), "answered")
    postgres.crash()
    postgres.start()
    proxy.heal()
    with pytest.raises(OutcomeUnknownError, match="evidence"):
        await call
    assert get_sorted_values(postgres, "payments") == [1]


@pytest.mark.parametrize("crash", [crash_and_start, crash_one_backend])
async def test_lost_commit_with_xid_reused_after_crash_is_retried(db, postgres, proxy, crash):
    call = await lose_commit(db, proxy, payment := Payment(), "before", fault="silence")
    await crash(postgres)
    reuse_xid(postgres, payment.xid)
    proxy.heal()
    proxy.cut()
    assert await call == 2
    assert get_sorted_values(postgres, "payments") == [2]


@pytest.mark.parametrize("stop", [Postgres.stop, Postgres.crash])
async def test_lost_commit_after_crash_and_second_restart_raises_outcome_unknown(
    db, postgres, proxy, stop
):
    call = await lose_commit(db, proxy, payment := Payment(), "before", fault="silence")
    await crash_and_start(postgres)
    reuse_xid(postgres, payment.xid)
    stop(postgres)
    postgres.start()
    proxy.heal()
    proxy.cut()
    with pytest.raises(OutcomeUnknownError, match="evidence"):
        await call
    assert get_sorted_values(postgres, "payments") == []


# Failovers.


async def test_unsent_commit_after_failover_is_retried(db, postgres, proxy):
    standby = postgres.standby()
    call = await lose_commit(db, proxy, Payment(), "before")
    await wait_for_replay(standby, postgres)
    fail_over(postgres, standby, proxy)
    proxy.heal()
    assert await call == 2
    assert get_sorted_values(standby, "payments") == [2]


async def test_replicated_commit_after_failover_raises_outcome_unknown(db, postgres, proxy):
    """The standby cannot show that the primary had not crashed and assigned the ID again."""
    standby = postgres.standby()
    call = await lose_commit(db, proxy, Payment(), "answered")
    await wait_for_replay(standby, postgres)
    fail_over(postgres, standby, proxy)
    proxy.heal()
    with pytest.raises(OutcomeUnknownError, match="commit_log=True"):
        await call
    assert get_sorted_values(standby, "payments") == [1]


async def test_lost_commit_discarded_by_failover_with_reused_xid_is_retried(db, postgres, proxy):
    standby = postgres.standby()
    await stop_streaming(standby)
    call = await lose_commit(db, proxy, payment := Payment(), "answered")
    fail_over(postgres, standby, proxy)
    reuse_xid(standby, payment.xid)
    proxy.heal()
    assert await call == 2
    assert get_sorted_values(standby, "payments") == [2]


async def test_lost_commit_after_undetected_crash_and_failover_raises_outcome_unknown(
    postgres, proxy
):
    standby = postgres.standby()
    async with ResilientConnection(proxy.dsn, health_check_interval=None) as db:
        call = await lose_commit(db, proxy, payment := Payment(), "before", fault="silence")
        postgres.crash()
        postgres.start()
        reuse_xid(postgres, payment.xid)
        await wait_for_replay(standby, postgres)
        fail_over(postgres, standby, proxy)
        proxy.heal()
        proxy.cut()
        with pytest.raises(OutcomeUnknownError):
            await call
    assert get_sorted_values(standby, "payments") == []


async def test_lost_commit_on_lagging_standby_waits_for_primary(db, postgres, proxy):
    standby = postgres.standby(settings={"log_statement": "all"})
    standby.sql("SELECT pg_wal_replay_pause()")
    call = await lose_commit(db, proxy, Payment(), "answered")
    proxy.retarget(standby.dsn)
    proxy.heal()
    await wait_until(lambda: call.done() or standby.log.count("pg_xact_status") > 1)
    assert (call.done(), get_sorted_values(standby, "payments")) == (False, [])
    proxy.retarget(postgres.dsn)
    assert await call == 1
    assert get_sorted_values(postgres, "payments") == [1]


async def test_lost_commit_with_unpromoted_standby_raises_outcome_unknown(postgres, proxy):
    standby = postgres.standby()
    async with ResilientConnection(proxy.dsn, background=True, wait_timeout=1) as db:
        await db.wait_connected()
        proxy.retarget(standby.dsn)
        proxy.cut_at("Query", containing="COMMIT", when="answered")
        with pytest.raises(OutcomeUnknownError):
            await db.run_transaction(Payment())
    assert get_sorted_values(postgres, "payments") == [1]


# Synchronous replication.


def get_sync_rep_waiter_pid(postgres):
    return postgres.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")


@pytest.fixture
async def stopped_sync_standby(postgres):
    standby = postgres.standby()
    postgres.configure(synchronous_standby_names="*")
    await wait_until(lambda: postgres.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
    standby.stop()
    return standby


async def test_lost_commit_waiting_for_sync_standby_is_not_terminated(
    stopped_sync_standby, db, postgres, proxy
):
    postgres.configure(log_statement="all")
    call = await lose_commit(db, proxy, Payment(), "after")
    backend_pid = await wait_until(lambda: get_sync_rep_waiter_pid(postgres))
    proxy.heal()
    await wait_until(lambda: call.done() or postgres.log.count("pg_xact_status") > 3)
    assert (
        call.done(),
        get_sync_rep_waiter_pid(postgres),
        get_sorted_values(postgres, "payments"),
    ) == (False, backend_pid, [])
    stopped_sync_standby.start()
    assert await call == 1
    assert get_sorted_values(postgres, "payments") == [1]


async def test_lost_commit_applied_locally_returns_only_after_sync_replication(
    stopped_sync_standby, db, postgres
):
    call = asyncio.create_task(db.run_transaction(Payment()))
    await wait_until(lambda: get_sync_rep_waiter_pid(postgres))
    postgres.terminate_backends()
    assert get_sorted_values(postgres, "payments") == [1]
    await wait_until(lambda: call.done() or get_sync_rep_waiter_pid(postgres))
    assert not call.done()
    stopped_sync_standby.start()
    assert await call == 1


async def test_lost_commit_with_stopped_sync_standby_raises_outcome_unknown(
    stopped_sync_standby, postgres, proxy
):
    async with ResilientConnection(proxy.dsn, background=True, wait_timeout=1) as db:
        await db.wait_connected()
        proxy.cut_at("Query", containing="COMMIT", when="after")
        with pytest.raises(OutcomeUnknownError):
            await db.run_transaction(payment := Payment())
        assert payment.attempt_count == 1


async def test_commit_with_constraint_violation_raises_it(db, postgres):
    postgres.sql("ALTER TABLE payments ADD UNIQUE (attempt) INITIALLY DEFERRED")
    await db.run_transaction(Payment())
    with pytest.raises(asyncpg.UniqueViolationError):
        await db.run_transaction(Payment())
    assert get_sorted_values(postgres, "payments") == [1]
