"""`consume` on a healthy server: batches, transactions and handler errors."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest
from durable_support import (
    create_series,
    get_results,
    insert_results,
    publish_series,
)
from support import (
    wait_until,
)

from asyncpg_resilient import (
    ConnectionLostError,
    durable,
)
from asyncpg_resilient.durable import _lease


async def wait_for_results(admin, row_count):
    """Return the payloads in `results`, once it has `row_count` rows."""
    await wait_until(lambda: admin.fetchval("SELECT count(*) >= $1 FROM results", row_count))
    return [row[0] for row in await admin.fetch("SELECT payload FROM results ORDER BY ordinal")]


async def test_consume_delivers_batches_in_order_and_resumes_after_close(client, admin):
    batch_sizes = []

    async def handle_batch(conn, messages):
        batch_sizes.append(len(messages))
        await insert_results(client, messages)  # A call on the client joins the transaction.
        messages.clear()

    await publish_series(admin, 25)
    consumer = await durable.consume(client, "c", handle_batch, name="n", batch_size=10)
    await wait_until(lambda: consumer.is_current)
    await consumer.close()
    await durable.consume(client, "c", handle_batch, name="n")
    await durable.publish(admin, "c", "26")
    assert await wait_for_results(admin, 26) == create_series(26)
    assert batch_sizes == [10, 10, 5, 1]


@pytest.mark.parametrize(
    "failure", ["raise", "foreign outage", "cancel", "ignored error", "deferred", "rollback"]
)
async def test_consume_handler_error_rolls_back_and_counts_only_failing_message(
    connection, admin, caplog, failure
):
    calls = []

    async def handle_batch(conn, messages):
        calls.append([(message.payload, message.attempt) for message in messages])
        await insert_results(conn, messages)
        if not any(message.payload == "2" and message.attempt == 1 for message in messages):
            return
        match failure:
            case "raise":
                raise ValueError
            case "foreign outage":
                raise ConnectionLostError("another database")
            case "cancel":
                raise asyncio.CancelledError
            case "ignored error":
                with suppress(asyncpg.DivisionByZeroError):
                    await conn.execute("SELECT 1 / 0")
            case "deferred":
                await conn.execute(
                    "CREATE TEMP TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);"
                    "INSERT INTO t VALUES (1), (1)"
                )
            case "rollback":
                await conn.execute("ROLLBACK")

    await publish_series(admin, 5)
    await durable.consume(connection, "c", handle_batch, name="n", batch_size=3)
    assert await wait_for_results(admin, 5) == create_series(5)
    assert calls == [
        [("1", 1), ("2", 1), ("3", 1)],
        [("1", 1)],
        [("2", 1)],
        [("2", 2)],
        [("3", 1)],
        [("4", 1), ("5", 1)],
    ]
    assert [record.levelname for record in caplog.records] == ["ERROR", "ERROR"]


async def test_consume_lost_session_or_conflict_does_not_count_as_attempt(client, admin):
    attempts = []

    async def handle_batch(conn, messages):
        attempts.append(messages[0].attempt)
        await insert_results(conn, messages)
        if len(attempts) == 1:
            await conn.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        if len(attempts) == 2:
            await conn.execute("DO 'BEGIN RAISE serialization_failure; END'")

    await publish_series(admin, 1)
    await durable.consume(client, "c", handle_batch, name="n")
    assert await wait_for_results(admin, 1) == ["1"]
    assert attempts == [1, 1, 1]


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_consume_lease_renewal_during_handler_does_not_fail_transaction(
    client_class, server, admin, monkeypatch, isolation
):
    monkeypatch.setattr(_lease, "RENEWAL_INTERVAL", 0.05)
    calls = []

    async def count_renewals():
        return await admin.fetchval(
            "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements"
            " WHERE query LIKE 'CALL resilient.renew_lease%'"
        )

    async def handle_batch(conn, messages):
        calls.append(await conn.fetchval("SHOW transaction_isolation"))
        await admin.execute("SELECT pg_stat_statements_reset()")
        while await count_renewals() < 2:
            await asyncio.sleep(0.01)
        await insert_results(conn, messages)

    settings = {"default_transaction_isolation": isolation}
    await publish_series(admin, 1)
    async with client_class(server.dsn, server_settings=settings) as db:
        await durable.consume(db, "c", handle_batch, name="n")
        assert await wait_until(lambda: get_results(server)) == ["1"]
    assert calls == [isolation]


async def test_client_close_lets_running_batch_commit(client, admin, long_lease):
    has_started, may_continue = asyncio.Event(), asyncio.Event()

    async def handle_batch(conn, messages):
        has_started.set()
        await may_continue.wait()
        await insert_results(conn, messages)

    await publish_series(admin, 2)
    consumer = await durable.consume(client, "c", handle_batch, name="n", batch_size=1)
    await has_started.wait()
    closing = asyncio.create_task(client.close())
    await wait_until(lambda: not consumer.is_active)
    may_continue.set()
    await closing
    assert await wait_for_results(admin, 1) == ["1"]
    lag = await admin.fetchrow("SELECT message_count, is_active FROM resilient.get_lag()")
    assert tuple(lag) == (1, False)
