"""`run_transaction` commits once, and retries only attempts that did not commit."""

import asyncio
from contextlib import nullcontext

import asyncpg
import pytest
from orm_support import INSERT_ORDER, Order, build_url, fetch_value
from sqlalchemy import exc, func, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from support import count_rows

from asyncpg_resilient import OutcomeUnknownError
from asyncpg_resilient.sqlalchemy import run_transaction
from asyncpg_resilient.testing import Postgres


class OrderWriter:
    """A transaction body that records the session of each call."""

    def __init__(self):
        self.sessions = []

    async def __call__(self, session):
        self.sessions.append(session)
        order_count = await session.scalar(select(func.count(Order.id)))
        session.add(order := Order(item=str(order_count)))
        return order


@pytest.mark.parametrize(
    ("message", "containing", "when", "call_count"),
    [
        ("Execute", "count(", "answered", 1),
        ("Execute", "INSERT INTO orders", "answered", 2),
        ("Query", "COMMIT", "before", 2),
        ("Query", "COMMIT", "answered", 1),
    ],
)
async def test_run_transaction_lost_commits_once(
    engine, sessions, proxy, postgres, message, containing, when, call_count
):
    await fetch_value(engine, "SELECT 1")
    cut, writer = proxy.cut_at(message, containing=containing, when=when), OrderWriter()
    order = await run_transaction(sessions, writer)
    assert cut.is_set()
    assert len(set(writer.sessions)) == len(writer.sessions) == call_count
    assert postgres.sql("SELECT id, item FROM orders") == f"{order.id}|{order.item}"


async def test_run_transaction_conflicts_are_retried(create_engine, postgres):
    engine, writer = create_engine(isolation_level="SERIALIZABLE"), OrderWriter()
    barrier = asyncio.Barrier(2)

    async def write_concurrently(session):
        await writer(session)
        if len(writer.sessions) <= 2:
            await barrier.wait()

    await asyncio.gather(*(run_transaction(engine, write_concurrently) for _ in range(2)))
    assert postgres.sql("SELECT item FROM orders ORDER BY item").split() == ["0", "1"]


async def test_run_transaction_stops_at_max_attempts(sessions, proxy, postgres):
    proxy.cut_at("Execute", containing="INSERT INTO orders", times=100)
    with pytest.raises(exc.OperationalError):
        await run_transaction(sessions, writer := OrderWriter(), max_attempts=2)
    assert (len(writer.sessions), count_rows(postgres, "orders")) == (2, 0)


@pytest.mark.parametrize("query", ["SELECT 1 / 0", "SET TRANSACTION READ ONLY"])
async def test_run_transaction_other_error_is_not_retried(sessions, postgres, query):
    writer = OrderWriter()

    async def fail(session):
        await session.execute(text(query))
        await writer(session)

    with pytest.raises((exc.DataError, exc.InternalError)):
        await run_transaction(sessions, fail)
    assert len(writer.sessions) <= 1
    assert count_rows(postgres, "orders") == 0


async def test_run_transaction_after_demotion_moves_to_new_primary(create_engine):
    with Postgres() as primary:
        primary.sql("CREATE TABLE orders (id serial PRIMARY KEY, item text)")
        standby = primary.standby()
        hosts = f"host=127.0.0.1:{primary.port}&host=127.0.0.1:{standby.port}"
        url = build_url(f"postgresql://postgres@/postgres?{hosts}")
        engine = create_engine(url, {"health_check_interval": None})
        await fetch_value(engine, "SELECT 1")
        primary.configure(default_transaction_read_only=True)
        standby.promote()
        await run_transaction(engine, OrderWriter())
        assert (count_rows(primary, "orders"), count_rows(standby, "orders")) == (0, 1)
        await engine.dispose()


async def commit_session(session):
    await session.commit()


async def commit_connection(session):
    await (await session.connection()).commit()


async def commit_by_statement(session):
    await session.execute(text("COMMIT AND CHAIN"))


