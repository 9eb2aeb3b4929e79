"""Operations whose outcome cannot be inferred from the SQL text or from the enclosing block."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import asyncpg

from .caller import Caller
from .component import Component
from .history import Call
from .operations import INSERT, RollbackRequest

SCHEMA = """
    CREATE FUNCTION insert_stably(bigint) RETURNS bigint LANGUAGE plpgsql STABLE
        AS 'BEGIN RETURN insert_entry($1); END';
    CREATE OPERATOR ### (RIGHTARG = bigint, FUNCTION = insert_stably);
    CREATE VIEW inserting_view AS
        SELECT insert_stably(substring(current_query() FROM 'call ([0-9]+)')::bigint) AS call_id;
    CREATE FUNCTION notify_stably(channel text, call_id bigint) RETURNS bigint LANGUAGE plpgsql
        STABLE AS 'BEGIN PERFORM pg_notify(channel, call_id::text); RETURN call_id; END';
    CREATE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER delay_commit AFTER INSERT ON entries INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.padding = 'slow commit') EXECUTE FUNCTION delay_commit()"""
SLOW_INSERT = "INSERT INTO entries VALUES ($1, 'slow commit')"
# All sessions of a pool can be held by callers that each wait for a second one.
NESTED_CALL_TIMEOUT = 1


async def write_indirectly(caller: Caller) -> None:
    """Write through a STABLE function, an operator or a view."""
    with caller.record_call("indirect write", row_count=1) as call:
        arguments = caller.rng.choice(
            (
                ("SELECT insert_stably($1)", call.id),
                ("SELECT ### $1::int8", call.id),
                (f"SELECT call_id FROM inserting_view /* call {call.id} */",),
            )
        )
        caller.check_result(call, await caller.db.fetchval(*arguments), call.id)


async def notify_indirectly(caller: Caller) -> None:
    """A READ ONLY transaction does not prevent this side effect."""
    with caller.record_call("indirect notification", channel=caller.name) as call:
        await caller.db.fetchval("SELECT notify_stably($1, $2)", caller.name, call.id)


async def commit_row(caller: Caller) -> None:
    with caller.record_transaction("transaction of one row", row_count=1) as call:
        if caller.rng.random() < 0.5:
            await caller.db.run_transaction(lambda conn: conn.execute(INSERT, call.id))
        else:
            async with caller.db.transaction() as conn:
                await conn.execute(INSERT, call.id)


async def commit_slowly(caller: Caller) -> None:
    """After an unknown outcome, a lookup must give the final answer, unless the error denies it."""
    method = caller.rng.choice(("execute", "transaction", "run_transaction"))
    record = caller.record_call if method == "execute" else caller.record_transaction
    timeout, errors = caller.rng.choice((None, 0.05)), (TimeoutError,)
    with record(f"slow commit in {method}", row_count=1, not_applied_errors=errors) as call:
        if method == "execute":
            await caller.db.execute(SLOW_INSERT, call.id, timeout=timeout)
        elif method == "transaction":
            async with caller.db.transaction():
                await caller.db.execute(SLOW_INSERT, call.id)
        else:
            await caller.db.run_transaction(lambda conn: conn.execute(SLOW_INSERT, call.id))
    if call.outcome == "unknown" and "may still commit" not in call.error_text:
        await _look_up_outcome(caller, call)


async def _look_up_outcome(caller: Caller, call: Call) -> None:
    with caller.record_read("lookup after an unknown outcome"):
        if not await caller.db.fetchval("SELECT count(*) FROM entries WHERE call_id = $1", call.id):
            call.record_absence()


async def commit_inside_block(caller: Caller) -> None:
    """The block must fail, without a retry and without a report that nothing was applied."""

    async def run_body(conn: Any) -> None:
        await conn.execute(INSERT, call.id)
        if caller.rng.random() < 0.5:
            await conn.execute(caller.rng.choice(("COMMIT; BEGIN", "SELECT 1; END", "COMMIT")))
        else:
            await conn.fetch(caller.rng.choice(("COMMIT AND CHAIN", "COMMIT")))
        await conn.fetchval("SELECT 1 FROM pg_sleep($1)", caller.choose_duration())

    errors = (asyncpg.InterfaceError,)
    with caller.record_call("COMMIT in a block", row_count=1, indeterminate_errors=errors) as call:
        if caller.rng.random() < 0.5:
            await caller.db.run_transaction(run_body)
        else:
            async with caller.db.transaction() as conn:
                await run_body(conn)
        caller.check_result(call, "no error", "InterfaceError")


async def write_while_iterating(caller: Caller) -> None:
    """The consumer of a generator is outside the transaction that the generator holds."""

    async def stream_rows(call: Call) -> AsyncGenerator[int]:
        async with caller.db.transaction() as conn:
            call.may_commit = False
            async for row in conn.cursor("SELECT generate_series(1, 2)"):
                yield row[0]
            await caller.db.execute(INSERT, call.id)
            call.may_commit = True

    errors = (RollbackRequest,)
    with caller.record_transaction("generator", row_count=1, not_applied_errors=errors) as call:
        async with aclosing(stream_rows(call)) as rows:
            async for _ in rows:
                await _write_outside_transaction(caller, "write by a generator's consumer")
                if caller.rng.random() < 0.3:
                    raise RollbackRequest


async def write_in_suspended_transaction(caller: Caller) -> None:
    errors = (RollbackRequest,)
    with caller.record_call("suspended rollback", row_count=1, not_applied_errors=errors) as call:
        call.may_commit = False
        async with caller.db.transaction():
            await caller.db.execute(INSERT, call.id)
            with caller.db.suspend_transaction():
                await _write_outside_transaction(caller, "write in suspend_transaction")
            raise RollbackRequest


async def _write_outside_transaction(caller: Caller, name: str) -> None:
    """Write while this task holds a session. A connection has no second session."""
    errors = (TimeoutError,) if caller.is_pool else (asyncpg.InterfaceError,)
    with caller.record_call(name, row_count=1, not_applied_errors=errors) as call:
        await caller.db.execute(INSERT, call.id, timeout=NESTED_CALL_TIMEOUT)


class OutcomeOperations(Component):
    """Indirect side effects, slow commits, and unusual transaction scopes."""

    weights = frozendict(
        {
            write_indirectly: 3,
            notify_indirectly: 1,
            commit_row: 1,
            commit_slowly: 3,
            commit_inside_block: 2,
            write_while_iterating: 1.5,
            write_in_suspended_transaction: 0.5,
        }
    )

    async def install(self, admin: asyncpg.Connection) -> None:
        await admin.execute(SCHEMA)
