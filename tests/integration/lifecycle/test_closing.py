"""`close()` rejects new work, drains running work, and releases all resources."""

import asyncio
import subprocess
import sys
import time

import anyio
import asyncpg
import pytest
from support import (
    FAST_HEALTH_CHECK,
    count_backends,
    count_rows,
    count_sleeping_backends,
    get_library_tasks,
    wait_until,
)

from asyncpg_resilient import (
    ConnectionLostError,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
    Stats,
)

LONG_TIMEOUT = 3600  # Exceeds the pytest timeout, so a test that waits for it fails.


@pytest.fixture
def blocked_write(postgres):
    """Create table `t`, and a statement that inserts one row after `unblock()` is called."""
    postgres.sql("CREATE TABLE t (n int); CREATE TABLE gate ()")

    class BlockedWrite:
        query = """DO $$ BEGIN
            WHILE NOT EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.01); END LOOP;
            INSERT INTO t VALUES (1); END $$"""

        async def wait_until_blocked(self):
            await wait_until(lambda: count_sleeping_backends(postgres))

        def unblock(self):
            postgres.sql("INSERT INTO gate DEFAULT VALUES")

    return BlockedWrite()


async def start_closing(db, timeout=LONG_TIMEOUT):
    close_task = asyncio.create_task(db.close(timeout))
    await wait_until(lambda: db.state == "closed")
    return close_task


async def test_close_ends_streams_wakes_waiters_and_rejects_calls(db, postgres):
    async def read_stream(stream):
        return [item async for item in stream]

    async with db.subscribe("orders") as stream:
        waiters = asyncio.gather(read_stream(stream), db.wait_closed())
        await db.close()
        assert await waiters == [[], None]
    assert (db.state, db.is_connected, count_backends(postgres)) == ("closed", False, 0)
    assert not get_library_tasks()
    for call in (
        db.fetch("SELECT 1"),
        db.notify("orders"),
        db.listen("orders", print),
        db.transaction().__aenter__(),
        db.acquire().__aenter__(),
        db.wait_connected(),
    ):
        with pytest.raises(asyncpg.InterfaceError, match="closed"):
            await call


async def test_close_logs_no_client_or_server_warning(client_class, postgres, caplog):
    postgres.configure(log_min_messages="debug1")
    async with client_class(postgres.dsn) as db:
        await db.listen("orders", print)
    assert "unexpected EOF" not in postgres.log and "reset by peer" not in postgres.log
    assert not caplog.records


async def test_close_before_open_repeatedly_or_concurrently_emits_one_closed_event(
    client_class, postgres
):
    events = []
    db = client_class(postgres.dsn, on_event=events.append)
    await db.close()
    await asyncio.create_task(db.open())
    await asyncio.gather(*(db.close() for _ in range(5)))
    await db.close()
    assert [event.kind for event in events] == ["connected", "closed"]
    assert count_backends(postgres) == 0


async def test_context_manager_exit_with_exception_propagates_it_and_closes(client_class, postgres):
    with pytest.raises(KeyError):
        async with client_class(postgres.dsn):
            raise KeyError
    assert count_backends(postgres) == 0


async def test_close_drains_running_statement_and_rejects_new_calls(db, postgres, blocked_write):
    call_task = asyncio.create_task(db.execute(blocked_write.query))
    await blocked_write.wait_until_blocked()
    close_task = await start_closing(db)
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        await db.execute("INSERT INTO t VALUES (2)")
    blocked_write.unblock()
    assert await call_task == "DO"
    await close_task
    assert count_rows(postgres, "t") == 1


async def test_close_drains_queued_calls(db, postgres, blocked_write):
    calls = asyncio.gather(*(db.execute(blocked_write.query) for _ in range(12)))
    await blocked_write.wait_until_blocked()
    close_task = await start_closing(db)
    blocked_write.unblock()
    await asyncio.gather(calls, close_task)
    assert count_rows(postgres, "t") == 12


async def test_close_lets_open_transaction_commit(db, postgres, blocked_write):
    async with db.transaction():
        close_task = await start_closing(db)
        await db.execute("INSERT INTO t VALUES (1)")
    await close_task
    assert count_rows(postgres, "t") == 1


async def test_close_lets_running_handler_finish_and_use_client(db, postgres, blocked_write):
    entered, may_continue = asyncio.Event(), asyncio.Event()

    async def handler(notification):
        entered.set()
        await may_continue.wait()
        await db.execute("INSERT INTO t VALUES (1)")
        await asyncio.gather(db.execute("INSERT INTO t VALUES (2)"))

    await db.listen("orders", handler)
    await db.execute("NOTIFY orders, 'first'; NOTIFY orders, 'never started'")
    await entered.wait()
    close_task = await start_closing(db)
    may_continue.set()
    await close_task
    assert count_rows(postgres, "t") == 2


