"""The general operations of the workload. Each records in the history what it writes."""

import asyncio
import io
from typing import Any

import asyncpg

from asyncpg_resilient import durable

from .caller import Caller
from .component import Component
from .history import Call

# `entries` has no unique index, so that a duplicate write leaves two rows.
SCHEMA = """
    CREATE TABLE entries (call_id bigint, padding text);
    CREATE TABLE contended_counter AS SELECT 0 AS value;
    CREATE FUNCTION insert_entry(bigint) RETURNS bigint LANGUAGE sql
        AS 'INSERT INTO entries VALUES ($1) RETURNING call_id';
    CREATE FUNCTION set_owner() RETURNS text LANGUAGE sql STABLE
        AS $$SELECT set_config('soak.owner', 'a view', false)$$;
    CREATE VIEW owner_setter AS SELECT set_owner() AS owner"""
INSERT = "INSERT INTO entries VALUES ($1)"
LEAKED_STATE_QUERY = """SELECT concat_ws(', ',
    nullif(current_setting('soak.owner', true), ''),
    nullif(current_user, 'postgres'),
    CASE WHEN current_setting('soak.init', true) IS DISTINCT FROM 'done' THEN 'no init' END,
    to_regclass('pg_temp.temporary_table'),
    (SELECT min(name) FROM pg_listening_channels() AS name),
    (SELECT min(locktype) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))"""
