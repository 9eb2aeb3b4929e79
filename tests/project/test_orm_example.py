"""The ORM example as a process, migrated by Alembic's command line, through three faults."""

import asyncio
import itertools
import signal
import subprocess
import sys

import httpx
from example_process import EXAMPLE_TIMEOUT, EXAMPLES_DIRECTORY, ExampleProcess
from support import count_backends, wait_until

from asyncpg_resilient.testing import FaultProxy

WRITER_COUNT = READER_COUNT = 3
WRITES_BETWEEN_FAULTS = 15


def run_alembic(*arguments):
    config_path = EXAMPLES_DIRECTORY / "fastapi_orm/alembic.ini"
    command = [sys.executable, "-W", "error", "-m", "alembic", "-c", config_path, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


async def test_orm_example_through_faults_reads_without_error_and_writes_once(
    postgres, proxy, monkeypatch
):
    # With a synchronous standby, the promotion loses no acknowledged write.
    standby = postgres.standby()
    postgres.configure(synchronous_standby_names="*")
    standby_proxy = FaultProxy(standby.dsn)
    hosts = "&".join(f"host=127.0.0.1:{httpx.URL(p.dsn).port}" for p in (proxy, standby_proxy))
    options = "health_check_interval=0.3&health_check_timeout=1&commit_log=true"
    url = f"postgresql+asyncpg_resilient://postgres@/postgres?{hosts}&{options}"
    monkeypatch.setenv("DATABASE_URL", url)
    run_alembic("upgrade", "head")
    run_alembic("check")
    item_numbers, written_items, is_running = itertools.count(), [], True

    async def write_orders():
        while is_running:
            response = await http.post("/orders", json={"item": str(next(item_numbers))})
            assert response.status_code == 201, response.text
            written_items.append(response.json()["item"])

    async def read_orders():
        while is_running:
            response = await http.get("/orders")
            assert response.status_code == 200, response.text

    async def wait_for_writes():
        expected_count = len(written_items) + WRITES_BETWEEN_FAULTS
        await wait_until(lambda: len(written_items) >= expected_count, EXAMPLE_TIMEOUT)

    async with standby_proxy, ExampleProcess("fastapi_orm/app.py", "--port", 0) as app:
        base_url = await app.wait_for_url()
        http = httpx.AsyncClient(base_url=base_url, timeout=EXAMPLE_TIMEOUT, trust_env=False)
        async with http, asyncio.TaskGroup() as tasks:
            assert (await http.post("/orders", json={"item": "a\0"})).status_code == 422
            for run_client in [write_orders] * WRITER_COUNT + [read_orders] * READER_COUNT:
                tasks.create_task(run_client())
            await wait_for_writes()
            await asyncio.to_thread(postgres.restart)
            await wait_for_writes()
            proxy.black_hole()
            await wait_for_writes()
            await asyncio.to_thread(postgres.crash)
            await asyncio.to_thread(standby.promote)
            await wait_for_writes()
            is_running = False
        assert await app.stop() == -signal.SIGTERM
    assert "Traceback" not in app.output
    assert sorted(standby.sql("SELECT item FROM orm_orders").split()) == sorted(written_items)
    await wait_until(lambda: count_backends(standby) == 0)
