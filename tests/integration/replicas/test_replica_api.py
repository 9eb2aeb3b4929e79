"""The methods and options of `ReplicaPool`."""

import asyncio
import io

import asyncpg
import pytest
from replica_support import (
    INSERT_QUERY,
    LOOKUP_QUERY,
    PORT_QUERY,
    build_dsn,
    get_host_stats,
    pause_replay,
    wait_for_read_on,
)
from support import count_backends, count_rows, count_sleeping_backends, wait_until

from asyncpg_resilient import (
    PoolTimeoutError,
    ResilientConnection,
    ResilientPool,
    TooManyRequestsError,
)
from asyncpg_resilient.replicas import ReplicaPool


async def test_each_query_method_runs_on_standby(cluster, primary, replicas):
    await primary.execute(INSERT_QUERY, 7)
    await wait_for_read_on(replicas, *cluster.standbys)
    token, item_id, output = await replicas.get_consistency_token(), 7, io.BytesIO()
    await wait_for_read_on(replicas, *cluster.standbys, after=token)
    primary_call_count = replicas.stats().primary_call_count
    for after in (None, token):
        assert await replicas.fetch("TABLE items", after=after) == [(7,)]
        assert await replicas.fetchrow(t"SELECT {item_id}::int", after=after) == (7,)
        assert await replicas.fetchval("SELECT 1, 2", column=1, after=after) == 2
        assert await replicas.fetchmany("SELECT $1::int", [(1,), (2,)], after=after) == [(1,), (2,)]
        await replicas.copy_from_table("items", output=output, after=after)
        await replicas.copy_from_query("SELECT $1::int", 8, output=output, after=after)
        async with replicas.acquire(after=after) as conn:
            assert await conn.fetchval(PORT_QUERY) in cluster.standby_ports
        async with replicas.transaction(after=after) as conn:
            assert await conn.fetchval(PORT_QUERY) in cluster.standby_ports
        port = await replicas.run_transaction(lambda conn: conn.fetchval(PORT_QUERY), after=after)
        assert port in cluster.standby_ports
    assert output.getvalue() == b"7\n8\n" * 2
    assert replicas.stats().primary_call_count == primary_call_count


async def test_stats_report_role_and_lag_of_each_host(cluster, replicas):
    hosts = replicas.stats().hosts
    assert [(host.role, host.is_available) for host in hosts] == [
        ("primary", False),
        ("standby", True),
        ("standby", True),
    ]
    await wait_until(lambda: [host.lag for host in replicas.stats().hosts] == [None, 0, 0])
    await wait_until(lambda: get_host_stats(replicas, cluster.primary).pool.size == 0)


async def test_sequential_reads_alternate_between_standbys(cluster, primary):
    """Sessions are replaced meanwhile, and a read on a new one must first measure it."""
    async with ReplicaPool(primary, max_queries=20) as replicas:
        await wait_for_read_on(replicas, *cluster.standbys)
        ports = [await replicas.fetchval(PORT_QUERY) for _ in range(100)]
    assert set(ports[:2]) == cluster.standby_ports
    assert ports == ports[:2] * 50


async def test_read_goes_to_standby_with_fewest_calls(cluster, replicas):
    async with replicas.acquire() as conn:
        busy_port = await conn.fetchval(PORT_QUERY)
        ports = {await replicas.fetchval(PORT_QUERY) for _ in range(10)}
        assert sorted(host.calls_in_flight for host in replicas.stats().hosts) == [0, 0, 1]
    assert ports == cluster.standby_ports - {busy_port}
    assert not any(host.calls_in_flight for host in replicas.stats().hosts)


async def reset_all(conn):
    await conn.execute("RESET ALL")


