"""A durable consumer, for whose lease all clients compete."""

import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import AsyncExitStack

import asyncpg

from asyncpg_resilient import durable

from .caller import Caller
from .component import Component
from .history import Call, Violation
from .operations import DURABLE_CHANNEL

READER_NAME = "consumer"
# `consumed` has no unique index, so that a repeated batch leaves two rows.
SCHEMA = """CREATE TABLE consumed (
    ordinal bigint GENERATED ALWAYS AS IDENTITY, message_id bigint, call_id bigint)"""
INSERT = """INSERT INTO consumed (message_id, call_id)
    SELECT id::bigint, payload::bigint FROM unnest($1::text[], $2::text[]) message (id, payload)"""


class Consumers(Component):
    """`durable.consume` on each client, under one name."""

    async def install(self, admin: asyncpg.Connection) -> None:
        await durable.install(admin)
        await admin.execute(SCHEMA)

    async def start(self, caller: Caller, stack: AsyncExitStack) -> None:
        await durable.consume(
            caller.db, DURABLE_CHANNEL, _store_batch, name=READER_NAME, on_gap=lambda gap: None
        )

    async def describe_lag(self, admin: asyncpg.Connection, first_marker_id: int) -> str:
        message_count = await admin.fetchval(
            "SELECT message_count FROM resilient.get_lag($1, $2)", DURABLE_CHANNEL, READER_NAME
        )
        return "" if message_count == 0 else f"the consumer is {message_count} messages behind"

    async def audit(
        self, admin: asyncpg.Connection, committed_calls: list[Call]
    ) -> Iterable[Violation]:
        rows = await admin.fetch(
            "WITH deleted AS (DELETE FROM consumed RETURNING *) TABLE deleted ORDER BY ordinal"
        )
        row_counts = Counter(row["call_id"] for row in rows)
        violations = [
            Violation("duplicate delivery", f"the consumer stored id {call_id} {count} times")
            for call_id, count in row_counts.items()
            if count > 1
        ]
        violations += [
            Violation("lost message", f"the consumer did not store {call}")
            for call in committed_calls
            if call.is_publisher and call.id not in row_counts
        ]
        violations += [
            Violation("out of order", f"the consumer stored {later} after {earlier}")
            for earlier, later in itertools.pairwise(rows)
            if later["message_id"] < earlier["message_id"]
        ]
        self.history.delivery_counts["consumed messages"] += len(rows)
        return violations


async def _store_batch(conn: asyncpg.Connection, messages: list[durable.Message]) -> None:
    ids = [str(message.id) for message in messages]
    await conn.execute(INSERT, ids, [message.payload for message in messages])
    if any(message.attempt == 1 and int(message.payload) % 50 == 0 for message in messages):
        raise RuntimeError("handler error injected by the soak test")
