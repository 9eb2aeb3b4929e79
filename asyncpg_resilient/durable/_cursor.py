"""One reader's position in a channel, and the items that are loaded for it."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

from .._common.concurrency import BroadcastEvent
from .._common.values import Gap
from ._batch import Batch, MissingMessages
from ._values import Message, Position

# A missing message may have been published at any time.
UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


class CursorSource(Protocol):
    """What a cursor needs from its channel's fetcher."""

    def request_items(self, cursor: Cursor) -> None: ...
    def withdraw_request(self, cursor: Cursor) -> None: ...
    def ends_at(self, position: Position) -> bool: ...


class Cursor:
    """One reader's position. It does no I/O, so a cancellation cannot lose an item.

    The position changes only after an item is handled, so it can be stored at any time.
    """

    def __init__(
        self, source: CursorSource, position: Position, on_gap: Callable[[], None]
    ) -> None:
        self.is_stopped = False
        self.changed = BroadcastEvent()
        self._source = source
        self._on_gap = on_gap
        self._message_id, self._history = position
        self._items: list[Message] | list[Gap] = []
        self._packed_batch: Batch | None = None  # `peek` unpacks it into `_items`.
        self._index = 0
        self._gap_end = position

    @property
    def position(self) -> Position:
        """The position after the last handled item."""
        return Position(self._message_id, self._history)

    @property
    def is_current(self) -> bool:
        """Whether every known item is handled."""
        has_items = self._items or self._packed_batch
        return not self.is_stopped and not has_items and self._source.ends_at(self.position)

    def peek(self) -> Message | Gap | None:
        """Return the next item. If it is not loaded yet, `changed` is notified when it is."""
        if not (self._items or self._packed_batch):
            self._source.request_items(self)
        if self._packed_batch is not None:
            self._items, self._packed_batch = self._packed_batch.messages, None
        return self._items[self._index] if self._items else None

    def peek_messages(self, max_count: int) -> list[Message]:
        """Return up to `max_count` loaded messages, from the next one."""
        items = self._items[self._index : self._index + max_count]
        return [item for item in items if isinstance(item, Message)]

    def is_next(self, item: Message | Gap) -> bool:
        """Return True if `item`, a result of `peek`, is still the next item."""
        return bool(self._items) and self._items[self._index] is item

    def get_position_after(self, item: Message | Gap) -> Position:
        """Return the position that follows a loaded item."""
        return self._gap_end if isinstance(item, Gap) else Position(item.id, self._history)

    def advance(self, first_item: Message | Gap, item_count: int = 1) -> None:
        """Move past `item_count` items from `first_item`, unless `seek` has intervened."""
        if not self.is_next(first_item):
            return
        self._index += item_count
        last_item = self._items[self._index - 1]
        if isinstance(last_item, Gap):
            self._message_id, self._history = self._gap_end
        else:
            self._message_id = last_item.id
        if self._index == len(self._items):
            self._items = []

    def seek(self, position: Position) -> None:
        """Discard the loaded items, and continue after `position`."""
        self._source.withdraw_request(self)
        (self._message_id, self._history), self._items = position, []
        self._packed_batch = None
        self.changed.notify_all()

    def load_batch(self, batch: Batch, index: int) -> None:
        """Make the messages of `batch`, from `index`, the next items."""
        self._packed_batch, self._index = batch, index
        self.changed.notify_all()

    def load_gap(self, missing: MissingMessages) -> None:
        """Make a `Gap` the next item."""
        self._items, self._index = [Gap(missing.reason, since=UNIX_EPOCH)], 0
        self._gap_end = missing.resume_position
        self._on_gap()
        self.changed.notify_all()

    def stop(self) -> None:
        """Make the reader take no further item."""
        self.is_stopped = True
        self.changed.notify_all()