@pytest.mark.parametrize("setup", ["standby", "primary", "custom reset", "transaction pooler"])
async def test_write_is_refused_on_each_server(cluster, start_pgbouncer, setup):
    dsn = cluster.dsn if setup == "standby" else cluster.primary.dsn
    if setup == "transaction pooler":
        dsn = start_pgbouncer(cluster.primary, "transaction").dsn
    options = {"reset": reset_all} if setup == "custom reset" else {}
    write = "INSERT INTO items VALUES (1) RETURNING id"

    async def write_in_block(block):
        async with block as conn:
            await conn.fetch(write)

    async with ResilientPool(dsn, **options) as primary, ReplicaPool(primary) as replicas:
        for attempt_write in 2 * (
            lambda: replicas.fetch(write),
            lambda: replicas.copy_from_query(write, output=io.BytesIO()),
            lambda: replicas.run_transaction(lambda conn: conn.fetch(write)),
            lambda: write_in_block(replicas.transaction()),
            lambda: write_in_block(replicas.acquire()),
        ):
            with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
                await attempt_write()
            assert await replicas.fetchval("SELECT 1") == 1
        assert count_rows(cluster.primary, "items") == 0
        await primary.execute(write)  # no session of the primary client has become read-only


async def test_calls_in_transaction_join_it_unless_suspended(replicas):
    identity_query = f"{PORT_QUERY}, pg_backend_pid()"
    token = await replicas.get_consistency_token()
    async with replicas.transaction(isolation="repeatable_read") as conn:
        identity = await conn.fetchrow(identity_query)
        assert [await replicas.fetchrow(identity_query) for _ in range(3)] == [identity] * 3
        async with replicas.transaction() as savepoint_conn:
            assert await savepoint_conn.fetchrow(identity_query) == identity
        with replicas.suspend_transaction():
            assert await replicas.fetchrow(identity_query) != identity
        with pytest.raises(asyncpg.InterfaceError, match="after= cannot be used inside"):
            await replicas.fetch("SELECT 1", after=token)


async def test_pool_inherits_hooks_and_connect_arguments(cluster):
    async def init(conn):
        await conn.execute("SET app.from_init = 'init'")

    async def setup(conn):
        await conn.execute("SET app.from_setup = 'setup'")

    query = (
        f"{PORT_QUERY}, current_setting('app.from_init'), current_setting('app.from_setup'), "
        "current_setting('application_name')"
    )
    settings = {"application_name": "shop"}
    async with (
        ResilientPool(cluster.dsn, init=init, setup=setup, server_settings=settings) as primary,
        ReplicaPool(primary) as replicas,
    ):
        await wait_for_read_on(replicas, *cluster.standbys)
        port, *values = await replicas.fetchrow(query)
        assert (port in cluster.standby_ports, values) == (True, ["init", "setup", "shop"])
        pause_replay(*cluster.standbys)
        await primary.execute(INSERT_QUERY, 1)
        assert await replicas.fetchrow(query) == (cluster.primary.port, "init", "setup", "shop")


async def test_dsn_argument_selects_hosts(cluster):
    async with (
        ResilientConnection(
            host="127.0.0.1", port=cluster.primary.port, user="postgres"
        ) as primary,
        ReplicaPool(primary, cluster.standbys[1].dsn) as replicas,
    ):
        await wait_for_read_on(replicas, cluster.standbys[1])
        assert len(replicas.stats().hosts) == 1
        pause_replay(cluster.standbys[1])
        await primary.execute(INSERT_QUERY, 1)
        assert await replicas.fetchrow(LOOKUP_QUERY, 1) == (cluster.primary.port, True)


async def test_dsn_function_replaces_hosts_after_next_login(cluster, primary):
    first, second = cluster.standbys
    dsns = [first.dsn]
    async with ReplicaPool(primary, lambda: dsns[-1], health_check_interval=0.1) as replicas:
        await wait_for_read_on(replicas, first)
        dsns.append(second.dsn)
        first.terminate_backends()
        await wait_for_read_on(replicas, second)
        assert [host.address for host in replicas.stats().hosts] == [f"127.0.0.1:{second.port}"]


