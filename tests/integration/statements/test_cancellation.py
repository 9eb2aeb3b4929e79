"""Cancellation at any `await` propagates, and leaves a clean session for the next caller."""

import asyncio
import contextlib
import gc
import io
import itertools
import types

import anyio
import asyncpg
import pytest
from support import (
    BACKEND_PID_QUERY,
    FAST_HEALTH_CHECK,
    count_sleeping_backends,
    create_single_session_client,
    wait_until,
)

from asyncpg_resilient import ConnectionLostError, ResilientConnection

INSERT_QUERY = "INSERT INTO ledger VALUES ($1)"


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql("DROP TABLE IF EXISTS ledger; CREATE TABLE ledger (marker text)")
    return server


@pytest.fixture
async def observer(postgres):
    conn = await asyncpg.connect(postgres.dsn)
    yield conn
    await conn.close()


@pytest.fixture
async def db(client_class, proxy):
    """A client with one session, so that the next caller gets the session of the cancelled call."""
    async with create_single_session_client(client_class, proxy.dsn) as client:
        yield client


# Each function runs `run_operation(cancel)`, and returns True if the cancellation propagated.


async def cancel_with_asyncio(run_operation, repeatedly=False):
    def cancel():
        if task.cancel() and repeatedly:
            asyncio.get_running_loop().call_soon(cancel)

    task = asyncio.create_task(run_operation(cancel))
    await asyncio.wait([task])
    return task.cancelled() or task.result()


def cancel_with_asyncio_repeatedly(run_operation):
    return cancel_with_asyncio(run_operation, repeatedly=True)


async def cancel_with_anyio(run_operation):
    with anyio.CancelScope() as scope:
        await run_operation(scope.cancel)
    return scope.cancelled_caught


parametrize_cancel_method = pytest.mark.parametrize(
    "cancel_method", [cancel_with_asyncio, cancel_with_asyncio_repeatedly, cancel_with_anyio]
)


@types.coroutine
def trace_awaits(coro, on_await):
    """Await `coro`, and call `on_await` with each future before `coro` suspends on it."""
    resume, value = coro.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        on_await(awaited)
        try:
            resume, value = coro.send, (yield awaited)
        except BaseException as error:
            resume, value = coro.throw, error


async def cancel_at(step, at_end, cancel_method, coro):
    """Cancel `coro` when its `await` number `step` starts or, if `at_end`, completes.

    Return True if `coro` reached that `await`.
    """
    steps, reached = itertools.count(), False

    async def run_operation(cancel):
        def on_await(awaited):
            nonlocal reached
            if next(steps) == step:
                reached = True
                if at_end and awaited is not None:
                    awaited.add_done_callback(lambda _: cancel())
                else:
                    asyncio.get_running_loop().call_soon(cancel)

        await trace_awaits(coro, on_await)
        if reached:  # anyio may defer the cancellation to the next await.
            await asyncio.sleep(5)

    assert bool(await cancel_method(run_operation)) == reached, (
        f"a cancellation at await {step} was swallowed"
    )
    return reached


async def assert_session_clean(db, observer):
    async with db.acquire() as conn:
        assert not conn.is_in_transaction()
        # If asyncpg still tracked a transaction, this would be a savepoint and never commit.
        async with conn.transaction():
            xid = await conn.fetchval("SELECT pg_current_xact_id()")
    assert await observer.fetchval("SELECT pg_xact_status($1)", xid) == "committed"
    await observer.execute("BEGIN; LOCK ledger NOWAIT; COMMIT")
    assert (db.stats().size, db.stats().waiting) == (1, 0)


# Each function inserts two rows atomically, except `insert_and_roll_back`.


async def insert_with_fetch(db, marker):
    await db.fetch(f"INSERT INTO ledger VALUES ($1), ($1) /* not cached: {marker} */", marker)


async def insert_with_timeout(db, marker):
    await db.execute("INSERT INTO ledger VALUES ($1), ($1)", marker, timeout=60)


async def insert_with_executemany(db, marker):
    await db.executemany(f"{INSERT_QUERY} RETURNING $2::text", [(marker, "x" * 200_000)] * 2)


async def insert_with_copy_to_table(db, marker):
    async def generate_chunks():
        for _ in range(2):
            await asyncio.sleep(0)
            yield f"{marker}\n".encode()

    await db.copy_to_table("ledger", source=generate_chunks())


async def insert_with_copy_records(db, marker):
    await db.copy_records_to_table("ledger", records=[(marker,)] * 2)


async def insert_with_copy_from_query(db, marker):
    query = "INSERT INTO ledger VALUES ($1), ($1) RETURNING marker"
    await db.copy_from_query(query, marker, output=io.BytesIO())


async def insert_with_savepoints(db, marker):
    async with db.transaction():
        await db.execute(INSERT_QUERY, marker)
        async with db.transaction():
            await db.execute(INSERT_QUERY, marker)
        with contextlib.suppress(LookupError):
            async with db.transaction():
                await db.execute(INSERT_QUERY, marker)
                raise LookupError


