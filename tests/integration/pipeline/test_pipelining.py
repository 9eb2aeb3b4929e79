"""Concurrent calls share round trips, and each keeps its own result, error and timeout."""

import asyncio
import contextlib
import tracemalloc

import asyncpg
import pytest
from support import (
    count_backends,
    count_rows,
    create_single_session_client,
    get_sorted_values,
    wait_until,
)

from asyncpg_resilient import (
    OutcomeUnknownError,
    ResilientConnection,
    ResilientPool,
    WriteTimeoutError,
)
from asyncpg_resilient._execution import profiles
from asyncpg_resilient.testing import Postgres

SCHEMA = """CREATE TABLE items AS SELECT generate_series(0, 999) AS id;
    CREATE TABLE locked AS SELECT 1 AS id; CREATE TABLE payments (id int PRIMARY KEY);
    CREATE FUNCTION record_payment(id int) RETURNS int LANGUAGE sql
        AS 'INSERT INTO payments VALUES (id) RETURNING id'"""
READ = "SELECT id FROM items WHERE id = $1"
SLEEP = "SELECT $1::int FROM pg_sleep($2)"
UPSERT = "INSERT INTO payments VALUES ($1) ON CONFLICT DO NOTHING"


@pytest.fixture(autouse=True)
def create_schema(postgres):
    postgres.sql(SCHEMA)


@pytest.fixture(autouse=True)
def ignore_machine_load(monkeypatch):
    """On an overloaded machine each statement is slow, and a pool would pipeline none."""
    monkeypatch.setattr(profiles, "FAST_DURATION", 5)
    monkeypatch.setattr(profiles, "MAX_PAUSE", 0.2)


def get_max_depth(client):
    return max((entry.holder_count for entry in client._pool.entries), default=0)


async def measure_max_depth(client, calls):
    """Return the results of `calls`, and the most callers that held one session at once."""
    gathering, max_depth = asyncio.gather(*calls, return_exceptions=True), 0
    while not gathering.done():
        max_depth = max(max_depth, get_max_depth(client))
        await asyncio.sleep(0)
    return gathering.result(), max_depth


async def warm_up(client, *create_calls):
    """Repeat concurrent calls until each kind is pipelined."""
    for create_call in create_calls:

        async def is_pipelined(create_call=create_call):
            calls = (create_call() for _ in range(40))
            return (await measure_max_depth(client, calls))[1] > 1

        await wait_until(is_pipelined)


@pytest.fixture
async def client(client_class, proxy):
    async with create_single_session_client(client_class, proxy.dsn) as client:
        await warm_up(
            client, lambda: client.fetchval(READ, 1), lambda: client.fetchval(SLEEP, 1, 0)
        )
        yield client


async def test_concurrent_reads_share_writes_and_get_their_own_rows(client):
    (entry,) = client._pool.entries

    async def has_shared_writes():
        write_count = entry.transport.write_count
        results = await asyncio.gather(*(client.fetchval(READ, index) for index in range(500)))
        assert results == list(range(500))
        return entry.transport.write_count - write_count < 100

    await wait_until(has_shared_writes)


async def test_pipeline_false_sends_one_statement_at_a_time(client_class, postgres):
    async with create_single_session_client(client_class, postgres.dsn, pipeline=False) as client:
        calls = (client.fetchval(READ, index) for index in range(200))
        assert await measure_max_depth(client, calls) == (list(range(200)), 1)


async def test_pooler_disables_pipelining(postgres, start_pgbouncer):
    pooler = start_pgbouncer(postgres, "session")
    async with ResilientConnection(pooler.dsn, statement_cache_size=10) as client:
        calls = (client.fetchval(READ, index) for index in range(200))
        assert await measure_max_depth(client, calls) == (list(range(200)), 1)


async def test_error_reaches_only_its_own_caller(client):
    query = "SELECT 100 / $1::int"
    await warm_up(client, lambda: client.fetchval(query, 1))
    results, _ = await measure_max_depth(client, (client.fetchval(query, i % 3) for i in range(90)))
    assert [type(result) for result in results[::3]] == [asyncpg.DivisionByZeroError] * 30
    assert results[1::3] + results[2::3] == [100] * 30 + [50] * 30


