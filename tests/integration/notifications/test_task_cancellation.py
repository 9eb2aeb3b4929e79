"""Subscriptions survive an application that cancels all tasks, as signal handlers do."""

import asyncio
import subprocess
import sys

import pytest
from notification_support import DeliveryLog, send_numbers
from support import get_library_tasks, wait_until


async def cancel_library_tasks():
    tasks = get_library_tasks()
    for task in tasks:
        task.cancel()
    async with asyncio.timeout(10):
        await asyncio.gather(*tasks, return_exceptions=True)


async def assert_receives_notification(db, log, payload):
    await db.wait_connected()
    await db.notify("orders", payload)
    await wait_until(lambda: payload in log)


@pytest.mark.parametrize("is_during_outage", [False, True])
async def test_cancel_all_tasks_subscriptions_keep_receiving(db, proxy, is_during_outage):
    log = await DeliveryLog().listen(db)
    if is_during_outage:
        proxy.refuse()
        await wait_until(lambda: not log.subscription.is_current)
    await cancel_library_tasks()
    await cancel_library_tasks()
    proxy.heal()
    async with asyncio.timeout(20):
        await assert_receives_notification(db, log, "after cancellation")
        new_log = await DeliveryLog().listen(db, "new")
        proxy.cut()
        await wait_until(lambda: "reconnect" in new_log.summary)
        await assert_receives_notification(db, log, "after reconnect")


async def test_cancel_all_tasks_with_idle_session_causes_no_gap(client_class, postgres):
    async with client_class(postgres.dsn, health_check_interval=None) as db:
        log = await DeliveryLog().listen(db)
        await cancel_library_tasks()
        await assert_receives_notification(db, log, "after cancellation")
        assert log == ["after cancellation"]


async def test_cancel_all_tasks_during_listen_call_does_not_hang_it(db):
    for step_count in range(0, 30, 3):
        log = DeliveryLog()
        listen_task = asyncio.create_task(log.listen(db, f"c{step_count}"))
        for _ in range(step_count):
            await asyncio.sleep(0)
        await cancel_library_tasks()
        async with asyncio.timeout(20):
            await listen_task
            await db.wait_connected()
        await db.notify(f"c{step_count}", "sent")
        await wait_until(lambda log=log: "sent" in log)


@pytest.mark.parametrize("blocked_function", ["handler", "on_gap"])
async def test_cancel_all_tasks_with_blocked_callback_close_returns(db, proxy, blocked_function):
    calls = []

    async def block(item):
        calls.append(item)
        await asyncio.Event().wait()

    await db.listen("orders", block, on_gap=block)
    if blocked_function == "handler":
        await send_numbers(db, "orders", 3)
    else:
        proxy.cut()
    await wait_until(lambda: calls)
    await cancel_library_tasks()
    async with asyncio.timeout(20):
        await db.close(timeout=None)


INTERRUPTED_PROGRAM = """
import asyncio, sys
from asyncpg_resilient import ResilientConnection

async def main():
    started = asyncio.Event()

    async def block(item):
        started.set()
        await asyncio.Event().wait()

    async def serve():
        async with ResilientConnection(sys.argv[1], health_check_interval=None) as db:
            await db.listen("orders", block, on_gap=block)
            try:  # The handler can start before `execute` returns.
                await db.execute("NOTIFY orders, '1'; NOTIFY orders, '2'")
                await asyncio.Event().wait()
            finally:
                print(await db.fetchval("SELECT 'cleaned up'"))

    task = asyncio.create_task(serve())
    await started.wait()

asyncio.run(main())
"""


def test_asyncio_run_cancels_running_handler_program_exits_cleanly(postgres):
    command = [sys.executable, "-W", "error", "-c", INTERRUPTED_PROGRAM, postgres.dsn]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "cleaned up\n", "")
