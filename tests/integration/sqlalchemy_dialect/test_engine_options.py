"""The engine's options, events and methods keep their meaning on the dialect."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack

import asyncpg
import pytest
from orm_support import BACKEND_PID, INSERT_ORDER, Order, build_url, fetch_value
from sqlalchemy import (
    AsyncAdaptedQueuePool,
    NullPool,
    StaticPool,
    event,
    exc,
    literal,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql as pg_types
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from support import count_backends, count_rows, wait_until

from asyncpg_resilient.sqlalchemy import get_client
from asyncpg_resilient.testing import Postgres

ONE_SESSION = {"pool_size": 1, "max_overflow": 0}
POOL_EVENTS = ("first_connect", "connect", "checkout", "checkin", "invalidate", "close")


def count_pool_events(engine):
    counts = Counter()
    for name in POOL_EVENTS:
        event.listen(engine.sync_engine, name, lambda *args, name=name: counts.update([name]))
    return counts


async def test_checkout_beyond_overflow_times_out_and_overflow_is_closed(create_engine, postgres):
    engine = create_engine(pool_size=2, max_overflow=1, pool_timeout=0.05)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            await stack.enter_async_context(engine.connect())
        assert (engine.pool.checkedout(), engine.pool.overflow()) == (3, 1)
        with pytest.raises(exc.TimeoutError, match="3 connections"):
            await engine.connect()
    await wait_until(lambda: count_backends(postgres) == 2)
    await wait_until(lambda: (engine.pool.checkedin(), engine.pool.checkedout()) == (2, 0))


async def test_checkout_with_unlimited_overflow_exceeds_pool_size(create_engine):
    engine = create_engine(pool_size=1, max_overflow=-1, pool_timeout=0)
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(engine.connect()) for _ in range(4)]
        assert len({await conn.scalar(BACKEND_PID) for conn in connections}) == 4


async def test_checkout_after_pool_recycle_returns_new_session(create_engine):
    engine = create_engine(pool_recycle=0, **ONE_SESSION)
    assert len({await fetch_value(engine, BACKEND_PID) for _ in range(3)}) == 3


@pytest.mark.parametrize("is_soft", [False, True])
async def test_invalidate_replaces_session(create_engine, postgres, is_soft):
    engine = create_engine(**ONE_SESSION)
    async with engine.connect() as conn:
        pid = await conn.scalar(BACKEND_PID)
        if is_soft:
            (await conn.get_raw_connection()).invalidate(soft=True)
        else:
            await conn.invalidate()
    assert await fetch_value(engine, BACKEND_PID) != pid
    await wait_until(lambda: count_backends(postgres) == 1)


async def test_pool_events_fire_once_per_session_or_checkout(create_engine):
    engine = create_engine(**ONE_SESSION)
    counts = count_pool_events(engine)
    for number in range(3):
        async with engine.connect() as conn:
            assert conn.info.setdefault("first_checkout", number) == 0
    await engine.dispose()
    assert counts == {"first_connect": 1, "connect": 1, "checkout": 3, "checkin": 3, "close": 1}


async def test_connect_listener_settings_survive_the_reset(create_engine, postgres):
    engine = create_engine(**ONE_SESSION)

    @event.listens_for(engine.sync_engine, "connect")
    def configure_session(dbapi_connection, record):
        dbapi_connection.cursor().execute("SET app.tenant = 'a'")
        dbapi_connection.run_async(lambda conn: conn.execute("SET work_mem = '7MB'"))

    query = "SELECT current_setting('app.tenant') || current_setting('work_mem')"
    async with engine.begin() as conn:
        await conn.execute(text("SET app.tenant = 'b'"))
    assert await fetch_value(engine, query) == "a7MB"
    postgres.terminate_backends()
    assert await fetch_value(engine, query) == "a7MB"
    assert await get_client(engine).fetchval(query) == "a7MB"


async def test_connect_listener_error_reaches_checkout(engine):
    event.listen(engine.sync_engine, "connect", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await engine.connect()


async def test_checkout_listener_disconnection_error_gets_another_session(create_engine):
    engine, pids = create_engine(**ONE_SESSION), []
    counts = count_pool_events(engine)

    @event.listens_for(engine.sync_engine, "checkout")
    def reject_first_session(dbapi_connection, record, proxy):
        pids.append(dbapi_connection.driver_connection.get_server_pid())
        if len(pids) == 1:
            raise exc.DisconnectionError

    assert await fetch_value(engine, BACKEND_PID) == pids[1] != pids[0]
    assert await fetch_value(engine, BACKEND_PID) == pids[1]
    assert (counts["connect"], counts["invalidate"]) == (2, 1)


async def test_do_connect_listener_sets_arguments_of_each_session(engine, postgres):
    name = "first"

    @event.listens_for(engine.sync_engine, "do_connect")
    def set_application_name(dialect, record, args, kwargs):
        kwargs["server_settings"] = {"application_name": f"{kwargs['user']} {name}"}

    assert await fetch_value(engine, "SHOW application_name") == "postgres first"
    name = "second"
    postgres.terminate_backends()
    assert await fetch_value(engine, "SHOW application_name") == "postgres second"


async def test_connect_args_and_url_parameters_reach_the_session(create_engine, proxy):
    query = {"application_name": "a b+c", "ssl": "disable", "prepared_statement_cache_size": "5"}
    url = make_url(build_url(proxy.dsn)).update_query_dict(query | {"wait_timeout": "9"})
    engine = create_engine(url, {"server_settings": {"work_mem": "9MB"}, "command_timeout": 20})
    assert await fetch_value(engine, "SHOW application_name") == "a b+c"
    assert await fetch_value(engine, "SHOW work_mem") == "9MB"


@pytest.mark.parametrize(
    "location",
    [
        "127.0.0.1,localhost:{primary}/postgres",
        "/postgres?host=127.0.0.1:{standby}&host=127.0.0.1:{primary}",
        "/postgres?host=127.0.0.1,127.0.0.1&port={standby},{primary}",
    ],
)
async def test_url_with_several_hosts_selects_primary(create_engine, postgres, location):
    with postgres.standby() as standby:
        location = location.format(primary=postgres.port, standby=standby.port)
        engine = create_engine(f"postgresql+asyncpg_resilient://postgres@{location}")
        assert await fetch_value(engine, "SELECT inet_server_port()") == postgres.port
        await engine.dispose()


@pytest.mark.parametrize("options", [{}, {"poolclass": NullPool}])
async def test_checkout_with_wrong_password_raises_at_once(create_engine, options):
    with Postgres(password="secret") as postgres:
        engine = create_engine(make_url(build_url(postgres.dsn)).set(password="wrong"), **options)
        for _ in range(2):
            with pytest.raises(exc.OperationalError, match="password authentication failed"):
                await engine.connect()


async def test_invalid_configuration_raises_clear_error(create_engine, proxy):
    with pytest.raises(exc.ArgumentError, match="wait_timeout"):
        create_engine(build_url(proxy.dsn) + "?wait_timeout=soon")
    with pytest.raises(TypeError, match="'unknown'"):
        await create_engine(connect_args={"unknown": 1}).connect()
    with pytest.raises(exc.ArgumentError, match="async_creator"):
        await create_engine(async_creator=lambda: asyncpg.connect(proxy.dsn)).connect()
    with pytest.raises(TypeError, match="asyncpg_resilient"):
        get_client(create_async_engine("postgresql+asyncpg://"))


async def test_dispose_closes_sessions_but_not_a_checkout(engine, postgres):
    async with engine.begin() as conn:
        await fetch_value(engine, BACKEND_PID)
        await conn.execute(INSERT_ORDER)
        old_client = get_client(engine)
        await engine.dispose()
        await wait_until(lambda: count_backends(postgres) == 1)
    await old_client.wait_closed()
    await wait_until(lambda: count_backends(postgres) == 0)
    assert await fetch_value(engine, "SELECT count(*) FROM orders") == 1
    assert await get_client(engine).fetchval("SELECT 1") == 1


@pytest.mark.parametrize("pool_class", [NullPool, StaticPool, AsyncAdaptedQueuePool])
async def test_other_pool_class_survives_loss_and_closes(create_engine, postgres, pool_class):
    engine = create_engine(poolclass=pool_class)
    async with engine.begin() as conn:
        postgres.terminate_backends()
        await conn.execute(INSERT_ORDER)
        assert await conn.scalar(text("SELECT '[1]'::jsonb")) == [1]
    assert await get_client(engine).fetchval("SELECT count(*) FROM orders") == 1
    await engine.dispose()
    await wait_until(lambda: count_backends(postgres) == 0)


@pytest.mark.parametrize("pool_class", [None, NullPool])
def test_engine_works_in_consecutive_event_loops(postgres, pool_class):
    engine = create_async_engine(build_url(postgres.dsn), poolclass=pool_class)

    async def read_value():
        assert await fetch_value(engine, "SELECT 1") == 1
        if pool_class is None:
            await engine.dispose()

    for _ in range(2):
        asyncio.run(read_value())


async def test_json_is_decoded_for_the_engine_but_not_for_native_calls(create_engine):
    engine = create_engine(json_deserializer=lambda text: {"x": json.loads(text)}, **ONE_SESSION)
    query = "SELECT '1'::json, '2'::jsonb, ARRAY['3'::jsonb]"
    for _ in range(2):
        assert tuple(await get_client(engine).fetchrow(query)) == ("1", "2", ["3"])
        assert await get_client(engine).fetchval("SELECT $1::jsonb", "[1]") == "[1]"
        async with engine.connect() as conn:
            assert (await conn.execute(text(query))).one() == ({"x": 1}, {"x": 2}, [{"x": 3}])


async def test_get_client_before_first_checkout_receives_notifications(engine):
    payloads = []
    await get_client(engine).listen("orders", lambda message: payloads.append(message.payload))
    async with engine.begin() as conn:
        await conn.execute(text("NOTIFY orders, 'new'"))
    await wait_until(lambda: payloads == ["new"])


async def test_statement_is_prepared_once_per_session(create_engine):
    engine = create_engine(**ONE_SESSION)
    query = "SELECT array_agg(name) FROM pg_prepared_statements WHERE statement LIKE 'SELECT ord%'"
    names = []
    for _ in range(3):
        async with async_sessionmaker(engine)() as session:
            await session.get(Order, 1)
        async with get_client(engine).transaction() as conn:
            names.append(await conn.fetchval(query))
    assert len(names[0]) == 1
    assert names == [names[0]] * 3


@pytest.mark.parametrize("change", ["ALTER TABLE orders ADD note text", "DISCARD ALL"])
async def test_first_statement_after_schema_change_is_prepared_again(create_engine, change):
    engine = create_engine(**ONE_SESSION)
    await fetch_value(engine, "SELECT * FROM orders")
    await get_client(engine).execute(change)
    assert await fetch_value(engine, "SELECT * FROM orders") is None


async def test_engine_behind_transaction_pooler(create_engine, postgres, start_pgbouncer):
    pgbouncer = start_pgbouncer(postgres, mode="transaction", default_pool_size=2)
    sessions = async_sessionmaker(engine := create_engine(build_url(pgbouncer.dsn)))

    async def insert_and_read(number):
        async with sessions.begin() as session:
            session.add(Order(item=str(number)))
        async with sessions() as session:
            assert await session.scalar(select(Order.id).where(Order.item == str(number)))

    await asyncio.gather(*map(insert_and_read, range(20)))
    assert count_rows(postgres, "orders") == 20
    await engine.dispose()


@pytest.mark.parametrize("type_name", ["json", "jsonb"])
async def test_json_codec_from_init_applies_only_to_native_calls(create_engine, type_name):
    async def set_codec(conn):
        await conn.set_type_codec(
            type_name, schema="pg_catalog", encoder=json.dumps, decoder=lambda text: ("own", text)
        )

    engine = create_engine(connect_args={"init": set_codec}, **ONE_SESSION)
    assert await get_client(engine).fetchval(f"SELECT $1::{type_name}", [1]) == ("own", "[1]")
    assert await fetch_value(
        engine, select(literal([1], getattr(pg_types, type_name.upper())))
    ) == [1]


def test_event_loop_ends_without_dispose_and_engine_works_in_the_next(postgres):
    script = """if True:
        import asyncio, sys
        from sqlalchemy import text
        from sqlalchemy.ext.asyncio import create_async_engine

        async def print_value():
            async with engine.connect() as conn:
                print(await conn.scalar(text("SELECT 1")))

        engine = create_async_engine(sys.argv[1])
        asyncio.run(print_value())
        asyncio.run(print_value())
    """
    command = [sys.executable, "-c", script, build_url(postgres.dsn)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, "1\n1\n", "")


async def test_commit_on_standby_or_read_only_succeeds(create_engine, postgres, engine):
    with postgres.standby() as standby:
        standby_engine = create_engine(build_url(standby.dsn))
        for reader in (standby_engine, engine.execution_options(postgresql_readonly=True)):
            async with reader.begin() as conn:
                assert await conn.scalar(text("SHOW transaction_read_only")) == "on"
        await standby_engine.dispose()
