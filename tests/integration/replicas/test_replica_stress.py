"""Write-then-read pairs. `REPLICA_PAIR_COUNT=10000` runs each test at full size."""

import asyncio
import collections
import contextlib
import itertools
import os
import sys
from pathlib import Path

from replica_support import (
    LOOKUP_QUERY,
    follow_primary,
    pause_replay,
    resume_replay,
    run_blocking,
    start_cluster,
    wait_for_read_on,
)
from support import wait_until

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool

PAIR_COUNT = int(os.environ.get("REPLICA_PAIR_COUNT", "600"))
# A write that the switchover interrupts can be repeated.
UPSERT_QUERY = "INSERT INTO items VALUES ($1) ON CONFLICT DO NOTHING"


class Workload:
    """One task for each kind of pair. `ports` counts the reads of each server."""

    def __init__(self, primary, replicas, reader_process):
        self.ports = collections.Counter()
        self._primary, self._replicas, self._reader_process = primary, replicas, reader_process
        self._item_ids = itertools.count()
        self._is_stopped = False
        self.block_lock = asyncio.Lock()  # nothing on an acquired connection is retried

    @contextlib.asynccontextmanager
    async def run(self):
        pairs = (self._run_statement, self._run_in_open_block, self._run_in_other_process)
        async with asyncio.TaskGroup() as tasks:
            for run_pair in pairs:
                tasks.create_task(self._repeat_pair(run_pair))
            yield self
            self._is_stopped = True

    async def wait_for_pairs(self, pair_count):
        expected_count = self.ports.total() + pair_count
        await wait_until(lambda: self.ports.total() >= expected_count, timeout=170)

    async def _repeat_pair(self, run_pair):
        while not self._is_stopped:
            port, is_visible = await run_pair(item_id := next(self._item_ids))
            assert is_visible, f"stale read of item {item_id} at port {port}"
            self.ports[port] += 1

    async def _run_statement(self, item_id):
        await self._primary.execute(UPSERT_QUERY, item_id, idempotent=True)
        return await self._replicas.fetchrow(LOOKUP_QUERY, item_id)

    async def _run_in_open_block(self, item_id):
        async with self.block_lock, self._primary.acquire() as conn:
            await conn.execute(UPSERT_QUERY, item_id)
            return await self._replicas.fetchrow(LOOKUP_QUERY, item_id)

    async def _run_in_other_process(self, item_id):
        await self._primary.execute(UPSERT_QUERY, item_id, idempotent=True)
        token = await self._replicas.get_consistency_token()
        self._reader_process.stdin.write(f"{item_id} {token}\n".encode())
        port, is_visible = (await self._reader_process.stdout.readline()).split()
        return int(port), is_visible == b"True"


@contextlib.asynccontextmanager
async def run_workload(cluster):
    command = sys.executable, Path(__file__).with_name("token_reader.py"), cluster.dsn, LOOKUP_QUERY
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        assert await process.stdout.readline() == b"ready\n"
        async with (
            ResilientPool(cluster.dsn, health_check_interval=0.5) as primary,
            ReplicaPool(primary) as replicas,
        ):
            await wait_for_read_on(replicas, *cluster.standbys)
            async with Workload(primary, replicas, process).run() as workload:
                yield workload
    finally:
        process.kill()
        await process.communicate()


async def test_pairs_with_healthy_standbys_run_on_standbys(postgres):
    async with run_workload(start_cluster(postgres)) as workload:
        await workload.wait_for_pairs(PAIR_COUNT)
    print(f"primary {postgres.port}: {workload.ports}")
    assert workload.ports[postgres.port] <= 0.05 * workload.ports.total()


async def test_pairs_under_paused_replay_crashes_and_switchover_are_never_stale(postgres):
    first, second = (cluster := start_cluster(postgres)).standbys

    def switch_over():
        postgres.stop()  # it sends all WAL to the standbys first
        first.promote()
        follow_primary(second, first)

    async def wait_for_reads_at(server):
        read_count = workload.ports[server.port]
        await wait_until(lambda: workload.ports[server.port] > read_count)

    # Each fault, and a server that must then serve a read.
    steps = [
        (lambda: pause_replay(first), second),
        (lambda: pause_replay(second), postgres),
        (lambda: resume_replay(first, second), first),
        (first.crash, second),
        (second.crash, postgres),
        (first.start, first),
        (second.start, second),
        (switch_over, second),
        (lambda: pause_replay(second), first),
        (lambda: resume_replay(second), second),
    ]
    async with run_workload(cluster) as workload:
        for inject_fault, server in steps:
            is_switchover = inject_fault is switch_over
            async with workload.block_lock if is_switchover else contextlib.nullcontext():
                await run_blocking(inject_fault)
                await wait_for_reads_at(server)
            await workload.wait_for_pairs(PAIR_COUNT // len(steps))
    print(f"primary {postgres.port}: {workload.ports}")
    assert workload.ports.total() >= PAIR_COUNT