@pytest.mark.parametrize(
    "query", ["SELECT record_payment($1)", "INSERT INTO payments VALUES ($1) RETURNING id"]
)
async def test_write_is_not_pipelined_so_one_loss_makes_one_outcome_unknown(
    client, postgres, proxy, query
):
    proxy.cut_at("Execute", containing="payment", when="answered", skip=100)
    results, max_depth = await measure_max_depth(
        client, (client.fetchval(query, i) for i in range(200))
    )
    assert [type(result) for result in results].count(OutcomeUnknownError) == 1
    assert (max_depth, count_rows(postgres, "payments")) == (1, 200)


async def test_connection_runs_reads_and_writes_in_arrival_order(postgres):
    count_query = "SELECT count(*) FROM payments WHERE $1"
    async with ResilientConnection(postgres.dsn) as db:
        await warm_up(db, lambda: db.fetchval(count_query, True))
        calls = []
        for index in range(20):
            calls += [db.fetchval(count_query, True) for _ in range(5)]
            calls.append(db.execute(UPSERT, index, idempotent=True))
        results, max_depth = await measure_max_depth(db, calls)
    assert max_depth > 1
    assert results == [result for index in range(20) for result in [index] * 5 + ["INSERT 0 1"]]


async def test_lost_pipeline_retries_each_read(client, proxy):
    cut = proxy.cut_at("Execute", containing="items", when="answered", skip=50)
    results = await asyncio.gather(*(client.fetchval(READ, index) for index in range(200)))
    assert (cut.count, results) == (1, list(range(200)))


async def test_lost_pipeline_retries_each_idempotent_write(postgres, proxy):
    async with ResilientPool(proxy.dsn, max_size=2) as pool:
        await warm_up(pool, lambda: pool.execute(UPSERT, 0, idempotent=True))
        cut = proxy.cut_at("Execute", containing="payments", when="answered", skip=50)
        await asyncio.gather(*(pool.execute(UPSERT, i, idempotent=True) for i in range(200)))
    assert (cut.count, count_rows(postgres, "payments")) == (1, 200)


@pytest.mark.parametrize("interruption", ["timeout", "cancel"])
async def test_interrupted_statement_is_cancelled_and_fails_no_other_call(
    client, postgres, interruption
):
    def start_call(index):
        timeout = 0.2 if index == 5 and interruption == "timeout" else None
        call = client.fetchval(SLEEP, index, 60 if index == 5 else 0, timeout=timeout)
        return asyncio.create_task(call)

    tasks = [start_call(index) for index in range(30)]
    if interruption == "cancel":
        await wait_until(lambda: count_backends(postgres, "wait_event = 'PgSleep'"))
        tasks[5].cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert type(results.pop(5)) in (TimeoutError, asyncio.CancelledError)
    assert results == [index for index in range(30) if index != 5]
    assert client.stats().reconnects == 0


async def test_timeout_of_pipelined_idempotent_write_is_final(postgres):
    query = "INSERT INTO payments SELECT $1 FROM pg_sleep($2) ON CONFLICT DO NOTHING"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await warm_up(pool, lambda: pool.execute(query, 0, 0, idempotent=True))
        calls = [pool.execute(query, 0, 0, idempotent=True) for _ in range(5)]
        calls.append(pool.execute(query, 1, 60, idempotent=True, timeout=0.5))
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(results[-1], WriteTimeoutError)
        assert count_backends(postgres, "wait_event = 'PgSleep'") == 0


async def test_command_timeout_does_not_count_time_behind_other_statements(postgres):
    async with ResilientConnection(postgres.dsn, command_timeout=1) as db:
        await warm_up(db, lambda: db.fetchval(SLEEP, 1, 0))
        results = await asyncio.gather(*(db.fetchval(SLEEP, index, 0.2) for index in range(8)))
    assert results == list(range(8))


