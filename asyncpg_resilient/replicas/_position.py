"""Positions in the write-ahead log, their text form, and the lag between them."""

import bisect
import re
from collections import deque
from typing import NamedTuple

_TOKEN_PATTERN = re.compile(r"([0-9a-f]{1,16})-([0-9a-f]{1,8})-([0-9a-f]{1,16})")
# Before alignment. The first page of a segment has the longer header.
_PAGE_HEADER_BYTES, _SEGMENT_HEADER_EXTRA_BYTES = 20, 16


class WalPosition(NamedTuple):
    """A point in the history of a cluster. LSNs on different timelines are not comparable."""

    cluster: int
    timeline: int
    lsn: int

    def is_comparable(self, other: WalPosition) -> bool:
        """Return True if `other` has the same cluster and timeline."""
        return self.timeline == other.timeline and self.cluster == other.cluster

    def has_reached(self, other: WalPosition) -> bool:
        """Return True if a server at this position has each commit before `other`."""
        return self.lsn >= other.lsn and self.is_comparable(other)

    def format_token(self) -> str:
        """Return the consistency token for this position."""
        return f"{self.cluster:x}-{self.timeline:x}-{self.lsn:x}"


def create_position(system_identifier: int, timeline: int, lsn: int) -> WalPosition:
    """Return the position for a server's values. SQL shows the identifier as a signed number."""
    return WalPosition(system_identifier % 2**64, timeline, lsn)


def parse_token(token: str) -> WalPosition:
    """Return the position that `token` names. Raise TypeError or ValueError if it is malformed."""
    if not isinstance(token, str):
        raise TypeError(f"after must be a str, not {type(token).__name__}")
    if (match := _TOKEN_PATTERN.fullmatch(token)) is None:
        raise ValueError(f"after must be a result of get_consistency_token(), not {token[:64]!r}")
    return WalPosition(*(int(field, 16) for field in match.groups()))


def get_record_end(insert_lsn: int, page_size: int, segment_size: int, alignment: int) -> int:
    """Return the end of the last WAL record, which is where replay stops.

    If that is a page boundary, `insert_lsn` points past the header of the next page.
    """
    header_size = -(-_PAGE_HEADER_BYTES // alignment) * alignment
    if insert_lsn % segment_size < page_size:
        header_size += _SEGMENT_HEADER_EXTRA_BYTES
    return insert_lsn - header_size if insert_lsn % page_size == header_size else insert_lsn


class FlushHistory:
    """The times at which the primary had flushed each position. It keeps `max_length` of them."""

    def __init__(self, max_length: int) -> None:
        self._samples = deque[tuple[WalPosition, float]](maxlen=max_length)

    def record_position(self, position: WalPosition, flushed_at: float) -> None:
        """Record that the primary had flushed `position` by the time `flushed_at`."""
        samples = self._samples
        if samples and not position.has_reached(samples[-1][0]):
            samples.clear()
        if not samples or position != samples[-1][0]:
            samples.append((position, flushed_at))

    def compute_lag(self, replayed: WalPosition, measured_at: float) -> float | None:
        """Return the age of the oldest sample beyond `replayed`. None on another timeline."""
        samples = self._samples
        if not samples or not replayed.is_comparable(samples[-1][0]):
            return None
        index = bisect.bisect_right(samples, replayed, key=lambda sample: sample[0])
        return max(measured_at - samples[index][1], 0.0) if index < len(samples) else 0.0
