"""The outcome that each call reports after a disconnect matches the database contents."""

import asyncio
import contextlib
import io

import asyncpg
import psutil
import pytest
from support import FAST_HEALTH_CHECK, count_backends, count_rows, wait_until

from asyncpg_resilient import (
    ConnectionLostError,
    DatabaseUnavailableError,
    OutcomeUnknownError,
    ResilientConnection,
    ResilientError,
    ResilientPool,
)
from asyncpg_resilient.testing import FaultProxy

# Detecting silence takes a second and both client classes share that code, so only one is tested.
parametrize_fault = pytest.mark.parametrize(
    ("client_class", "fault"),
    [(ResilientConnection, "reset"), (ResilientPool, "reset"), (ResilientPool, "silence")],
)


@pytest.fixture
def postgres(server):
    server.terminate_backends()
    server.sql(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE ledger (label text);
        CREATE TABLE numbers AS SELECT generate_series(1, 3) AS n;
        CREATE FUNCTION charge(text) RETURNS text LANGUAGE sql
            AS 'INSERT INTO ledger VALUES ($1) RETURNING label';
        CREATE FUNCTION mislabeled_stable(text) RETURNS text STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN charge($1); END';"""
    )
    return server


def count_rows_by_label(postgres, names):
    labels = postgres.sql("SELECT label FROM ledger").split("\n")
    return {name: labels.count(name) for name in names}


async def copy_to_list(copy, *args):
    output = io.BytesIO()
    await copy(*args, output=output)
    return [int(line) for line in output.getvalue().split()]


async def get_first_column(rows):
    return [row[0] for row in await rows]


async def run_each_with_cut(client_class, postgres, calls, message, **cut_at):
    """Run each call with its own client and proxy. Return each result or error class by name."""

    async def run_with_cut(name):
        async with (
            FaultProxy(postgres.dsn) as proxy,
            client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db,
        ):
            cut = proxy.cut_at(message, **cut_at)
            try:
                outcome = await calls[name](db, name)
            except ResilientError as error:
                assert error.__cause__ is not None
                outcome = type(error)
            assert cut.is_set(), name
            assert await db.fetchval("SELECT 1") == 1  # The stale backend is now terminated.
            return outcome

    return dict(zip(calls, await asyncio.gather(*map(run_with_cut, calls)), strict=True))


# Each write inserts two rows that contain its label.
INSERT_TWO_ROWS = "INSERT INTO ledger VALUES ($1), ($1) RETURNING label"
INSERT_ONE_ROW = "INSERT INTO ledger VALUES ($1) RETURNING label"
PREPARED_WRITES = {
    "execute": lambda db, label, **options: db.execute(INSERT_TWO_ROWS, label, **options),
    "executemany": lambda db, label, **options: db.executemany(
        INSERT_ONE_ROW, [(label,), (label,)], **options
    ),
    "fetch": lambda db, label, **options: db.fetch(INSERT_TWO_ROWS, label, **options),
    "fetchrow": lambda db, label, **options: db.fetchrow(INSERT_TWO_ROWS, label, **options),
    "fetchval": lambda db, label, **options: db.fetchval(INSERT_TWO_ROWS, label, **options),
    "fetchmany": lambda db, label, **options: db.fetchmany(
        INSERT_ONE_ROW, [(label,), (label,)], **options
    ),
    "function": lambda db, label, **options: db.fetch(
        "SELECT charge($1), charge($1) ledger", label, **options
    ),
    "cte": lambda db, label, **options: db.fetch(
        f"WITH w AS ({INSERT_TWO_ROWS}) SELECT * FROM w", label, **options
    ),
}
SIMPLE_WRITES = {
    "script": lambda db, label: db.execute(f"INSERT INTO ledger VALUES ('{label}');" * 2),
    "copy_from_query": lambda db, label: db.copy_from_query(
        INSERT_TWO_ROWS.replace("$1", f"'{label}'"), output=io.BytesIO()
    ),
}
COPY_WRITES = {
    "copy_to_table": lambda db, label: db.copy_to_table(
        "ledger", source=io.BytesIO(f"{label}\n{label}\n".encode())
    ),
    "copy_records_to_table": lambda db, label: db.copy_records_to_table(
        "ledger", records=[(label,), (label,)]
    ),
}
WRITES = PREPARED_WRITES | SIMPLE_WRITES | COPY_WRITES