async def insert_and_roll_back(db, marker):
    with contextlib.suppress(LookupError):
        async with db.transaction():
            await db.execute(INSERT_QUERY, marker)
            raise LookupError


async def insert_with_run_transaction(db, marker):
    await db.run_transaction(lambda conn: conn.executemany(INSERT_QUERY, [(marker,)] * 2))


async def insert_in_acquire(db, marker):
    async with db.acquire() as conn, conn.transaction():
        await conn.execute(INSERT_QUERY, marker)
        async for _ in conn.cursor("SELECT generate_series(1, 2)", prefetch=1):
            pass
        await conn.execute(INSERT_QUERY, marker)


async def insert_atomically_in_acquire(db, marker):
    async with db.acquire() as conn:
        if isinstance(db, ResilientConnection):
            await insert_with_savepoints(db, marker)
        else:
            await conn.executemany(INSERT_QUERY, [(marker,)] * 2)


INSERT_FUNCTIONS = [
    *(
        insert_with_fetch,
        insert_with_timeout,
        insert_with_executemany,
        insert_with_copy_to_table,
        insert_with_copy_records,
        insert_with_copy_from_query,
    ),
    *(
        insert_with_savepoints,
        insert_and_roll_back,
        insert_with_run_transaction,
        insert_in_acquire,
        insert_atomically_in_acquire,
    ),
]


async def cancel_at_each_await(db, observer, cancel_method, call, after_each=None):
    """Run `call` repeatedly, and cancel it at the start and at the end of each `await`."""
    for at_end in (False, True):
        for step in itertools.count():
            marker = f"{step} {at_end}"
            reached = await cancel_at(step, at_end, cancel_method, call(db, marker))
            if after_each:
                await after_each()
            await assert_session_clean(db, observer)
            row_count = await observer.fetchval(
                "SELECT count(*) FROM ledger WHERE marker = $1", marker
            )
            assert row_count in (
                {0} if call is insert_and_roll_back else {0, 2} if reached else {2}
            )
            if not reached:
                assert step > 0
                break


@parametrize_cancel_method
@pytest.mark.parametrize("call", INSERT_FUNCTIONS)
async def test_cancel_at_any_await_leaves_session_clean(db, observer, call, cancel_method):
    await cancel_at_each_await(db, observer, cancel_method, call)


@parametrize_cancel_method
async def test_cancel_during_lost_commit_recovery_leaves_session_clean(
    db, observer, proxy, cancel_method
):
    async def lose_commit(db, marker):
        async def write(conn):
            await conn.executemany(INSERT_QUERY, [(marker,)] * 2)
            if not cuts:
                cuts.append(proxy.cut_at("Query", containing="COMMIT", when="answered"))

        cuts = []
        try:
            await db.run_transaction(write)
        finally:
            pending_cuts.extend(cut for cut in cuts if not cut.is_set())

    async def trigger_pending_cuts():
        while pending_cuts:
            if not pending_cuts.pop().is_set():
                await db.run_transaction(lambda conn: conn.execute("SELECT 1"))

    pending_cuts = []
    await cancel_at_each_await(
        db, observer, cancel_method, lose_commit, after_each=trigger_pending_cuts
    )


@parametrize_cancel_method
async def test_cancel_during_read_retry_leaves_session_clean(db, observer, proxy, cancel_method):
    async def lose_read(db, marker):
        proxy.cut_at("Query", containing=f"SELECT '{marker}'")
        await db.execute(f"SELECT '{marker}'")
        await insert_with_fetch(db, marker)

    await cancel_at_each_await(db, observer, cancel_method, lose_read)


@parametrize_cancel_method
async def test_cancel_stops_statement_on_server_and_keeps_session(db, postgres, cancel_method):
    async def run_operation(cancel):
        async def cancel_when_running():
            await wait_until(lambda: count_sleeping_backends(postgres))
            cancel()

        cancel_tasks.append(asyncio.create_task(cancel_when_running()))
        await db.execute("INSERT INTO ledger SELECT pg_sleep(60)::text")

    cancel_tasks, pid = [], await db.fetchval(BACKEND_PID_QUERY)
    assert await cancel_method(run_operation)
    assert await db.fetchrow("SELECT pg_backend_pid(), count(*) FROM ledger") == (pid, 0)


@parametrize_cancel_method
@pytest.mark.parametrize("method", ["executemany", "copy"])
@pytest.mark.parametrize("fault", ["slow link", "black hole"])
async def test_cancel_during_upload_writes_nothing(
    client_class, observer, proxy, method, fault, cancel_method
):
    async def run_operation(cancel):
        def generate_rows():
            yield from [("x" * 1000,)] * 1000
            proxy.black_hole() if fault == "black hole" else proxy.throttle(1000)
            asyncio.get_running_loop().call_later(0.05, cancel)
            yield from [("x" * 1000,)] * 100_000

        if method == "copy":
            await db.copy_records_to_table("ledger", records=generate_rows())
        else:
            await db.executemany(INSERT_QUERY, generate_rows())

    async with create_single_session_client(
        client_class, proxy.dsn, health_check_timeout=0.5
    ) as db:
        assert await cancel_method(run_operation)
        proxy.heal()
        await assert_session_clean(db, observer)
    assert await observer.fetchval("SELECT count(*) FROM ledger") == 0


