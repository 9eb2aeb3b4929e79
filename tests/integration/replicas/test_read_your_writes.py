"""A read sees each acknowledged write. With replay paused, a missed write is a stale read."""

import asyncio
import contextlib

import pytest
from replica_support import (
    INSERT_QUERY,
    LOOKUP_QUERY,
    PORT_QUERY,
    build_dsn,
    get_host_stats,
    pause_replay,
    resume_replay,
    wait_for_read_on,
)
from support import FAST_HEALTH_CHECK, create_single_session_client, wait_until

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool
from asyncpg_resilient.testing import FaultProxy


async def assert_write_is_visible(replicas, item_id=1, **options):
    assert (await replicas.fetchrow(LOOKUP_QUERY, item_id, **options))[1], "stale read"


async def test_read_sees_write_of_each_method(cluster, client_class):
    """The primary client has one session, which the open blocks hold during the read."""

    async def write_in_transaction(item_id):
        async with primary.transaction() as conn:
            await conn.execute(INSERT_QUERY, item_id)
            assert not (await replicas.fetchrow(LOOKUP_QUERY, item_id))[1]

    async def write_in_open_block(item_id):
        conn = await stack.enter_async_context(primary.acquire())
        await replicas.fetch("SELECT 1")
        await conn.execute(INSERT_QUERY, item_id)

    async def write_and_close_session(item_id):
        async with primary.acquire() as conn:
            await conn.execute(INSERT_QUERY, item_id)
            conn.terminate()

    async def write_with_open_lock(item_id):
        lock = await stack.enter_async_context(primary.hold_lock("writer"))
        await replicas.fetch("SELECT 1")
        await lock.connection.execute(INSERT_QUERY, item_id)

    async def write_with_released_lock(item_id):
        async with primary.hold_lock("writer") as lock:
            await lock.connection.execute(INSERT_QUERY, item_id)

    writers = [
        lambda item_id: primary.execute(INSERT_QUERY, item_id),
        lambda item_id: primary.copy_records_to_table("items", records=[(item_id,)]),
        lambda item_id: primary.run_transaction(lambda conn: conn.execute(INSERT_QUERY, item_id)),
        lambda item_id: primary.execute(
            f"SET LOCAL synchronous_commit = off; INSERT INTO items VALUES ({item_id})"
        ),
        write_in_transaction,
        write_in_open_block,
        write_and_close_session,
        write_with_open_lock,
        write_with_released_lock,
    ]
    async with (
        create_single_session_client(client_class, cluster.dsn) as primary,
        ReplicaPool(primary, cluster.standbys[0].dsn, max_lag=None) as replicas,
    ):
        for item_id, write in enumerate(writers):
            await wait_for_read_on(replicas, cluster.standbys[0])
            pause_replay(cluster.standbys[0])
            async with contextlib.AsyncExitStack() as stack:
                await write(item_id)
                await assert_write_is_visible(replicas, item_id)
            resume_replay(cluster.standbys[0])


async def test_concurrent_pairs_on_pipelined_and_replaced_sessions_are_not_stale(cluster, primary):
    async def run_pairs(first_id):
        for item_id in range(first_id, first_id + 10):
            await primary.execute(INSERT_QUERY, item_id)
            await asyncio.gather(*(assert_write_is_visible(replicas, item_id) for _ in range(3)))

    async with ReplicaPool(primary, max_size=2, max_queries=100) as replicas:
        await wait_for_read_on(replicas, *cluster.standbys)
        pause_replay(cluster.standbys[0])
        await asyncio.gather(*(run_pairs(10 * index) for index in range(50)))