SELECT_NUMBERS = "SELECT n FROM numbers WHERE n >= $1 ORDER BY n"
PREPARED_READS = {
    "execute": (lambda db, _: db.execute(SELECT_NUMBERS, 1), "SELECT 3"),
    "executemany": (lambda db, _: db.executemany(SELECT_NUMBERS, [(1,), (3,)]), None),
    "fetch": (lambda db, _: get_first_column(db.fetch(SELECT_NUMBERS, 1)), [1, 2, 3]),
    "fetchrow": (lambda db, _: db.fetchrow(SELECT_NUMBERS, 2), (2,)),
    "fetchval": (lambda db, _: db.fetchval(SELECT_NUMBERS, 3), 3),
    "fetchmany": (
        lambda db, _: get_first_column(db.fetchmany(SELECT_NUMBERS, [(2,), (3,)])),
        [2, 3, 3],
    ),
}
COPY_READS = {
    "copy_from_table": (lambda db, _: copy_to_list(db.copy_from_table, "numbers"), [1, 2, 3]),
    "copy_from_query": (lambda db, _: copy_to_list(db.copy_from_query, SELECT_NUMBERS, 2), [2, 3]),
}
SIMPLE_READS = COPY_READS | {"script": (lambda db, _: db.execute("TABLE numbers"), "SELECT 3")}
MULTI_ROW_READS = {name: PREPARED_READS[name] for name in ("execute", "fetch", "fetchmany")}


def build_fault_params(*cases):
    return [pytest.param(*case, id=f"{case[1]}-{case[2]}-{i}") for i, case in enumerate(cases)]


# Disconnect before the statement is sent.


@parametrize_fault
@pytest.mark.parametrize("when", ["before", "answered"])
async def test_write_with_disconnect_at_parse_is_applied_once(client_class, postgres, when, fault):
    calls = PREPARED_WRITES | {
        "copy_records_to_table": COPY_WRITES["copy_records_to_table"],
        "iterator": lambda db, label: db.executemany(INSERT_ONE_ROW, iter([(label,), (label,)])),
        "not idempotent": lambda db, label: db.execute(INSERT_TWO_ROWS, label, idempotent=False),
    }
    outcomes = await run_each_with_cut(
        client_class, postgres, calls, "Parse", containing="ledger", when=when, by=fault
    )
    assert not [name for name, result in outcomes.items() if isinstance(result, type)]
    assert count_rows_by_label(postgres, calls) == dict.fromkeys(calls, 2)


async def test_write_during_outage_waits_and_is_applied_once(db, postgres, proxy):
    proxy.refuse()
    await wait_until(lambda: not db.is_connected)
    calls = asyncio.gather(*(call(db, name) for name, call in WRITES.items()))
    await wait_until(lambda: db.stats().waiting == len(WRITES))
    proxy.heal()
    await calls
    assert count_rows_by_label(postgres, WRITES) == dict.fromkeys(WRITES, 2)


async def test_write_after_wait_timeout_is_not_applied(client_class, postgres, proxy):
    async with client_class(proxy.dsn, background=True, wait_timeout=0.1) as db:
        await db.wait_connected()
        proxy.refuse()
        await wait_until(lambda: not db.is_connected)
        calls = (call(db, name) for name, call in WRITES.items())
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {DatabaseUnavailableError}
        proxy.heal()
        await db.wait_connected()
    assert count_rows(postgres, "ledger") == 0


async def test_write_with_unread_fatal_message_is_applied_once_on_new_session(
    client_class, postgres
):
    async with client_class(postgres.dsn) as db:
        for name, call in WRITES.items():
            await db.fetch("TABLE numbers")
            postgres.terminate_backends()  # Blocks the event loop, so the FATAL message is unread.
            await call(db, name)
    assert count_rows_by_label(postgres, WRITES) == dict.fromkeys(WRITES, 2)


async def test_write_with_unread_connection_reset_is_applied_once_on_new_session(
    db, postgres, proxy
):
    for name, call in WRITES.items():
        await db.fetch("TABLE numbers")
        await wait_until(lambda: db.stats().idle)
        proxy.cut()
        postgres.sql("SELECT 1")  # Blocks the event loop, so the reset is unread.
        await call(db, name)
    assert count_rows_by_label(postgres, WRITES) == dict.fromkeys(WRITES, 2)


