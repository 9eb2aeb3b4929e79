"""Batches of notifications, and the accounting of their memory."""

from operator import itemgetter

from .._common.values import Notification

# Estimates for 64-bit CPython.
_NOTIFICATION_BYTES = 112  # the tuple, its pid and its list element
_BATCH_BYTES = 176
_REFERENCE_BYTES = 8
MAX_LONE_BATCH_BYTES = 33_000  # one payload of 7,999 characters, at 4 bytes each

_get_payload = itemgetter(1)


class Batch:
    """Notifications from one socket read. The buffers that receive the same ones share it.

    Attributes:
        size: The estimated bytes of memory.
        sent_after: The monotonic time of the previous read.
    """

    __slots__ = ("_reference_count", "notifications", "sent_after", "size")

    def __init__(self, notifications: list[Notification], sent_after: float) -> None:
        self.notifications = notifications
        self.sent_after = sent_after
        self._reference_count = 0
        item_bytes = _NOTIFICATION_BYTES + notifications[0].channel.__sizeof__()
        payload_bytes = sum(map(str.__sizeof__, map(_get_payload, notifications)))
        self.size = _BATCH_BYTES + len(notifications) * item_bytes + payload_bytes

    def retain(self) -> int:
        """Count one more buffer that holds this batch. Return the bytes that this adds."""
        self._reference_count += 1
        return _REFERENCE_BYTES + self.size if self._reference_count == 1 else _REFERENCE_BYTES

    def release(self) -> int:
        """Undo one `retain`. Return the bytes that this frees."""
        self._reference_count -= 1
        return _REFERENCE_BYTES if self._reference_count else _REFERENCE_BYTES + self.size


class MemoryBudget:
    """The memory of all buffers of one client. A shared batch counts once."""

    __slots__ = ("_max_bytes", "used_bytes")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.used_bytes = 0

    @property
    def is_exceeded(self) -> bool:
        return self.used_bytes > self._max_bytes

    def charge(self, batch: Batch) -> None:
        """Account for a buffer that has stored `batch`."""
        self.used_bytes += batch.retain()

    def refund(self, batch: Batch) -> None:
        """Account for a buffer that has removed `batch`."""
        self.used_bytes -= batch.release()
