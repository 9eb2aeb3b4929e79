"""Engines on a shared server, behind a fault proxy."""

import pytest
from orm_support import build_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine


@pytest.fixture
def postgres(server):
    server.sql(
        "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"
        "CREATE TABLE orders (id serial PRIMARY KEY, item text NOT NULL)"
    )
    return server


@pytest.fixture
async def create_engine(proxy):
    """A function that creates an engine, which is disposed after the test."""
    engines = []

    def create_engine(url=None, connect_args=None, **options):
        url = url or build_url(proxy.dsn)
        engines.append(create_async_engine(url, connect_args=connect_args or {}, **options))
        return engines[-1]

    yield create_engine
    for engine in engines:
        await engine.dispose()


@pytest.fixture
def engine(create_engine):
    return create_engine()


@pytest.fixture
def sessions(engine):
    return async_sessionmaker(engine)