async def test_write_with_connection_reset_behind_unread_response_is_applied_once(postgres, proxy):
    async with ResilientPool(proxy.dsn, max_size=1) as pool:
        for name, call in WRITES.items():
            entry = await pool._pool.acquire_entry()
            await entry.session.ping()
            pool._pool.release_entry(entry)  # It sends the session's reset.
            postgres.sql("SELECT 1")  # Blocks the event loop, so the response is unread.
            proxy.cut()
            postgres.sql("SELECT 1")
            await call(pool, name)
    assert count_rows_by_label(postgres, WRITES) == dict.fromkeys(WRITES, 2)


# Disconnect during a read.


@parametrize_fault
@pytest.mark.parametrize(
    ("reads", "message", "when", "skip"),
    build_fault_params(
        (PREPARED_READS, "Parse", "before", 0),
        (PREPARED_READS, "Execute", "after", 0),
        (MULTI_ROW_READS, "DataRow", "after", 1),
        (PREPARED_READS, "ReadyForQuery", "before", 0),
        (SIMPLE_READS, "Query", "before", 0),
        (SIMPLE_READS, "Query", "answered", 0),
        (COPY_READS, "CopyOutData", "before", 0),
    ),
)
async def test_read_with_disconnect_is_retried(
    client_class, postgres, reads, message, when, skip, fault
):
    calls = {name: call for name, (call, _) in reads.items()}
    outcomes = await run_each_with_cut(
        client_class, postgres, calls, message, containing="numbers", when=when, skip=skip, by=fault
    )
    assert outcomes == {name: result for name, (_, result) in reads.items()}


async def test_read_is_retried_at_most_three_times(db, proxy):
    cut = proxy.cut_at("Execute", containing=SELECT_NUMBERS, times=3)
    assert await db.fetchval(SELECT_NUMBERS, 1) == 1
    assert cut.count == 3

    cut = proxy.cut_at("Execute", containing=SELECT_NUMBERS, times=10)
    with pytest.raises(ConnectionLostError, match="safe to try again"):
        await db.fetchval(SELECT_NUMBERS, 1)
    assert cut.count == 4


async def test_read_with_idempotent_false_is_not_retried(db, proxy):
    proxy.cut_at("Execute", containing=SELECT_NUMBERS)
    with pytest.raises(OutcomeUnknownError):
        await db.fetchval(SELECT_NUMBERS, 1, idempotent=False)


async def test_write_with_disconnect_at_every_parse_raises_connection_lost(db, postgres, proxy):
    proxy.cut_at("Parse", containing=INSERT_ONE_ROW, times=1000)
    with pytest.raises(ConnectionLostError):
        await db.execute(INSERT_ONE_ROW, "x")
    assert count_rows(postgres, "ledger") == 0


async def test_read_retry_with_sql_error_propagates_it(db, proxy):
    proxy.cut_at("Execute", containing="1 / n")
    with pytest.raises(asyncpg.DivisionByZeroError):
        await db.fetch("SELECT 1 / n FROM generate_series(0, 1) n")
    assert await db.execute(INSERT_ONE_ROW, "the READ ONLY transaction has ended") == "INSERT 0 1"


async def test_write_in_stable_function_is_blocked_by_read_only_retry(db, postgres, proxy):
    proxy.cut_at("Execute", containing="mislabeled_stable(", when="answered")
    with pytest.raises(OutcomeUnknownError):
        await db.fetchval("SELECT mislabeled_stable('x')")
    assert count_rows(postgres, "ledger") == 1


@parametrize_fault
async def test_copy_out_with_disconnect_is_retried_for_path_but_not_for_stream(
    client_class, postgres, proxy, tmp_path, fault
):
    query = "SELECT generate_series(1, 50000)"
    expected_output = "".join(f"{n}\n" for n in range(1, 50001)).encode()
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("CopyOutData", containing=b"49999\n", by=fault)
        assert await db.copy_from_query(query, output=tmp_path / "out") == "COPY 50000"
        assert cut.is_set()
        assert (tmp_path / "out").read_bytes() == expected_output

        stream = io.BytesIO()
        proxy.cut_at("CopyOutData", containing=b"49999\n", by=fault)
        with pytest.raises(ConnectionLostError, match="input or output"):
            await db.copy_from_query(query, output=stream)
        assert stream.getvalue()
        assert expected_output.startswith(stream.getvalue())


