"""`hold_lock`: exclusion, release, and the report of a loss."""

import asyncio
import contextlib
import itertools
import sys
from pathlib import Path

import anyio
import asyncpg
import pytest
from support import (
    FAST_HEALTH_CHECK,
    count_backends,
    count_rows,
    create_single_session_client,
    wait_until,
)

from asyncpg_resilient import LockLostError, PoolTimeoutError, ResilientPool
from asyncpg_resilient.testing import FaultProxy

HOLDERS_QUERY = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted"
TERMINATE_HOLDER_QUERY = f"SELECT pg_terminate_backend(pid) FROM ({HOLDERS_QUERY}) AS holders"


def count_locks(postgres):
    return len(postgres.sql(HOLDERS_QUERY).split())


def build_dsn(*servers):
    return f"postgresql://postgres@{','.join(f'127.0.0.1:{s.port}' for s in servers)}/postgres"


async def enter_and_exit(db, key="job", **options):
    async with db.hold_lock(key, **options) as lock:
        return await lock.connection.fetchval("SELECT current_setting('port')::int")


async def test_hold_lock_excludes_others_and_leaves_client_usable(client_class, postgres):
    async with create_single_session_client(client_class, postgres.dsn) as db:
        async with db.hold_lock("job") as lock:
            assert await db.fetchval("SELECT pg_try_advisory_xact_lock($1)", lock.key) is False
            for timeout in (0, 0.5):
                with pytest.raises(TimeoutError):
                    await asyncio.create_task(enter_and_exit(db, timeout=timeout))
            await enter_and_exit(db, "other job", timeout=0)
            with pytest.raises(asyncpg.InterfaceError, match="already holds the lock 'job'"):
                await enter_and_exit(db)
            waiter = asyncio.create_task(enter_and_exit(db))
            await wait_until(
                lambda: count_backends(postgres, "query LIKE '%try_advisory_lock%'") == 2
            )
            assert not waiter.done()
        await waiter
        assert (count_locks(postgres), count_backends(postgres)) == (0, 1)
        with pytest.raises(asyncpg.InterfaceError):
            await lock.connection.execute("SELECT 1")


async def test_lock_key_matches_sql_and_invalid_key_is_refused(postgres):
    key_query = "SELECT ('x' || left(encode(sha256('né'::bytea), 'hex'), 16))::bit(64)::bigint"
    async with ResilientPool(postgres.dsn) as db:
        for key, expected in (("né", await db.fetchval(key_query)), (-(2**63), -(2**63))):
            async with db.hold_lock(key) as lock:
                assert lock.key == expected
        for key, error_class in ((2**63, ValueError), (1.5, TypeError), (True, TypeError)):
            with pytest.raises(error_class, match="key must be"):
                db.hold_lock(key)
        with pytest.raises(ValueError, match="timeout"):
            db.hold_lock("job", timeout=-1)


async def test_lock_is_released_after_error_cancellation_and_open_transaction(postgres):
    postgres.sql("CREATE TABLE items (id int)")
    async with ResilientPool(postgres.dsn) as db:
        for error_class in (KeyError, TimeoutError):
            with pytest.raises(error_class):
                async with db.hold_lock("job", timeout=0):
                    raise error_class
        with anyio.CancelScope() as scope:
            async with db.hold_lock("job", timeout=0) as lock:
                scope.deadline = anyio.current_time() + 0.05
                await lock.connection.execute("SELECT pg_sleep(60)")
        assert scope.cancelled_caught
        async with db.hold_lock("job", timeout=20) as lock:
            await lock.connection.execute("BEGIN; INSERT INTO items VALUES (1)")
        assert (count_locks(postgres), count_rows(postgres, "items")) == (0, 0)


async def test_cancellation_at_each_step_leaves_no_lock(postgres):
    async with ResilientPool(postgres.dsn) as db:
        for step_count in itertools.count():
            task = asyncio.create_task(enter_and_exit(db))
            for _ in range(step_count):
                await asyncio.sleep(0.0005)
            if not task.cancel():
                break
            with pytest.raises(asyncio.CancelledError):
                await task
        assert task.result() == postgres.port
        await wait_until(lambda: count_backends(postgres) == 1)