async def test_close_timeout_cancels_statement_on_server(client_class, postgres, blocked_write):
    # With the check enabled, the server would detect the closed socket without a cancel request.
    no_connection_check = {"client_connection_check_interval": "0"}
    async with client_class(postgres.dsn, server_settings=no_connection_check) as db:
        call_task = asyncio.create_task(db.execute(blocked_write.query))
        await blocked_write.wait_until_blocked()
        await db.close(0.05)
    with pytest.raises(OutcomeUnknownError):
        await call_task
    await wait_until(lambda: count_backends(postgres) == 0)
    assert count_rows(postgres, "t") == 0


async def test_close_timeout_does_not_retry_read(db, postgres):
    call_task = asyncio.create_task(db.fetchval("SELECT pg_sleep(60)"))
    await wait_until(lambda: count_sleeping_backends(postgres))
    await db.close(0)
    # No session is left on which the catalog could prove that the statement only reads.
    with pytest.raises(OutcomeUnknownError, match="closed"):
        await call_task
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_close_timeout_rolls_back_transaction(db, postgres, blocked_write):
    with pytest.raises(ConnectionLostError):
        async with db.transaction():
            await db.execute("INSERT INTO t VALUES (1)")
            await asyncio.create_task(db.close(0.05))
    assert (count_rows(postgres, "t"), count_backends(postgres)) == (0, 0)


async def test_close_timeout_cancels_handler(db):
    handler_states = []

    async def handler(notification):
        handler_states.append("entered")
        try:
            await asyncio.Event().wait()
        finally:
            handler_states.append("exited")

    await db.listen("orders", handler)
    await db.notify("orders")
    await wait_until(lambda: handler_states)
    await db.close(0.05)
    assert handler_states == ["entered", "exited"]


async def test_second_close_with_shorter_timeout_ends_first_close(db, postgres, blocked_write):
    call_task = asyncio.create_task(db.execute(blocked_write.query))
    await blocked_write.wait_until_blocked()
    first_close_task = await start_closing(db, None)
    await db.close(0)
    await first_close_task
    with pytest.raises(OutcomeUnknownError):
        await call_task


async def test_close_while_listen_connects_logs_nothing_and_leaks_no_backend(db, postgres, caplog):
    """Call `close()` at each event loop iteration of the listen session's connection attempt."""
    await db.close()
    for iteration_count in range(30):
        await db.open()
        listen_task = asyncio.create_task(db.listen("orders", print))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
            time.sleep(0.003)  # The server responds meanwhile, so each iteration makes progress.
        listen_task.cancel()
        await db.close()
        await asyncio.wait([listen_task])
        await wait_until(lambda: count_backends(postgres) == 0, timeout=5)
    assert not caplog.records


@pytest.mark.parametrize("fault", ["refused", "unresponsive"])
async def test_close_during_outage_fails_waiting_calls_without_draining(db, proxy, fault):
    proxy.refuse()
    await wait_until(lambda: db.state == "reconnecting")
    if fault == "unresponsive":
        proxy.heal()
        proxy.black_hole(new=True)
        proxy.cut()
    call = asyncio.create_task(db.execute("SELECT 1"))
    await wait_until(lambda: db.stats().waiting)
    await db.close(LONG_TIMEOUT)
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        await call


@pytest.mark.parametrize("include_new", [False, True], ids=["old sockets", "all sockets"])
async def test_close_with_unresponsive_idle_session_returns(
    client_class, postgres, proxy, include_new
):
    async with client_class(
        proxy.dsn, health_check_interval=None, health_check_timeout=LONG_TIMEOUT
    ) as db:
        await db.listen("orders", print)
        proxy.black_hole(new=include_new)
        await db.close(LONG_TIMEOUT)
    assert not get_library_tasks()
    if not include_new:
        await wait_until(lambda: count_backends(postgres) == 0)