# Disconnect during a write.


@parametrize_fault
@pytest.mark.parametrize(
    ("writes", "message", "when", "possible_row_counts"),
    build_fault_params(
        (PREPARED_WRITES, "Bind", "before", {0}),
        (PREPARED_WRITES, "Sync", "before", {0}),
        (PREPARED_WRITES, "Execute", "after", {0, 2}),
        (PREPARED_WRITES, "Execute", "answered", {2}),
        (PREPARED_WRITES, "DataRow", "after", {0, 2}),
        (SIMPLE_WRITES | COPY_WRITES, "Query", "before", {0}),
        (SIMPLE_WRITES, "Query", "answered", {2}),
        (COPY_WRITES, "CopyData", "after", {0}),
        (COPY_WRITES, "CopyDone", "answered", {2}),
    ),
)
async def test_write_with_disconnect_in_flight_raises_outcome_unknown_without_duplicate(
    client_class, postgres, writes, message, when, possible_row_counts, fault
):
    outcomes = await run_each_with_cut(
        client_class, postgres, writes, message, containing="ledger", when=when, by=fault
    )
    assert outcomes == dict.fromkeys(writes, OutcomeUnknownError)
    assert set(count_rows_by_label(postgres, writes).values()) <= possible_row_counts


def test_only_not_applied_errors_subclass_postgres_connection_error():
    assert issubclass(ConnectionLostError, asyncpg.PostgresConnectionError)
    assert issubclass(DatabaseUnavailableError, asyncpg.PostgresConnectionError)
    assert not issubclass(OutcomeUnknownError, asyncpg.PostgresError | OSError)


async def test_notify_with_lost_response_is_delivered_once(db, postgres, proxy):
    async with ResilientConnection(postgres.dsn) as listener, listener.subscribe("news") as stream:
        proxy.cut_at("Execute", containing="pg_notify", when="answered")
        with pytest.raises(OutcomeUnknownError):
            await db.notify("news", "first")
        await db.notify("news", "second")
        assert [(await anext(stream)).payload for _ in range(2)] == ["first", "second"]


@parametrize_fault
@pytest.mark.parametrize("method", ["executemany", "copy"])
async def test_upload_of_50_mb_with_disconnect_raises_outcome_unknown(
    client_class, postgres, proxy, method, fault
):
    rows = [("x" * 1000,)] * 50_000

    async def generate_lines():
        for _ in range(5000):
            yield b"x" * 9999 + b"\n"

    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        if method == "copy":
            proxy.cut_at("CopyData", skip=10, by=fault)
            upload = db.copy_to_table("ledger", source=generate_lines())
        else:
            proxy.cut_at("Execute", containing="INTO ledger", skip=100, by=fault)
            upload = db.executemany("INSERT INTO ledger VALUES ($1)", rows)
        with pytest.raises(OutcomeUnknownError):
            await upload
        assert await db.fetchval("SELECT count(*) FROM ledger") == 0


@pytest.mark.parametrize(
    ("query", "idempotent", "error"),
    [
        ("SELECT 'ledger'", None, DatabaseUnavailableError),
        ("SELECT count(*) FROM ledger", None, OutcomeUnknownError),  # it could be a view
        ("SELECT charge('ledger')", None, OutcomeUnknownError),
        ("INSERT INTO ledger VALUES ('x')", True, OutcomeUnknownError),
    ],
)
async def test_lost_response_with_lasting_outage_reports_not_applied_only_on_proof(
    client_class, proxy, query, idempotent, error
):
    async with client_class(proxy.dsn, background=True, wait_timeout=0.1) as db:
        await db.wait_connected()
        proxy.cut_at("Execute", containing="ledger", when="answered", then="refuse")
        with pytest.raises(error):
            await db.fetch(query, idempotent=idempotent)


# Statements with `idempotent=True`.


