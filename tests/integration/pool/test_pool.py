"""`ResilientPool` as a replacement for `asyncpg.Pool`: acquire, release, queueing and sizing."""

import asyncio
import inspect
import itertools
import logging
import random

import anyio
import asyncpg
import pytest
from support import BACKEND_PID_QUERY, count_backends, count_sleeping_backends, wait_until

from asyncpg_resilient import ResilientPool


async def acquire_all(pool):
    """Acquire `max_size` connections, which proves that the pool has not lost capacity."""
    return [await pool.acquire(timeout=20) for _ in range(pool.get_max_size())]


async def release_all(pool, connections):
    for conn in connections:
        await pool.release(conn)


@pytest.mark.parametrize("name", [name for name in vars(asyncpg.Pool) if name[0] != "_"])
def test_pool_method_signature_matches_asyncpg_pool(name):
    asyncpg_method, resilient_method = getattr(asyncpg.Pool, name), getattr(ResilientPool, name)
    assert inspect.iscoroutinefunction(resilient_method) == inspect.iscoroutinefunction(
        asyncpg_method
    )
    parameters = inspect.signature(asyncpg_method).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
    bound = inspect.signature(resilient_method).bind(*positional, **keywords)
    assert list(bound.arguments)[: len(positional)] == positional


async def test_constructor_accepts_all_create_pool_arguments(postgres):
    parameters = inspect.signature(asyncpg.create_pool).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    async with ResilientPool(postgres.dsn, **defaults) as pool:
        assert pool.get_size() == count_backends(postgres) == defaults["min_size"]


@pytest.mark.parametrize(
    ("arguments", "parameter_name"),
    [
        ({"max_size": 0}, "max_size"),
        ({"min_size": -1}, "min_size"),
        ({"min_size": 3, "max_size": 2}, "min_size"),
        ({"init_size": 11}, "init_size"),
        ({"init_size": 1, "min_size": 2}, "init_size"),
        ({"max_queries": 0}, "max_queries"),
        ({"max_inactive_connection_lifetime": -1}, "max_inactive_connection_lifetime"),
    ],
)
def test_constructor_with_invalid_size_raises_error_naming_parameter(arguments, parameter_name):
    with pytest.raises(ValueError, match=parameter_name):
        ResilientPool(**arguments)


async def test_size_and_idle_size_track_acquire_and_release(postgres):
    async with ResilientPool(postgres.dsn, init_size=2, min_size=1, max_size=3) as pool:
        assert (pool.get_init_size(), pool.get_min_size(), pool.get_max_size()) == (2, 1, 3)
        assert (pool.get_size(), pool.get_idle_size()) == (2, 2)
        connections = await acquire_all(pool)
        assert (pool.get_size(), pool.get_idle_size()) == (3, 0)
        with pytest.raises(TimeoutError):
            await pool.acquire(timeout=0.05)
        assert (count_backends(postgres), pool.stats().waiting) == (3, 0)
        await release_all(pool, connections)
        assert (pool.get_size(), pool.get_idle_size()) == (3, 3)
        assert not pool.is_closing()
    assert pool.is_closing()
    assert pool.get_size() == 0


