"""The queue of one subscriber: its order, its size limit and its gaps."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from operator import length_hint
from time import monotonic

from .._common.values import Gap, Notification, get_utc_now
from .memory import MAX_LONE_BATCH_BYTES, Batch, MemoryBudget
from .scheduler import DeliveryScheduler

DEFAULT_BUFFER_BYTES = 64 * 1024 * 1024
_EXHAUSTED: Iterator[Notification] = iter(())


def _convert_to_datetime(monotonic_time: float) -> datetime:
    """Return the UTC time that corresponds to a past value of `time.monotonic()`."""
    return get_utc_now() - timedelta(seconds=monotonic() - monotonic_time)


class NotificationBuffer:
    """Batches and gaps in delivery order, for one reader.

    A `Gap` is queued at the position of the loss. While LISTEN is inactive the buffer is
    suspended, and that `Gap` blocks the queue.

    Attributes:
        size: The estimated bytes of the stored batches.
        is_closed: No more notifications will arrive.
        error: The server's reason for rejecting one of `channels`.
    """

    __slots__ = (
        "_accepts_handoff",
        "_budget",
        "_current_batch",
        "_gap_count",
        "_handoff",
        "_is_suspended",
        "_is_wakeup_queued",
        "_max_bytes",
        "_on_gap",
        "_on_ready",
        "_queue",
        "_scheduler",
        "_unread",
        "_unread_sent_after",
        "channels",
        "error",
        "is_closed",
        "size",
    )

    def __init__(
        self,
        channels: frozenset[str],
        max_bytes: int,
        budget: MemoryBudget,
        scheduler: DeliveryScheduler,
        on_gap: Callable[[], None],
    ) -> None:
        self.channels = channels
        self.size = 0
        self.is_closed = False
        self.error: BaseException | None = None
        self._max_bytes = max_bytes
        self._budget = budget
        self._scheduler = scheduler
        self._on_gap = on_gap
        self._on_ready: Callable[[float], None] = _ignore_wakeup
        self._queue: deque[Batch | Gap] = deque()
        self._current_batch: Batch | None = None
        self._unread = _EXHAUSTED  # the rest of `_current_batch`, or an unwrapped handoff
        self._handoff: Notification | None = None  # It precedes `_queue`; `_unread` is exhausted.
        self._unread_sent_after = 0.0
        self._accepts_handoff = False  # The buffer is empty, and the reader is waiting.
        self._gap_count = 0  # in `_queue`
        self._is_suspended = False
        self._is_wakeup_queued = False

    @property
    def is_current(self) -> bool:
        """True if the buffer is open and has no queued `Gap`."""
        return not (self._gap_count or self.is_closed)

    @property
    def has_items(self) -> bool:
        return bool(self._queue or self._handoff) or length_hint(self._unread) > 0

    # The writer's methods.

    def try_hand_off(self, notification: Notification, sent_after: float) -> bool:
        """Pass a lone notification to a waiting reader. Return False if `put` is necessary.

        Like a notification that a handler is processing, it counts against no limit.
        """
        if not self._accepts_handoff:
            return False
        self._accepts_handoff = False
        self._handoff = notification
        self._unread_sent_after = sent_after
        self._scheduler.add_wakeup(self._on_ready)
        return True

    def put(self, batch: Batch) -> None:
        """Store `batch`, and queue the reader's wakeup. The caller then runs a delivery slice."""
        self._accepts_handoff = False
        if self.size + batch.size > self._max_bytes:
            self._release_consumed_batch()
            if self.size + batch.size > self._max_bytes:
                self.overflow(batch)
                return
        self._queue.append(batch)
        self.size += batch.size
        self._budget.charge(batch)
        if not self._is_wakeup_queued:
            self._is_wakeup_queued = True
            self._scheduler.add_wakeup(self._wake_reader)

    def overflow(self, new_batch: Batch | None = None) -> None:
        """Replace the backlog with one `Gap`, followed by the tail of `new_batch` that fits."""
        self._release_consumed_batch()
        self._move_handoff_to_iterator()
        entries = (*self._queue, new_batch)
        send_times = [entry.sent_after for entry in entries if isinstance(entry, Batch)]
        if length_hint(self._unread):
            send_times.append(self._unread_sent_after)
        if not send_times:
            return
        gaps = [entry for entry in entries if isinstance(entry, Gap)]
        since = min([_convert_to_datetime(min(send_times)), *(gap.since for gap in gaps)])
        dropped_count = self.clear() + sum(gap.dropped for gap in gaps)
        tail = new_batch and _take_tail(new_batch, self._max_bytes)
        dropped_count += _count_notifications(new_batch) - _count_notifications(tail)
        self._append_gap(Gap("overflow", since, dropped=dropped_count), is_new=not gaps)
        if tail is not None:
            self.put(tail)
        self.schedule_delivery()

    def suspend(self, since: float) -> None:
        """Record that LISTEN has been inactive since the monotonic time `since`."""
        self._is_suspended = True
        if not (self._queue and isinstance(self._queue[-1], Gap)):
            self._append_gap(Gap("reconnect", _convert_to_datetime(since)), is_new=True)

    def resume(self) -> None:
        """Record that LISTEN is active on all `channels`."""
        self._is_suspended = False
        self.schedule_delivery()

    def close(self, error: BaseException | None = None) -> None:
        """End the input, and notify the reader, which can still take the backlog."""
        self.is_closed = True
        self.error = self.error or error
        self._on_ready(0)

    # The reader's methods.

    def attach_reader(self, on_ready: Callable[[float], None]) -> None:
        """Call `on_ready(slice_deadline)` when `take` may have an item, and on `close`."""
        self._on_ready = on_ready
        self.schedule_delivery()

    def schedule_delivery(self) -> None:
        """Wake the reader in a later event loop iteration."""
        if not self._is_wakeup_queued:
            self._is_wakeup_queued = True
            self._scheduler.add_wakeup(self._wake_reader)
        self._scheduler.schedule_slice()

    def take(self) -> Iterator[Notification] | Gap | None:
        """Return the next `Gap`, an iterator with at least one notification, or None.

        The reader may stop iterating, and gets the rest from the next call. An overflow or `clear`
        exhausts the iterator.
        """
        if self._handoff is not None:
            self._move_handoff_to_iterator()
        if length_hint(self._unread):
            return self._unread
        self._unread = _EXHAUSTED
        if self._current_batch is not None:
            self._release_consumed_batch()
        if not self._queue:
            self._accepts_handoff = self._max_bytes >= MAX_LONE_BATCH_BYTES
            return None
        head = self._queue.popleft()
        if isinstance(head, Batch):
            self._current_batch, self._unread = head, iter(head.notifications)
            self._unread_sent_after = head.sent_after
            return self._unread
        if self._is_suspended:
            self._queue.appendleft(head)
            return None
        self._gap_count -= 1
        return replace(head, until=get_utc_now())

    def take_handoff(self) -> Notification | None:
        """Return the notification from `try_hand_off`, if it is the next item."""
        notification, self._handoff = self._handoff, None
        return notification

    def try_accept_next_handoff(self) -> bool:
        """Call after handling the result of `take_handoff`. Return False if `take` has more."""
        self._accepts_handoff = not self._queue
        return self._accepts_handoff

    def get_earliest_send_time(self) -> datetime:
        """Return the time after which the notifications of the last `take` were sent."""
        return _convert_to_datetime(self._unread_sent_after)

    def clear(self) -> int:
        """Discard the backlog. Return the number of notifications in it."""
        self._move_handoff_to_iterator()
        dropped_count = sum(1 for _ in self._unread)
        self._release_consumed_batch()
        for entry in self._queue:
            if isinstance(entry, Batch):
                dropped_count += len(entry.notifications)
                self._budget.refund(entry)
        self._queue.clear()
        self.size = self._gap_count = 0
        return dropped_count

    def _append_gap(self, gap: Gap, is_new: bool) -> None:
        self._accepts_handoff = False
        self._queue.append(gap)
        self._gap_count += 1
        if is_new:
            self._on_gap()

    def _move_handoff_to_iterator(self) -> None:
        if (notification := self.take_handoff()) is not None:
            self._unread = iter([notification])

    def _release_consumed_batch(self) -> None:
        if (batch := self._current_batch) is not None and not length_hint(self._unread):
            self._current_batch = None
            self._unread = _EXHAUSTED
            self.size -= batch.size
            self._budget.refund(batch)

    def _wake_reader(self, slice_deadline: float) -> None:
        self._is_wakeup_queued = False
        self._on_ready(slice_deadline)


def _ignore_wakeup(slice_deadline: float) -> None:
    """Stand in for the reader until it is attached."""


def _count_notifications(batch: Batch | None) -> int:
    return 0 if batch is None else len(batch.notifications)


def _take_tail(batch: Batch, max_bytes: int) -> Batch | None:
    """Halve `batch` from the front until it fits into `max_bytes`. Return None if nothing does."""
    while batch.size > max_bytes:
        if not (tail := batch.notifications[(len(batch.notifications) + 1) // 2 :]):
            return None
        batch = Batch(tail, batch.sent_after)
    return batch