@pytest.mark.parametrize("timeout_name", ["timeout", "command_timeout"])
async def test_executemany_timeout_during_upload_leaves_session_clean(
    observer, proxy, timeout_name
):
    options = {"command_timeout": 1} if timeout_name == "command_timeout" else {}
    async with ResilientConnection(proxy.dsn, **FAST_HEALTH_CHECK, **options) as db:
        await observer.execute("BEGIN; LOCK ledger")
        with pytest.raises(TimeoutError):
            await db.executemany(
                "SELECT query_to_xml('TABLE ledger', true, true, ''), length($1)",
                [("x" * 1000,)] * 100_000,
                timeout=0.5 if timeout_name == "timeout" else None,
            )
        await observer.execute("COMMIT")
        await assert_session_clean(db, observer)


@parametrize_cancel_method
async def test_copy_cancelled_after_disconnect_is_not_retried(db, observer, proxy, cancel_method):
    attempts = []

    async def run_operation(cancel):
        async def generate_chunks():
            yield b"x\n"
            attempts.append(None)
            if len(attempts) == 1:
                proxy.cut()
                await wait_until(lambda: db.stats().reconnects)
                cancel()
                await asyncio.sleep(60)

        await db.run_transaction(
            lambda conn: conn.copy_to_table("ledger", source=generate_chunks())
        )

    assert await cancel_method(run_operation)
    assert len(attempts) == 1
    await assert_session_clean(db, observer)


@parametrize_cancel_method
@pytest.mark.parametrize("at_end", [False, True])
async def test_cancel_during_download_leaves_session_clean(db, observer, cancel_method, at_end):
    async def consume_chunk(chunk):
        await asyncio.sleep(0)

    large_query = "SELECT generate_series(1, 1000000000)"
    for step in range(4):
        assert await cancel_at(
            step, at_end, cancel_method, db.copy_from_query(large_query, output=consume_chunk)
        )
        await assert_session_clean(db, observer)


async def test_terminate_during_cancel_request_leaves_no_unretrieved_exception(db, postgres):
    for iteration_count in range(8):
        async with db.acquire() as conn:
            call = asyncio.create_task(conn.execute("SELECT pg_sleep(60)"))
            await asyncio.sleep(0)
            call.cancel()
            for _ in range(iteration_count):
                await asyncio.sleep(0)
            conn.terminate()
            await asyncio.wait([call])
    await db.close()
    gc.collect()  # Reports each future with an unretrieved exception.
    assert call.cancelled()


@pytest.mark.parametrize("row_count", [1, 100_000])
async def test_copy_output_error_does_not_block_next_caller(observer, proxy, row_count):
    async def consume_chunk(chunk):
        raise LookupError

    async with ResilientConnection(proxy.dsn, health_check_timeout=600) as db:
        with pytest.raises(LookupError):
            await db.copy_from_query(
                f"SELECT generate_series(1, {row_count})", output=consume_chunk
            )
        async with asyncio.timeout(20):
            await assert_session_clean(db, observer)


@pytest.mark.parametrize("method", ["executemany", "copy"])
async def test_upload_source_error_writes_nothing_and_keeps_session(db, method):
    def generate_rows():
        yield from [("x" * 1000,)] * 1000
        raise LookupError

    pid = await db.fetchval(BACKEND_PID_QUERY)
    with pytest.raises(LookupError):
        if method == "copy":
            await db.copy_records_to_table("ledger", records=generate_rows())
        else:
            await db.executemany(INSERT_QUERY, generate_rows())
    assert await db.fetchrow("SELECT pg_backend_pid(), count(*) FROM ledger") == (pid, 0)


async def test_timeout_inside_savepoint_leaves_transaction_usable(db, postgres):
    async with db.transaction():
        await db.execute(INSERT_QUERY, "kept")
        with pytest.raises(TimeoutError):
            async with db.transaction():
                await db.execute(INSERT_QUERY, "rolled back")
                await db.execute("SELECT pg_sleep(60)", timeout=0.05)
    assert postgres.sql("TABLE ledger") == "kept"


@pytest.mark.parametrize("at_end", [False, True])
async def test_transaction_after_cancelled_savepoint_commits_or_raises(db, observer, at_end):
    async def insert_in_savepoint(marker):
        async with db.transaction():
            await db.executemany(INSERT_QUERY, [(marker,)] * 2)

    count_query = "SELECT count(*) FROM ledger WHERE marker = $1"
    for step in range(6):
        committed = False
        with contextlib.suppress(ConnectionLostError, asyncpg.InFailedSQLTransactionError):
            async with db.transaction():
                await db.execute(INSERT_QUERY, f"outer {step}")
                await cancel_at(
                    step, at_end, cancel_with_anyio, insert_in_savepoint(f"inner {step}")
                )
            committed = True
        await assert_session_clean(db, observer)
        assert await observer.fetchval(count_query, f"outer {step}") == committed
        assert await observer.fetchval(count_query, f"inner {step}") in {0, 2 * committed}