async def test_read_sees_commit_that_was_settled_after_loss(cluster):
    """The commit is later than the last response on its session, and than the next sample."""
    cluster.primary.sql("""
        CREATE OR REPLACE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER delay_commit AFTER INSERT ON items INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION delay_commit()""")
    try:
        with FaultProxy(cluster.primary.dsn) as proxy:
            async with (
                ResilientPool(proxy.dsn) as primary,
                ReplicaPool(
                    primary, cluster.standbys[0].dsn, max_lag=None, health_check_interval=0.05
                ) as replicas,
            ):
                await wait_for_read_on(replicas, cluster.standbys[0])
                pause_replay(cluster.standbys[0])
                proxy.cut_at("Query", containing="COMMIT", when="answered")
                await primary.run_transaction(lambda conn: conn.execute(INSERT_QUERY, 1))
                assert primary.stats().reconnects == 1
                await assert_write_is_visible(replicas)
    finally:
        cluster.primary.sql("DROP TRIGGER delay_commit ON items")


async def test_read_without_own_write_uses_lagging_standby_and_not_primary(cluster):
    """Neither health checks nor the writes of other clients make a read contact the primary."""
    with FaultProxy(cluster.primary.dsn) as proxy:
        async with (
            ResilientPool(proxy.dsn, **FAST_HEALTH_CHECK) as primary,
            ReplicaPool(primary, cluster.standbys[0].dsn, max_lag=None) as replicas,
        ):
            await primary.fetch("SELECT 1")
            await wait_for_read_on(replicas, cluster.standbys[0])
            pause_replay(cluster.standbys[0])
            cluster.primary.sql("INSERT INTO items VALUES (1)")
            await wait_until(lambda: replicas.stats().hosts[0].lag > 0.5)
            proxy.refuse()
            await wait_until(lambda: not primary.is_connected)
            assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (cluster.standbys[0].port, False)


async def test_read_on_primary_does_not_keep_later_reads_there(cluster, primary, replicas):
    pause_replay(*cluster.standbys)
    await primary.execute(INSERT_QUERY, 1)
    assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (cluster.primary.port, True)
    resume_replay(cluster.standbys[1])
    await wait_for_read_on(replicas, cluster.standbys[1])
    assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (cluster.standbys[1].port, True)


async def test_unflushed_wal_of_open_transaction_is_flushed_for_standbys(cluster, primary):
    """Without the flush, the background writer would do it, once in 15 seconds."""
    async with ReplicaPool(primary) as replicas, primary.transaction() as conn:
        await wait_for_read_on(replicas, *cluster.standbys)
        async with asyncio.timeout(14):
            for item_id in range(3):
                await conn.execute(INSERT_QUERY, item_id)
                await wait_for_read_on(replicas, *cluster.standbys)


async def test_read_after_write_ending_at_page_boundary_runs_on_standby(cluster, primary, replicas):
    async def get_token_at_boundary():  # the server can write a record of its own in between
        await primary.execute("SELECT pg_switch_wal()")
        token = await replicas.get_consistency_token()
        return int(token.rpartition("-")[2], 16) % 8192 == 0 and token

    token = await wait_until(get_token_at_boundary)
    await wait_for_read_on(replicas, *cluster.standbys, after=token)


async def test_standby_beyond_max_lag_is_skipped_until_it_recovers(cluster, primary, caplog):
    lagging, current = cluster.standbys
    async with ReplicaPool(primary, max_lag=0.3) as replicas:
        await wait_for_read_on(replicas, lagging, current)
        pause_replay(lagging)
        cluster.primary.sql("INSERT INTO items VALUES (1)")
        await wait_until(lambda: not get_host_stats(replicas, lagging).is_available)
        assert get_host_stats(replicas, lagging).lag > 0.3
        assert lagging.port not in {await replicas.fetchval(PORT_QUERY) for _ in range(10)}
        assert "its lag exceeds max_lag=0.3" in caplog.text
        resume_replay(lagging)
        await wait_for_read_on(replicas, lagging)


