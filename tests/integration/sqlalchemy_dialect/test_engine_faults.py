"""What a lost connection means at each point of a SQLAlchemy transaction."""

import asyncio

import asyncpg
import pytest
from orm_support import BACKEND_PID, INSERT_ORDER, Order, build_url, fetch_value
from sqlalchemy import event, exc, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from support import FAST_HEALTH_CHECK, count_rows, wait_until

from asyncpg_resilient import OutcomeUnknownError, WriteTimeoutError
from asyncpg_resilient.sqlalchemy import get_client, run_transaction
from asyncpg_resilient.testing import Postgres


@pytest.fixture
def engine(create_engine):
    return create_engine(connect_args=FAST_HEALTH_CHECK)


async def add_order(session):
    session.add(order := Order(item="tea"))
    await session.flush()
    return order


@pytest.mark.parametrize("is_warm", [False, True])
async def test_checkout_during_outage_waits(engine, proxy, is_warm):
    if is_warm:
        await fetch_value(engine, BACKEND_PID)
    proxy.refuse()
    attempt_count = proxy.accepted
    read = asyncio.create_task(fetch_value(engine, "SELECT 1"))
    await wait_until(lambda: proxy.accepted >= attempt_count + 2)
    proxy.heal()
    assert await read == 1


async def test_checkout_during_long_outage_raises_operational_error(create_engine, proxy):
    engine = create_engine(pool_timeout=0.1)
    proxy.refuse()
    with pytest.raises(exc.OperationalError, match="unavailable"):
        await engine.connect()
    proxy.heal()
    await get_client(engine).wait_connected()
    assert await fetch_value(engine, "SELECT 1") == 1


@pytest.mark.parametrize(
    ("when", "by"), [("before", "reset"), ("answered", "reset"), ("answered", "silence")]
)
async def test_first_statement_lost_is_retried_and_applied_once(engine, proxy, postgres, when, by):
    await fetch_value(engine, BACKEND_PID)
    cut = proxy.cut_at("Execute", containing="INSERT INTO orders", when=when, by=by)
    async with engine.connect() as conn:
        await conn.execution_options(isolation_level="SERIALIZABLE")
        await conn.execute(text("INSERT INTO orders VALUES (:id, 'tea')"), [{"id": 1}, {"id": 2}])
        assert await conn.scalar(text("SHOW transaction_isolation")) == "serializable"
        await conn.commit()
    assert cut.is_set()
    assert count_rows(postgres, "orders") == 2


async def test_first_statement_retry_keeps_info_and_balances_events(engine, proxy):
    open_connections = []

    @event.listens_for(engine.sync_engine, "connect")
    def record_pid(dbapi_connection, record):
        record.info["pid"] = dbapi_connection.driver_connection.get_server_pid()
        open_connections.append(dbapi_connection)

    event.listen(engine.sync_engine, "close", lambda conn, _: open_connections.remove(conn))
    async with engine.connect() as conn:
        conn.info["request"] = 7
        proxy.cut()
        assert await conn.scalar(BACKEND_PID) == conn.info["pid"]
        assert conn.info["request"] == 7
    await engine.dispose()
    assert open_connections == []


async def test_first_statement_always_lost_raises_operational_error(engine, proxy):
    cut = proxy.cut_at("Execute", containing="SELECT 42", times=100)
    with pytest.raises(exc.OperationalError):
        await fetch_value(engine, "SELECT 42")
    assert 1 < cut.count <= 10


async def test_connection_lost_during_connect_listeners_is_retried(engine, proxy):
    cut = proxy.cut_at("Execute", containing="pg_catalog.version()")
    assert await fetch_value(engine, "SELECT 1") == 1
    assert cut.is_set()


async def test_later_statement_lost_raises_operational_error(sessions, proxy, postgres):
    async with sessions() as session:
        await add_order(session)
        proxy.cut()
        with pytest.raises(exc.OperationalError) as raised:
            await add_order(session)
        assert raised.value.connection_invalidated
        await session.rollback()
        assert await session.scalar(select(Order)) is None


