"""Bursts of concurrent calls. Each result and each error must carry its own caller's id."""

import asyncio

import asyncpg

from .caller import Caller, Operation
from .component import Component
from .operations import write_row, write_with_timeout
from .schema_changes import read_changing_view, run_transaction_with_changing_result

SCHEMA = """CREATE FUNCTION echo_with_notice(call_id bigint) RETURNS bigint LANGUAGE plpgsql STABLE
    AS $$ BEGIN RAISE NOTICE 'call %', call_id; RETURN call_id; END $$"""
# The bytes of CommandComplete and ReadyForQuery.
IMITATED_MESSAGES = b"C\0\0\0\rSELECT 1\0Z\0\0\0\5I"
MAX_BURST_SIZE = 40


async def echo_id(caller: Caller) -> None:
    with caller.record_read("echo") as call:
        caller.check_result(call, await caller.db.fetchval("SELECT $1::int8", call.id), call.id)


async def echo_id_with_notice(caller: Caller) -> None:
    with caller.record_call("echo with a notice") as call:
        value = await caller.db.fetchval("SELECT echo_with_notice($1)", call.id)
        caller.check_result(call, value, call.id)


async def echo_protocol_bytes(caller: Caller) -> None:
    with caller.record_read("echo of protocol bytes") as call:
        data = IMITATED_MESSAGES * caller.rng.choices((1, 5000), (9, 1))[0]
        query = "SELECT $1::int8, $2::bytea FROM generate_series(1, 2)"
        rows = await caller.db.fetch(query, call.id, data)
        caller.check_result(call, list(map(tuple, rows)), [(call.id, data)] * 2)


async def echo_id_in_error(caller: Caller) -> None:
    with caller.record_read("echo in an error") as call:
        try:
            result = await caller.db.fetchval("SELECT ('call ' || $1::int8)::int", call.id)
        except asyncpg.InvalidTextRepresentationError as error:
            result = str(error).partition(": ")[2]
        caller.check_result(call, result, f'"call {call.id}"')


async def echo_id_with_timeout(caller: Caller) -> None:
    """The cancel request can reach the server while it runs the next caller's statement."""
    with caller.record_call("echo with timeout=", not_applied_errors=(TimeoutError,)) as call:
        value = await caller.db.fetchval(
            "SELECT $1::int8 FROM pg_sleep($2)",
            *(call.id, caller.rng.uniform(0, 0.005)),
            timeout=caller.rng.uniform(0.001, 0.03),
        )
        caller.check_result(call, value, call.id)


async def echo_id_after_delay(caller: Caller) -> None:
    """A statement that is usually fast can stall a pipeline, which a pool then cancels."""
    with caller.record_read("echo after a delay") as call:
        duration = caller.rng.choices((0, 0.1), (99, 1))[0]
        query = "SELECT $1::int8 AS delayed FROM pg_sleep($2)"
        caller.check_result(call, await caller.db.fetchval(query, call.id, duration), call.id)


async def exchange_setting(caller: Caller) -> None:
    """A pool must reset its session between the statements of a pipeline."""
    if caller.is_pool and not caller.network.has_pooler:
        with caller.record_call("pipelined setting") as call:
            previous_owner = await caller.db.fetchval(
                "SELECT current_setting('soak.owner', true),"
                " set_config('soak.owner', 'call ' || $1::int8, false)",
                call.id,
                idempotent=True,
            )
            if previous_owner:
                detail = f"{call} found the setting of {previous_owner}"
                caller.history.record_violation("session state leak", detail)


async def write_idempotently(caller: Caller) -> None:
    with caller.record_call("pipelined idempotent write", row_count=1) as call:
        value = await caller.db.fetchval(
            "WITH new AS (INSERT INTO entries SELECT $1"
            " WHERE NOT EXISTS (SELECT FROM entries WHERE call_id = $1)) SELECT $1::int8",
            call.id,
            idempotent=True,
        )
        caller.check_result(call, value, call.id)


BURST_WEIGHTS: frozendict[Operation, float] = frozendict(
    {
        echo_id: 10,
        echo_id_with_notice: 1,
        echo_protocol_bytes: 2,
        echo_id_in_error: 2,
        echo_id_with_timeout: 1,
        echo_id_after_delay: 2,
        exchange_setting: 1,
        read_changing_view: 3,
        write_idempotently: 4,
        write_row: 0.3,
        write_with_timeout: 0.5,
        run_transaction_with_changing_result: 0.3,
    }
)


async def run_burst(caller: Caller) -> None:
    """Start many calls in one loop iteration, and cancel a few of them."""
    rng, loop = caller.rng, asyncio.get_running_loop()
    # A write ends a pipeline, so most bursts repeat only a few kinds of call.
    kind_count = rng.choice((1, 2, 3, 20))
    kinds = rng.choices(list(BURST_WEIGHTS), list(BURST_WEIGHTS.values()), k=kind_count)
    operations = rng.choices(kinds, k=rng.randint(2, MAX_BURST_SIZE))
    async with asyncio.TaskGroup() as group:
        for operation in operations:
            task = group.create_task(operation(caller), name=f"{caller.name}: {operation.__name__}")
            if rng.random() < 0.05:
                loop.call_later(rng.expovariate(200), task.cancel)


class Pipelines(Component):
    """Deep pipelines with errors, notices, timeouts, cancellations and stale statements."""

    weights = frozendict({run_burst: 2})

    async def install(self, admin: asyncpg.Connection) -> None:
        await admin.execute(SCHEMA)
