"""Writers, readers and listeners through a real Patroni cluster's change of leader."""

import asyncio
import contextlib
import itertools
import time

import asyncpg
import pytest
from cluster import Patroni
from support import wait_until

from asyncpg_resilient import Gap, OutcomeUnknownError, ResilientConnection, ResilientPool

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def cluster():
    with Patroni(synchronous=True) as patroni:
        yield patroni


async def fetch_column(node, query):
    """Return the first column of the result, fetched with plain asyncpg."""
    conn = await asyncpg.connect(node.dsn)
    try:
        return [row[0] for row in await conn.fetch(query)]
    finally:
        await conn.close()


async def measure_promotion(node):
    """Return the times at which `node` leaves recovery and first commits (with a standby)."""
    while True:
        with contextlib.suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            conn = await asyncpg.connect(node.dsn)
            try:
                while await conn.fetchval("SELECT pg_is_in_recovery()"):
                    await asyncio.sleep(0.01)
                promoted = time.monotonic()
                await conn.execute("INSERT INTO probes DEFAULT VALUES")
                return promoted, time.monotonic()
            finally:
                conn.terminate()
        await asyncio.sleep(0.02)


class Workload:
    """One client's writers, readers and listener. An error in them fails the test.

    Without the commit log, a COMMIT that the leader change interrupts can be unknown. A lookup
    must then give its final outcome.
    """

    def __init__(self, db, ids, has_commit_log):
        self.db, self._ids, self._has_commit_log = db, ids, has_commit_log
        self.acknowledged_ids = []
        self.first_write_times = {}  # By server port.
        self.read_ports = set()
        self.received_items = []  # Ids and gaps.
        self.is_stopped = False

    async def run_writer(self):
        async def insert(conn):
            await conn.execute("INSERT INTO writes VALUES ($1)", n)
            await self.db.notify(self.db.name, str(n))
            return await conn.fetchval("SELECT inet_server_port()")

        while not self.is_stopped:
            n = next(self._ids)
            try:
                port = await self.db.run_transaction(insert)
            except OutcomeUnknownError:
                if self._has_commit_log:
                    raise
                if await self.db.fetchval("SELECT count(*) FROM writes WHERE n = $1", n):
                    self.acknowledged_ids.append(n)
                continue
            self.acknowledged_ids.append(n)
            self.first_write_times.setdefault(port, time.monotonic())
            await asyncio.sleep(0.01)

    async def run_reader(self):
        while not self.is_stopped:
            self.read_ports.add(await self.db.fetchval("SELECT inet_server_port()"))
            await asyncio.sleep(0.01)

    async def start(self, group):
        await self.db.listen(
            self.db.name,
            lambda n: self.received_items.append(int(n.payload)),
            on_gap=self.received_items.append,
        )
        for worker in [self.run_writer] * 3 + [self.run_reader] * 2:
            group.create_task(worker())

    async def wait_until_running_on(self, node):
        await wait_until(
            lambda: node.port in self.first_write_times and node.port in self.read_ports, 90
        )
        await wait_until(lambda: self.db.is_connected)
        item_count = len(self.received_items)
        await wait_until(lambda: len(self.received_items) > item_count + 20)


@pytest.mark.parametrize("change", ["run_switchover", "kill_leader"])
async def test_leader_change_loses_and_duplicates_no_write(cluster, change, capsys):
    await asyncio.to_thread(cluster.wait_until_healthy)
    old = cluster.wait_for_leader()
    await fetch_column(old, "DROP TABLE IF EXISTS writes, probes")
    await fetch_column(old, "CREATE TABLE writes (n int)")  # No key, so that a duplicate is stored.
    await fetch_column(old, "CREATE TABLE probes ()")
    options = {"wait_timeout": 120, "server_settings": {"application_name": "load"}}
    ids = itertools.count()

    async with (
        ResilientConnection(cluster.dsn, name="connection", **options) as connection,
        ResilientPool(cluster.dsn, name="pool", commit_log=True, **options) as pool,
        asyncio.TaskGroup() as group,
    ):
        workloads = [Workload(connection, ids, False), Workload(pool, ids, True)]
        for load in workloads:
            await load.start(group)
            await load.wait_until_running_on(old)
        probes = {n: group.create_task(measure_promotion(n)) for n in cluster.nodes if n is not old}

        await asyncio.to_thread(getattr(cluster, change))
        await asyncio.wait(probes.values(), timeout=90, return_when=asyncio.FIRST_COMPLETED)
        (new,) = [node for node, probe in probes.items() if not probe.cancel()]
        for load in workloads:
            await load.wait_until_running_on(new)

        # The old leader rejoins as a standby, and has only the short topology checks.
        await asyncio.to_thread(old.start)
        await asyncio.to_thread(cluster.wait_until_healthy)
        load_sessions_query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'load'"

        async def has_no_load_session():
            return not await fetch_column(old, load_sessions_query)

        await wait_until(has_no_load_session)
        for load in workloads:
            load.is_stopped = True

    acknowledged = sorted(n for load in workloads for n in load.acknowledged_ids)
    assert await fetch_column(new, "SELECT n FROM writes ORDER BY n") == acknowledged
    for load in workloads:
        assert any(isinstance(item, Gap) for item in load.received_items)
        promoted, committed = (load.first_write_times[new.port] - at for at in probes[new].result())
        with capsys.disabled():
            print(
                f"\n{change}: the {load.db.name} wrote {promoted:+.3f} s after the promotion, and "
                f"{committed:+.3f} s after the new primary first accepted a commit"
            )
