"""The cost of a read through a `ReplicaPool`, its spread, and its return to a restarted standby."""

import asyncio
import collections
import itertools
import re
import time
from contextlib import asynccontextmanager
from functools import partial

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool

from ..harness.case import Case, Comparison
from ..harness.environment import Environment
from ..harness.timing import require, sample_throughput

SCHEMA = """
    CREATE TABLE items (id int PRIMARY KEY, version int NOT NULL);
    INSERT INTO items SELECT generate_series(1, 1000), 0"""
READ_QUERY = "SELECT version FROM items WHERE id = $1"
PORT_QUERY = "SELECT current_setting('port')::int"
CHECK_INTERVAL = 1.0  # the default: a fifth of max_lag


class ReplicatedEnvironment(Environment):
    """A primary with two standbys."""

    def __init__(self, exit_stack, case):
        super().__init__(exit_stack, case)
        self.standbys = [self.postgres.standby() for _ in range(2)]

    def get_standby_dsn(self, standby_count):
        """Return a DSN that lists the first `standby_count` standbys."""
        hosts = ",".join(f"{s.host}:{s.port}" for s in self.standbys[:standby_count])
        return f"postgresql://postgres@{hosts}/postgres"

    def restart_standby(self, downtime_seconds):
        """Return the port of the first standby, and the Unix time at which it was ready again."""
        standby = self.standbys[0]
        standby.crash()
        time.sleep(downtime_seconds)
        standby.start()
        ready_times = re.findall(r"([\d.]+) LOG: +database system is ready", standby.log)
        return standby.port, float(ready_times[-1])


@asynccontextmanager
async def open_replica_pool(context, standby_count):
    dsn = await context.call_environment("get_standby_dsn", standby_count)
    async with ResilientPool(context.dsn) as primary, ReplicaPool(primary, dsn) as replicas:
        while not all(host.is_available for host in replicas.stats().hosts):
            await asyncio.sleep(0.01)
        yield primary, replicas


async def sample_replica_reads(task_count, context):
    async with open_replica_pool(context, 1) as (_, replicas):
        async for sample in sample_throughput(lambda: replicas.fetchval(READ_QUERY, 1), task_count):
            require(replicas.stats().primary_call_count == 0, "no read on the primary")
            yield sample


async def sample_direct_reads(task_count, context):
    async with ResilientPool(await context.call_environment("get_standby_dsn", 1)) as pool:
        async for sample in sample_throughput(lambda: pool.fetchval(READ_QUERY, 1), task_count):
            yield sample


async def sample_spread(context):
    async def read_port():
        ports[await replicas.fetchval(PORT_QUERY)] += 1

    ports = collections.Counter()
    async with open_replica_pool(context, 2) as (_, replicas):
        async for sample in sample_throughput(read_port, task_count=8, seconds=0.3):
            yield {**sample, "busiest_standby_percent": 100 * max(ports.values()) / ports.total()}
            ports.clear()


async def sample_write_then_read(context):
    async def write_and_read():
        version = next(versions)
        await primary.execute("UPDATE items SET version = $1 WHERE id = 1", version)
        require(await replicas.fetchval(READ_QUERY, 1) == version, "no stale read")

    versions = itertools.count(1)
    async with open_replica_pool(context, 2) as (primary, replicas):
        async for sample in sample_throughput(write_and_read):
            stats = replicas.stats()
            call_count = stats.primary_call_count + sum(host.call_count for host in stats.hosts)
            yield {**sample, "on_primary_percent": 100 * stats.primary_call_count / call_count}


async def sample_return_to_standby(context):
    async with open_replica_pool(context, 2) as (_, replicas):
        yield None
        while True:
            restart = asyncio.create_task(context.call_environment("restart_standby", 1))
            while not restart.done() or await replicas.fetchval(PORT_QUERY) != restart.result()[0]:
                await asyncio.sleep(0.005)
            delay = time.time() - restart.result()[1]
            yield {"value": delay, "return_seconds": delay}


create_case = partial(
    Case, table="Read replicas", schema=SCHEMA, environment_class=ReplicatedEnvironment
)
REPLICA_POOL, DIRECT_POOL = "ResilientPool with ReplicaPool", "ResilientPool on the standby"
CASES = [
    *(
        create_case(
            name=f"reads with no recent write, {label}",
            unit="/s",
            subjects={
                REPLICA_POOL: partial(sample_replica_reads, task_count),
                DIRECT_POOL: partial(sample_direct_reads, task_count),
            },
            comparisons=[Comparison(REPLICA_POOL, DIRECT_POOL, target=1 / 1.1)],
            summary_label="Replica read, against a direct pool" if task_count == 1 else None,
        )
        for task_count, label in ((1, "1 task"), (32, "32 tasks"))
    ),
    create_case(
        name="reads over two standbys, 8 tasks",
        unit="/s",
        subjects={REPLICA_POOL: sample_spread},
        limits={"busiest_standby_percent": 60},
        round_count=5,
    ),
    create_case(
        name="a write, then a read",
        unit="/s",
        subjects={REPLICA_POOL: sample_write_then_read},
        limits={"on_primary_percent": 5},
    ),
    create_case(
        name="from a standby's restart to its first read",
        unit="s",
        subjects={REPLICA_POOL: sample_return_to_standby},
        limits={"return_seconds": 2 * CHECK_INTERVAL},
        round_count=3,
    ),
]