async def test_read_blocked_on_lock_delays_no_other_read_of_a_pool(postgres):
    blocked_read = "SELECT id FROM locked WHERE id = $1"
    async with (
        ResilientPool(postgres.dsn, min_size=4, max_size=4) as pool,
        ResilientConnection(postgres.dsn) as other,
    ):
        await warm_up(pool, lambda: pool.fetchval(READ, 1), lambda: pool.fetchval(blocked_read, 1))
        async with other.transaction() as conn:
            await conn.execute("LOCK locked")
            tasks = [
                asyncio.create_task(pool.fetchval(*((blocked_read, 1) if i == 50 else (READ, i))))
                for i in range(200)
            ]
            blocked_task = tasks.pop(50)
            async with asyncio.timeout(20):
                assert await asyncio.gather(*tasks) == [i for i in range(200) if i != 50]
            assert not blocked_task.done()
        assert await blocked_task == 1


async def test_pipelined_statement_sees_no_state_of_the_one_before(postgres):
    query = """SELECT coalesce(current_setting('app.tenant', true), ''),
        current_setting('transaction_read_only'), set_config('app.tenant', $1, false),
        set_config('default_transaction_read_only', 'on', false)"""
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await warm_up(pool, lambda: pool.fetchrow(query, "a", idempotent=True))
        rows = await asyncio.gather(
            *(pool.fetchrow(query, "b", idempotent=True) for _ in range(99))
        )
        assert {tuple(row)[:2] for row in rows} == {("", "off")}
        assert await pool.fetchval("SHOW default_transaction_read_only") == "off"


@pytest.mark.parametrize("command", ["DEALLOCATE ALL", "PREPARE leftover AS SELECT 1"])
async def test_failed_reset_in_pipeline_skips_the_next_statement(postgres, command):
    postgres.sql("""CREATE FUNCTION change_session(command text) RETURNS text LANGUAGE plpgsql AS $$
        DECLARE tenant text := coalesce(current_setting('app.tenant', true), ''); BEGIN
        PERFORM set_config('app.tenant', 'a', false); EXECUTE command; RETURN tenant; END $$""")
    query = "SELECT change_session($1)"
    async with ResilientPool(postgres.dsn, max_size=1) as pool:
        await warm_up(pool, lambda: pool.fetchval(query, "SELECT 1", idempotent=True))
        commands = [command if index % 10 == 5 else "SELECT 1" for index in range(40)]
        tenants = await asyncio.gather(
            *(pool.fetchval(query, c, idempotent=True) for c in commands)
        )
        assert (set(tenants), pool.stats().reconnects) == ({""}, 0)


async def test_stale_statement_in_pipeline_is_prepared_again(client, postgres):
    postgres.sql("ALTER TABLE items ALTER id TYPE bigint")
    results = await asyncio.gather(*(client.fetchval(READ, 2**40 * (i % 2)) for i in range(40)))
    assert results == [0, None] * 20


async def test_100_megabytes_in_flight_complete_with_bounded_buffers(client_class, postgres):
    query, value = "SELECT $1::bytea", bytes(1024 * 1024)

    async def echo_value():
        return await client.fetchval(query, value) == value

    async with create_single_session_client(client_class, postgres.dsn) as client:
        await warm_up(client, lambda: client.fetchval(query, b""))
        with contextlib.ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            assert all(await asyncio.gather(*(echo_value() for _ in range(100))))
            assert tracemalloc.get_traced_memory()[1] < 30 * len(value)


async def test_run_transaction_with_one_write_takes_two_writes(client_class, postgres):
    async with create_single_session_client(client_class, postgres.dsn) as client:
        (entry,) = client._pool.entries
        for payment_id in range(3):
            write_count = entry.transport.write_count
            await client.run_transaction(lambda conn: conn.execute(UPSERT, payment_id))  # noqa: B023
        assert entry.transport.write_count - write_count == 2
    assert count_rows(postgres, "payments") == 3


