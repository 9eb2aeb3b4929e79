"""Changing the stored position of a named reader."""

import asyncpg

from .._client.base import ResilientClient
from .._config.options import Connection
from .._sql.quoting import validate_channel
from ._reader import fetch_end_position
from ._routines import fetch_rows
from ._validation import (
    is_in_transaction,
    require_no_transaction,
    validate_client,
    validate_message_id,
    validate_reader_name,
)

SEEK_SQL = "SELECT resilient.seek($1, $2, $3)"
FORGET_SQL = "CALL resilient.forget($1, $2)"


async def seek(db: ResilientClient, channel: str, name: str, *, after: int | None) -> None:
    """Set a named reader's position, to replay or skip messages. The active process follows.

    Inside a transaction block of `db`, the change takes effect at its commit.

    Args:
        db: The client.
        channel: The channel's name.
        name: The reader's name.
        after: The id of the last message to treat as handled. 0 replays all messages, and None
            skips all that have committed.

    Raises:
        ValueError: The channel has no reader `name`, or `after` is not one of its ids.
        NotInstalledError: `install` has not been called for this database.
        asyncpg.InterfaceError: The call is in the reader's own `consume` handler, or `after` is
            None inside a transaction block.
    """
    validate_client(db)
    validate_channel(channel)
    validate_reader_name(name)
    if after is None:
        require_no_transaction(db, "seek(after=None)")
        after = (await fetch_end_position(db, channel)).message_id
    validate_message_id(after)

    async def set_position(_: Connection | None = None) -> str:
        return str((await fetch_rows(db, SEEK_SQL, channel, name, after))[0][0])

    # A seek is not idempotent: the reader may advance between two executions.
    if is_in_transaction(db):
        outcome = await set_position()
    else:
        outcome = await db.run_transaction(set_position, isolation="read_committed")
    match outcome:
        case "unknown_name":
            raise ValueError(f"durable channel {channel!r} has no reader with name={name!r}")
        case "unknown_id":
            raise ValueError(f"after={after} is not a message id of durable channel {channel!r}")
        case "inside_batch":
            raise asyncpg.InterfaceError(
                f"the consume handler of reader {name!r} cannot seek that reader, because its "
                "transaction stores the position: call seek outside the handler"
            )


async def forget(db: ResilientClient, channel: str, name: str) -> None:
    """Delete a named reader's position, so that its unhandled messages can be pruned.

    A process that still reads under that name registers it again.

    Args:
        db: The client.
        channel: The channel's name.
        name: The reader's name. An unknown name is ignored.

    Raises:
        NotInstalledError: `install` has not been called for this database.
        asyncpg.InterfaceError: The call is inside a transaction block of `db`.
    """
    validate_client(db)
    validate_channel(channel)
    validate_reader_name(name)
    require_no_transaction(db, "forget")
    await fetch_rows(db, FORGET_SQL, channel, name)
