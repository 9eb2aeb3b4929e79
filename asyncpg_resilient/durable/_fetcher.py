"""Fetching a channel's messages once for all of a client's readers."""

import asyncio
from collections import deque
from weakref import WeakSet

from .._client.base import ResilientClient
from .._common.concurrency import BroadcastEvent
from .._common.values import Gap, Notification
from .._notifications.subscription import Subscription
from ._batch import READ_SQL, Batch, MissingMessages, parse_read_result
from ._cursor import Cursor
from ._executor import HedgedExecutor
from ._routines import retry_until_success
from ._service import Service
from ._values import Position

MAX_RECENT_BATCHES = 64
MAX_RECENT_BYTES = 8 * 1024 * 1024
LEASE_NOTIFICATION = "turn"  # The payload that the schema sends after a release or a seek.


class ChannelFetcher:
    """Runs one read at a time, for the position whose cursors have waited longest.

    While a reader handles one batch of a backlog, the fetcher reads the next one ahead.
    """

    def __init__(
        self, db: ResilientClient, executor: HedgedExecutor, channel: str, wake_channel: str
    ) -> None:
        self.channel = channel
        self.cursors: set[Cursor] = set()
        self._db = db
        self._context = db._context
        self._executor = executor
        self._wake_channel = wake_channel
        self._service = Service(db._context, self._run, f"fetcher of {channel!r}")
        self._waiting_cursors: dict[Position, set[Cursor]] = {}
        self._recent_batches: deque[Batch] = deque(maxlen=MAX_RECENT_BATCHES)
        self._read_ahead_position: Position | None = None
        self._read_ahead_batch: Batch | None = None
        self._end_position: Position | None = None  # None if a commit may have followed it.
        self._notification_count = 0
        self._work_available = BroadcastEvent()
        self._lease_events: WeakSet[asyncio.Event] = WeakSet()
        self._subscription: Subscription | None = None
        self._listen_error: Exception | None = None
        self._listen_finished = BroadcastEvent()

    # Life cycle.

    def start(self) -> None:
        """Start listening and fetching."""
        self._service.start()

    def stop(self) -> set[asyncio.Task[None]]:
        """Stop listening and fetching, and return the tasks to wait for."""
        return self._service.stop()

    def stop_cursors(self) -> None:
        """End all readers, including those that are still opening."""
        self._listen_finished.notify_all()
        for cursor in self.cursors:
            cursor.stop()

    async def wait_until_listening(self) -> None:
        """Return once no later commit can go unnoticed, or raise the error of LISTEN."""
        while self._subscription is None:
            if self._listen_error is not None or self._context.is_closing:
                raise self._listen_error or self._context.create_closed_error()
            await self._listen_finished.wait()

    def create_lease_event(self) -> asyncio.Event:
        """Return an event that is set whenever a lease or stored position may have changed."""
        event = asyncio.Event()
        self._lease_events.add(event)
        return event

    # The cursors' interface.

    def request_items(self, cursor: Cursor) -> None:
        """Load the cursor with what follows its position, now or once that is fetched."""
        position = cursor.position
        for batch in reversed(self._recent_batches):
            if (index := batch.find_next_index(position)) is not None:
                cursor.load_batch(batch, index)
                return
        self._waiting_cursors.setdefault(position, set()).add(cursor)
        if self._read_ahead_batch is not None and self._read_ahead_batch.start == position:
            self._distribute_batch(self._read_ahead_batch)
        elif position != self._end_position:
            self._work_available.notify_all()

    def withdraw_request(self, cursor: Cursor) -> None:
        """Undo `request_items`, before the cursor moves or closes."""
        self._read_ahead_position = self._read_ahead_batch = None
        if cursors := self._waiting_cursors.get(cursor.position):
            cursors.discard(cursor)
            if not cursors:
                del self._waiting_cursors[cursor.position]

    def ends_at(self, position: Position) -> bool:
        """Return True if LISTEN is active and no message is known to follow `position`."""
        is_listening = self._subscription is not None and self._subscription.is_current
        return is_listening and position == self._end_position

    def invalidate_cache(self) -> None:
        """Discard all that was read, because it may be from a former primary."""
        self._recent_batches.clear()
        self._read_ahead_position = self._read_ahead_batch = None
        self._invalidate_end_position()

    # Notifications.

    def _on_notification(self, notification: Notification) -> None:
        if notification.payload == LEASE_NOTIFICATION:
            self._set_lease_events()
        else:
            self._invalidate_end_position()

    def _recover_missed_notifications(self, gap: Gap | None = None) -> None:
        self.invalidate_cache()
        self._set_lease_events()

    def _set_lease_events(self) -> None:
        for event in self._lease_events:
            event.set()

    def _invalidate_end_position(self) -> None:
        self._notification_count += 1
        self._end_position = None
        self._work_available.notify_all()

    # Fetching.

    async def _listen(self) -> None:
        self._subscription = await self._db.listen(
            self._wake_channel, self._on_notification, on_gap=self._recover_missed_notifications
        )

    async def _run(self) -> None:
        description = f"read durable channel {self.channel!r}"
        if self._subscription is None:
            try:
                await self._listen()
            except Exception as error:
                self._listen_error = error
                return
            finally:
                self._listen_finished.notify_all()
        else:  # The application has cancelled the previous task.
            await retry_until_success(self._context, description, self._listen)
            self._recover_missed_notifications()
        assert self._subscription is not None
        try:
            while True:
                await retry_until_success(self._context, description, self._fetch_next_batch)
        finally:
            await self._subscription.close()

    def _select_position(self) -> Position | None:
        for position in self._waiting_cursors:
            if position != self._end_position:
                return position
        return self._read_ahead_position

    async def _fetch_next_batch(self) -> None:
        while (position := self._select_position()) is None:
            await self._work_available.wait()
        notification_count = self._notification_count
        row = await self._executor.fetch_row(READ_SQL, self.channel, position.message_id)
        result = parse_read_result(row, self.channel, position)
        is_read_ahead = position == self._read_ahead_position
        if is_read_ahead:
            self._read_ahead_position = None

        if isinstance(result, MissingMessages):
            self.invalidate_cache()
            for cursor in self._waiting_cursors.pop(position, ()):
                cursor.load_gap(result)
            return
        if not result.has_more and notification_count == self._notification_count:
            self._end_position = result.end
        if result.ids and is_read_ahead and position not in self._waiting_cursors:
            self._read_ahead_batch = result
        elif result.ids:
            self._distribute_batch(result)

    def _distribute_batch(self, batch: Batch) -> None:
        for position in list(self._waiting_cursors):
            if (index := batch.find_next_index(position)) is not None:
                for cursor in self._waiting_cursors.pop(position):
                    cursor.load_batch(batch, index)
        if len(self.cursors) > 1:  # Other cursors may be slightly behind.
            self._recent_batches.append(batch)
            while sum(recent.byte_count for recent in self._recent_batches) > MAX_RECENT_BYTES:
                self._recent_batches.popleft()
        if batch is self._read_ahead_batch:
            self._read_ahead_batch = None
        if batch.has_more and self._read_ahead_batch is None:
            self._read_ahead_position = batch.end
            self._work_available.notify_all()
