"""The lease of a named reader: renewal and takeover."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest
from durable_support import (
    describe_items,
    expire_messages,
    get_stored_position,
    publish_payloads,
    publish_series,
)
from support import (
    FAST_HEALTH_CHECK,
    count_backends,
    count_sleeping_backends,
    create_single_session_client,
    wait_until,
)

from asyncpg_resilient import (
    ResilientConnection,
    ResilientPool,
    durable,
)
from asyncpg_resilient.durable import _executor, _lease
from asyncpg_resilient.testing import FaultProxy

pytestmark = pytest.mark.usefixtures("installed_schema")

REPLICA_PROGRAM = """
import asyncio, sys
from asyncpg_resilient import ResilientConnection, durable

durable._lease.LEASE_DURATION, durable._lease.RENEWAL_INTERVAL = 0.5, 0.1

async def main():
    async with ResilientConnection(sys.argv[1]) as db:
        await durable.listen(db, "c", lambda m: print(m.payload, flush=True), name="n")
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.mark.parametrize("what", ["subscription", "client"])
async def test_close_transfers_lease_immediately_without_repeats(
    client_class, postgres, long_lease, what
):
    first, second, finish = [], [], asyncio.Event()

    async def handle_slowly(message):
        first.append(message)
        await finish.wait()
        await first_db.fetchval("SELECT 1")

    async with client_class(postgres.dsn) as first_db, client_class(postgres.dsn) as second_db:
        active = await durable.listen(first_db, "c", handle_slowly, name="n")
        standby = await durable.listen(second_db, "c", second.append, name="n")
        assert (active.is_active, standby.is_active) == (True, False)
        publish_payloads(postgres, "1", "2")
        await wait_until(lambda: first)
        closing = asyncio.create_task((active if what == "subscription" else first_db).close())
        await wait_until(lambda: not active.is_active)
        assert not closing.done()
        finish.set()
        await closing
        await wait_until(lambda: second)
    assert (describe_items(first), describe_items(second)) == (["1"], ["2"])


async def test_former_lease_holder_cannot_store_position(postgres, proxy, short_lease, caplog):
    first, second, finish = [], [], asyncio.Event()

    async def handle_slowly(message):
        first.append(message)
        await finish.wait()

    async with (
        ResilientConnection(proxy.dsn) as first_db,
        ResilientConnection(postgres.dsn) as second_db,
    ):
        await publish_series(first_db, 3)
        await durable.listen(first_db, "c", handle_slowly, name="n")
        await wait_until(lambda: first)
        proxy.refuse()
        await wait_until(lambda: not first_db.is_connected)
        _lease.LEASE_DURATION = _lease.RENEWAL_INTERVAL = 50
        await durable.listen(second_db, "c", second.append, name="n")
        await wait_until(
            lambda: len(second) == 3 and get_stored_position(postgres) == second[-1].id
        )
        finish.set()
        proxy.heal()
        await wait_until(lambda: "has lost its lease" in caplog.text)
        assert get_stored_position(postgres) == second[-1].id
    assert describe_items(first) == ["1"]


async def test_forgotten_reader_gets_pruned_gap_after_reconnect(postgres, proxy, short_lease):
    received = []
    async with (
        ResilientConnection(proxy.dsn) as disconnected_db,
        ResilientConnection(postgres.dsn) as db,
    ):
        subscription = await durable.listen(
            disconnected_db, "c", received.append, name="n", on_gap=received.append
        )
        proxy.refuse()
        await wait_until(lambda: not subscription.is_active)
        await durable.forget(db, "c", "n")
        publish_payloads(postgres, "old", "recent")
        await expire_messages(db, "old")
        await db.execute("CALL resilient.prune()")
        proxy.heal()
        await wait_until(lambda: len(received) >= 2)
    assert describe_items(received) == ["[pruned]", "recent"]