async def commit_by_driver(session):
    connection = await (await session.connection()).get_raw_connection()
    await connection.driver_connection.execute("COMMIT")


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize(
    "commit", [commit_session, commit_connection, commit_by_statement, commit_by_driver]
)
async def test_run_transaction_committed_by_function_raises_without_retry(
    sessions, proxy, postgres, commit, is_lost
):
    async def insert_and_commit(session):
        await session.execute(INSERT_ORDER)
        await commit(session)
        if is_lost:
            await session.execute(text("SELECT 1"))
            proxy.cut()
            await session.execute(text("SELECT 2"))

    with pytest.raises((asyncpg.InterfaceError, OutcomeUnknownError)):
        await run_transaction(sessions, insert_and_commit)
    assert count_rows(postgres, "orders") == 1


async def test_run_transaction_with_ignored_flush_error_raises(sessions, postgres):
    async def ignore_error(session):
        await session.execute(INSERT_ORDER)
        session.add(Order(item=None))
        with pytest.raises(exc.IntegrityError):
            await session.flush()

    with pytest.raises(exc.PendingRollbackError):
        await run_transaction(sessions, ignore_error)
    assert count_rows(postgres, "orders") == 0


async def test_run_transaction_with_savepoint_commits_the_rest(sessions, postgres):
    async def skip_invalid_order(session):
        with pytest.raises(exc.IntegrityError):
            async with session.begin_nested():
                session.add(Order(item=None))
        await session.execute(INSERT_ORDER)

    await run_transaction(sessions, skip_invalid_order)
    assert count_rows(postgres, "orders") == 1


async def test_run_transaction_that_cannot_commit_once_is_refused(create_engine, engine, postgres):
    async def use_two_engines(session):
        await session.execute(text("SELECT 1"))
        await OrderWriter()(session)

    two_engines = async_sessionmaker(engine, binds={Order: create_engine()})
    with pytest.raises(asyncpg.InterfaceError, match="second connection"):
        await run_transaction(two_engines, use_two_engines)
    with pytest.raises(asyncpg.InterfaceError, match="AUTOCOMMIT"):
        await run_transaction(create_engine(isolation_level="AUTOCOMMIT"), OrderWriter())
    stock_engine = create_async_engine(postgres.dsn.replace("postgresql", "postgresql+asyncpg", 1))
    with pytest.raises(asyncpg.InterfaceError, match="not bound to an engine for"):
        await run_transaction(stock_engine, OrderWriter())
    await stock_engine.dispose()
    with pytest.raises(TypeError, match="not AsyncSession"):
        await run_transaction(two_engines(), OrderWriter())
    with pytest.raises(ValueError, match="max_attempts"):
        await run_transaction(engine, OrderWriter(), max_attempts=0)
    assert count_rows(postgres, "orders") == 0


async def test_run_transaction_bound_to_connection_joins_its_transaction(engine, postgres):
    async with engine.connect() as conn, conn.begin() as transaction:
        sessions = async_sessionmaker(conn, join_transaction_mode="create_savepoint")
        orders = [await run_transaction(sessions, OrderWriter()) for _ in range(2)]
        assert [order.item for order in orders] == ["0", "1"]
        await transaction.rollback()
    assert count_rows(postgres, "orders") == 0


@pytest.mark.parametrize("is_valid", [True, False])
async def test_run_transaction_repeats_once_for_possibly_stale_statement(
    create_engine, postgres, is_valid
):
    engine, call_count = create_engine(pool_size=1, max_overflow=0), 0

    async def insert_id(session, order_id):
        nonlocal call_count
        call_count += 1
        await session.execute(text("SELECT 1"))
        await session.execute(text("INSERT INTO orders VALUES (:id, 'tea')"), {"id": order_id})

    await run_transaction(engine, lambda session: insert_id(session, 1))
    if is_valid:
        postgres.sql("ALTER TABLE orders ALTER id TYPE bigint")
    with nullcontext() if is_valid else pytest.raises(exc.DataError):
        await run_transaction(engine, lambda session: insert_id(session, 2**40))
    assert (call_count, count_rows(postgres, "orders")) == (3, 1 + is_valid)
