"""Calling a user's handler for one message at a time, with retries."""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from .._common.retry import call_until_success
from .._common.values import Gap
from .._notifications.subscription import HANDLER_BACKOFF
from ._lease import ReaderLease
from ._reader import Reader
from ._values import Message

type GapHandler = Callable[[Gap], object]


class Delivery:
    """The loop that passes a reader's items to a handler. Subclasses define one attempt."""

    def __init__(
        self, reader: Reader, lease: ReaderLease | None, on_gap: GapHandler | None
    ) -> None:
        self.reader = reader
        self.description = (
            lease.description if lease else f"durable channel {reader.fetcher.channel!r}"
        )
        self._cursor = reader.cursor
        self._lease = lease
        self._on_gap = self._log_gap if on_gap is None else on_gap

    @property
    def is_active(self) -> bool:
        """Whether a handler call may start."""
        return not self._cursor.is_stopped and (self._lease is None or self._lease.is_held)

    async def run(self) -> None:
        """Deliver items until the cursor is stopped."""
        reader, cursor = self.reader, self._cursor
        while not cursor.is_stopped:
            if monotonic() > reader.time_slice_end:
                await reader.yield_to_event_loop()
            elif not self.is_active or (item := cursor.peek()) is None:
                await cursor.changed.wait()
            elif await call_until_success(
                partial(self._attempt_delivery, item),
                HANDLER_BACKOFF,
                partial(self._on_error, item),
                partial(self._wait_for_retry, item),
            ):
                self._on_success(item)

    def _attempt_delivery(self, item: Message | Gap, attempt: int) -> object:
        """Call the handler for the cursor's next item. The result may be awaitable."""
        raise NotImplementedError

    def _on_success(self, item: Message | Gap) -> None:
        """Record that `_attempt_delivery` has returned."""

    def _on_error(self, item: Message | Gap, error: BaseException, attempt: int) -> None:
        subject = "a gap" if isinstance(item, Gap) else f"message {item.id}"
        self._log_handler_error(subject, error, attempt)

    def _log_handler_error(self, subject: str, error: BaseException, attempt: int) -> None:
        text = "the handler of %s failed on %s, attempt %d"
        self.reader.context.log(
            logging.ERROR, text, self.description, subject, attempt, exc_info=error
        )

    def _log_gap(self, gap: Gap) -> None:
        text = "%s may have missed messages (%s)"
        self.reader.context.log(logging.WARNING, text, self.description, gap.reason)

    async def _wait_for_retry(self, item: Message | Gap, delay: float) -> bool:
        """Wait for `delay` and the lease. Return False if the cursor stops or moves first."""
        retry_at = monotonic() + delay
        while not self._cursor.is_stopped and self._cursor.is_next(item):
            if self.is_active and monotonic() >= retry_at:
                return True
            await self._cursor.changed.wait(retry_at - monotonic() if self.is_active else None)
        return False


class MessageDelivery(Delivery):
    """At-least-once delivery, for `listen`: the position is stored after the handler returns."""

    def __init__(
        self,
        reader: Reader,
        lease: ReaderLease | None,
        handler: Callable[[Message], object],
        on_gap: GapHandler | None,
    ) -> None:
        super().__init__(reader, lease, on_gap)
        self._handler = handler

    def _attempt_delivery(self, item: Message | Gap, attempt: int) -> object:
        if isinstance(item, Gap):
            return self._on_gap(item)
        return self._handler(item if attempt == 1 else item._replace(attempt=attempt))

    def _on_success(self, item: Message | Gap) -> None:
        self._cursor.advance(item)
        if self._lease is not None:
            self._lease.schedule_checkpoint()
