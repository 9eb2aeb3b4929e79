"""The client keeps working after its tasks are cancelled, or a session becomes unusable."""

import asyncio
import logging
import subprocess
import sys

import asyncpg
import pytest
from support import FAST_HEALTH_CHECK, create_single_session_client, get_library_tasks, wait_until

SHUTDOWN_PROGRAM = """
import asyncio, sys
from asyncpg_resilient import ResilientPool

async def run_worker(pool):
    try:
        await asyncio.sleep(60)
    finally:
        print(await pool.fetchval("SELECT 'cleanup'"))
        await pool.close()

async def main():
    global worker
    asyncio.get_running_loop().slow_callback_duration = 60  # Load must not cause a warning.
    worker = asyncio.create_task(run_worker(await ResilientPool(sys.argv[1], min_size=0).open()))
    await asyncio.sleep(0)

asyncio.run(main())
"""


async def cancel_library_tasks():
    tasks = get_library_tasks()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_client_reconnects_and_detects_stalls_after_all_tasks_are_cancelled(
    client_class, proxy
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as client:
        for inject_fault in (lambda: None, proxy.cut, proxy.black_hole):
            await cancel_library_tasks()
            inject_fault()
            assert await client.fetchval("SELECT 1") == 1


async def test_client_connects_after_tasks_are_cancelled_during_outage(db, proxy):
    proxy.refuse()
    proxy.cut()
    await wait_until(lambda: not db.is_connected)
    await cancel_library_tasks()
    proxy.heal()
    assert await db.fetchval("SELECT 1") == 1


async def test_close_finishes_when_its_task_is_cancelled(client_class, postgres):
    client = await client_class(postgres.dsn).open()
    call = asyncio.create_task(client.execute("SELECT pg_sleep(60)"))
    closing = asyncio.create_task(client.close(None))
    await wait_until(lambda: client.state == "closed")
    await cancel_library_tasks()
    await closing
    assert isinstance((await asyncio.gather(call, return_exceptions=True))[0], Exception)


def test_cleanup_query_succeeds_while_asyncio_run_cancels_all_tasks(postgres):
    command = [sys.executable, "-X", "dev", "-c", SHUTDOWN_PROGRAM, postgres.dsn]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.stdout, result.stderr) == ("cleanup\n", "")


@pytest.mark.parametrize("is_idle", [True, False])
async def test_session_of_dropped_role_is_replaced(client_class, postgres, is_idle):
    create_role = "CREATE ROLE app LOGIN; GRANT SELECT ON t TO app"
    postgres.sql(f"CREATE TABLE t AS SELECT 1; {create_role}")
    options = {"user": "app", "health_check_interval": 0.2 if is_idle else None}
    async with create_single_session_client(client_class, postgres.dsn, **options) as client:
        postgres.sql(f"DROP OWNED BY app; DROP ROLE app; {create_role}")
        if is_idle:
            await wait_until(lambda: client.stats().reconnects)
        else:
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await client.fetchval("TABLE t")
        assert await client.fetchval("TABLE t") == 1


@pytest.mark.parametrize("method", ["close", "terminate"])
async def test_connection_closed_by_caller_is_not_an_outage(client_class, postgres, caplog, method):
    events = []
    async with client_class(postgres.dsn, on_event=events.append) as client:
        async with client.acquire() as conn:
            await conn.close() if method == "close" else conn.terminate()
        assert client.is_connected
        assert await client.fetchval("SELECT 1") == 1
        assert client.stats().reconnects == 0
    assert [event.kind for event in events] == ["connected", "closed"]
    (record,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "a caller closed" in record.message