async def test_timeout_states_whether_read_was_sent(cluster, primary):
    standby = cluster.standbys[0]
    async with ReplicaPool(primary, standby.dsn, max_size=1) as replicas:
        await wait_for_read_on(replicas, standby)
        with pytest.raises(TimeoutError, match=r"timeout=0\.3") as caught:
            await replicas.fetch("SELECT pg_sleep(60)", timeout=0.3)
        assert type(caught.value) is TimeoutError
        await wait_until(lambda: count_sleeping_backends(standby) == 0)
        async with replicas.acquire():
            with pytest.raises(PoolTimeoutError):
                await replicas.fetch("SELECT 1", timeout=0.05)


async def test_overloaded_standby_rejects_read_and_spares_primary(cluster, primary):
    standby = cluster.standbys[0]
    async with ReplicaPool(primary, standby.dsn, max_size=1, max_waiting=0) as replicas:
        await wait_for_read_on(replicas, standby)
        async with replicas.acquire():
            with pytest.raises(TooManyRequestsError):
                await replicas.fetch("SELECT 1")


async def test_cancelled_reads_leave_no_call_in_flight(primary, replicas):
    for item_id in range(40):
        await primary.execute(INSERT_QUERY, item_id)
        task = asyncio.create_task(replicas.fetchrow(LOOKUP_QUERY, item_id))
        for _ in range(item_id):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (await replicas.fetchrow(LOOKUP_QUERY, item_id))[1]
    assert not any(host.calls_in_flight for host in replicas.stats().hosts)


async def test_pool_works_after_application_cancels_all_tasks(cluster, primary, replicas):
    tasks = [task for task in asyncio.all_tasks() if task.get_name().startswith("asyncpg_res")]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await primary.execute(INSERT_QUERY, 1)
    assert (await replicas.fetchrow(LOOKUP_QUERY, 1))[1]
    await wait_for_read_on(replicas, *cluster.standbys)


async def test_close_waits_for_running_read_and_pool_reopens(cluster, replicas):
    read = asyncio.create_task(replicas.fetchval("SELECT 1 FROM pg_sleep(0.3)"))
    await wait_until(lambda: any(host.calls_in_flight for host in replicas.stats().hosts))
    await replicas.close()
    assert await read == 1
    await wait_until(lambda: not any(map(count_backends, cluster.standbys)))
    for call in (lambda: replicas.fetch("SELECT 1"), replicas.get_consistency_token):
        with pytest.raises(asyncpg.InterfaceError, match="closed"):
            await call()
    await replicas.open()
    await wait_for_read_on(replicas, *cluster.standbys)
    with pytest.raises(asyncpg.InterfaceError, match="open already"):
        await replicas.open()


async def test_closing_primary_closes_replica_pool(cluster, primary, replicas):
    await primary.close()
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        await replicas.fetch("SELECT 1")
    await wait_until(lambda: not any(map(count_backends, [cluster.primary, *cluster.standbys])))


async def test_open_raises_permanent_error_of_standby_dsn(cluster, primary):
    with pytest.raises(asyncpg.InvalidAuthorizationSpecificationError):
        await ReplicaPool(primary, build_dsn(*cluster.standbys, user="missing")).open()
    with pytest.raises(asyncpg.ClientConfigurationError):
        await ReplicaPool(primary, "postgresql://127.0.0.1:port/postgres").open()


async def test_unopened_pool_or_primary_raises_interface_error():
    replicas = ReplicaPool(ResilientPool())
    assert replicas.stats().hosts == ()
    for call in (replicas.open, lambda: replicas.fetch("SELECT 1")):
        with pytest.raises(asyncpg.InterfaceError, match="not open"):
            await call()


@pytest.mark.parametrize(
    ("options", "error_class", "name"),
    [
        ({"max_lag": -1}, ValueError, "max_lag"),
        ({"max_lag": "5"}, TypeError, "max_lag"),
        ({"max_size": 0}, ValueError, "max_size"),
        ({"commit_log": True}, TypeError, "commit_log"),
        ({"max_laag": 1}, TypeError, "max_laag"),
        ({"dsn": 5}, TypeError, "dsn"),
    ],
)
def test_constructor_with_invalid_option_names_it(options, error_class, name):
    with pytest.raises(error_class, match=name):
        ReplicaPool(ResilientPool(), **options)
