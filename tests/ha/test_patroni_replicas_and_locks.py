"""`ReplicaPool` and `hold_lock` through a real Patroni cluster's change of leader."""

import asyncio
import itertools

import pytest
from cluster import Patroni
from support import wait_until

from asyncpg_resilient import LockLostError, ResilientPool
from asyncpg_resilient.replicas import ReplicaPool

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def cluster():
    with Patroni(synchronous=True) as patroni:
        yield patroni


async def test_replica_read_during_switchover_sees_each_acknowledged_write(cluster):
    last_standby_reads = {}  # By the port of the server that had taken the write.

    async def write_and_read(primary, replicas):
        for n in itertools.count(1):
            write_port = await primary.fetchval(
                "UPDATE counter SET n = $1 RETURNING inet_server_port()", n, idempotent=True
            )
            seen, is_standby = await replicas.fetchrow("SELECT n, pg_is_in_recovery() FROM counter")
            assert seen == n
            if is_standby:
                last_standby_reads[write_port] = n

    async with (
        ResilientPool(cluster.dsn, wait_timeout=120) as primary,
        ReplicaPool(primary) as replicas,
        asyncio.TaskGroup() as group,
    ):
        await primary.execute("CREATE TABLE counter AS SELECT 0 AS n")
        workload = group.create_task(write_and_read(primary, replicas))
        await wait_until(lambda: last_standby_reads, 90)
        new_leader = await asyncio.to_thread(cluster.run_switchover)
        await wait_until(lambda: new_leader.port in last_standby_reads, 90)
        workload.cancel()


async def test_hold_lock_after_leader_is_killed_reports_loss_and_excludes_others(cluster):
    terms, lost_terms, ports = itertools.count(1), [], {}

    async def compete_for_lock(db):
        while True:
            try:
                async with db.hold_lock("job") as lock:
                    term = next(terms)
                    while True:
                        ports[term] = await lock.connection.fetchval(
                            "INSERT INTO writes (term) VALUES ($1) RETURNING inet_server_port()",
                            term,
                        )
                        await asyncio.sleep(0.01)
            except LockLostError:
                lost_terms.append(term)

    async with (
        ResilientPool(cluster.dsn, wait_timeout=120) as first,
        ResilientPool(cluster.dsn, wait_timeout=120) as second,
        asyncio.TaskGroup() as group,
    ):

        async def fetch_terms():
            rows = await first.fetch("SELECT term FROM writes ORDER BY id")
            return [term for (term,) in rows]

        async def has_second_term_written():
            return (await fetch_terms()).count(2) >= 50

        await first.execute("CREATE TABLE writes (id serial, term int)")
        competitors = [group.create_task(compete_for_lock(db)) for db in (first, second)]
        await wait_until(lambda: ports, 90)
        old_leader = await asyncio.to_thread(cluster.kill_leader)
        await wait_until(has_second_term_written, 90)
        assert [term for term, _ in itertools.groupby(await fetch_terms())] == [1, 2]
        assert lost_terms == [1]
        assert ports[1] == old_leader.port != ports[2]
        for competitor in competitors:
            competitor.cancel()