@pytest.mark.parametrize("args", [(), (1,)], ids=["simple", "prepared"])
async def test_failed_deferred_begin_skips_the_first_statement(client_class, postgres, args):
    standby = postgres.standby()  # it refuses a serializable transaction
    query = "SELECT set_config('app.tenant', 'a', false), " + ("$1::int" if args else "1")
    async with client_class(standby.dsn) as client:
        for _ in range(2):
            with pytest.raises(asyncpg.FeatureNotSupportedError):
                await client.run_transaction(
                    lambda conn: conn.execute(query, *args), isolation="serializable"
                )
        assert not await client.fetchval("SELECT current_setting('app.tenant', true)")
        assert client.stats().reconnects == 0


async def test_run_transaction_allows_set_transaction_and_savepoint_before_first_write(
    db, postgres
):
    async def insert_payments(conn):
        assert conn.is_in_transaction()
        await conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        with contextlib.suppress(asyncpg.DivisionByZeroError):
            async with conn.transaction():
                await conn.execute(UPSERT, 1)
                await conn.execute("SELECT 1 / 0")
        await conn.execute(UPSERT, 2)

    await db.run_transaction(insert_payments)
    assert postgres.sql("TABLE payments") == "2"


async def test_pipelined_call_with_expired_timeout_leaves_no_arguments_for_executemany(
    client, postgres
):
    query = "INSERT INTO payments VALUES ($1)"
    await client.executemany(query, [(1,)])

    async def try_join_with_expired_timeout():
        gathering = asyncio.gather(*(client.fetchval(READ, 1) for _ in range(20)))
        while get_max_depth(client) < 2 and not gathering.done():
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        can_join = get_max_depth(client) > 1 and not client.stats().waiting
        with contextlib.suppress(TimeoutError):
            await client.fetchval(READ, 99, timeout=0)
        await gathering
        return can_join

    await wait_until(try_join_with_expired_timeout)
    await client.executemany(query, [(2,), (3,)])
    assert get_sorted_values(postgres, "payments") == [1, 2, 3]


async def test_close_by_previous_holder_lets_pipelined_statements_finish(postgres):
    async with ResilientConnection(postgres.dsn) as db:
        await warm_up(db, lambda: db.fetchval(SLEEP, 1, 0))
        async with db.acquire():
            with db.suspend_transaction():
                gathering = asyncio.gather(*(db.fetchval(SLEEP, i, 0.05) for i in range(3)))
            await wait_until(lambda: db.stats().waiting == 3)
        assert get_max_depth(db) == 3
    assert await gathering == [0, 1, 2]


async def test_pipelined_write_refused_as_read_only_is_retried_on_the_writable_host(postgres):
    with Postgres() as other:
        other.sql(SCHEMA)
        hosts = {"host": ["127.0.0.1"] * 2, "port": [postgres.port, other.port]}
        async with ResilientPool(postgres.dsn, max_size=1, **hosts) as pool:
            await warm_up(pool, lambda: pool.execute(UPSERT, 0, idempotent=True))
            async with pool.acquire() as conn:
                postgres.sql("ALTER SYSTEM SET default_transaction_read_only = on")
                postgres.sql("SELECT pg_reload_conf()")
                setting = "SELECT current_setting('default_transaction_read_only')::bool"
                await wait_until(lambda: conn.fetchval(setting))
                calls = (pool.execute(UPSERT, i, idempotent=True) for i in range(1, 11))
                gathering = asyncio.gather(*calls)
                await wait_until(lambda: pool.stats().waiting == 10)
            await gathering
        assert count_rows(other, "payments") == 10


async def test_stale_statement_error_just_before_disconnect_is_retried(client, postgres):
    query = "SELECT * FROM items WHERE id = $1"
    await warm_up(client, lambda: client.fetchval(query, 1))
    postgres.sql("ALTER TABLE items ADD note text")
    (entry,) = client._pool.entries
    async with client.acquire():
        with client.suspend_transaction():
            calls = [asyncio.create_task(client.fetchval(query, index)) for index in range(10)]
        await asyncio.sleep(0)
    command_count = entry.transport.command_count
    while entry.transport.command_count == command_count:
        await asyncio.sleep(0)
    postgres.terminate_backends()  # It blocks, so one read has the errors and the FATAL message.
    assert await asyncio.gather(*calls) == list(range(10))


