"""A cluster for each module. A test that stops or promotes a server starts its own."""

import pytest
from replica_support import resume_replay, start_cluster, wait_for_read_on

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool
from asyncpg_resilient.testing import Postgres


@pytest.fixture(scope="module")
def shared_cluster():
    with Postgres() as primary:
        yield start_cluster(primary)


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    resume_replay(*shared_cluster.standbys)
    shared_cluster.primary.sql("TRUNCATE items")


@pytest.fixture
async def primary(cluster):
    async with ResilientPool(cluster.dsn) as client:
        yield client


@pytest.fixture
async def replicas(cluster, primary):
    async with ReplicaPool(primary) as pool:
        await wait_for_read_on(pool, *cluster.standbys)
        yield pool
