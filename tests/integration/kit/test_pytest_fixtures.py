"""`asyncpg_resilient.testing.fixtures`, in a user's project under each async plugin."""

import os
import subprocess
import sys

CONFTEST = """
import pytest

from asyncpg_resilient import ResilientPool

pytest_plugins = ["asyncpg_resilient.testing.fixtures"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres_server(postgres_server):
    postgres_server.sql("CREATE TABLE orders (id int)")
    return postgres_server


@pytest.fixture
async def db(proxy):
    async with ResilientPool(proxy.dsn, max_size=2) as pool:
        yield pool
"""

TESTS = """
import asyncio

import asyncpg
import pytest

from asyncpg_resilient import OutcomeUnknownError
from asyncpg_resilient.testing import force_rollback

standbys = []


@pytest.mark.parametrize("order_id", [1, 2])
async def test_database_is_fresh_and_has_schema(db, postgres, postgres_dsn, order_id):
    await db.execute("CREATE TABLE created_by_test ()")
    await db.execute("INSERT INTO orders VALUES ($1)", order_id)
    assert postgres.sql("TABLE orders") == str(order_id)
    conn = await asyncpg.connect(postgres_dsn)
    assert await conn.fetchval("TABLE orders") == order_id
    await conn.close()


def test_server_is_left_reconfigured_and_crashed(postgres):
    standbys.append(postgres.standby())
    postgres.configure(default_transaction_read_only=True)
    postgres.crash()


def test_server_is_left_stopped(postgres):
    assert postgres.sql("SHOW default_transaction_read_only") == "off"
    assert not standbys[0].data_dir.exists()
    postgres.stop()


async def test_proxy_injects_fault(db, postgres, proxy):
    proxy.cut_at("Execute", containing="orders", when="answered")
    with pytest.raises(OutcomeUnknownError):
        await db.execute("INSERT INTO orders VALUES ($1)", 3)
    assert postgres.sql("TABLE orders") == "3"


@pytest.fixture
async def isolated_db(db, postgres):
    async with force_rollback(db):
        yield db
    assert postgres.sql("TABLE orders") == ""


async def test_force_rollback_in_fixture_covers_test_and_its_tasks(isolated_db):
    async def insert_order(conn):
        await conn.execute("INSERT INTO orders VALUES (4)")

    await asyncio.gather(insert_order(isolated_db), isolated_db.run_transaction(insert_order))
    assert await isolated_db.fetchval("SELECT count(*) FROM orders") == 2
"""


def run_user_tests(directory, plugin, *options):
    (directory / "conftest.py").write_text(CONFTEST)
    (directory / "test_orders.py").write_text(TESTS)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-W", "error", "-p", plugin, *options, "test_orders.py"],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "6 passed" in result.stdout


def test_fixtures_isolate_tests_under_anyio_plugin(tmp_path):
    run_user_tests(tmp_path, "anyio.pytest_plugin", "-o", "anyio_mode=auto")


def test_fixtures_isolate_tests_under_pytest_asyncio(tmp_path):
    # In the project's environment, a second async plugin would load into every test run.
    pip_options = "--quiet", "--no-deps", "--target", tmp_path
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *pip_options, "pytest-asyncio"], check=True
    )
    options = "-o", "asyncio_mode=auto", "-o", "asyncio_default_fixture_loop_scope=function"
    run_user_tests(tmp_path, "pytest_asyncio.plugin", *options)
