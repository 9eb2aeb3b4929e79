"""Under kills, crashes and promotions, `commit_log=True` applies each transaction exactly once.

STRESS_ROUNDS sets the size. Each round has every fault once, and at least 200 transactions.
"""

import asyncio
import contextlib
import itertools
import os

import pytest
from commit_faults import disable_wal_functions
from support import get_sorted_values, wait_until

from asyncpg_resilient import Backoff, ConnectionLostError, ResilientPool
from asyncpg_resilient.testing import FaultProxy

ROUND_COUNT = int(os.environ.get("STRESS_ROUNDS", "1"))
WORKER_COUNT = 8
TRANSACTIONS_PER_FAULT = 30
INSERT = "INSERT INTO payments VALUES ($1)"


class Workload:
    """Inserts consecutive numbers, half by `run_transaction` and half by `transaction()`."""

    def __init__(self, pool):
        self.committed_numbers = []
        self.is_running = True
        self._pool = pool
        self._numbers = itertools.count()

    async def run_worker(self):
        while self.is_running:
            number = next(self._numbers)
            while not await self._try_insert(number):
                pass
            self.committed_numbers.append(number)

    async def wait_for_progress(self):
        expected_count = len(self.committed_numbers) + TRANSACTIONS_PER_FAULT
        await wait_until(lambda: len(self.committed_numbers) >= expected_count, timeout=60)

    async def _try_insert(self, number):
        """Return False if the client reports "not applied". An unknown outcome fails the test."""
        try:
            if number % 2:
                await self._pool.run_transaction(lambda conn: conn.execute(INSERT, number))
            else:
                async with self._pool.transaction() as conn:
                    await conn.execute(INSERT, number)
        except ConnectionLostError:
            return False
        return True


class Cluster:
    """A primary behind `proxy`. Replication is synchronous, so a failover loses no commit."""

    def __init__(self, primary, proxy):
        self.primary = primary
        self._proxy = proxy
        self._standby = None

    def add_standby(self):
        self._standby = self.primary.standby()
        self.primary.configure(synchronous_standby_names="*")
        self.primary.sql("SELECT pg_logical_emit_message(true, 'wait for the standby', '')")

    def terminate_backends(self):
        self.primary.terminate_backends()

    def crash_and_start(self):
        self.primary.crash()
        self.primary.start()

    def fail_over(self):
        self.primary.crash()
        self._standby.promote()
        self.primary = self._standby
        self._proxy.retarget(self.primary.dsn)


@pytest.mark.timeout(120 * ROUND_COUNT)
@pytest.mark.parametrize("deployment", ["direct", "pgbouncer", "no WAL functions"])
async def test_transactions_under_faults_are_applied_once(
    postgres, proxy, start_pgbouncer, deployment
):
    postgres.sql("CREATE TABLE payments (number int)")
    if deployment == "no WAL functions":
        disable_wal_functions(postgres)
    cluster = Cluster(postgres, proxy)
    options = {"max_size": WORKER_COUNT, "wait_timeout": 60, "backoff": Backoff(0.02, 2, 0.2)}
    async with contextlib.AsyncExitStack() as stack:
        client_proxy = proxy
        if deployment == "pgbouncer":
            pgbouncer = start_pgbouncer(proxy, "transaction")
            client_proxy = stack.enter_context(FaultProxy(pgbouncer.dsn))
        pool = ResilientPool(client_proxy.dsn, commit_log=True, **options)
        workload = Workload(await stack.enter_async_context(pool))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(WORKER_COUNT):
                tasks.create_task(workload.run_worker())
            for round_index in range(ROUND_COUNT):
                await asyncio.to_thread(cluster.add_standby)
                for when in ("before", "after", "answered"):
                    cut = client_proxy.cut_at("Query", containing="COMMIT", when=when, times=3)
                    await wait_until(lambda cut=cut: cut.count == 3)
                    await workload.wait_for_progress()
                faults = (cluster.terminate_backends, cluster.crash_and_start, cluster.fail_over)
                for fault_index, inject_fault in enumerate(faults):
                    # Besides the COMMITs that the fault itself interrupts, one is lost before it.
                    when = ("answered", "before")[(round_index + fault_index) % 2]
                    cut = client_proxy.cut_at("Query", containing="COMMIT", when=when)
                    await wait_until(cut.is_set)
                    await asyncio.to_thread(inject_fault)
                    await workload.wait_for_progress()
                await workload.wait_for_progress()
            workload.is_running = False
    assert get_sorted_values(cluster.primary, "payments") == sorted(workload.committed_numbers)
    print(f"{deployment}: {len(workload.committed_numbers)} transactions")
