"""SQLAlchemy's ORM on this library's dialect and on the stock asyncpg dialect."""

import os
from functools import partial
from itertools import cycle

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from ..harness.case import Case, Comparison
from ..harness.timing import require, sample_throughput

ITEM_COUNT = 1000
SCHEMA = f"""
    CREATE TABLE items (id serial PRIMARY KEY, name text NOT NULL);
    INSERT INTO items (name) SELECT 'item ' || n FROM generate_series(1, {ITEM_COUNT}) n;
"""
OURS, STOCK, STOCK_PRE_PING = "Resilient dialect", "asyncpg dialect", "asyncpg, pool_pre_ping"
ENGINES = {
    OURS: ("asyncpg_resilient", {}),
    STOCK: ("asyncpg", {}),
    STOCK_PRE_PING: ("asyncpg", {"pool_pre_ping": True}),
}


class Base(DeclarativeBase):
    """The registry of the mapped classes."""


class Item(Base):
    """A row of `items`."""

    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


async def read_item(sessions, item_id):
    async with sessions() as session:
        return await session.get(Item, item_id)


async def insert_item(sessions, item_id):
    async with sessions.begin() as session:
        session.add(Item(name=f"{os.getpid()}: {item_id}"))


async def sample_operation(driver, options, operation, task_count, has_delay, context):
    dsn = context.delayed_dsn if has_delay else context.dsn
    url = dsn.replace("postgresql", f"postgresql+{driver}", 1)
    engine = create_async_engine(url, pool_size=10, max_overflow=0, **options)
    sessions = async_sessionmaker(engine)
    try:
        require((await read_item(sessions, 7)).name == "item 7", "the row of item 7")
        await insert_item(sessions, 0)
        async with sessions() as session:
            query = select(func.count()).where(Item.name == f"{os.getpid()}: 0")
            require(await session.scalar(query) == 1, "one committed row")
        item_ids = cycle(range(1, ITEM_COUNT + 1))
        async for sample in sample_throughput(
            lambda: operation(sessions, next(item_ids)), task_count
        ):
            yield sample
    finally:
        await engine.dispose()


def build_case(name, operation, task_count, has_delay, targets, summary_label=None):
    """Return a case that compares our dialect with each peer in `targets`."""
    return Case(
        table="SQLAlchemy ORM",
        name=name,
        unit="/s",
        subjects={
            subject: partial(sample_operation, *ENGINES[subject], operation, task_count, has_delay)
            for subject in (OURS, *targets)
        },
        comparisons=[Comparison(OURS, peer, target) for peer, target in targets.items()],
        schema=SCHEMA,
        round_count=7,
        summary_label=summary_label,
    )


CASES = [
    build_case(
        "read, 1 ms each way",
        read_item,
        task_count=1,
        has_delay=True,
        targets={STOCK: 2, STOCK_PRE_PING: 4},
        summary_label="SQLAlchemy ORM read, 1 ms each way",
    ),
    build_case("write, 1 ms each way", insert_item, 1, has_delay=True, targets={STOCK: 1.4}),
    build_case("read, loopback", read_item, 1, has_delay=False, targets={STOCK: 1}),
    build_case("write, loopback", insert_item, 1, has_delay=False, targets={STOCK: 1}),
    build_case("read, loopback, 32 tasks", read_item, 32, has_delay=False, targets={STOCK: 1}),
    build_case("write, loopback, 32 tasks", insert_item, 32, has_delay=False, targets={STOCK: 1}),
]