@parametrize_fault
@pytest.mark.parametrize(("when", "expected_row_count"), [("before", 2), ("answered", 4)])
async def test_idempotent_write_with_disconnect_is_retried(
    client_class, postgres, when, expected_row_count, fault
):
    calls = {
        name: lambda db, label: PREPARED_WRITES[label](db, label, idempotent=True)
        for name in PREPARED_WRITES
    }
    outcomes = await run_each_with_cut(
        client_class, postgres, calls, "Execute", containing="ledger", when=when, by=fault
    )
    assert not [name for name, result in outcomes.items() if isinstance(result, type)]
    assert count_rows_by_label(postgres, calls) == dict.fromkeys(calls, expected_row_count)


async def test_idempotent_write_after_last_retry_raises_outcome_unknown(db, postgres, proxy):
    proxy.cut_at("Execute", containing=INSERT_ONE_ROW, when="answered")
    cut = proxy.cut_at("Execute", containing=INSERT_ONE_ROW, times=10)
    with pytest.raises(OutcomeUnknownError):
        await db.execute(INSERT_ONE_ROW, "x", idempotent=True)
    assert (cut.count, count_rows(postgres, "ledger")) == (3, 1)


async def test_idempotent_write_with_close_before_retry_raises_outcome_unknown(db, postgres, proxy):
    cut = proxy.cut_at("Execute", containing=INSERT_ONE_ROW, when="answered", then="refuse")
    call = asyncio.create_task(db.execute(INSERT_ONE_ROW, "x", idempotent=True))
    await wait_until(lambda: cut.is_set() and db.stats().waiting)
    await db.close(0)
    with pytest.raises(OutcomeUnknownError):
        await call
    assert count_rows(postgres, "ledger") == 1


@pytest.mark.parametrize("method", ["executemany", "fetchmany"])
async def test_idempotent_write_with_consumed_iterator_is_not_retried(db, postgres, proxy, method):
    proxy.cut_at("Execute", containing=INSERT_ONE_ROW)
    with pytest.raises(OutcomeUnknownError):
        await getattr(db, method)(INSERT_ONE_ROW, iter([("a",), ("b",)]), idempotent=True)
    assert count_rows(postgres, "ledger") == 0


@contextlib.asynccontextmanager
async def suspend_backend(db):
    async with db.acquire() as conn:  # The exit waits for the pool's reset.
        backend = psutil.Process(conn.get_server_pid())
    backend.suspend()
    try:
        yield
    finally:
        backend.resume()


async def test_idempotent_write_is_retried_only_after_stale_backend_exits(db, postgres, proxy):
    async with suspend_backend(db):
        proxy.cut_at("Query", containing="INTO ledger", when="after")
        call = asyncio.create_task(db.execute("INSERT INTO ledger VALUES ('x')", idempotent=True))
        await wait_until(lambda: db.stats().reconnects)
        done, _ = await asyncio.wait([call], timeout=0.3)
        assert not done
        assert count_rows(postgres, "ledger") == 0
    assert await call == "INSERT 0 1"
    assert count_rows(postgres, "ledger") == 1


async def test_idempotent_write_with_surviving_stale_backend_raises_outcome_unknown(
    client_class, postgres, proxy
):
    async with client_class(proxy.dsn, wait_timeout=2) as db, suspend_backend(db):
        proxy.cut_at("Query", containing="INTO ledger", when="after")
        with pytest.raises(OutcomeUnknownError):
            await db.execute("INSERT INTO ledger VALUES ('x')", idempotent=True)
        assert count_rows(postgres, "ledger") == 0


# Disconnect inside `transaction()` or `acquire()`.


@parametrize_fault
@pytest.mark.parametrize(
    ("writes", "message"),
    [(PREPARED_WRITES, "Execute"), (SIMPLE_WRITES, "Query"), (COPY_WRITES, "CopyDone")],
    ids=["prepared", "simple", "copy"],
)
async def test_transaction_with_disconnect_is_rolled_back(
    client_class, postgres, writes, message, fault
):
    async def write_in_transaction(db, case_name):
        label, _, receiver = case_name.partition(" on ")
        async with db.transaction() as conn:
            await writes[label](conn if receiver == "conn" else db, case_name)

    calls = {
        f"{label} on {receiver}": write_in_transaction
        for label in writes
        for receiver in ("db", "conn")
    }
    outcomes = await run_each_with_cut(
        client_class, postgres, calls, message, containing="ledger", when="answered", by=fault
    )
    assert outcomes == dict.fromkeys(calls, ConnectionLostError)
    assert count_rows(postgres, "ledger") == 0


