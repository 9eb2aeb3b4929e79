"""The public value types."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, NamedTuple

Purpose = Literal["query", "listen"]
EventKind = Literal["connected", "lost", "retrying", "gave_up", "closed"]


def get_utc_now() -> datetime:
    """Return the current time, with its time zone."""
    return datetime.now(UTC)


class ConnectionState(StrEnum):
    """The state of a client. It is `connected` while queries can run and each LISTEN is active."""

    connecting = "connecting"
    connected = "connected"
    reconnecting = "reconnecting"
    closed = "closed"


@dataclass(frozen=True, slots=True)
class ConnectionEvent:
    """The argument of `on_event`.

    Attributes:
        kind: "connected", "lost", "retrying", "gave_up" or "closed".
        purpose: "query" or "listen", the kind of session that the event is about.
        address: The host and port, if one is known.
        error: The reason for a loss or for a failed attempt.
        attempt: The number of connection attempts that have ended in this outage.
        delay: For "retrying", the seconds until the next attempt.
    """

    kind: EventKind
    purpose: Purpose
    address: str | None = None
    error: BaseException | None = None
    attempt: int = 0
    delay: float | None = None


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot of a client. The counters start at its opening.

    Attributes:
        state: The client's state.
        size: The number of open query sessions.
        idle: The number of those that no caller holds.
        waiting: The number of callers that wait for a session.
        channels: The number of channels with a subscriber.
        reconnects: The number of outages that have ended.
        gaps: The number of gaps reported to subscribers.
        down_since: The start of the current outage, or None.
        last_error: The reason for the last loss or failed connection attempt.
        longest_wait: The seconds for which the longest-waiting caller has waited.
        longest_hold: The seconds for which the longest-held session has been held.
        retries: The number of statements and transactions that were retried.
        unknown_outcomes: The number of `OutcomeUnknownError`s raised.
        rejected: The number of `TooManyRequestsError`s raised.
    """

    state: ConnectionState
    size: int = 0
    idle: int = 0
    waiting: int = 0
    channels: int = 0
    reconnects: int = 0
    gaps: int = 0
    down_since: datetime | None = None
    last_error: BaseException | None = None
    longest_wait: float = 0.0
    longest_hold: float = 0.0
    retries: int = 0
    unknown_outcomes: int = 0
    rejected: int = 0


class Notification(NamedTuple):
    """One NOTIFY.

    Attributes:
        channel: The channel's name.
        payload: The text that was sent.
        pid: The process ID of the backend that sent it.
    """

    channel: str
    payload: str
    pid: int = 0


@dataclass(frozen=True, slots=True)
class Gap:
    """Notifications or messages may be missing: read the current state.

    Attributes:
        reason: The cause. "pruned" and "failover" occur only on durable channels.
        since: The earliest time at which a missing one was sent, in UTC.
        until: The latest such time.
        dropped: The number that the client had received, but that overflowed its buffer or whose
            handler failed.
    """

    reason: Literal["reconnect", "overflow", "handler_error", "pruned", "failover"]
    since: datetime = field(default_factory=get_utc_now)
    until: datetime = field(default_factory=get_utc_now)
    dropped: int = 0
