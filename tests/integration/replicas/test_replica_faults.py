"""Reads while standbys and the primary fail."""

import asyncio

import asyncpg
import pytest
from replica_support import (
    INSERT_QUERY,
    LOOKUP_QUERY,
    PORT_QUERY,
    build_dsn,
    follow_primary,
    get_host_stats,
    pause_replay,
    run_blocking,
    start_cluster,
    wait_for_read_on,
)
from support import FAST_HEALTH_CHECK, count_rows, count_sleeping_backends, wait_until

from asyncpg_resilient import (
    ConnectionLostError,
    DatabaseUnavailableError,
    OutcomeUnknownError,
    ResilientPool,
)
from asyncpg_resilient.replicas import ReplicaPool
from asyncpg_resilient.testing import FaultProxy

# It blocks on a standby, and returns at once on the primary.
BLOCKING_QUERY = f"{PORT_QUERY} FROM pg_sleep(60 * pg_is_in_recovery()::int)"


@pytest.fixture
def standby_proxy(cluster):
    with FaultProxy(cluster.standbys[0].dsn) as proxy:
        yield proxy
    cluster.standbys[0].terminate_backends()


@pytest.mark.parametrize("fault", ["refuse", "black_hole"])
@pytest.mark.parametrize("method", ["fetchval", "run_transaction"])
async def test_read_in_flight_moves_from_failed_standby(
    cluster, primary, standby_proxy, fault, method
):
    async with ReplicaPool(primary, standby_proxy.dsn, timeout=1, **FAST_HEALTH_CHECK) as replicas:
        await wait_for_read_on(replicas, cluster.standbys[0])
        if method == "fetchval":
            read = asyncio.create_task(replicas.fetchval(BLOCKING_QUERY))
        else:
            read = asyncio.create_task(
                replicas.run_transaction(lambda conn: conn.fetchval(BLOCKING_QUERY))
            )
        await wait_until(lambda: count_sleeping_backends(cluster.standbys[0]))
        standby_proxy.refuse() if fault == "refuse" else standby_proxy.black_hole(new=True)
        assert await read == cluster.primary.port
        await wait_until(lambda: replicas.stats().hosts[0].role is None)
        standby_proxy.heal()
        await wait_for_read_on(replicas, cluster.standbys[0])


async def test_partly_delivered_copy_is_not_repeated(cluster, primary, standby_proxy):
    chunks = []

    async def write_chunk(chunk):
        chunks.append(bytes(chunk))
        standby_proxy.refuse()

    async with ReplicaPool(primary, standby_proxy.dsn) as replicas:
        await wait_for_read_on(replicas, cluster.standbys[0])
        with pytest.raises((ConnectionLostError, DatabaseUnavailableError)):
            query = "SELECT generate_series(1, 10000000)"
            await replicas.copy_from_query(query, output=write_chunk)
    assert b"".join(chunks).splitlines().count(b"1") == 1


async def test_run_transaction_does_not_repeat_error_of_its_function(replicas):
    call_count = 0

    async def write_elsewhere(conn):
        nonlocal call_count
        call_count += 1
        raise OutcomeUnknownError("from another client")

    with pytest.raises(OutcomeUnknownError):
        await replicas.run_transaction(write_elsewhere)
    assert call_count == 1


async def test_open_succeeds_while_standby_is_down(cluster, primary, standby_proxy):
    standby_proxy.refuse()
    async with ReplicaPool(primary, standby_proxy.dsn, **FAST_HEALTH_CHECK) as replicas:
        assert await replicas.fetchval(PORT_QUERY) == cluster.primary.port
        standby_proxy.heal()
        await wait_for_read_on(replicas, cluster.standbys[0])


async def test_read_after_unsampled_write_waits_for_primary(cluster):
    with FaultProxy(cluster.primary.dsn) as proxy:
        async with (
            ResilientPool(proxy.dsn, wait_timeout=0.3, health_check_timeout=1) as primary,
            ReplicaPool(
                primary, cluster.standbys[0].dsn, max_lag=None, health_check_interval=3600
            ) as replicas,
        ):
            await wait_for_read_on(replicas, cluster.standbys[0])
            pause_replay(cluster.standbys[0])
            await primary.execute(INSERT_QUERY, 1)
            proxy.refuse()
            for call in (lambda: replicas.fetch(LOOKUP_QUERY, 1), replicas.get_consistency_token):
                with pytest.raises(DatabaseUnavailableError):
                    await call()