async def test_connection_use_after_release_raises_interface_error(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.acquire() as acquired:
            assert isinstance(acquired, asyncpg.Connection)
            statement = await acquired.prepare("SELECT 1")
        async with pool.transaction() as in_transaction:
            cursor = await in_transaction.cursor("SELECT 1")
        async with pool.acquire():  # The same session, acquired again.
            for stale_call in (
                lambda: acquired.execute("SELECT 1"),
                lambda: in_transaction.execute("SELECT 1"),
                statement.fetch,
                cursor.fetchrow,
            ):
                with pytest.raises(asyncpg.InterfaceError, match="released back to the pool"):
                    await stale_call()


async def test_second_release_does_not_affect_next_acquirer(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        first = await pool.acquire()
        await pool.release(first)
        async with pool.acquire() as second:
            await pool.release(first)
            assert pool.get_idle_size() == 0
            assert await second.fetchval("SELECT 1") == 1


async def test_release_of_connection_from_another_pool_raises_interface_error(postgres):
    async with ResilientPool(postgres.dsn) as pool, ResilientPool(postgres.dsn) as other_pool:
        conn = await other_pool.acquire()
        with pytest.raises(asyncpg.InterfaceError, match="not a member"):
            await pool.release(conn)
        await other_pool.release(conn)


async def test_release_with_running_statement_stops_it_and_pool_stays_usable(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.acquire() as conn:
            query_task = asyncio.create_task(conn.execute("SELECT pg_sleep(60)"))
            await wait_until(lambda: count_sleeping_backends(postgres))
        assert await pool.fetchval("SELECT 1", timeout=20) == 1
        with pytest.raises((asyncpg.PostgresError, asyncpg.InterfaceError)):
            await query_task
        await wait_until(lambda: count_sleeping_backends(postgres) == 0)


@pytest.mark.parametrize("close_method", ["close", "terminate"])
async def test_connection_closed_by_caller_is_replaced(postgres, close_method):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.acquire() as conn:
            pid = await conn.fetchval(BACKEND_PID_QUERY)
            await conn.close() if close_method == "close" else conn.terminate()
        assert await pool.fetchval(BACKEND_PID_QUERY) != pid
        await wait_until(lambda: count_backends(postgres) == 1)


async def test_acquire_serves_waiters_in_fifo_order(postgres):
    acquire_order = []

    async def call(number):
        async with pool.transaction() if number % 2 else pool.acquire():
            acquire_order.append(number)

    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        async with pool.acquire():
            waiter = asyncio.gather(*map(call, range(50)))
            await wait_until(lambda: pool.stats().waiting == 50)
        await call(50)  # The task that just released goes to the end of the queue.
        await waiter
    assert acquire_order == list(range(51))


async def test_pool_grows_to_max_size_and_shrinks_to_min_size_under_light_load(postgres):
    async with ResilientPool(
        postgres.dsn,
        min_size=2,
        max_size=6,
        max_inactive_connection_lifetime=0.5,
        health_check_interval=0.1,  # A ping does not reset the idle time.
    ) as pool:
        connections = await acquire_all(pool)
        assert count_backends(postgres) == 6
        await release_all(pool, connections)

        async def has_shrunk():
            async with pool.acquire():
                return pool.get_size() == 2

        await wait_until(has_shrunk)
        await wait_until(lambda: count_backends(postgres) == 2)
        assert pool.stats().reconnects == 0


async def test_pool_with_zero_min_size_closes_all_idle_sessions(postgres):
    async with ResilientPool(
        postgres.dsn, min_size=0, max_inactive_connection_lifetime=0.1
    ) as pool:
        await wait_until(lambda: count_backends(postgres) == 0)
        for _ in range(2):
            assert await pool.fetchval("SELECT 1") == 1
            await wait_until(lambda: count_backends(postgres) == 0)
            assert pool.is_connected


async def test_pool_after_disconnect_restores_min_size_without_callers(postgres):
    async with ResilientPool(postgres.dsn, min_size=4) as pool:
        assert postgres.terminate_backends() == 4
        await wait_until(lambda: count_backends(postgres) == pool.get_size() == 4)


async def test_max_queries_replaces_sessions_without_counting_reconnects(postgres):
    async with ResilientPool(postgres.dsn, max_size=3, max_queries=1) as pool:
        pids = await asyncio.gather(*(pool.fetchval(BACKEND_PID_QUERY) for _ in range(12)))
        assert len(set(pids)) == 12
        assert pool.stats().reconnects == 0


async def test_expire_connections_replaces_each_session_when_idle(postgres):
    async with ResilientPool(postgres.dsn, min_size=2, max_size=2) as pool:
        async with pool.acquire() as conn:
            pool.set_connect_args(postgres.dsn, server_settings={"application_name": "new"})
            await pool.expire_connections()
            assert await pool.fetchval("SHOW application_name") == "new"
            assert await conn.fetchval("SHOW application_name") == ""
        await wait_until(
            lambda: (
                count_backends(postgres, "application_name = 'new'")
                == count_backends(postgres)
                == 2
            )
        )
        assert pool.stats().reconnects == 0


async def test_expire_connections_applies_to_connecting_session(postgres):
    init_started, may_continue = asyncio.Event(), asyncio.Event()

    async def init(conn):
        init_started.set()
        await may_continue.wait()

    async with ResilientPool(postgres.dsn, init=init, background=True) as pool:
        await init_started.wait()
        pool.set_connect_args(postgres.dsn, server_settings={"application_name": "new"})
        await pool.expire_connections()
        may_continue.set()
        assert await pool.fetchval("SHOW application_name") == "new"


async def test_expire_connections_during_growth_does_not_exceed_max_size(postgres):
    opened_connections, may_continue = [], asyncio.Event()

    async def init(conn):
        opened_connections.append(conn)
        if len(opened_connections) > 1:
            await may_continue.wait()

    async def get_size_while_acquired():
        async with pool.acquire() as conn:
            await conn.execute("SELECT pg_sleep(0.3)")
            return pool.get_size()

    async with ResilientPool(postgres.dsn, max_size=2, init=init) as pool, pool.acquire():
        size_calls = asyncio.gather(get_size_while_acquired(), get_size_while_acquired())
        await wait_until(lambda: len(opened_connections) == 2)
        await pool.expire_connections()
        may_continue.set()
        assert await size_calls == [2, 2]


async def test_release_timeout_does_not_reduce_capacity(postgres):
    may_continue = asyncio.Event()
    async with ResilientPool(
        postgres.dsn, max_size=1, reset=lambda conn: may_continue.wait()
    ) as pool:
        with pytest.raises(TimeoutError):
            await pool.release(await pool.acquire(), timeout=0.01)
        may_continue.set()
        await release_all(pool, await acquire_all(pool))


async def test_hooks_run_in_same_order_as_asyncpg(postgres):
    calls = []

    def create_hook(name):
        async def record_call(conn):
            calls.append(name)

        return record_call

    async def connect(*args, **kwargs):
        calls.append("connect")
        return await asyncpg.connect(*args, **kwargs)

    hooks = {name: create_hook(name) for name in ("init", "setup", "reset")}
    async with ResilientPool(postgres.dsn, max_size=1, connect=connect, **hooks) as pool:
        await pool.fetchval("SELECT 1")
        await pool.fetchval("SELECT 1")
        async with pool.acquire():
            pass
    assert calls == ["connect", "init", *["setup", "reset"] * 3]


@pytest.mark.parametrize("return_kind", ["nothing", "a plain connection"])
async def test_connect_function_with_wrong_return_value_raises_interface_error(
    postgres, return_kind
):
    async def connect(dsn, **kwargs):
        return None if return_kind == "nothing" else await asyncpg.connect(dsn)

    with pytest.raises(asyncpg.InterfaceError, match="connect function"):
        await ResilientPool(postgres.dsn, connect=connect).open()


async def test_setup_error_propagates_to_caller_and_does_not_reduce_capacity(postgres):
    calls = itertools.count()

    async def setup(conn):
        if next(calls) == 0:
            await conn.execute("BEGIN; SELECT 1 / 0")

    async with ResilientPool(postgres.dsn, max_size=1, setup=setup) as pool:
        with pytest.raises(asyncpg.DivisionByZeroError):
            await pool.acquire()
        assert await pool.fetchval("SELECT 1", timeout=20) == 1


async def test_acquire_with_disconnect_during_setup_is_retried(postgres, proxy):
    async def setup(conn):
        await conn.execute("SET app.tenant = 'a'")

    async with ResilientPool(proxy.dsn, setup=setup) as pool:
        cut = proxy.cut_at("Query", containing="SET app.tenant")
        async with pool.acquire() as conn:
            assert await conn.fetchval("SHOW app.tenant") == "a"
        assert cut.is_set()


async def test_pool_growth_failure_logs_warning_and_existing_sessions_serve_calls(postgres, caplog):
    is_init_broken = False

    async def init(conn):
        if is_init_broken:
            raise RuntimeError("init is broken")

    async with ResilientPool(postgres.dsn, max_size=2, init=init) as pool:
        is_init_broken = True
        async with pool.acquire():
            waiter = asyncio.create_task(pool.fetchval("SELECT 1"))
            await wait_until(lambda: "init is broken" in caplog.text)
        assert await waiter == 1
        assert pool.is_connected
        assert [record.levelno for record in caplog.records] == [logging.WARNING]
        is_init_broken = False
        await release_all(pool, await acquire_all(pool))


async def test_terminate_closes_acquired_connections_and_fails_waiters(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        conn = await pool.acquire()
        waiter = asyncio.create_task(pool.fetchval("SELECT 1"))
        await wait_until(lambda: pool.stats().waiting)
        pool.terminate()
        assert pool.is_closing()
        assert conn.is_closed()
        with pytest.raises(asyncpg.InterfaceError, match="closed"):
            await waiter
        await pool.release(conn)
        await pool.wait_closed()
        await wait_until(lambda: count_backends(postgres) == 0)


async def test_waiter_cancelled_during_handoff_passes_session_to_next_waiter(postgres):
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        for _ in range(20):
            calls = [asyncio.create_task(pool.fetchval("SELECT 1")) for _ in range(3)]
            await asyncio.sleep(0)
            while pool.stats().waiting >= 2:
                await asyncio.sleep(0)
            calls[1].cancel()  # The task has left the queue, and has not resumed yet.
            async with asyncio.timeout(20):
                await asyncio.wait(calls)
            assert calls[0].result() == calls[2].result() == 1


async def test_cancelling_half_of_10000_waiters_does_not_reduce_capacity(postgres):
    async with ResilientPool(postgres.dsn, max_size=4) as pool:
        connections = await acquire_all(pool)
        calls = [asyncio.create_task(pool.fetchval("SELECT $1::int", n)) for n in range(10_000)]
        await wait_until(lambda: pool.stats().waiting == len(calls))
        calls_to_cancel = random.Random(4).sample(calls, len(calls) // 2)
        await release_all(pool, connections)
        for count, call in enumerate(calls_to_cancel):
            call.cancel()
            if count % 10 == 0:
                # Interleave the cancellations with session handoffs and statements.
                await asyncio.sleep(0)
        await asyncio.wait(calls)
        assert {call for call in calls if call.cancelled()} <= set(calls_to_cancel)
        assert all(call.cancelled() or call.result() == n for n, call in enumerate(calls))
        assert pool.stats().waiting == 0
        connections = await acquire_all(pool)
        await wait_until(lambda: count_backends(postgres) == 4)
        await release_all(pool, connections)


@pytest.mark.parametrize("method_name", ["acquire", "transaction"])
async def test_anyio_cancel_at_random_times_leaks_no_session_lock_or_backend(postgres, method_name):
    postgres.sql("CREATE TABLE t ()")
    rng = random.Random(4)

    async def setup(conn):
        await conn.execute("SELECT pg_advisory_lock_shared(1)")

    async def acquire_until_cancelled():
        for _ in range(40):
            with anyio.move_on_after(rng.uniform(0, 0.015)) as scope:
                while True:
                    async with getattr(pool, method_name)() as conn:
                        await conn.execute("SELECT pg_advisory_lock_shared(2)")
                        async with conn.transaction():
                            await conn.execute("LOCK t IN SHARE MODE")
            assert scope.cancelled_caught

    async with ResilientPool(postgres.dsn, max_size=3, setup=setup) as pool:
        await asyncio.gather(*(acquire_until_cancelled() for _ in range(4)))
        lock_count_query = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' OR mode = 'ShareLock'"
        )
        await wait_until(lambda: postgres.sql(lock_count_query) == "0")
        connections = await acquire_all(pool)
        assert not any(conn.is_in_transaction() for conn in connections)
        await wait_until(lambda: count_backends(postgres) == 3)
        await release_all(pool, connections)