async def test_takeovers_after_kill_black_hole_and_close_deliver_every_message(
    postgres, short_lease
):
    handled = {name: [] for name in ("killed", "disconnected", "closed", "last")}
    published = 0

    async def publish_continuously():
        nonlocal published
        while True:
            await durable.publish(db, "c", str(published))
            published += 1
            await asyncio.sleep(0.002)

    async def collect_output():
        async for line in process.stdout:
            handled["killed"].append(int(line))

    async def start_replica(name, dsn):
        client = await stack.enter_async_context(ResilientPool(dsn, **FAST_HEALTH_CHECK))
        return await durable.listen(
            client, "c", lambda message: handled[name].append(int(message.payload)), name="n"
        )

    async with AsyncExitStack() as stack:
        proxy = stack.enter_context(FaultProxy(postgres.dsn))
        db = await stack.enter_async_context(ResilientConnection(postgres.dsn))
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", REPLICA_PROGRAM, postgres.dsn, **pipes
        )
        stack.push_async_callback(process.communicate)
        collecting, publishing = map(
            asyncio.create_task, (collect_output(), publish_continuously())
        )
        stack.callback(publishing.cancel)
        stack.callback(collecting.cancel)

        await wait_until(lambda: len(handled["killed"]) > 50 and get_stored_position(postgres))
        await start_replica("disconnected", proxy.dsn)
        process.kill()
        await collecting
        await wait_until(lambda: len(handled["disconnected"]) > 50)
        closed = await start_replica("closed", postgres.dsn)
        proxy.black_hole(new=True)
        await wait_until(lambda: len(handled["closed"]) > 50)
        await start_replica("last", postgres.dsn)
        await closed.close()
        await wait_until(lambda target_count=published + 5: target_count in handled["last"])
        proxy.refuse()
        proxy.heal()

    assert set(range(handled["last"][-1])) <= set().union(*handled.values())
    assert all(seen == sorted(set(seen)) for seen in handled.values())
    assert handled["disconnected"][0] > 0  # It resumed from the stored position.


async def wait_for_renewals(postgres, renewal_count):
    expiry_times = set()

    def record_expiry_time():
        expiry_times.add(postgres.sql("SELECT held_until FROM resilient.readers"))
        return len(expiry_times) > renewal_count

    await wait_until(record_expiry_time)


@pytest.mark.parametrize(
    ("activity", "limits"),
    [("statement", {}), ("transaction", {}), ("transaction", {"max_waiting": 0})],
)
async def test_lease_is_renewed_while_every_session_is_busy(
    client_class, postgres, monkeypatch, activity, limits
):
    monkeypatch.setattr(_lease, "RENEWAL_INTERVAL", 0.1)
    monkeypatch.setattr(_executor, "AUXILIARY_CLIENT_LIFETIME", 0.3)
    events = []
    async with create_single_session_client(
        client_class, postgres.dsn, on_event=events.append, **limits
    ) as db:
        subscription = await durable.listen(db, "c", print, name="n")
        if activity == "transaction":
            async with db.transaction():
                await wait_for_renewals(postgres, 4)
        else:
            sleep_task = asyncio.create_task(db.execute("SELECT pg_sleep(60)"))
            await wait_until(lambda: count_sleeping_backends(postgres))
            await wait_for_renewals(postgres, 4)
            assert not sleep_task.done()
            sleep_task.cancel()
        await wait_until(lambda: count_backends(postgres) == 2)  # The auxiliary session closes.
        assert subscription.is_active
        assert [event.kind for event in events] == ["connected", "connected"]


async def test_lease_without_slot_for_auxiliary_session_waits_for_client(postgres, caplog):
    postgres.sql("CREATE ROLE limited LOGIN CONNECTION LIMIT 2 IN ROLE postgres")
    received = []
    async with ResilientConnection(postgres.dsn, user="limited") as db:
        await durable.listen(db, "c", received.append, name="n")
        async with db.transaction():
            publish_payloads(postgres, "1")
            await wait_until(lambda: "too many connections" in postgres.log)
        await wait_until(lambda: received and get_stored_position(postgres) == received[0].id)
    assert "ERROR" not in caplog.text


async def test_handler_that_outlasts_its_lease_does_not_repeat_message(
    postgres, proxy, short_lease
):
    """The successor is stuck on the same message, so the first process's progress must count."""
    first, second, may_return = [], [], asyncio.Event()

    async def handle_slowly(message):
        first.append(message)
        await may_return.wait()

    def raise_error(message):
        second.append(message)
        raise OSError

    publish_payloads(postgres, "1", "2")
    async with ResilientConnection(proxy.dsn) as db, ResilientConnection(postgres.dsn) as other:
        await durable.listen(db, "c", handle_slowly, name="n")
        await wait_until(lambda: first)
        proxy.refuse()
        successor = await durable.listen(other, "c", raise_error, name="n")
        await wait_until(lambda: second)
        may_return.set()
        await successor.close()
        proxy.heal()
        await wait_until(lambda: len(first) > 1)
    assert describe_items(first) == ["1", "2"]


async def test_backend_of_lost_auxiliary_session_is_terminated_by_parent(postgres, proxy):
    async with ResilientConnection(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        await durable.listen(db, "c", lambda message: None)
        await wait_until(lambda: db.stats().idle)
        async with db.transaction():
            # The auxiliary client cannot connect again, so it cannot terminate its own backend.
            cut = proxy.cut_at("Execute", containing="resilient.", by="silence", then="refuse")
            publish_payloads(postgres, "1")
            await wait_until(cut.is_set)
            assert count_backends(postgres) == 3
        await wait_until(lambda: count_backends(postgres) == 2)
