"""Fixtures for the tests of `asyncpg_resilient.testing`."""

import asyncio

import asyncpg
import pytest

from asyncpg_resilient.testing import Postgres


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql("DROP TABLE IF EXISTS t; CREATE TABLE t (i int)")
    return server


@pytest.fixture
def private_server():
    with Postgres() as server:
        yield server


@pytest.fixture
async def connect():
    """Return a function that opens a plain asyncpg connection to a server or a proxy."""
    connections = []

    async def open_connection(target, **options):
        connections.append(await asyncpg.connect(target.dsn, **options))
        return connections[-1]

    yield open_connection
    for conn in connections:
        conn.terminate()
    await asyncio.sleep(0)