async def test_read_cancelled_by_replay_is_retried(postgres):
    postgres.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
    standby = postgres.standby(settings={"max_standby_streaming_delay": 0})
    query = "SELECT id FROM items, pg_sleep(60 * id)"
    async with (
        ResilientPool(build_dsn(postgres, standby)) as primary,
        ReplicaPool(primary) as replicas,
    ):
        await wait_for_read_on(replicas, standby)
        read = asyncio.create_task(replicas.fetch(query))
        await wait_until(lambda: count_sleeping_backends(standby))
        await primary.execute("TRUNCATE items")
        assert await read == []
    assert "conflict with recovery" in standby.log


async def test_restarted_standby_behind_its_earlier_position_is_not_used(postgres):
    (standby,) = (cluster := start_cluster(postgres, 1)).standbys
    async with (
        ResilientPool(cluster.dsn) as primary,
        ReplicaPool(primary, max_lag=None, health_check_interval=3600) as replicas,
    ):
        await primary.execute("INSERT INTO items VALUES (0)")
        await primary.execute(INSERT_QUERY, 1)
        await wait_for_read_on(replicas, standby)
        standby.configure(recovery_min_apply_delay="1h")
        standby.crash()
        standby.start()
        assert count_rows(standby, "items") == 0
        assert (await replicas.fetchrow(LOOKUP_QUERY, 1))[1]
        await wait_until(lambda: get_host_stats(replicas, standby).is_available)
        assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (postgres.port, True)


async def test_standby_of_former_primary_is_not_used_after_promotion(postgres):
    """The former primary stays up, and its standby is ahead of the new primary's LSN."""
    promoted, diverged = (cluster := start_cluster(postgres)).standbys
    async with (
        ResilientPool(cluster.dsn, health_check_interval=0.2) as primary,
        ReplicaPool(primary, health_check_interval=3600, max_lag=None) as replicas,
    ):
        await wait_for_read_on(replicas, promoted, diverged)
        await run_blocking(promoted.promote)
        postgres.sql("INSERT INTO items SELECT generate_series(100, 10000)")
        await wait_until(lambda: count_rows(diverged, "items"))
        await wait_until(lambda: has_moved(primary, promoted))
        await primary.execute(INSERT_QUERY, 1)
        for _ in range(4):
            assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (promoted.port, True)
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await replicas.fetch(INSERT_QUERY, 2)


async def has_moved(client, server):
    return await client.fetchval(PORT_QUERY) == server.port


@pytest.mark.parametrize("user", ["postgres", "app"])
async def test_reads_return_to_standby_after_switchover(postgres, user):
    """Without pg_read_all_stats, a standby's new timeline shows only at its next restartpoint."""
    postgres.sql("CREATE ROLE app LOGIN")
    promoted, remaining = start_cluster(postgres).standbys
    dsn = build_dsn(postgres, promoted, remaining, user=user)
    async with (
        ResilientPool(dsn, health_check_interval=0.2) as primary,
        ReplicaPool(primary) as replicas,
    ):
        old_token = await replicas.get_consistency_token()
        await run_blocking(postgres.stop)
        await run_blocking(promoted.promote)
        follow_primary(remaining, promoted)
        await wait_until(lambda: has_moved(primary, promoted))

        def is_standby_available():
            if user == "app":
                promoted.sql("CHECKPOINT")
                remaining.sql("CHECKPOINT")
            return get_host_stats(replicas, remaining).is_available

        await replicas.get_consistency_token()
        await wait_until(is_standby_available)
        await wait_until(lambda: is_standby_available() and has_moved(replicas, remaining))
        assert await replicas.fetchval(PORT_QUERY, after=old_token) == promoted.port
        await wait_until(lambda: get_host_stats(replicas, promoted).role == "primary")