async def test_transaction_after_reconnect_does_not_continue_on_new_session(db, postgres, proxy):
    with pytest.raises(ConnectionLostError):
        async with db.transaction():
            await db.execute(INSERT_ONE_ROW, "before")
            proxy.cut()
            await wait_until(lambda: db.stats().reconnects)
            for call in (
                db.execute(INSERT_ONE_ROW, "after", idempotent=True),
                db.fetch(SELECT_NUMBERS, 1),
            ):
                with pytest.raises(ConnectionLostError):
                    await call
    assert count_rows(postgres, "ledger") == 0


@pytest.mark.parametrize("statement", ["SAVEPOINT", "RELEASE", "ROLLBACK TO"])
async def test_transaction_with_disconnect_at_savepoint_is_rolled_back(
    db, postgres, proxy, statement
):
    cut = proxy.cut_at("Query", containing=statement, when="answered")
    with pytest.raises(ConnectionLostError):
        async with db.transaction():
            await db.execute(INSERT_ONE_ROW, "outer")
            with contextlib.suppress(ConnectionLostError, LookupError):
                async with db.transaction():
                    await db.execute(INSERT_ONE_ROW, "inner")
                    if statement == "ROLLBACK TO":
                        raise LookupError
    assert cut.is_set()
    assert count_rows(postgres, "ledger") == 0


@parametrize_fault
async def test_begin_with_lost_response_is_retried(client_class, postgres, proxy, fault):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("Query", containing="BEGIN", when="answered", by=fault)
        async with db.transaction():
            await db.execute(INSERT_ONE_ROW, "x")
    assert (cut.count, count_rows(postgres, "ledger")) == (1, 1)


@parametrize_fault
@pytest.mark.parametrize(("when", "expected_row_count"), [("before", 0), ("answered", 1)])
async def test_commit_with_disconnect_raises_outcome_unknown(
    client_class, postgres, proxy, when, expected_row_count, fault
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        proxy.cut_at("Query", containing="COMMIT", when=when, by=fault)
        with pytest.raises(OutcomeUnknownError, match="during COMMIT"):
            async with db.transaction():
                await db.execute(INSERT_ONE_ROW, "x")
        assert await db.fetchval("SELECT count(*) FROM ledger") == expected_row_count


async def test_commit_after_disconnect_raises_connection_lost(client_class, postgres):
    async with client_class(postgres.dsn) as db:
        with pytest.raises(ConnectionLostError):
            async with db.transaction():
                await db.execute(INSERT_ONE_ROW, "x")
                postgres.terminate_backends()
    assert count_rows(postgres, "ledger") == 0


@parametrize_fault
async def test_rollback_with_disconnect_propagates_original_exception(
    client_class, postgres, proxy, fault
):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("Query", containing="ROLLBACK", by=fault)
        with pytest.raises(LookupError):
            async with db.transaction():
                await db.execute(INSERT_ONE_ROW, "x")
                raise LookupError
        assert await db.fetchval("SELECT count(*) FROM ledger") == 0
        assert cut.is_set()
        assert count_backends(postgres, "state = 'idle in transaction'") == 0


@pytest.mark.parametrize("script", ["COMMIT", "SELECT 1; COMMIT; BEGIN"])
async def test_explicit_commit_with_lost_response_raises_outcome_unknown(
    db, postgres, proxy, script
):
    proxy.cut_at("Query", containing="COMMIT", when="answered")
    with pytest.raises(OutcomeUnknownError):
        async with db.transaction():
            await db.execute(INSERT_ONE_ROW, "x")
            await db.execute(script)
    assert count_rows(postgres, "ledger") > 0


@parametrize_fault
async def test_acquired_connection_with_disconnect_raises_asyncpg_error(client_class, proxy, fault):
    async with client_class(proxy.dsn, **FAST_HEALTH_CHECK) as db:
        proxy.cut_at("Execute", containing=SELECT_NUMBERS, by=fault)
        with pytest.raises(asyncpg.ConnectionDoesNotExistError):
            async with db.acquire() as conn:
                await conn.fetch(SELECT_NUMBERS, 1)
        assert await db.fetchval(SELECT_NUMBERS, 1) == 1
