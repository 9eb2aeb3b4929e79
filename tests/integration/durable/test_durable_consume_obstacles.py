"""`consume` on a read-only primary, behind a lock queue, with gaps, and with its own COMMIT."""

import asyncio

import pytest
from durable_support import (
    create_detached_standby,
    fail_over,
    get_results,
    insert_results,
    publish_payloads,
)
from support import count_backends, wait_until

from asyncpg_resilient import ResilientConnection, ResilientPool, durable
from asyncpg_resilient.durable import _stale_batches

pytestmark = pytest.mark.usefixtures("installed_schema")


async def test_consume_on_read_only_primary_does_not_count_attempts(postgres, long_lease, caplog):
    attempts, may_continue = [], asyncio.Event()

    async def insert_later(conn, messages):
        attempts.append(messages[0].attempt)
        await may_continue.wait()
        await insert_results(conn, messages)

    publish_payloads(postgres, "1", "2")
    async with ResilientPool(postgres.dsn) as db:
        await durable.consume(db, "c", insert_later, name="n", batch_size=1)
        await wait_until(lambda: attempts)
        postgres.configure(default_transaction_read_only=True)
        may_continue.set()
        await wait_until(lambda: caplog.text.count("ReadOnlySQLTransactionError") >= 2)
        postgres.configure(default_transaction_read_only=False)
        await wait_until(lambda: get_results(postgres) == ["1", "2"])
    assert set(attempts) == {1}


@pytest.mark.parametrize("role", ["NONE", "pg_write_all_data"])
async def test_takeover_queued_behind_waiter_for_stale_transaction_terminates_only_that(
    postgres, monkeypatch, role
):
    monkeypatch.setattr(_stale_batches, "CHECK_INTERVAL", 0.05)
    postgres.sql("CREATE TABLE totals AS SELECT 0 AS total")
    postgres.sql("GRANT SELECT ON ALL TABLES IN SCHEMA public, resilient TO pg_write_all_data")
    has_locked, may_continue = asyncio.Event(), asyncio.Event()

    async def set_role(conn):
        await conn.execute(f"SET ROLE {role}")

    async def increment_total(conn, messages):
        await conn.execute("UPDATE totals SET total = total + 1")

    async def increment_and_freeze(conn, messages):
        await increment_total(conn, messages)
        has_locked.set()
        await may_continue.wait()

    publish_payloads(postgres, "1")
    async with (
        ResilientPool(postgres.dsn, init=set_role) as db,
        ResilientPool(postgres.dsn, init=set_role) as other,
    ):
        await durable.consume(db, "c", increment_and_freeze, name="n")
        await has_locked.wait()
        waiter = asyncio.create_task(other.execute("UPDATE totals SET total = total + 10"))
        try:
            await wait_until(lambda: count_backends(postgres, "wait_event_type = 'Lock'"))
            postgres.sql("UPDATE resilient.readers SET holder = NULL")
            await durable.consume(other, "c", increment_total, name="n")
            await wait_until(lambda: postgres.sql("TABLE totals") == "11", 5)
        finally:
            may_continue.set()
            await waiter
    assert postgres.sql("TABLE totals") == "11"


async def test_failover_gap_with_unknown_commit_outcome_is_stored_once(
    postgres, proxy, long_lease, caplog
):
    async def insert_gap(gap):
        if not cuts:
            cuts.append(proxy.cut_at("Query", containing="COMMIT", when="answered", then="refuse"))
        await db.execute("INSERT INTO results (payload) VALUES ($1)", gap.reason)

    cuts = []
    publish_payloads(postgres, "1")
    async with ResilientConnection(proxy.dsn, wait_timeout=0) as db:
        consumer = await durable.consume(db, "c", insert_results, name="n", on_gap=insert_gap)
        await wait_until(lambda: consumer.is_current)
        standby = await create_detached_standby(postgres)
        fail_over(postgres, standby, proxy)
        await wait_until(lambda: "OutcomeUnknownError" in caplog.text)
        proxy.heal()
        publish_payloads(standby, "2")
        await wait_until(lambda: "2" in get_results(standby))
    assert get_results(standby) == ["1", "failover", "2"]


async def test_failover_after_restore_from_later_timeline_gives_gap(postgres, proxy):
    gaps = []
    postgres.sql("INSERT INTO resilient.readers VALUES ('c', 'n', 0, 5)")
    async with ResilientConnection(proxy.dsn) as db:
        consumer = await durable.consume(db, "c", insert_results, name="n", on_gap=gaps.append)
        await wait_until(lambda: consumer.is_current)
        fail_over(postgres, await create_detached_standby(postgres), proxy)
        await wait_until(lambda: gaps and consumer.is_current)
    assert [gap.reason for gap in gaps] == ["failover"]


async def test_consume_handler_that_commits_is_not_repeated(postgres):
    async def insert_and_commit(conn, messages):
        await insert_results(conn, messages)
        await conn.execute(messages[0].payload)

    statements = ["COMMIT", "COMMIT AND CHAIN", "COMMIT; BEGIN", "SELECT"]
    publish_payloads(postgres, *statements)
    async with ResilientPool(postgres.dsn) as db:
        await durable.consume(db, "c", insert_and_commit, name="n", batch_size=1)
        await wait_until(lambda: len(get_results(postgres)) >= len(statements))
    assert get_results(postgres) == statements
