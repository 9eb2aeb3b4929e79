"""The conditions under which `run_transaction` retries its function."""

import asyncio
import contextlib

import asyncpg
import pytest
from support import FAST_HEALTH_CHECK, get_sorted_values

from asyncpg_resilient import ConnectionLostError, ResilientError, ResilientPool
from asyncpg_resilient.testing import Postgres

INSERT_PAYMENT = "INSERT INTO payments VALUES ($1)"
MIN_TRANSACTION_COUNT = 1000


@pytest.fixture(scope="module")
def server():
    with Postgres(settings={"deadlock_timeout": "20ms"}) as server:
        yield server


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE payments (id int);
        CREATE TABLE accounts AS SELECT generate_series(1, 2) AS id, 0 AS balance"""
    )
    return server


@pytest.mark.parametrize("fault", ["reset", "silence"])
async def test_run_transaction_with_disconnect_before_commit_commits_once(
    client_class, postgres, proxy, fault
):
    cut_points = [
        ("Parse", INSERT_PAYMENT, "before", 2),
        ("Execute", "BEGIN", "answered", 2),
        ("Execute", INSERT_PAYMENT, "answered", 2),
        ("Execute", "pg_current_xact_id", "answered", 2),
    ]
    attempts = []

    async def insert_payment(conn):
        attempts.append(payment_id)
        await conn.execute(INSERT_PAYMENT, payment_id)
        return payment_id

    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        for payment_id, (message, containing, when, expected_attempt_count) in enumerate(
            cut_points
        ):
            cut = proxy.cut_at(message, containing=containing, when=when, by=fault)
            assert await db.run_transaction(insert_payment) == payment_id
            assert (cut.count, attempts.count(payment_id)) == (1, expected_attempt_count)
    assert get_sorted_values(postgres, "payments") == [0, 1, 2, 3]


async def test_run_transaction_with_suppressed_disconnect_error_is_retried(db, postgres, proxy):
    async def insert_payment(conn):
        with contextlib.suppress(Exception):
            await conn.execute(INSERT_PAYMENT, 1)

    proxy.cut_at("Execute", containing=INSERT_PAYMENT, when="answered")
    await db.run_transaction(insert_payment)
    assert get_sorted_values(postgres, "payments") == [1]


async def test_run_transaction_with_repeated_disconnects_stops_at_max_attempts(db, postgres, proxy):
    cut = proxy.cut_at("Execute", containing=INSERT_PAYMENT, when="answered", times=100)
    with pytest.raises(ConnectionLostError):
        await db.run_transaction(lambda conn: conn.execute(INSERT_PAYMENT, 1), max_attempts=4)
    assert (cut.count, get_sorted_values(postgres, "payments")) == (4, [])


@pytest.mark.parametrize(
    "error",
    [
        LookupError(),
        ConnectionResetError(),
        TimeoutError(),
        asyncpg.UniqueViolationError(),
        asyncpg.ConnectionDoesNotExistError("of another database"),
        ConnectionLostError("of another client"),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_run_transaction_with_function_error_rolls_back_and_raises_it(db, postgres, error):
    attempts = []

    async def insert_payment(conn):
        attempts.append(await conn.execute(INSERT_PAYMENT, 1))
        raise error

    with pytest.raises(type(error)) as raised:
        await db.run_transaction(insert_payment)
    assert (raised.value, len(attempts), get_sorted_values(postgres, "payments")) == (error, 1, [])


async def test_run_transaction_with_serialization_failure_is_retried(db, postgres):
    balances = []

    async def increment_balance(conn):
        balances.append(await conn.fetchval("SELECT balance FROM accounts WHERE id = 1"))
        if len(balances) == 1:
            postgres.sql("UPDATE accounts SET balance = 10")
        await conn.execute("UPDATE accounts SET balance = $1 WHERE id = 1", balances[-1] + 1)

    await db.run_transaction(increment_balance, isolation="serializable")
    assert balances == [0, 10]
    assert postgres.sql("SELECT balance FROM accounts WHERE id = 1") == "11"


async def test_run_transaction_with_repeated_serialization_failure_stops_at_max_attempts(
    db, postgres
):
    attempts = []

    async def raise_serialization_failure(conn):
        attempts.append(await conn.execute(INSERT_PAYMENT, 1))
        await conn.execute("DO 'BEGIN RAISE serialization_failure; END'")

    with pytest.raises(asyncpg.SerializationError):
        await db.run_transaction(raise_serialization_failure, max_attempts=3)
    assert (len(attempts), get_sorted_values(postgres, "payments")) == (3, [])


async def test_run_transaction_with_deadlock_is_retried(postgres):
    lock_barrier = asyncio.Barrier(2)
    attempts = []

    def create_transfer(first_id, second_id):
        async def update_accounts(conn):
            attempts.append(first_id)
            await conn.execute("UPDATE accounts SET balance = balance + 1 WHERE id = $1", first_id)
            if attempts.count(first_id) == 1:
                await lock_barrier.wait()
            await conn.execute("UPDATE accounts SET balance = balance + 1 WHERE id = $1", second_id)

        return update_accounts

    async with ResilientPool(postgres.dsn) as db:
        await asyncio.gather(
            db.run_transaction(create_transfer(1, 2)), db.run_transaction(create_transfer(2, 1))
        )
    assert len(attempts) > 2
    assert postgres.sql("SELECT balance FROM accounts").split() == ["2", "2"]


async def test_run_transaction_with_outdated_cached_statement_is_retried(db, postgres):
    async def insert_payment(conn):
        await conn.execute(INSERT_PAYMENT, 1)
        return len(await conn.fetchrow("SELECT * FROM accounts"))

    assert await db.run_transaction(insert_payment) == 2
    postgres.sql("ALTER TABLE accounts ADD owner text")
    assert await db.run_transaction(insert_payment) == 3
    assert get_sorted_values(postgres, "payments") == [1, 1]


async def run_in_context_manager(db, function, **options):
    async with db.transaction(**options) as conn:
        return await function(conn)


def run_in_run_transaction(db, function, **options):
    return db.run_transaction(function, **options)


@pytest.mark.parametrize("run_transaction", [run_in_context_manager, run_in_run_transaction])
@pytest.mark.parametrize("readonly", [False, True])
async def test_commit_after_suppressed_sql_error_raises_in_failed_transaction(
    db, postgres, run_transaction, readonly
):
    async def suppress_sql_error(conn):
        with contextlib.suppress(asyncpg.PostgresError):
            await conn.execute(INSERT_PAYMENT, 1)
            await conn.execute("SELECT 1 / 0")

    with pytest.raises(asyncpg.InFailedSQLTransactionError):
        await run_transaction(db, suppress_sql_error, readonly=readonly)
    assert get_sorted_values(postgres, "payments") == []


@pytest.mark.parametrize("run_transaction", [run_in_context_manager, run_in_run_transaction])
async def test_commit_after_explicit_rollback_raises_interface_error(db, postgres, run_transaction):
    with pytest.raises(asyncpg.InterfaceError, match="ended by a statement"):
        await run_transaction(
            db, lambda conn: conn.execute("INSERT INTO payments VALUES (1); ROLLBACK")
        )
    assert get_sorted_values(postgres, "payments") == []


@pytest.mark.parametrize(
    ("lost_at", "message"),
    [("COMMIT", "outcome is unknown"), ("SELECT 'afterwards'", "ended by a statement")],
)
async def test_run_transaction_with_explicit_commit_is_not_retried(
    db, postgres, proxy, lost_at, message
):
    async def insert_payment(conn):
        await conn.execute(INSERT_PAYMENT, 1)
        await conn.execute("COMMIT")
        await conn.execute("SELECT 'afterwards'")

    proxy.cut_at("Query", containing=lost_at, when="answered")
    with pytest.raises((ResilientError, asyncpg.InterfaceError), match=message):
        await db.run_transaction(insert_payment)
    assert get_sorted_values(postgres, "payments") == [1]


async def test_run_transaction_inside_transaction_raises_interface_error(db):
    async with db.transaction():
        with pytest.raises(asyncpg.InterfaceError, match="inside a transaction"):
            await db.run_transaction(lambda conn: conn.execute(INSERT_PAYMENT, 1))


@contextlib.asynccontextmanager
async def terminate_periodically(postgres, interval, is_due=lambda: True):
    """Terminate all client backends every `interval` seconds if `is_due()`. Yield their pids."""
    admin_conn, terminated_pids, should_stop = await asyncpg.connect(postgres.dsn), [], False

    async def terminate_until_stopped():
        while not should_stop:
            await asyncio.sleep(interval)
            if not is_due():
                continue
            rows = await admin_conn.fetch(
                "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            terminated_pids.extend(row["pid"] for row in rows)

    terminator_task = asyncio.create_task(terminate_until_stopped())
    try:
        yield terminated_pids
    finally:
        should_stop = True
        await terminator_task
        await admin_conn.close()


async def test_run_transaction_with_termination_every_100_ms_commits_each_once(
    client_class, postgres
):
    payment_ids, committed_ids, progressed_writers = iter(range(10**9)), [], set()

    def take_progress():
        """On a slow machine, reconnecting can take the whole interval, and use up all attempts."""
        if has_progress := len(progressed_writers) == 3:
            progressed_writers.clear()
        return has_progress

    async def write_repeatedly():
        while len(committed_ids) < MIN_TRANSACTION_COUNT or len(terminated_pids) < 20:

            async def insert_payment(conn, payment_id=next(payment_ids)):  # noqa: B008
                await conn.execute(INSERT_PAYMENT, payment_id)
                return payment_id

            committed_ids.append(await db.run_transaction(insert_payment))
            progressed_writers.add(asyncio.current_task())

    async with (
        client_class(postgres.dsn) as db,
        terminate_periodically(postgres, 0.1, take_progress) as terminated_pids,
    ):
        await asyncio.gather(*(write_repeatedly() for _ in range(3)))
    assert get_sorted_values(postgres, "payments") == sorted(committed_ids)


async def test_writes_with_periodic_termination_report_correct_outcomes(client_class, postgres):
    async def insert_in_transaction(payment_id):
        async with db.transaction():
            await db.executemany(INSERT_PAYMENT, [(payment_id,)])

    write_functions = [
        lambda payment_id: db.execute(INSERT_PAYMENT, payment_id),
        lambda payment_id: db.execute(f"INSERT INTO payments VALUES ({payment_id})"),
        lambda payment_id: db.executemany(INSERT_PAYMENT, iter([(payment_id,)])),
        lambda payment_id: db.copy_records_to_table("payments", records=iter([(payment_id,)])),
        insert_in_transaction,
    ]
    payment_ids, applied, not_applied = iter(range(10**9)), set(), set()

    async def write_repeatedly(write):
        while len(terminated_pids) < 40:
            try:
                await write(payment_id := next(payment_ids))
                applied.add(payment_id)
            except ResilientError as error:
                if isinstance(error, asyncpg.PostgresConnectionError):
                    not_applied.add(payment_id)

    async with (
        client_class(postgres.dsn) as db,
        terminate_periodically(postgres, 0.05) as terminated_pids,
    ):
        await asyncio.gather(*map(write_repeatedly, write_functions))
    rows = get_sorted_values(postgres, "payments")
    assert len(rows) == len(set(rows))
    assert applied
    assert applied <= set(rows)
    assert not_applied.isdisjoint(rows)


async def test_run_transaction_starting_with_prepare_or_cursor_is_in_transaction(db):
    async def prepare_only(conn):
        await conn.prepare("SELECT 1")
        return conn.is_in_transaction()

    async def read_cursor(conn):
        return [row[0] async for row in conn.cursor("SELECT 2")]

    assert await db.run_transaction(read_cursor) == [2]
    assert await db.run_transaction(prepare_only) is True


async def test_run_transaction_with_invalid_enum_value_repeats_at_most_once(db, postgres):
    postgres.sql("CREATE TYPE color AS ENUM ('red')")
    calls = []

    async def select_invalid_value(conn):
        calls.append(conn)
        await conn.fetchval("SELECT $1::color", "blue")

    with pytest.raises(asyncpg.InvalidTextRepresentationError):
        await db.run_transaction(select_invalid_value)
    assert len(calls) <= 2


async def test_commit_marker_does_not_replace_an_unnamed_prepared_statement(db, postgres):
    postgres.sql("CREATE TABLE visits (id int)")

    async def insert_twice(conn):
        statement = await conn.prepare("INSERT INTO visits VALUES (1)", name="")
        await statement.fetch()
        await statement.fetch()

    await db.run_transaction(insert_twice)
    assert postgres.sql("SELECT count(*) FROM visits") == "2"


async def test_executemany_that_fails_while_sending_leaves_the_transaction_open(db, postgres):
    postgres.sql("CREATE TABLE notes (body text)")
    rows = [("x" * 1024,)] * 1024 + [(0,)]  # the last row fails after several writes

    async def continue_then_fail(conn):
        with pytest.raises(asyncpg.DataError):
            await conn.executemany("INSERT INTO notes VALUES ($1)", rows)
        await conn.execute("INSERT INTO notes VALUES ('y')")
        raise LookupError

    with pytest.raises(LookupError):
        await db.run_transaction(continue_then_fail)
    assert postgres.sql("SELECT count(*) FROM notes") == "0"
