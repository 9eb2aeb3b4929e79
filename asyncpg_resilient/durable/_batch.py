"""The result of one read of a channel: a batch of messages, or a gap."""

import struct
from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import repeat
from typing import Literal, NamedTuple

import asyncpg

from ._values import Message, Position, ServerHistory

READ_SQL = "CALL resilient.read_packed($1, $2, NULL, NULL, NULL, NULL, NULL, NULL, NULL)"
MESSAGE_OVERHEAD_BYTES = 256
POSTGRES_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)


class Batch:
    """The messages, possibly none, that directly follow the position `start`.

    Attributes:
        ids: The id of each message.
        end: The position after the last message.
    """

    def __init__(self, row: asyncpg.Record, channel: str, start: Position) -> None:
        headers = row["packed_headers"] or b""
        values = struct.unpack(f"!{len(headers) // 8}q", headers)
        self._channel = channel
        self._payloads: bytes = row["packed_payloads"] or b""
        self._microseconds = values[1::2]
        self.ids: tuple[int, ...] = values[::2]
        self.start = start
        self.end = Position(self.ids[-1], start.history) if self.ids else start
        self.byte_count = len(self._payloads) + MESSAGE_OVERHEAD_BYTES * len(self.ids)
        self.has_more: bool = row["has_more"]

    @cached_property
    def messages(self) -> list[Message]:
        """The messages. A reader unpacks them, while the server already reads the next batch."""
        offsets = map(timedelta, repeat(0), repeat(0), self._microseconds)
        times = map(POSTGRES_EPOCH.__add__, offsets)
        texts = self._payloads.decode(errors="backslashreplace").split("\0")
        self._payloads, self._microseconds = b"", ()
        return list(map(Message, self.ids, repeat(self._channel), texts, times))

    def find_next_index(self, position: Position) -> int | None:
        """Return the index of the message that directly follows `position`, if it is here.

        Only an exact id proves that the reader's messages are a prefix of this batch's history.
        """
        index = bisect_right(self.ids, position.message_id)
        if index == len(self.ids):
            return None
        previous_id = self.ids[index - 1] if index else self.start.message_id
        return index if position == (previous_id, self.start.history) else None


class MissingMessages(NamedTuple):
    """Messages after a position may be missing. The reader continues from `resume_position`."""

    reason: Literal["pruned", "failover"]
    resume_position: Position


def get_history(row: asyncpg.Record) -> ServerHistory:
    """Return the history that a routine's result reports."""
    return ServerHistory(row["installation_id"], row["timeline"])


def parse_read_result(
    row: asyncpg.Record, channel: str, start: Position
) -> Batch | MissingMessages:
    """Interpret the result of `READ_SQL` for a reader at `start`."""
    history = get_history(row)
    # No failover can be proven lossless: a lost message leaves no trace on the new primary.
    if history != start.history and row["gap_reason"] != "failover":
        return MissingMessages("failover", Position(start.message_id, history))
    if row["gap_reason"] is not None:
        return MissingMessages(row["gap_reason"], Position(row["reached_id"], history))
    return Batch(row, channel, start)
