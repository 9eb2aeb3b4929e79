"""Fixtures of the durable channel tests.

Tests without faults share a module's `server`, through `admin`, `client` and `connection`.
"""

import asyncpg
import pytest
from durable_support import RESULTS_TABLE_SQL

from asyncpg_resilient import ResilientConnection, durable
from asyncpg_resilient.durable import _lease
from asyncpg_resilient.testing import Postgres


@pytest.fixture(scope="module")
def server():
    settings = {"shared_preload_libraries": "pg_stat_statements", "autovacuum": False}
    with Postgres(settings=settings) as postgres:
        postgres.sql("CREATE EXTENSION pg_stat_statements")
        yield postgres


@pytest.fixture
async def admin(server):
    """A plain connection to `server`, with a new schema and an empty table `results`."""
    conn = await asyncpg.connect(server.dsn)
    await conn.execute("DROP SCHEMA IF EXISTS resilient CASCADE; DROP TABLE IF EXISTS results")
    await conn.execute(RESULTS_TABLE_SQL)
    await durable.install(conn)
    yield conn
    await conn.close()


@pytest.fixture
async def client(client_class, server, admin):
    async with client_class(server.dsn) as db:
        yield db


@pytest.fixture
async def connection(server, admin):
    """For behavior that does not depend on the client class."""
    async with ResilientConnection(server.dsn) as db:
        yield db


@pytest.fixture
def installed_schema(postgres):
    postgres.sql(f"{durable.SCHEMA} {RESULTS_TABLE_SQL}")


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(_lease, "LEASE_DURATION", 0.5)
    monkeypatch.setattr(_lease, "RENEWAL_INTERVAL", 0.1)


@pytest.fixture
def long_lease(monkeypatch):
    """With this lease, anything that waits for an expiry or a renewal fails the test."""
    monkeypatch.setattr(_lease, "LEASE_DURATION", 50)
    monkeypatch.setattr(_lease, "RENEWAL_INTERVAL", 25)