async def test_streamed_result_lost_raises_operational_error(engine, proxy):
    async with engine.connect() as conn:
        result = await conn.stream(text("SELECT generate_series(1, 1000)"))
        proxy.cut()
        with pytest.raises(exc.OperationalError):
            await result.all()


@pytest.mark.parametrize("is_write", [False, True])
async def test_rollback_on_lost_connection_succeeds(engine, proxy, is_write):
    async with engine.connect() as conn:
        await conn.execute(INSERT_ORDER if is_write else BACKEND_PID)
        proxy.cut()
        await conn.rollback()
        assert await conn.scalar(text("SELECT count(*) FROM orders")) == 0


@pytest.mark.parametrize(
    "statement",
    ["SET work_mem = '9MB'", "SELECT pg_advisory_lock(1)", "CREATE TEMP TABLE scratch ()"],
)
async def test_first_statement_is_not_retried_without_earlier_state(engine, proxy, statement):
    async with engine.connect() as conn:
        await conn.execute(text(statement))
        await conn.commit()
        proxy.cut()
        with pytest.raises(exc.OperationalError):
            await conn.scalar(BACKEND_PID)


@pytest.mark.parametrize("when", ["before", "answered"])
async def test_commit_lost_is_settled(sessions, proxy, postgres, when):
    async with sessions() as session:
        await add_order(session)
        cut = proxy.cut_at("Query", containing="COMMIT", when=when)
        if when == "before":
            with pytest.raises(exc.OperationalError):
                await session.commit()
        else:
            await session.commit()
    assert cut.is_set()
    assert count_rows(postgres, "orders") == (when == "answered")


async def test_commit_lost_without_proof_raises_unwrapped_and_is_not_retried(
    create_engine, proxy, postgres
):
    engine = create_engine(connect_args={"wait_timeout": 0.3})
    await get_client(engine).wait_connected()
    proxy.cut_at("Query", containing="COMMIT", when="answered", then="refuse")
    with pytest.raises(OutcomeUnknownError):
        await run_transaction(engine, add_order)
    assert count_rows(postgres, "orders") == 1


async def test_commit_after_ignored_error_raises(engine, postgres):
    async with engine.connect() as conn:
        await conn.execute(INSERT_ORDER)
        with pytest.raises(exc.DataError):
            await conn.execute(text("SELECT 1 / 0"))
        with pytest.raises(exc.InternalError, match="ROLLBACK"):
            await conn.commit()
    assert count_rows(postgres, "orders") == 0


@pytest.mark.parametrize("mode", ["AUTOCOMMIT", "after COMMIT", "COMMIT itself"])
async def test_write_lost_outside_transaction_is_unknown(engine, proxy, postgres, mode):
    async with engine.connect() as conn:
        statement = INSERT_ORDER
        if mode == "AUTOCOMMIT":
            await conn.execution_options(isolation_level=mode)
        elif mode == "after COMMIT":
            await conn.execute(text("COMMIT"))
        else:
            await conn.execute(INSERT_ORDER)
            statement = text("/* explicit */ COMMIT")
        proxy.cut_at("Execute", containing=statement.text, when="answered")
        with pytest.raises(OutcomeUnknownError):
            await conn.execute(statement)
    assert count_rows(postgres, "orders") == 1


async def test_loss_after_commit_and_chain_is_not_retried(engine, proxy, postgres):
    async with engine.connect() as conn:
        await conn.execute(INSERT_ORDER)
        await conn.execute(text("COMMIT AND CHAIN"))
        proxy.cut_at("Execute", containing="SELECT 42")
        with pytest.raises(OutcomeUnknownError):
            await conn.execute(text("SELECT 42"))
    assert count_rows(postgres, "orders") == 1


async def test_autocommit_read_lost_is_retried(create_engine, proxy):
    engine = create_engine(isolation_level="AUTOCOMMIT")
    cut = proxy.cut_at("Execute", containing="FROM orders", when="answered")
    assert await fetch_value(engine, "SELECT count(*) FROM orders") == 0
    assert cut.is_set()


