"""Publishing and reading through restarts, crashes and network faults."""

import asyncio
import itertools
import random
from contextlib import suppress

import asyncpg
import pytest
from durable_support import (
    describe_items,
    publish_payloads,
    read_items,
)
from support import (
    count_backends,
    wait_until,
)

from asyncpg_resilient import (
    Backoff,
    DatabaseUnavailableError,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
    durable,
)

pytestmark = pytest.mark.usefixtures("installed_schema")


@pytest.mark.parametrize(
    "settings",
    [{}, {"default_transaction_isolation": "serializable", "synchronous_commit": "off"}],
    ids=["defaults", "serializable-async"],
)
async def test_publish_concurrently_under_faults_delivers_each_commit_in_order(postgres, settings):
    postgres.configure(**settings)
    postgres.sql("CREATE TABLE committed (payload text)")
    acknowledged = []  # payloads, in the order in which their commits were reported
    prior_commit_counts = {}  # payload: the length of `acknowledged` when it was published
    stop = False

    async def run_publisher(number):
        rng, counter = random.Random(number), itertools.count()
        async with ResilientConnection(postgres.dsn) as db:
            while not stop:
                own_payloads = [f"{number}:{next(counter)}" for _ in range(rng.randint(1, 3))]
                with suppress(asyncpg.PostgresConnectionError, OutcomeUnknownError, KeyError):
                    async with db.transaction():
                        for payload in own_payloads:
                            prior_commit_counts[payload] = len(acknowledged)
                            await durable.publish(db, "c", payload)
                            await db.execute("INSERT INTO committed VALUES ($1)", payload)
                            await asyncio.sleep(rng.choice([0, 0, 0.001, 0.02]))
                        if rng.random() < 0.2:
                            raise KeyError
                    acknowledged.extend(own_payloads)

    def crash_and_start():
        postgres.crash()
        postgres.start()

    first, second = [], []
    async with (
        ResilientConnection(postgres.dsn) as first_db,
        ResilientPool(postgres.dsn) as second_db,
    ):
        await durable.listen(first_db, "c", first.append, on_gap=first.append)
        await durable.listen(second_db, "c", second.append, on_gap=second.append)
        async with asyncio.TaskGroup() as group:
            for number in range(8):
                group.create_task(run_publisher(number))
            for fault in [
                postgres.terminate_backends,
                crash_and_start,
                postgres.restart,
                crash_and_start,
                lambda: None,
            ]:
                target_count = len(first) + 100
                await wait_until(lambda target_count=target_count: len(first) > target_count)
                await asyncio.to_thread(fault)
            stop = True
        await durable.publish(first_db, "c", "end")
        await wait_until(lambda: describe_items(first[-1:] + second[-1:]) == ["end", "end"])

    assert first == second
    assert sorted(describe_items(first[:-1])) == sorted(postgres.sql("TABLE committed").split())
    assert all(a.id < b.id for a, b in itertools.pairwise(first))
    index_of = {payload: index for index, payload in enumerate(describe_items(first[:-1]))}
    for number in range(8):
        counts = [int(p[2:]) for p in index_of if p.startswith(f"{number}:")]
        assert counts == sorted(counts)
    latest = [-1, *itertools.accumulate((index_of.get(p, -1) for p in acknowledged), max)]
    assert all(index > latest[prior_commit_counts[payload]] for payload, index in index_of.items())


async def test_crash_with_asynchronous_commit_keeps_delivered_id(postgres):
    postgres.configure(synchronous_commit="off", wal_writer_delay="10s")
    async with ResilientConnection(postgres.dsn) as db, durable.subscribe(db, "c") as stream:
        await db.execute("SET LOCAL synchronous_commit = on; SELECT resilient.publish('c', '1')")
        assert await read_items(stream, 1) == ["1"]
        postgres.crash()
        postgres.start()
        publish_payloads(postgres, "2")
        assert await read_items(stream, 1) == ["2"]


async def test_listen_through_outage_longer_than_timeouts_loses_no_message(
    client_class, postgres, proxy, caplog
):
    received = []
    async with client_class(proxy.dsn, wait_timeout=0) as db:
        subscription = await durable.listen(db, "c", received.append, on_gap=received.append)
        await wait_until(lambda: subscription.is_current)
        cut = proxy.cut_at("DataRow", containing="first", then="refuse")
        publish_payloads(postgres, "first")
        await wait_until(cut.is_set)
        proxy.refuse()
        await wait_until(lambda before=proxy.accepted: proxy.accepted > before + 5)
        publish_payloads(postgres, "2")
        assert not subscription.is_current
        proxy.heal()
        await wait_until(lambda: len(received) == 2 and subscription.is_current)
        proxy.refuse()  # This time only the notification is lost.
        publish_payloads(postgres, "3")
        proxy.heal()
        await wait_until(lambda: len(received) == 3)
    assert describe_items(received) == ["first", "2", "3"]
    assert "ERROR" not in caplog.text


async def test_publish_with_lost_response_is_not_retried(db, postgres, proxy):
    proxy.cut_at("Execute", containing="resilient.publish", when="answered")
    with pytest.raises(OutcomeUnknownError):
        await durable.publish(db, "c", "once")
    assert postgres.sql("SELECT payload FROM resilient.messages") == "once"


async def test_read_stalled_during_response_blocks_no_other_reader(postgres, proxy):
    async with ResilientConnection(proxy.dsn, health_check_interval=None) as stalled_db:
        await durable.listen(stalled_db, "c", len)
        proxy.throttle(1000)
        postgres.sql("SELECT resilient.publish('c', repeat('x', 30000000))")
        await wait_until(lambda: count_backends(postgres, "wait_event = 'ClientWrite'"))
        async with (
            asyncio.timeout(10),
            ResilientConnection(postgres.dsn) as db,
            durable.subscribe(db, "c") as stream,
        ):
            publish_payloads(postgres, "next")
            assert await read_items(stream, 1) == ["next"]
        proxy.refuse()


async def test_anext_after_max_attempts_raises_unavailable_error(postgres, proxy):
    async with (
        ResilientConnection(proxy.dsn, backoff=Backoff(max_attempts=2)) as db,
        durable.subscribe(db, "c") as stream,
    ):
        proxy.refuse()
        with pytest.raises(DatabaseUnavailableError):
            await anext(stream)