@pytest.mark.parametrize("fault", ["terminate", "cut", "black_hole"])
@pytest.mark.parametrize("activity", ["idle", "statement", "transaction"])
async def test_loss_cancels_body_and_raises_lock_lost_error(postgres, proxy, fault, activity):
    inject_fault = {
        "terminate": lambda: postgres.sql(TERMINATE_HOLDER_QUERY),
        "cut": proxy.cut,
        "black_hole": proxy.black_hole,
    }[fault]
    async with ResilientPool(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        with pytest.raises(LockLostError, match="the lock 'job' was lost"):
            async with asyncio.timeout(20), db.hold_lock("job") as lock:
                conn = lock.connection
                async with (
                    conn.transaction() if activity == "transaction" else contextlib.nullcontext()
                ):
                    inject_fault()
                    await (
                        conn.execute("SELECT 1") if activity == "statement" else asyncio.Future()
                    )
        assert asyncio.current_task().cancelling() == 0
        await enter_and_exit(db, timeout=20)


async def test_body_that_ignores_loss_cannot_write_and_still_gets_error(postgres):
    postgres.sql("CREATE TABLE items (id int)")
    async with ResilientPool(postgres.dsn) as db:
        with pytest.raises(LockLostError):
            async with db.hold_lock("job") as lock:
                postgres.sql(TERMINATE_HOLDER_QUERY)
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(20)
                with pytest.raises(asyncpg.InterfaceError):
                    await lock.connection.execute("INSERT INTO items VALUES (1)")
        with pytest.raises(LockLostError, match="released it"):
            async with db.hold_lock("job") as lock:
                await lock.connection.execute("SELECT pg_advisory_unlock_all()")
        with pytest.raises(LockLostError):
            async with db.hold_lock("job"):
                postgres.sql(TERMINATE_HOLDER_QUERY)  # the block ends before the loss is detected
    assert count_rows(postgres, "items") == 0


async def test_health_checks_do_not_disturb_statements_of_body(postgres):
    """A ping is due every millisecond."""
    postgres.sql("CREATE TABLE items (id int)")
    output = bytearray()

    async def write_slowly(chunk):
        output.extend(chunk)
        await asyncio.sleep(0.003)

    async def generate_slowly():
        for item_id in range(10):
            yield (item_id,)
            await asyncio.sleep(0.003)

    async with (
        ResilientPool(postgres.dsn, health_check_interval=0.001, health_check_timeout=20) as db,
        db.hold_lock("job") as lock,
    ):
        conn = lock.connection
        for number in range(200):
            assert await conn.fetchval(f"SELECT {number} + $1", 1) == number + 1
            await asyncio.sleep(0.0005)
        await conn.copy_from_query("SELECT generate_series(1, 200000)", output=write_slowly)
        assert len(output.split()) == 200000
        await conn.copy_records_to_table("items", records=generate_slowly())
        async with conn.transaction(isolation="repeatable_read"):
            await asyncio.sleep(0.02)
            await db.execute("INSERT INTO items VALUES (10)")  # no ping has taken the snapshot
            item_ids = []
            async for (item_id,) in conn.cursor("TABLE items", prefetch=1):
                item_ids.append(item_id)
                await asyncio.sleep(0.003)
            assert item_ids == list(range(11))
            with pytest.raises(asyncpg.DivisionByZeroError):
                await conn.execute("SELECT 1 / 0")
            await asyncio.sleep(0.02)


async def test_idle_holder_keeps_lock_beyond_idle_timeout_and_cancel_all(postgres):
    options = {"health_check_interval": 0.02, "health_check_timeout": 0.5}
    async with ResilientPool(postgres.dsn, **options) as db, db.hold_lock("job") as lock:
        assert await lock.connection.fetchval("SHOW idle_session_timeout") == "3120ms"
        await lock.connection.copy_from_query("SELECT 1", output=lambda _: asyncio.sleep(0))
        for task in asyncio.all_tasks():
            if task.get_name().startswith("asyncpg_resilient"):
                task.cancel()
        await asyncio.sleep(3.3)
        assert count_locks(postgres) == 1


async def test_hold_lock_waits_through_outage_beyond_wait_timeout(postgres, proxy):
    async with ResilientPool(proxy.dsn, wait_timeout=0.01, background=True) as db:
        proxy.refuse()
        waiter = asyncio.create_task(enter_and_exit(db))
        with pytest.raises(PoolTimeoutError):
            await enter_and_exit(db, timeout=0.2)
        proxy.cut_at("Query", containing="pg_try_advisory_lock", when="answered")
        proxy.heal()
        assert await waiter == postgres.port


async def test_closing_client_ends_holder_and_waiter(postgres):
    async def hold_forever():
        async with db.hold_lock("job"):
            await asyncio.Future()

    async with ResilientPool(postgres.dsn) as db:
        holder = asyncio.create_task(hold_forever())
        await wait_until(lambda: count_locks(postgres))
        waiter = asyncio.create_task(enter_and_exit(db))
        await wait_until(lambda: count_backends(postgres) == 3)
    errors = await asyncio.gather(holder, waiter, return_exceptions=True)
    assert [type(error) for error in errors] == [LockLostError, asyncpg.InterfaceError]
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_transaction_pooler_is_refused_unless_listen_dsn_bypasses_it(
    postgres, start_pgbouncer
):
    pooler_dsn = start_pgbouncer(postgres, "transaction").dsn
    async with ResilientPool(pooler_dsn) as db:
        with pytest.raises(asyncpg.InterfaceError, match="pooler in transaction mode"):
            await enter_and_exit(db)
        assert count_locks(postgres) == 0
    async with ResilientPool(pooler_dsn, listen_dsn=postgres.dsn) as db:
        await enter_and_exit(db)
    session_dsn = start_pgbouncer(postgres, "session").dsn
    async with ResilientPool(session_dsn, health_check_interval=0.01) as db, db.hold_lock("job"):
        await asyncio.sleep(0.1)
        assert count_locks(postgres) == 1


async def test_lock_is_never_taken_on_standby_and_is_lost_at_promotion(postgres):
    standby = postgres.standby()
    dsn = build_dsn(standby, postgres)
    async with ResilientPool(standby.dsn) as db:
        with pytest.raises(PoolTimeoutError, match="target_session_attrs"):
            await enter_and_exit(db, timeout=0)
    for attrs in ("any", "standby", "prefer-standby"):
        async with ResilientPool(dsn, target_session_attrs=attrs) as db:
            assert await enter_and_exit(db) == postgres.port
    async with ResilientPool(build_dsn(postgres, standby), **FAST_HEALTH_CHECK) as db:
        with pytest.raises(LockLostError):
            async with db.hold_lock("job"):
                standby.promote()  # the former primary stays up
                await asyncio.sleep(20)
        assert await enter_and_exit(db) == standby.port


async def test_three_processes_never_interleave_writes_under_each_fault(postgres):
    postgres.sql("CREATE TABLE job_writes (id serial, process_id int, term int)")
    workers = {}

    async def start_worker():
        proxy = stack.enter_context(FaultProxy(postgres.dsn))
        command = sys.executable, Path(__file__).with_name("lock_worker.py"), proxy.dsn
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        stack.push_async_callback(kill_worker, process)
        workers[process.pid] = process, proxy
        assert await process.stdout.readline() == b"ready\n"

    async def kill_worker(process):
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    async def wait_for_writer(previous_id=None):
        async def get_new_writer():
            last_id = await db.fetchval("SELECT process_id FROM job_writes ORDER BY id DESC")
            return last_id != previous_id and last_id

        return await wait_until(get_new_writer)

    async with ResilientPool(postgres.dsn) as db, contextlib.AsyncExitStack() as stack:
        await asyncio.gather(*(start_worker() for _ in range(3)))
        process_id = await wait_for_writer()
        faults = ["kill", "black_hole", "terminate"] * 2 + ["kill", "partition", "terminate"]
        for fault in faults:
            process, proxy = workers[process_id]
            if fault == "kill":
                process.kill()
            elif fault == "terminate":
                postgres.sql(TERMINATE_HOLDER_QUERY)
            else:
                proxy.black_hole(new=fault == "partition")
            process_id = await wait_for_writer(process_id)
            if fault == "kill":
                await start_worker()
            else:
                proxy.heal()
                assert await process.stdout.readline() == b"lost\n"
                process.stdin.write(b"\n")
        writes = await db.fetch("SELECT process_id, term FROM job_writes ORDER BY id")
    terms = [term for term, _ in itertools.groupby(map(tuple, writes))]
    assert len(terms) == len(set(terms)) > len(faults)