async def test_close_with_statement_on_unresponsive_session_returns(client_class, proxy):
    async with client_class(proxy.dsn, timeout=2, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("Query", containing="NOTIFY", by="silence", then="black_hole")
        call_task = asyncio.create_task(db.execute("NOTIFY orders"))
        await wait_until(cut.is_set)
        await db.close(LONG_TIMEOUT)
    with pytest.raises(OutcomeUnknownError):
        await call_task


@pytest.mark.parametrize("call_path", ["client", "acquire"])
async def test_close_after_query_timeout_on_unresponsive_network_returns(
    client_class, proxy, call_path
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        proxy.black_hole(new=True)
        with pytest.raises(TimeoutError):
            if call_path == "client":
                await db.execute("SELECT pg_sleep(60)", timeout=0.1)
            else:
                async with db.acquire() as conn:
                    await conn.execute("SELECT pg_sleep(60)", timeout=0.1)
        await db.close(LONG_TIMEOUT)
    assert not get_library_tasks()


@pytest.mark.parametrize("callback_kind", ["handler", "task of a handler", "on_gap", "on_event"])
async def test_close_from_callback_returns_to_callback(client_class, postgres, callback_kind):
    returned = asyncio.Event()

    async def close_client(_):
        close_task = db.close(LONG_TIMEOUT)
        await (
            asyncio.create_task(close_task) if callback_kind == "task of a handler" else close_task
        )
        returned.set()

    async def on_event(event):
        if event.kind == "lost" and callback_kind == "on_event":
            await close_client(event)

    async with client_class(postgres.dsn, on_event=on_event) as db:
        await db.listen("orders", close_client, on_gap=close_client)
        if "handler" in callback_kind:
            postgres.sql("NOTIFY orders")
        else:
            postgres.terminate_backends()
        await db.wait_closed()
        await returned.wait()
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_close_from_two_concurrent_handlers_returns_to_both(db, postgres):
    barrier, returned = asyncio.Barrier(2), []

    async def handler(notification):
        await barrier.wait()
        returned.append(await db.close(LONG_TIMEOUT))

    await db.listen("orders", handler)
    await db.listen("orders", handler)
    postgres.sql("NOTIFY orders")
    await wait_until(lambda: len(returned) == 2)


async def test_close_inside_acquire_does_not_wait_for_release(db, postgres):
    async with db.acquire():
        await db.close(LONG_TIMEOUT)
    assert count_backends(postgres) == 0


@pytest.mark.parametrize("cancel_method", ["asyncio", "asyncio, repeatedly", "anyio"])
async def test_cancelled_close_aborts_running_statement_and_cleans_up(
    db, postgres, blocked_write, cancel_method
):
    call_task = asyncio.create_task(db.execute(blocked_write.query))
    await blocked_write.wait_until_blocked()
    if cancel_method == "anyio":
        with anyio.move_on_after(0.05) as scope:
            await db.close(LONG_TIMEOUT)
        assert scope.cancelled_caught and not get_library_tasks()
    else:
        close_task = await start_closing(db)
        while close_task.cancel() and cancel_method != "asyncio":
            await asyncio.sleep(0)
        await asyncio.wait([close_task])
        assert close_task.cancelled()
    await db.wait_closed()
    with pytest.raises(OutcomeUnknownError):
        await call_task
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_context_manager_exit_in_cancelled_anyio_scope_cleans_up(client_class, postgres):
    with anyio.CancelScope() as scope:
        async with client_class(postgres.dsn) as db:
            await db.listen("orders", print)
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught and not get_library_tasks()
    assert count_backends(postgres) == 0


async def test_open_after_close_resets_stats_and_subscriptions(db, postgres):
    old_notifications, new_notifications = [], []
    await db.listen("orders", old_notifications.append)
    postgres.terminate_backends()
    await wait_until(lambda: db.stats().gaps)
    await db.close()
    await db.open()
    assert db.stats() == Stats("connected", size=1, idle=1)
    await db.listen("orders", new_notifications.append)
    await db.notify("orders")
    await wait_until(lambda: new_notifications)
    assert not old_notifications


async def test_open_during_close_waits_for_close(db, postgres, blocked_write):
    call_task = asyncio.create_task(db.execute(blocked_write.query))
    await blocked_write.wait_until_blocked()
    close_task = await start_closing(db)
    open_task = asyncio.create_task(db.open())
    blocked_write.unblock()
    await asyncio.gather(call_task, close_task, open_task)
    assert await db.fetchval("SELECT count(*) FROM t") == 1


PROGRAM = """
import asyncio, signal, sys, asyncpg_resilient
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main():
    async with asyncpg_resilient.{client}(sys.argv[1]) as db:
        await db.listen("orders", lambda notification: {handler_expression})
        await db.execute("NOTIFY orders")
        await db.execute("SELECT pg_sleep(60)")
try:
    asyncio.run(main())
except KeyboardInterrupt:
    sys.exit(3)
"""


@pytest.mark.parametrize("client_class", [ResilientConnection, ResilientPool])
def test_sigint_exits_without_error_output_and_leaves_no_backend(client_class, postgres):
    handler_expression = (
        "asyncio.get_running_loop().call_later(0.1, signal.raise_signal, signal.SIGINT)"
    )
    program = PROGRAM.format(client=client_class.__name__, handler_expression=handler_expression)
    result = subprocess.run(
        [sys.executable, "-Xdev", "-c", program, postgres.dsn], capture_output=True
    )
    assert result.returncode == 3
    assert [line for line in result.stderr.splitlines() if b"Executing <" not in line] == []
    assert count_backends(postgres) == 0
