"""Which calls join a `transaction()` or `acquire()` scope, and where session state is valid."""

import asyncio
from contextvars import Context

import anyio
import asyncpg
import pytest
from support import BACKEND_PID_QUERY, count_backends, get_sorted_values, wait_until

from asyncpg_resilient import ConnectionLostError, ResilientConnection, ResilientPool


class RollbackError(Exception):
    """Raised by a test to roll back a transaction."""


@pytest.fixture
def get_values(postgres):
    """Create table `t`, and return a function that gets its committed values."""
    postgres.sql("CREATE TABLE t (n int)")
    return lambda: get_sorted_values(postgres, "t")


def insert_value(db, n):
    return db.execute("INSERT INTO t VALUES ($1)", n)


async def test_transaction_is_joined_by_all_calls_of_owner_task(db, get_values):
    with pytest.raises(RollbackError):
        async with db.transaction() as conn:
            await insert_value(conn, 1)
            await db.execute("INSERT INTO t VALUES (2)", timeout=30)
            await db.executemany("INSERT INTO t VALUES ($1)", [(3,)])
            await db.fetchmany("INSERT INTO t VALUES ($1) RETURNING n", [(4,)])
            await db.copy_records_to_table("t", records=[(5,)])
            async with db.acquire() as acquired:
                await insert_value(acquired, 6)
            assert await db.fetchval("SELECT count(*) FROM t") == 6
            raise RollbackError
    assert get_values() == []


async def test_run_transaction_is_joined_by_client_calls_in_function(db, get_values):
    async def insert_and_raise(conn):
        await insert_value(db, 1)
        assert await conn.fetchval("SELECT count(*) FROM t") == 1
        raise RollbackError

    with pytest.raises(RollbackError):
        await db.run_transaction(insert_and_raise)
    assert get_values() == []


async def test_nested_transaction_creates_savepoint(db, get_values):
    async with db.transaction():
        await insert_value(db, 1)
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with db.transaction():
                await insert_value(db, 2)
                await db.execute("SELECT 1 / 0")
        async with db.transaction():
            await insert_value(db, 3)
        assert get_values() == []
    assert get_values() == [1, 3]


async def test_transaction_is_not_joined_by_unrelated_task(db, get_values):
    transaction_started = asyncio.Event()

    async def insert_from_other_task():
        await transaction_started.wait()
        await insert_value(db, 2)

    task = asyncio.create_task(insert_from_other_task())
    with pytest.raises(RollbackError):
        async with db.transaction():
            await insert_value(db, 1)
            transaction_started.set()
            await wait_until(lambda: task.done() or db.stats().waiting)
            raise RollbackError
    await task
    assert get_values() == [2]


async def test_transaction_is_not_joined_by_handler_registered_in_it(db, postgres, get_values):
    with pytest.raises(RollbackError):
        async with db.transaction():
            await db.listen("orders", lambda notification: insert_value(db, 2))
            await insert_value(db, 1)
            postgres.sql("NOTIFY orders")
            await wait_until(lambda: get_values() or db.stats().waiting)
            raise RollbackError
    assert await wait_until(get_values) == [2]


async def test_transaction_is_not_joined_by_another_client(client_class, db, postgres, get_values):
    async with client_class(postgres.dsn) as other_client:
        with pytest.raises(RollbackError):
            async with db.transaction():
                await asyncio.gather(insert_value(other_client, 2))
                async with other_client.transaction():
                    await insert_value(db, 1)
                    await insert_value(other_client, 3)
                raise RollbackError
    assert get_values() == [2, 3]


async def run_in_task_group(call):
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: call)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@pytest.mark.parametrize("start_task", [asyncio.create_task, asyncio.gather, run_in_task_group])
async def test_child_task_call_in_transaction_raises_error_naming_alternatives(
    db, get_values, start_task
):
    async with db.transaction():
        for call in (insert_value(db, 1), db.transaction().__aenter__(), db.acquire().__aenter__()):
            with pytest.raises(asyncpg.InterfaceError, match=r"block's conn.*suspend_transaction"):
                await start_task(call)
        await insert_value(db, 2)
    assert get_values() == [2]


async def test_child_task_joins_through_conn_and_is_independent_with_new_context(db, get_values):
    with pytest.raises(RollbackError):
        async with db.transaction() as conn:
            await asyncio.create_task(insert_value(conn, 1))
            independent_task = asyncio.create_task(insert_value(db, 2), context=Context())
            await wait_until(lambda: independent_task.done() or db.stats().waiting)
            raise RollbackError
    await independent_task
    assert get_values() == [2]


async def test_wait_for_in_transaction_uses_same_session(db, get_values):
    async with db.transaction():
        assert await asyncio.wait_for(db.fetchval(BACKEND_PID_QUERY), 30) == await db.fetchval(
            BACKEND_PID_QUERY
        )


async def test_child_task_call_after_transaction_ends_succeeds(db, get_values):
    transaction_ended = asyncio.Event()

    async def insert_after_transaction():
        await transaction_ended.wait()
        await insert_value(db, 1)

    async with db.transaction():
        task = asyncio.create_task(insert_after_transaction())
    transaction_ended.set()
    await task
    assert get_values() == [1]


async def test_connection_use_after_scope_exit_raises_interface_error(db, get_values):
    for open_scope in (db.transaction, db.acquire):
        async with open_scope() as conn:
            pass
        with pytest.raises(asyncpg.InterfaceError):
            await insert_value(conn, 1)
    assert get_values() == []


