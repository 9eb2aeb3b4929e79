"""The immutable values of durable channels."""

from datetime import datetime
from typing import NamedTuple


class Message(NamedTuple):
    """One message of a durable channel.

    Attributes:
        id: Increases within the channel. Ids are not consecutive.
        channel: The channel's name.
        payload: The published text. Bytes with no UTF-8 form appear as backslash escapes.
        published_at: When `publish` ran, by the server's clock.
        attempt: 1, plus the number of times that this process's handler has raised for this
            message. The failure of a batch of several messages counts for none of them.
    """

    id: int
    channel: str
    payload: str
    published_at: datetime
    attempt: int = 1


class ReaderLag(NamedTuple):
    """How far a named reader is behind its channel.

    Attributes:
        channel: The channel's name.
        name: The reader's name.
        message_count: The number of committed messages after the reader's stored position.
        oldest_published_at: When the oldest of them was published, or None if there are none.
        is_active: Whether a process holds the reader's lease.
    """

    channel: str
    name: str
    message_count: int
    oldest_published_at: datetime | None
    is_active: bool


class ServerHistory(NamedTuple):
    """Identifies one sequence of commits. A failover starts another."""

    installation_id: int
    timeline: int


class Position(NamedTuple):
    """The id of the last message that a reader has handled, and the history that it follows."""

    message_id: int
    history: ServerHistory
