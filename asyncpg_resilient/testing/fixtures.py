"""pytest fixtures: a server, a fresh database for each test, and a fault proxy.

Load them in the root `conftest.py`: `pytest_plugins = ["asyncpg_resilient.testing.fixtures"]`.
They are synchronous, so they work with any async plugin and any scope of event loop.
"""

from collections.abc import Iterator

import pytest

from ._postgres import Postgres
from ._proxy import FaultProxy

__all__ = ["postgres", "postgres_dsn", "postgres_server", "proxy"]

_TEMPLATE_DATABASE = "asyncpg_resilient_template"


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[Postgres]:
    """The server that all tests share. Override it to choose settings or to create a schema."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def _postgres_template(postgres_server: Postgres) -> str:
    """The name of a database with the contents that `postgres_server` has prepared."""
    postgres_server.terminate_backends()
    postgres_server.sql(
        f"CREATE DATABASE {_TEMPLATE_DATABASE} TEMPLATE postgres ALLOW_CONNECTIONS false",
        database="template1",
    )
    return _TEMPLATE_DATABASE


@pytest.fixture
def postgres(postgres_server: Postgres, _postgres_template: str) -> Iterator[Postgres]:
    """The shared server, running, with a fresh copy of its database.

    After the test, its standbys are closed and its calls of `configure` are reverted.
    """
    postgres_server.start()
    postgres_server.sql(
        "DROP DATABASE IF EXISTS postgres WITH (FORCE);"
        f" CREATE DATABASE postgres TEMPLATE {_postgres_template}",
        database="template1",
    )
    with postgres_server._preserve_configuration():
        yield postgres_server


@pytest.fixture
def postgres_dsn(postgres: Postgres) -> str:
    """The URL of the test's database."""
    return postgres.dsn


@pytest.fixture
def proxy(postgres: Postgres) -> Iterator[FaultProxy]:
    """A fault proxy in front of the test's database. Connect to `proxy.dsn`."""
    with FaultProxy(postgres.dsn) as fault_proxy:
        yield fault_proxy