async def test_transaction_after_backend_termination_does_not_continue_on_new_session(
    db, postgres, get_values
):
    with pytest.raises(ConnectionLostError):
        async with db.transaction():
            await insert_value(db, 1)
            postgres.terminate_backends()
            await wait_until(lambda: db.stats().reconnects)
            for _ in range(2):
                with pytest.raises(ConnectionLostError):
                    await insert_value(db, 2)
    await insert_value(db, 3)
    assert get_values() == [3]


async def test_connection_acquire_is_joined_by_client_calls(postgres, get_values):
    async with ResilientConnection(postgres.dsn) as db, db.acquire() as conn:
        await conn.execute("CREATE TEMP TABLE temp_table AS SELECT 1 AS n")
        async with db.transaction():
            await db.execute("INSERT INTO t TABLE temp_table")
            assert conn.is_in_transaction()
        await db.run_transaction(lambda _: insert_value(db, 2))
        assert get_values() == [1, 2]
        with pytest.raises(asyncpg.InterfaceError, match="started inside"):
            await asyncio.create_task(db.fetchval(BACKEND_PID_QUERY))


async def test_pool_acquire_is_not_joined_by_client_calls(postgres):
    async with ResilientPool(postgres.dsn) as db, db.acquire() as conn:
        acquired_pid = await conn.fetchval(BACKEND_PID_QUERY)
        assert await db.fetchval(BACKEND_PID_QUERY) != acquired_pid
        assert await asyncio.create_task(db.fetchval(BACKEND_PID_QUERY)) != acquired_pid


async def test_nested_run_transaction_raises_and_leaves_transaction_usable(db, get_values):
    async with db.transaction():
        with pytest.raises(asyncpg.InterfaceError, match="inside a transaction"):
            await db.run_transaction(lambda conn: insert_value(conn, 1))
        await insert_value(db, 2)
    assert get_values() == [2]


async def test_transaction_in_abandoned_generator_is_rolled_back(db, postgres, get_values):
    async def generate_in_transaction():
        async with db.transaction() as conn:
            await insert_value(conn, 1)
            yield 1

    generator = generate_in_transaction()
    await asyncio.create_task(anext(generator))
    await generator.aclose()
    await insert_value(db, 2)
    assert get_values() == [2]
    await wait_until(lambda: count_backends(postgres, "state <> 'idle'") == 0)


# Session state.


async def test_set_or_listen_outside_transaction_raises_interface_error(db):
    for query in (
        "SET application_name = lost",
        "  set SESSION application_name TO 'lost';",
        "/* why */ SET application_name = lost -- note",
        "SET work_mem = '1MB'; SET application_name = lost",
        "SET ROLE pg_monitor",
        "LISTEN orders",
    ):
        for method in (db.execute, db.fetch, db.fetchval):
            with pytest.raises(asyncpg.InterfaceError, match=r"init=.*listen\(\)"):
                await method(query)
    assert await db.fetchval("SHOW application_name") == ""
    assert await db.fetch("SELECT pg_listening_channels()") == []


async def test_set_local_in_script_and_update_set_are_allowed(db, get_values):
    await db.execute("SET LOCAL statement_timeout = 9000; INSERT INTO t VALUES (1)")
    await db.execute("UPDATE t\nSET n = 2")
    assert get_values() == [2]


async def test_set_inside_transaction_or_acquire_is_allowed(db):
    async with db.transaction():
        await db.execute("SET LOCAL application_name = inside")
        assert await db.fetchval("SHOW application_name") == "inside"
    assert await db.fetchval("SHOW application_name") == ""
    async with db.acquire() as conn:
        await conn.execute("SET application_name = acquired")
        assert await conn.fetchval("SHOW application_name") == "acquired"


@pytest.mark.parametrize("script", ["BEGIN", "BEGIN; INSERT INTO t VALUES (1)"])
async def test_call_leaving_transaction_open_raises_and_is_rolled_back(
    db, postgres, get_values, script
):
    script_result, insert_result = await asyncio.gather(
        db.execute(script), insert_value(db, 2), return_exceptions=True
    )
    assert isinstance(script_result, asyncpg.InterfaceError) and "use transaction()" in str(
        script_result
    )
    assert insert_result == "INSERT 0 1"
    await wait_until(lambda: count_backends(postgres, "state <> 'idle'") == 0)
    assert get_values() == [2]


async def test_script_failing_in_its_transaction_does_not_affect_next_call(db, get_values):
    with pytest.raises(asyncpg.DivisionByZeroError):
        await db.execute("BEGIN; INSERT INTO t VALUES (1); SELECT 1 / 0; COMMIT")
    await db.execute("BEGIN; INSERT INTO t VALUES (2); COMMIT")
    assert get_values() == [2]


async def test_transaction_left_open_in_acquire_is_rolled_back(db, get_values, caplog):
    async with db.acquire() as conn:
        await conn.transaction().start()
        await insert_value(conn, 1)
    assert "rolled back" in caplog.text
    async with db.transaction():
        await insert_value(db, 2)
    assert get_values() == [2]


async def test_reconnect_restores_server_settings_and_discards_acquire_settings(
    client_class, postgres
):
    async with client_class(postgres.dsn, server_settings={"application_name": "shop"}) as db:
        async with db.acquire() as conn:
            await conn.execute("SET application_name = acquired")
        postgres.terminate_backends()
        assert await db.fetchval("SHOW application_name") == "shop"
