"""Opening and closing one reader of a channel."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from .._client.base import ResilientClient
from .._runtime.context import ClientContext
from .._sql.quoting import validate_channel
from ._batch import READ_SQL, get_history
from ._cursor import Cursor
from ._fetcher import ChannelFetcher
from ._registry import FetcherRegistry, get_registry
from ._routines import fetch_rows
from ._validation import require_no_transaction, validate_client, validate_message_id
from ._values import Position

DESCRIBE_POSITION_SQL = "SELECT * FROM resilient.describe_position($1, $2)"
# A reader with a backlog never has to wait, and would otherwise block the event loop.
TIME_SLICE = 0.001


@dataclass(slots=True)
class Reader:
    """An open cursor, and the shared objects that serve it."""

    db: ResilientClient
    context: ClientContext
    registry: FetcherRegistry
    fetcher: ChannelFetcher
    cursor: Cursor
    time_slice_end: float = 0.0

    async def yield_to_event_loop(self) -> None:
        """Let other tasks run, and start a new time slice."""
        await asyncio.sleep(0)
        self.time_slice_end = monotonic() + TIME_SLICE

    async def close(self) -> None:
        """Close the cursor."""
        await self.registry.remove_cursor(self.fetcher, self.cursor)


async def open_reader(db: ResilientClient, channel: str, after: int | None) -> Reader:
    """Return a reader of the messages after the id `after`, or from now on if it is None."""
    validate_client(db)
    validate_channel(channel)
    if after is not None:
        validate_message_id(after)
    require_no_transaction(db, "opening a durable reader")

    (row,) = await fetch_rows(db, DESCRIBE_POSITION_SQL, channel, after)
    if after is None:
        position = await fetch_end_position(db, channel)
    else:
        position = Position(after, get_history(row))
    registry = get_registry(db)
    fetcher, cursor = registry.add_cursor(channel, row["wake_channel"], position)
    reader = Reader(db, db._context, registry, fetcher, cursor)
    try:
        await fetcher.wait_until_listening()
    except BaseException:
        await reader.close()
        raise
    return reader


async def fetch_end_position(db: ResilientClient, channel: str) -> Position:
    """Number the channel's backlog, and return the position after its last message."""
    while True:
        (row,) = await fetch_rows(db, READ_SQL, channel, None)
        if not row["has_more"]:
            return Position(row["reached_id"], get_history(row))
