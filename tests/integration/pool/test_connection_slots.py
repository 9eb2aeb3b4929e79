"""Priority for scarce connection slots: the first query session, then LISTEN, then growth."""

import asyncio
import contextlib

from support import BACKEND_PID_QUERY, count_backends, wait_until

from asyncpg_resilient import Backoff, Gap, ResilientPool
from asyncpg_resilient.testing import Postgres

FAST_BACKOFF = Backoff(maximum=0.1)


def create_limited_role(postgres, slot_count):
    """Create a role with `CONNECTION LIMIT slot_count`, and return its DSN."""
    postgres.sql(f"CREATE ROLE app LOGIN CONNECTION LIMIT {slot_count}")
    return postgres.dsn.replace("postgres@", "app@")


@contextlib.asynccontextmanager
async def generate_load(pool, task_count=12):
    should_stop = False

    async def query_until_stopped():
        while not should_stop:
            await pool.execute("SELECT pg_sleep(0.02)")

    async with asyncio.TaskGroup() as group:
        for _ in range(task_count):
            group.create_task(query_until_stopped())
        yield
        should_stop = True


async def assert_receives_notification(postgres, stream):
    postgres.sql("NOTIFY orders, 'new'")
    async with asyncio.timeout(20):
        while isinstance(item := await anext(stream), Gap):
            pass
    assert item.payload == "new"


async def test_reconnect_of_50_clients_to_30_slots_uses_every_slot(client_class):
    settings = {"max_connections": 110, "superuser_reserved_connections": 2}
    async with Postgres(settings=settings) as postgres, contextlib.AsyncExitStack() as stack:
        dsn, streams = create_limited_role(postgres, -1), {}
        for _ in range(50):
            db = await stack.enter_async_context(client_class(dsn, timeout=30))
            streams[db] = await stack.enter_async_context(db.subscribe("orders"))
        postgres.configure(max_connections=32)
        postgres.stop()
        await wait_until(lambda: not any(db.is_connected for db in streams))
        await asyncio.to_thread(postgres.start)

        def count_used_slots():
            return sum(db.stats().size + db.is_connected for db in streams)

        # Each slot belongs to a client that can query, and no client loses a slot to another.
        await wait_until(lambda: count_used_slots() == 30)
        clients_with_session = [db for db in streams if db.stats().size]
        for db in clients_with_session:
            assert await db.fetchval("SELECT 1", timeout=20) == 1
        assert count_used_slots() == 30

        # 30 slots suffice for 15 clients with listeners, whether or not they had a slot before.
        for db in list(streams)[:35]:
            await db.close()
            del streams[db]
        await wait_until(lambda: all(db.is_connected for db in streams))
        postgres.sql("NOTIFY orders, 'new'")
        for db, stream in streams.items():
            assert await db.fetchval("SELECT 1") == 1
            assert isinstance(await anext(stream), Gap)
            assert (await anext(stream)).payload == "new"


async def test_pool_with_min_size_above_connection_limit_uses_available_slots(postgres):
    async with ResilientPool(create_limited_role(postgres, 3), min_size=5, wait_timeout=0) as pool:
        await asyncio.gather(*(pool.execute("SELECT pg_sleep(0.01)") for _ in range(30)))
        assert pool.is_connected
        assert 1 <= pool.get_size() <= 3


async def test_listen_on_busy_pool_at_connection_limit_gets_slot(postgres):
    async with (
        ResilientPool(create_limited_role(postgres, 4), backoff=FAST_BACKOFF) as pool,
        generate_load(pool),
    ):
        await wait_until(lambda: pool.get_size() == 4)
        async with pool.subscribe("orders") as stream:
            await wait_until(lambda: pool.is_connected)
            await assert_receives_notification(postgres, stream)
            for _ in range(3):
                await wait_until(lambda: pool.get_size() == 3)
                await asyncio.to_thread(postgres.terminate_backends)
                assert isinstance(await anext(stream), Gap)
                await wait_until(lambda: pool.is_connected)
                await assert_receives_notification(postgres, stream)


async def test_listen_at_connection_limit_takes_priority_over_min_size(postgres):
    async with ResilientPool(
        create_limited_role(postgres, 3), min_size=3, backoff=FAST_BACKOFF
    ) as pool:
        await wait_until(lambda: pool.get_size() == 3)
        async with pool.subscribe("orders") as stream:
            await wait_until(lambda: pool.is_connected)
            await assert_receives_notification(postgres, stream)
            assert pool.get_size() == 2


async def test_single_slot_goes_to_queries_and_listen_starts_when_limit_rises(
    client_class, postgres
):
    async with (
        client_class(create_limited_role(postgres, 1), backoff=FAST_BACKOFF) as db,
        db.subscribe("orders") as stream,
    ):
        assert await db.fetchval("SELECT 1") == 1
        assert not db.is_connected
        postgres.sql("ALTER ROLE app CONNECTION LIMIT 2")
        assert isinstance(await anext(stream), Gap)
        await assert_receives_notification(postgres, stream)


async def test_first_query_session_at_connection_limit_takes_listen_slot(client_class, postgres):
    async with (
        client_class(create_limited_role(postgres, 2), backoff=FAST_BACKOFF) as db,
        db.subscribe("orders"),
    ):
        pid = await db.fetchval(BACKEND_PID_QUERY)
        postgres.sql(
            f"ALTER ROLE app CONNECTION LIMIT 1; SELECT pg_terminate_backend({pid}, 10000)"
        )
        assert await db.fetchval("SELECT 1", timeout=20) == 1
        assert not db.is_connected


async def test_query_on_listen_only_pool_takes_single_slot_temporarily(postgres):
    async with (
        ResilientPool(create_limited_role(postgres, 1), min_size=0, backoff=FAST_BACKOFF) as pool,
        pool.subscribe("orders") as stream,
    ):
        for _ in range(3):
            await wait_until(lambda: pool.is_connected)
            await assert_receives_notification(postgres, stream)
            assert await pool.fetchval("SELECT 1", timeout=20) == 1
            assert isinstance(await anext(stream), Gap)


async def test_pool_growth_resumes_after_last_subscription_closes(postgres):
    async with (
        ResilientPool(create_limited_role(postgres, 1), max_size=3, backoff=FAST_BACKOFF) as pool,
        generate_load(pool),
    ):
        async with pool.subscribe("orders"):
            assert not pool.is_connected
        postgres.sql("ALTER ROLE app CONNECTION LIMIT 3")
        await wait_until(lambda: pool.get_size() == count_backends(postgres) == 3)