async def test_token_includes_write_of_another_client(cluster, replicas):
    pause_replay(*cluster.standbys)
    cluster.primary.sql("INSERT INTO items VALUES (1)")
    async with ResilientPool(cluster.dsn) as other, ReplicaPool(other) as other_replicas:
        token = await other_replicas.get_consistency_token()
    assert not (await replicas.fetchrow(LOOKUP_QUERY, 1))[1]
    await assert_write_is_visible(replicas, after=token)
    async with replicas.transaction(isolation="repeatable_read", after=token) as conn:
        await assert_write_is_visible(conn)
    async with replicas.acquire(after=token) as conn:
        await assert_write_is_visible(conn)
    await replicas.run_transaction(assert_write_is_visible, after=token)
    resume_replay(*cluster.standbys)
    await wait_for_read_on(replicas, *cluster.standbys, after=token)


async def test_old_token_does_not_weaken_read_your_writes(cluster, primary, replicas):
    token = await replicas.get_consistency_token()
    pause_replay(*cluster.standbys)
    await primary.execute(INSERT_QUERY, 1)
    await assert_write_is_visible(replicas, after=token)


@pytest.mark.parametrize("index", [0, 1, 2], ids=["cluster", "timeline", "future"])
async def test_unreachable_token_runs_on_primary_without_waiting(
    cluster, replicas, index, monkeypatch
):
    monkeypatch.setattr("asyncpg_resilient.replicas._router.CATCH_UP_TIMEOUT", 3600)
    fields = (await replicas.get_consistency_token()).split("-")
    fields[index] = "ffffffff"
    port = await replicas.fetchval(PORT_QUERY, after="-".join(fields), timeout=20)
    assert port == cluster.primary.port
    assert await replicas.fetchval(PORT_QUERY) in cluster.standby_ports


async def test_malformed_token_raises_value_error(replicas):
    with pytest.raises(ValueError, match="get_consistency_token"):
        await replicas.fetch("SELECT 1", after="0/16B3748")


async def test_read_behind_load_balancer_checks_server_of_its_session(cluster, primary):
    monitored, paused = cluster.standbys
    with FaultProxy(monitored.dsn) as balancer:
        async with ReplicaPool(primary, balancer.dsn, min_size=0) as replicas:
            balancer.retarget(paused.dsn)
            await wait_for_read_on(replicas, paused)
            pause_replay(paused)
            await primary.execute(INSERT_QUERY, 1)
            await assert_write_is_visible(replicas)
            async with replicas.transaction() as conn:
                await assert_write_is_visible(conn)


async def test_read_behind_transaction_pooler_notices_switched_server(
    cluster, primary, start_pgbouncer
):
    current, paused = cluster.standbys
    pgbouncer = start_pgbouncer(current, "transaction")
    async with ReplicaPool(primary, build_dsn(pgbouncer), max_lag=None) as replicas:
        pause_replay(paused)
        await primary.execute(INSERT_QUERY, 1)
        await wait_for_read_on(replicas, current)
        await pgbouncer.switch_server(paused)
        await assert_write_is_visible(replicas)


async def test_reads_run_on_primary_if_wal_functions_are_denied(cluster, caplog):
    function = "FUNCTION pg_current_wal_insert_lsn"
    cluster.primary.sql(f"CREATE ROLE restricted LOGIN; REVOKE EXECUTE ON {function} FROM PUBLIC")
    dsn = build_dsn(cluster.primary, *cluster.standbys, user="restricted")
    try:
        async with ResilientPool(dsn) as primary, ReplicaPool(primary) as replicas:
            assert await replicas.fetchval(PORT_QUERY) == cluster.primary.port
            with pytest.raises(Exception, match="permission denied"):
                await replicas.get_consistency_token()
            assert caplog.text.count("cannot read the WAL position") == 1
            cluster.primary.sql(f"GRANT EXECUTE ON {function} TO PUBLIC")
            await wait_for_read_on(replicas, *cluster.standbys)
    finally:
        cluster.primary.sql(f"GRANT EXECUTE ON {function} TO PUBLIC")