DEFINE_LOOKUP = """CREATE OR REPLACE FUNCTION look_up(id int, seconds float8) RETURNS int
    LANGUAGE sql AS 'SELECT pg_sleep(seconds); {} SELECT id'"""
LOOKUP = "SELECT look_up($1, $2)"


async def test_timeout_of_pipelined_read_that_has_started_to_write_is_unknown(client, postgres):
    postgres.sql(DEFINE_LOOKUP.format(""))
    await warm_up(client, lambda: client.fetchval(LOOKUP, 1, 0))
    postgres.sql(DEFINE_LOOKUP.format("INSERT INTO payments VALUES (id);"))
    async with client.acquire():
        with client.suspend_transaction():
            calls = [client.fetchval(LOOKUP, 1, 60, timeout=1), client.fetchval(READ, 2)]
            gathering = asyncio.gather(*calls, return_exceptions=True)
        await wait_until(lambda: client.stats().waiting == 2)
    error, value = await gathering
    assert (type(error), value, count_rows(postgres, "payments")) == (WriteTimeoutError, 2, 0)


async def test_timeout_of_read_behind_blocked_statement_is_not_unknown(postgres):
    blocked_read = "SELECT id FROM locked WHERE id = $1"
    async with ResilientConnection(postgres.dsn) as db, ResilientConnection(postgres.dsn) as other:
        await warm_up(db, lambda: db.fetchval(READ, 1), lambda: db.fetchval(blocked_read, 1))
        async with other.transaction() as conn:
            await conn.execute("LOCK locked")
            async with db.acquire():
                with db.suspend_transaction():
                    blocked_task = asyncio.create_task(db.fetchval(blocked_read, 1))
                    calls = (db.fetchval(READ, 1, timeout=1) for _ in range(20))
                    gathering = asyncio.gather(*calls, return_exceptions=True)
                await wait_until(lambda: db.stats().waiting == 21)
            assert {type(error) for error in await gathering} == {TimeoutError}
        assert (await blocked_task, db.stats().reconnects) == (1, 0)


async def test_command_timeout_does_not_repeat_queued_read_that_has_started_to_write(postgres):
    postgres.sql(DEFINE_LOOKUP.format("") + "; CREATE SEQUENCE run_count")
    async with ResilientConnection(postgres.dsn, command_timeout=1) as db:
        await warm_up(db, lambda: db.fetchval(LOOKUP, 1, 0), lambda: db.fetchval(SLEEP, 1, 0))
        postgres.sql(DEFINE_LOOKUP.format("SELECT nextval(''run_count'');"))
        async with db.acquire():
            with db.suspend_transaction():
                calls = [db.fetchval(SLEEP, 1, 0.7), db.fetchval(SLEEP, 2, 0.7)]
                calls.append(db.fetchval(LOOKUP, 3, 0))
                gathering = asyncio.gather(*calls, return_exceptions=True)
            await wait_until(lambda: db.stats().waiting == 3)
        assert isinstance((await gathering)[2], OutcomeUnknownError)
    assert postgres.sql("SELECT last_value FROM run_count") == "1"


async def test_pipeline_in_black_hole_sends_few_cancel_requests(proxy):
    checks = {"health_check_interval": 0.5, "health_check_timeout": 1}
    async with ResilientPool(proxy.dsn, max_size=1, **checks) as pool:
        await warm_up(pool, lambda: pool.fetchval(READ, 1))
        cut = proxy.cut_at("Execute", containing="items", by="silence", skip=5)
        connection_count = proxy.accepted
        results = await asyncio.gather(*(pool.fetchval(READ, index) for index in range(40)))
        assert (cut.count, results) == (1, list(range(40)))
        assert proxy.accepted - connection_count < 20
