"""A primary with two standbys, and the queries that the replica tests share."""

import asyncio
from dataclasses import dataclass

from support import wait_until

from asyncpg_resilient.testing import Postgres

SCHEMA = "CREATE TABLE items (id int PRIMARY KEY)"
INSERT_QUERY = "INSERT INTO items VALUES ($1)"
PORT_QUERY = "SELECT current_setting('port')::int"
LOOKUP_QUERY = f"{PORT_QUERY}, EXISTS (SELECT FROM items WHERE id = $1)"


@dataclass
class Cluster:
    primary: Postgres
    standbys: list[Postgres]

    @property
    def dsn(self):
        return build_dsn(self.primary, *self.standbys)

    @property
    def standby_ports(self):
        return {standby.port for standby in self.standbys}


def start_cluster(primary, standby_count=2):
    primary.sql(SCHEMA)
    return Cluster(primary, [primary.standby() for _ in range(standby_count)])


def build_dsn(*servers, user="postgres"):
    """Return a DSN that lists `servers`: each a `Postgres`, a `FaultProxy` or a `PgBouncer`."""
    addresses = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://{user}@{addresses}/postgres"


def pause_replay(*standbys):
    for standby in standbys:
        standby.sql("SELECT pg_wal_replay_pause()")
        while standby.sql("SELECT pg_get_wal_replay_pause_state()") != "paused":
            pass


def resume_replay(*standbys):
    for standby in standbys:
        standby.sql("SELECT pg_wal_replay_resume()")


def follow_primary(standby, primary):
    standby.configure(
        primary_conninfo=f"host={primary.socket_dir} port={primary.port} user=postgres"
    )


def get_host_stats(replicas, server):
    (stats,) = (h for h in replicas.stats().hosts if h.address.endswith(f":{server.port}"))
    return stats


async def wait_for_read_on(replicas, *servers, **options):
    """Read until each of `servers` has served a read."""
    ports = {server.port for server in servers}

    async def has_read_on_all():
        ports.discard(await replicas.fetchval(PORT_QUERY, **options))
        return not ports

    await wait_until(has_read_on_all)


async def run_blocking(function, *args):
    """Run a method of a server without blocking the health checks of the clients."""
    return await asyncio.to_thread(function, *args)