NOTIFY_CHANNELS = ("news", "more news")
DURABLE_CHANNEL = "durable"
# Inside `acquire()`, a lost session raises asyncpg's own errors.
ASYNCPG_ERRORS = (
    asyncpg.PostgresConnectionError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


class RollbackRequest(Exception):
    """Raised in a transaction block to roll it back."""


async def read_value(caller: Caller) -> None:
    with caller.record_read("fetchval") as call:
        query = "SELECT $1::int8 FROM pg_sleep($2)"
        value = await caller.db.fetchval(query, call.id, caller.choose_duration())
        caller.check_result(call, value, call.id)


async def read_rows(caller: Caller) -> None:
    with caller.record_read("fetch") as call:
        rows = await caller.db.fetch("SELECT generate_series($1::int8, $1 + 199)", call.id)
        caller.check_result(call, [row[0] for row in rows], list(range(call.id, call.id + 200)))


async def copy_rows_out(caller: Caller) -> None:
    with caller.record_read("copy_from_query") as call:
        output = io.BytesIO()
        await caller.db.copy_from_query("SELECT generate_series(1, 3000)", output=output)
        caller.check_result(call, list(map(int, output.getvalue().split())), list(range(1, 3001)))


async def write_row(caller: Caller) -> None:
    query = caller.rng.choice(
        (
            "INSERT INTO entries SELECT $1 FROM pg_sleep($2) RETURNING call_id",
            "SELECT insert_entry($1) FROM pg_sleep($2)",
            "WITH new AS (INSERT INTO entries VALUES ($1) RETURNING call_id)"
            " SELECT call_id FROM new, pg_sleep($2)",
        )
    )
    with caller.record_call(query[:19], row_count=1) as call:
        value = await caller.db.fetchval(query, call.id, caller.choose_duration())
        caller.check_result(call, value, call.id)


async def write_with_timeout(caller: Caller) -> None:
    """A `TimeoutError` that is not an `OutcomeUnknownError` means that nothing was applied."""
    with caller.record_call("timeout=", row_count=1, not_applied_errors=(TimeoutError,)) as call:
        await caller.db.execute(INSERT, call.id, timeout=caller.rng.uniform(0.001, 0.05))


async def write_idempotent_row(caller: Caller) -> None:
    """The statement is idempotent only if its attempts do not overlap."""
    with caller.record_call("idempotent=True", row_count=1) as call:
        await caller.db.execute(
            "INSERT INTO entries SELECT $1 FROM pg_sleep($2)"
            " WHERE NOT EXISTS (SELECT FROM entries WHERE call_id = $1)",
            *(call.id, caller.choose_duration()),
            idempotent=True,
        )


async def write_rows(caller: Caller) -> None:
    with caller.record_call("executemany", row_count=20) as call:
        rows = [(call.id, "x" * caller.rng.choice((1, 4000)))] * call.row_count
        source = caller.rng.choice((rows, iter(rows)))
        await caller.db.executemany("INSERT INTO entries VALUES ($1, $2)", source)


async def copy_rows_in(caller: Caller) -> None:
    with caller.record_call("copy_records_to_table", row_count=20) as call:
        rows = [(call.id, "")] * call.row_count
        source = caller.rng.choice((rows, iter(rows)))
        await caller.db.copy_records_to_table("entries", records=source)


async def _write_and_notify(caller: Caller, conn: Any, call: Call) -> None:
    """Run the body of a transaction: two rows, a notification and a durable message."""
    assert call.channel is not None
    call.may_commit = False
    await conn.execute(INSERT, call.id)
    await caller.db.notify(call.channel, str(call.id))
    await durable.publish(caller.db, DURABLE_CHANNEL, str(call.id))
    await asyncio.sleep(caller.choose_duration())
    await caller.db.execute(INSERT, call.id)
    call.may_commit = True


def _choose_transaction_effects(caller: Caller) -> dict[str, Any]:
    """Return the arguments of `record_call` that describe `_write_and_notify`."""
    return {"row_count": 2, "channel": caller.rng.choice(NOTIFY_CHANNELS), "is_publisher": True}


async def commit_transaction(caller: Caller) -> None:
    with caller.record_transaction("transaction", **_choose_transaction_effects(caller)) as call:
        async with caller.db.transaction() as conn:
            await _write_and_notify(caller, conn, call)


async def roll_back_transaction(caller: Caller) -> None:
    effects = _choose_transaction_effects(caller)
    with caller.record_call("rollback", **effects, not_applied_errors=(RollbackRequest,)) as call:
        async with caller.db.transaction() as conn:
            await _write_and_notify(caller, conn, call)
            raise RollbackRequest


async def roll_back_savepoint(caller: Caller) -> None:
    with caller.record_transaction("transaction with a savepoint", row_count=1) as call:
        async with caller.db.transaction():
            await caller.db.execute(INSERT, call.id)
            await roll_back_transaction(caller)


async def run_transaction(caller: Caller) -> None:
    isolation: Any = caller.rng.choice((None, None, "repeatable_read"))

    async def run_body(conn: Any) -> int:
        if isolation:  # Causes serialization failures, and a row lock that a stale backend keeps.
            await conn.execute("UPDATE contended_counter SET value = value + 1")
        await _write_and_notify(caller, conn, call)
        return call.id

    effects, errors = _choose_transaction_effects(caller), (asyncpg.SerializationError,)
    with caller.record_transaction("run_transaction", **effects, not_applied_errors=errors) as call:
        value = await caller.db.run_transaction(run_body, isolation=isolation)
        caller.check_result(call, value, call.id)


async def run_transaction_with_timeout(caller: Caller) -> None:
    name, errors = "run_transaction with timeout=", (TimeoutError,)
    with caller.record_call(name, row_count=1, not_applied_errors=errors) as call:
        await caller.db.run_transaction(
            lambda conn: conn.execute(INSERT, call.id), timeout=caller.rng.uniform(0.001, 0.03)
        )


async def write_in_acquire(caller: Caller) -> None:
    with caller.record_call("acquire", row_count=1, indeterminate_errors=ASYNCPG_ERRORS) as call:
        async with caller.db.acquire() as conn:
            if caller.is_pool and not caller.network.has_pooler:
                await conn.execute(
                    f"SET soak.owner = 'call {call.id}'; CREATE TEMP TABLE temporary_table ();"
                    f" LISTEN own; SELECT pg_advisory_lock({call.id}); SET ROLE pg_write_all_data"
                )
            await conn.execute(INSERT, call.id)


async def read_with_cursor(caller: Caller) -> None:
    with caller.record_transaction("cursor") as call:
        async with caller.db.transaction(readonly=True) as conn:
            cursor = conn.cursor("SELECT generate_series(1, 30)", prefetch=10)
            caller.check_result(call, [row[0] async for row in cursor], list(range(1, 31)))


async def nest_transaction_in_acquire(caller: Caller) -> None:
    """Only on a connection: calls on a pool do not join its `acquire()` block."""
    if not caller.is_pool:
        operation = caller.rng.choice((commit_transaction, roll_back_transaction, run_transaction))
        with caller.record_call("acquire with a transaction", indeterminate_errors=ASYNCPG_ERRORS):
            async with caller.db.acquire():
                await operation(caller)


async def expire_connections(caller: Caller) -> None:
    if caller.is_pool:
        await caller.db.expire_connections()


async def set_session_state(caller: Caller) -> None:
    """Change a setting outside any block, directly or through a view."""
    if caller.is_pool and not caller.network.has_pooler:
        queries = ("SELECT set_config('soak.owner', 'a call', false)", "SELECT * FROM owner_setter")
        with caller.record_call("set session state"):
            await caller.db.fetchval(caller.rng.choice(queries))


async def check_session_state(caller: Caller) -> None:
    if caller.network.has_pooler:  # In transaction mode, a session has no state of its own.
        return
    with caller.record_call("check session state") as call:
        if leaked_state := await caller.db.fetchval(LEAKED_STATE_QUERY):
            caller.history.record_violation("session state leak", f"{call} found: {leaked_state}")


async def send_notification(caller: Caller) -> None:
    """Use the client's own channel, because NOTIFY also succeeds on a former primary."""
    with caller.record_call("notify", channel=caller.name) as call:
        await caller.db.notify(caller.name, str(call.id))


async def publish_message(caller: Caller) -> None:
    with caller.record_call("publish", is_publisher=True) as call:
        await durable.publish(caller.db, DURABLE_CHANNEL, str(call.id))


async def use_temporary_subscription(caller: Caller) -> None:
    """The call hangs if it receives neither the notification nor a Gap."""
    with caller.record_call("temporary subscription") as call:
        async with caller.db.subscribe(f"temporary {call.id}") as stream:
            await caller.db.notify(f"temporary {call.id}")
            await anext(stream)


async def use_temporary_client(caller: Caller) -> None:
    with caller.record_call("temporary client", row_count=1) as call:
        async with caller.create_client() as db:
            await db.listen("temporary", lambda notification: None)
            await db.execute(INSERT, call.id)


class GeneralOperations(Component):
    """Each public method of the clients, and the `entries` table that all components write to."""

    weights = frozendict(
        {
            read_value: 4,
            read_rows: 1,
            copy_rows_out: 1,
            write_row: 4,
            write_with_timeout: 1,
            write_idempotent_row: 2,
            write_rows: 1,
            copy_rows_in: 1,
            commit_transaction: 2,
            roll_back_transaction: 1,
            roll_back_savepoint: 1,
            run_transaction: 4,
            run_transaction_with_timeout: 1,
            write_in_acquire: 1,
            read_with_cursor: 1,
            nest_transaction_in_acquire: 1,
            expire_connections: 0.1,
            set_session_state: 1,
            check_session_state: 2,
            send_notification: 3,
            publish_message: 1,
            use_temporary_subscription: 1,
            use_temporary_client: 0.2,
        }
    )

    async def install(self, admin: asyncpg.Connection) -> None:
        await admin.execute(SCHEMA)