async def test_autocommit_write_with_pre_ping_avoids_dead_session(create_engine, proxy, postgres):
    engine = create_engine(
        None, FAST_HEALTH_CHECK, isolation_level="AUTOCOMMIT", pool_pre_ping=True
    )
    for _ in range(2):
        async with engine.connect() as conn:
            await conn.execute(INSERT_ORDER)
        await wait_until(lambda: get_client(engine).get_idle_size() == 1)
        proxy.black_hole()
    assert count_rows(postgres, "orders") == 2


async def test_two_phase_commit_and_rollback(create_engine):
    with Postgres(settings={"max_prepared_transactions": 2}) as postgres:
        postgres.sql("CREATE TABLE orders (id serial PRIMARY KEY, item text)")
        engine = create_engine(build_url(postgres.dsn))
        for end in ("commit", "rollback"):
            async with async_sessionmaker(engine, twophase=True)() as session:
                await add_order(session)
                await session.run_sync(lambda sync_session: sync_session.prepare())
                assert count_rows(postgres, "pg_prepared_xacts") == 1
                await getattr(session, end)()
        assert (count_rows(postgres, "orders"), count_rows(postgres, "pg_prepared_xacts")) == (1, 0)
        await engine.dispose()


async def test_rollback_releases_row_locks_before_it_returns(engine, proxy, postgres):
    postgres.sql(INSERT_ORDER.text)
    async with engine.connect() as conn:
        await conn.execute(select(Order).with_for_update())
        proxy.delay(0.2)
        await conn.rollback()
        assert postgres.sql("SELECT id FROM orders FOR UPDATE NOWAIT") == "1"
        proxy.heal()


async def test_rollback_of_read_ends_transaction_while_checked_out(engine, postgres):
    async with engine.connect() as conn:
        await conn.execution_options(isolation_level="REPEATABLE READ")
        for row_count in range(3):
            assert await conn.scalar(text("SELECT count(*) FROM orders")) == row_count
            await conn.rollback()
            postgres.sql(INSERT_ORDER.text)
        postgres.sql("SET lock_timeout = '20s'; TRUNCATE orders")


@pytest.mark.parametrize("is_native", [False, True])
async def test_procedure_error_after_its_commit_is_not_taken_for_stale_statement(
    create_engine, postgres, is_native
):
    postgres.sql(
        """CREATE PROCEDURE add_order(should_fail bool) LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO orders (item) VALUES ('tea');
            COMMIT;
            RAISE NOTICE 'sends the response so far';
            IF should_fail THEN PERFORM pg_sleep(0.1); RAISE undefined_function; END IF;
        END $$"""
    )
    engine = create_engine(isolation_level="AUTOCOMMIT", pool_size=1, max_overflow=0)

    async def call_procedure(should_fail):
        if is_native:
            return await get_client(engine).execute("CALL add_order($1)", should_fail)
        async with engine.connect() as conn:
            return await conn.execute(text("CALL add_order(:flag)"), {"flag": should_fail})

    await call_procedure(False)
    with pytest.raises((exc.ProgrammingError, asyncpg.UndefinedFunctionError)):
        await call_procedure(True)
    assert count_rows(postgres, "orders") == 2


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_command_timeout_of_write_is_unknown_only_under_autocommit(create_engine, level):
    engine = create_engine(connect_args={"command_timeout": 1}, isolation_level=level)
    async with engine.connect() as conn:
        with pytest.raises(TimeoutError) as raised:
            await conn.execute(text("INSERT INTO orders (item) SELECT pg_sleep(100)::text"))
    assert isinstance(raised.value, WriteTimeoutError) == (level == "AUTOCOMMIT")
    assert await fetch_value(engine, "SELECT count(*) FROM orders") == 0


async def test_read_session_ends_without_awaiting_the_server(engine, sessions, proxy):
    async with sessions() as session:
        await session.get(Order, 1)
        cut = proxy.cut_at("Query", containing="ROLLBACK", by="silence")
    assert get_client(engine).stats().reconnects == 0
    await wait_until(cut.is_set)
    assert await fetch_value(engine, "SELECT 1") == 1
