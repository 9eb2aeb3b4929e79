"""Typical user code, which `mypy --strict` checks. It is never executed.

Each `type: ignore` marks an error that mypy must detect: strict mode reports an unused one.
"""

import ssl
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Any, assert_never, assert_type

import asyncpg

from asyncpg_resilient import (
    Backoff,
    ConnectionEvent,
    ConnectionLostError,
    ConnectionState,
    DatabaseUnavailableError,
    Gap,
    Notification,
    OutcomeUnknownError,
    ResilientClient,
    ResilientConnection,
    ResilientError,
    ResilientPool,
    Stats,
    Subscription,
    durable,
    otel,
)
from asyncpg_resilient.testing import FaultProxy, Postgres


class Order(asyncpg.Record):
    def get_total(self) -> int:
        return int(self["cents"])


async def init(conn: asyncpg.Connection) -> None:
    await conn.execute("SET statement_timeout = '5s'")


async def get_dsn() -> str:
    return "postgresql://app@db/shop"


def on_event(event: ConnectionEvent) -> None:
    assert_type(event.delay, float | None)
    if event.kind == "lost":
        assert_type(event.error, BaseException | None)


async def check_lifecycle() -> None:
    async with ResilientConnection(get_dsn, init=init, on_event=on_event) as db:
        assert_type(db, ResilientConnection)
        assert_type(db.state, ConnectionState)
        assert_type(db.stats(), Stats)
        assert_type(db.stats().down_since, datetime | None)
        otel.instrument(db)
    pool = await ResilientPool(
        host="db", ssl=ssl.create_default_context(), max_size=5, backoff=Backoff(1, 2, 10)
    ).open()
    assert_type(pool, ResilientPool)
    await pool.close(timeout=None)
    ResilientConnection(5432)  # type: ignore[arg-type]


async def check_queries(db: ResilientClient) -> None:
    assert_type(await db.execute("DELETE FROM orders", idempotent=True), str)
    assert_type(await db.fetch("TABLE orders", timeout=1), list[asyncpg.Record])
    assert_type(await db.fetchrow("TABLE orders"), asyncpg.Record | None)
    assert_type(await db.fetchval("SELECT $1::int", 1), Any)
    assert_type(await db.fetchmany("SELECT $1::int", [(1,), (2,)]), list[asyncpg.Record])
    await db.executemany("INSERT INTO orders VALUES ($1)", ([n] for n in range(3)))
    await db.copy_records_to_table("orders", records=[(1, "tea")], columns=["id", "item"])
    await db.copy_from_query("TABLE orders", output="orders.csv", format="csv")


async def check_record_class(db: ResilientClient) -> None:
    assert_type(await db.fetch("TABLE orders", record_class=Order), list[Order])
    assert_type(await db.fetchrow("TABLE orders", record_class=Order), Order | None)
    assert_type(await db.fetchmany("SELECT $1::int", [(1,)], record_class=Order), list[Order])


async def count_orders(conn: asyncpg.Connection) -> int:
    return len(await conn.fetch("TABLE orders"))


async def check_scopes(db: ResilientClient, pool: ResilientPool) -> None:
    assert_type(await db.run_transaction(count_orders, isolation="serializable"), int)
    async with db.transaction(readonly=True) as conn:
        await count_orders(conn)
    async with db.acquire(timeout=1) as conn, conn.transaction():
        async for row in conn.cursor("TABLE orders"):
            print(row["id"])
    conn = await pool.acquire()
    await pool.release(conn)
    db.transaction(isolation="strict")  # type: ignore[arg-type]


async def use_asyncpg_pool(pool: asyncpg.Pool, order_pool: asyncpg.Pool[Order]) -> None:
    await pool.release(await pool.acquire())


async def check_asyncpg_compatibility(db: ResilientConnection) -> None:
    pool = await ResilientPool()
    assert_type(pool, ResilientPool)
    assert_type(await pool.fetch(t"TABLE orders"), list[asyncpg.Record])
    await use_asyncpg_pool(pool, pool)
    await db.release(await db.acquire())


async def provide_connection(pool: ResilientPool) -> AsyncIterator[asyncpg.Connection]:
    async with pool.acquire() as conn:
        yield conn


async def check_errors(db: ResilientClient) -> ResilientError | None:
    try:
        await db.execute("INSERT INTO orders DEFAULT VALUES")
    except (DatabaseUnavailableError, ConnectionLostError, OutcomeUnknownError) as error:
        return error
    return None


async def on_order(notification: Notification) -> None:
    assert_type(notification.payload, str)


def on_asyncpg_notification(
    conn: asyncpg.Connection, pid: int, channel: str, payload: object
) -> None:
    print(payload)


async def check_notifications(db: ResilientClient) -> None:
    subscription = await db.listen("orders", on_order, on_gap=lambda gap: print(gap.since))
    assert_type(subscription, Subscription)
    assert_type(subscription.is_current, bool)
    await db.add_listener("orders", on_asyncpg_notification)
    async with db.subscribe("orders", "prices") as stream:
        async for item in stream:
            match item:
                case Notification(channel, payload):
                    await db.notify(channel, payload)
                case Gap():
                    assert_type(item.dropped, int)
                case _:
                    assert_never(item)
    await db.listen("orders", on_asyncpg_notification)  # type: ignore[arg-type]
    await db.notify("orders", 42)  # type: ignore[arg-type]


async def check_durable_channels(db: ResilientClient, asyncpg_conn: asyncpg.Connection) -> None:
    await durable.install(db, retention=timedelta(days=1))
    await durable.publish(db, "orders", "1")
    await durable.publish(asyncpg_conn, "orders", "2")
    await durable.consume(
        db, "orders", lambda conn, batch: conn.execute(batch[0].payload), name="n"
    )
    await durable.seek(db, "orders", "n", after=0)
    assert_type(await durable.get_lag(db), list[durable.ReaderLag])
    mailer = await durable.listen(db, "orders", lambda message: print(message.id), name="mailer")
    await mailer.close()
    async with durable.subscribe(db, "orders", after=0) as stream:
        async for item in stream:
            assert_type(item, durable.Message | Gap)


async def check_test_kit() -> None:
    with Postgres() as postgres:
        assert_type(postgres.standby(), Postgres)
        async with FaultProxy(postgres.dsn) as proxy:
            assert_type(proxy.dsn, str)
            proxy.cut_at("Query", containing="COMMIT", when="answered").wait()
