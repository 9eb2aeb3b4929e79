"""`consume` under lost COMMITs, crashes, black holes and takeovers."""

import asyncio
import itertools
import os
import sys
from contextlib import AsyncExitStack

import pytest
from durable_support import (
    create_series,
    get_results,
    insert_results,
    publish_payloads,
    publish_series,
)
from support import (
    count_rows,
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    ResilientPool,
    durable,
)
from asyncpg_resilient.durable import _stale_batches
from asyncpg_resilient.testing import FaultProxy

pytestmark = pytest.mark.usefixtures("installed_schema")

# For a full-size run, set CONSUME_MESSAGE_COUNT=100000 and pass --timeout=0.
MESSAGE_COUNT = int(os.environ.get("CONSUME_MESSAGE_COUNT", "3000"))
CONSUMER_PROGRAM = """
import asyncio, os, sys
from asyncpg_resilient import Backoff, ResilientPool, durable

durable._lease.LEASE_DURATION, durable._lease.RENEWAL_INTERVAL = 0.5, 0.1

async def insert_results(conn, messages):
    await conn.execute(
        "INSERT INTO results (payload, pid) SELECT unnest($1::text[]), $2",
        [message.payload for message in messages], os.getpid())

async def main():
    options = dict(health_check_interval=0.2, health_check_timeout=0.5, timeout=1)
    async with ResilientPool(sys.argv[1], backoff=Backoff(maximum=0.1), **options) as db:
        await durable.consume(db, "c", insert_results, name="n", batch_size=20)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.mark.parametrize("when", ["before", "after", "answered"])
async def test_consume_with_lost_commit_stores_each_message_once(db, postgres, proxy, when):
    await publish_series(db, 6)
    cut = proxy.cut_at("Query", containing="COMMIT", when=when, times=2)
    await durable.consume(db, "c", insert_results, name="n", batch_size=2)
    await wait_until(lambda: "6" in get_results(postgres))
    assert (cut.count, get_results(postgres)) == (2, create_series(6))


async def test_consume_with_unknown_commit_outcome_stores_each_message_once(
    postgres, proxy, caplog
):
    publish_payloads(postgres, "1", "2")
    async with ResilientConnection(proxy.dsn, wait_timeout=0) as db:
        proxy.cut_at("Query", containing="COMMIT", when="answered", then="refuse")
        await durable.consume(db, "c", insert_results, name="n", batch_size=1)
        await wait_until(lambda: "OutcomeUnknownError" in caplog.text)
        proxy.heal()
        await wait_until(lambda: "2" in get_results(postgres))
    assert get_results(postgres) == ["1", "2"]


async def test_consume_after_stored_position_reverts_repeats_lost_batch(postgres, short_lease):
    publish_payloads(postgres, "1")
    async with ResilientConnection(postgres.dsn) as db:
        consumer = await durable.consume(db, "c", insert_results, name="n")
        await wait_until(lambda: consumer.is_current)
        # A crash under synchronous_commit = off can leave this state.
        postgres.sql("BEGIN; TRUNCATE results; UPDATE resilient.readers SET handled_id = 0; COMMIT")
        assert await wait_until(lambda: get_results(postgres)) == ["1"]


async def test_former_lease_holder_cannot_commit_batch_of_successor(postgres):
    has_started, may_continue = asyncio.Event(), asyncio.Event()

    async def insert_later(conn, messages):
        has_started.set()
        await may_continue.wait()
        await insert_results(conn, messages)

    publish_payloads(postgres, "1")
    async with ResilientPool(postgres.dsn) as db, ResilientPool(postgres.dsn) as other:
        former_holder = await durable.consume(db, "c", insert_later, name="n")
        await has_started.wait()
        postgres.sql("UPDATE resilient.readers SET holder = NULL")
        await durable.consume(other, "c", insert_results, name="n")
        await wait_until(lambda: get_results(postgres))
        may_continue.set()
        await former_holder.close()
    assert get_results(postgres) == ["1"]


@pytest.mark.parametrize("frozen_statement", ["INSERT INTO results", "COMMIT"])
async def test_takeover_from_black_holed_transaction_is_not_blocked_by_its_locks(
    postgres, proxy, short_lease, monkeypatch, frozen_statement
):
    monkeypatch.setattr(_stale_batches, "CHECK_INTERVAL", 0.1)

    async def insert_exclusively(conn, messages):
        await conn.execute("LOCK results IN EXCLUSIVE MODE")
        await conn.execute(f"INSERT INTO results (payload) VALUES ('{messages[0].payload}')")

    publish_payloads(postgres, "1")
    async with (
        ResilientPool(proxy.dsn, health_check_interval=None) as db,
        ResilientPool(postgres.dsn) as other,
    ):
        cut = proxy.cut_at("Query", containing=frozen_statement, by="silence", then="black_hole")
        await durable.consume(db, "c", insert_exclusively, name="n")
        await wait_until(cut.is_set)
        proxy.black_hole(new=True)
        await durable.consume(other, "c", insert_exclusively, name="n")
        assert await wait_until(lambda: get_results(postgres)) == ["1"]
        await db.close(timeout=0)


async def test_consume_blocked_by_unrelated_transaction_terminates_nothing(postgres, monkeypatch):
    monkeypatch.setattr(_stale_batches, "CHECK_INTERVAL", 0.01)
    postgres.configure(log_statement="all")
    publish_payloads(postgres, "1")
    async with ResilientPool(postgres.dsn) as db, ResilientConnection(postgres.dsn) as other:
        async with other.transaction():
            await other.execute("LOCK results IN EXCLUSIVE MODE")
            await durable.consume(db, "c", insert_results, name="n")
            await wait_until(lambda: postgres.log.count("SELECT resilient.find_blocking") > 3)
        assert await wait_until(lambda: get_results(postgres)) == ["1"]


async def test_three_processes_under_faults_store_each_message_once_in_order(postgres):
    """Each fault is injected while the active process works on a backlog."""
    postgres.sql("ALTER TABLE results ADD pid int")
    processes = {}  # By proxy.

    async def start_process(proxy):
        processes[proxy] = await asyncio.create_subprocess_exec(
            sys.executable, "-c", CONSUMER_PROGRAM, proxy.dsn, stdin=asyncio.subprocess.PIPE
        )

    async def kill_process(proxy):
        processes[proxy].kill()
        await processes[proxy].wait()

    async def kill_and_replace(proxy):
        await kill_process(proxy)
        await start_process(proxy)

    async def black_hole_until_takeover(proxy):
        proxy.black_hole(new=True)
        await publish_and_wait(100)
        proxy.heal()

    async def restart_server(proxy):
        await asyncio.to_thread(postgres.restart)

    async def crash_server(proxy):
        postgres.crash()
        await asyncio.to_thread(postgres.start)

    def create_commit_fault(when):
        async def lose_commit(proxy):
            cut = proxy.cut_at("Query", containing="COMMIT", when=when)
            cuts.append(cut)
            await publish_and_wait(100)

        return lose_commit

    async def publish_messages(count):
        nonlocal published_count
        await db.execute(
            "SELECT resilient.publish('c', n::text) FROM generate_series($1::int, $2) n",
            published_count + 1,
            published_count + count,
        )
        published_count += count

    async def wait_for_row_count(row_count):
        query = "SELECT count(*) >= $1 FROM results"
        await wait_until(lambda: db.fetchval(query, row_count), timeout=60)

    async def publish_and_wait(count):
        await publish_messages(count)
        await wait_for_row_count(published_count)

    faults = [
        create_commit_fault("answered"),
        kill_and_replace,
        black_hole_until_takeover,
        create_commit_fault("before"),
        restart_server,
        crash_server,
    ]
    published_count, cuts = 0, []
    backlog_size = min(MESSAGE_COUNT // len(faults), 1000)
    async with AsyncExitStack() as stack:
        db = await stack.enter_async_context(ResilientConnection(postgres.dsn))
        for _ in range(3):
            proxy = stack.enter_context(FaultProxy(postgres.dsn))
            await start_process(proxy)
            stack.push_async_callback(kill_process, proxy)
        await wait_until(lambda: all(proxy.open_connections >= 2 for proxy in processes))
        for inject_fault in itertools.cycle(faults):
            await publish_messages(backlog_size)
            await wait_for_row_count(published_count - backlog_size + 1)
            pid = await db.fetchval("SELECT pid FROM results ORDER BY ordinal DESC LIMIT 1")
            proxy = next((key for key, process in processes.items() if process.pid == pid), proxy)
            await inject_fault(proxy)
            if published_count >= MESSAGE_COUNT and inject_fault is faults[-1]:
                break
        await publish_and_wait(1)
        await wait_until(lambda: db.fetchval("SELECT message_count = 0 FROM resilient.get_lag()"))

    assert get_results(postgres) == create_series(published_count)
    assert any(cut.is_set() for cut in cuts)
    assert count_rows(postgres, "(SELECT DISTINCT pid FROM results) pids") > 1
