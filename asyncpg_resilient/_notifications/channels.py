"""The subscribed channels, and their difference from those of the LISTEN session."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from .buffer import NotificationBuffer

MAX_CHANGES_PER_QUERY = 1000
# The server compares each LISTEN with all channels of the session, and sends nothing meanwhile.
# This bound keeps one query well below `health_check_timeout`.
MAX_COMPARISONS_PER_QUERY = 10_000_000


class ChannelChanges(NamedTuple):
    """The commands of one query on the LISTEN session."""

    to_listen: list[str]
    to_unlisten: list[str]


class ChannelRegistry:
    """Maps channels to buffers, and suspends a buffer while any of its channels is inactive.

    It does no I/O: `Listener` applies `take_changes` and reports back. `on_change` is called
    when channels have become active, or no buffer is suspended any more.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.subscribers: dict[str, dict[NotificationBuffer, None]] = {}  # ordered sets
        self._on_change = on_change
        self._active_channels: set[str] = set()  # LISTEN is confirmed, and no UNLISTEN is sent
        self._changed_channels: dict[str, None] = {}
        self._suspended_buffers: set[NotificationBuffer] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed_channels)

    @property
    def has_suspended_buffers(self) -> bool:
        return bool(self._suspended_buffers)

    def is_listening(self, buffer: NotificationBuffer) -> bool:
        """Return True if LISTEN is active on all channels of `buffer`."""
        return buffer.channels <= self._active_channels

    def get_buffers(self, channels: Iterable[str] | None = None) -> list[NotificationBuffer]:
        """Return each buffer of `channels` once. The default is all channels."""
        subscribers = self.subscribers
        channels = subscribers if channels is None else channels
        return list({buffer: None for name in channels for buffer in subscribers.get(name, ())})

    def add(self, buffer: NotificationBuffer) -> None:
        for channel in buffer.channels:
            self.subscribers.setdefault(channel, {})[buffer] = None
            if channel not in self._active_channels:
                self._changed_channels[channel] = None

    def remove(self, buffer: NotificationBuffer, error: BaseException | None = None) -> None:
        """Unregister, clear and close `buffer`. A repeated call has no effect."""
        buffer.clear()
        buffer.close(error)
        for channel in buffer.channels:
            if buffer in (buffers := self.subscribers.get(channel, {})):
                del buffers[buffer]
                if not buffers:
                    del self.subscribers[channel]
                    if channel in self._active_channels:
                        self._changed_channels[channel] = None
                    else:
                        self._changed_channels.pop(channel, None)
        if buffer in self._suspended_buffers:
            self._suspended_buffers.remove(buffer)
            if not self._suspended_buffers:
                self._on_change()

    def suspend(self, buffer: NotificationBuffer, since: float) -> None:
        """Queue a `Gap` from the monotonic time `since`, to be delivered once LISTEN is active."""
        buffer.suspend(since)
        self._suspended_buffers.add(buffer)

    def take_changes(self) -> ChannelChanges:
        """Remove and return as many pending changes as one query should apply."""
        change_count = 1 + MAX_COMPARISONS_PER_QUERY // (len(self._active_channels) + 1)
        channels = list(islice(self._changed_channels, min(change_count, MAX_CHANGES_PER_QUERY)))
        changes = ChannelChanges([], [])
        for channel in channels:
            del self._changed_channels[channel]
            if channel in self.subscribers:
                changes.to_listen.append(channel)
            else:
                changes.to_unlisten.append(channel)
                self._active_channels.discard(channel)
        return changes

    def record_listening(self, channels: list[str]) -> None:
        """Record that LISTEN has succeeded on `channels`, and resume the buffers it completes."""
        self._active_channels.update(channels)
        for channel in channels:
            if channel not in self.subscribers:  # Its last subscriber left during the query.
                self._changed_channels[channel] = None
        for buffer in self.get_buffers(channels):
            if buffer in self._suspended_buffers and self.is_listening(buffer):
                self._suspended_buffers.remove(buffer)
                buffer.resume()
        self._on_change()

    def record_rejection(self, channel: str, error: BaseException) -> None:
        """End the subscriptions of a `channel` that the server does not accept."""
        for buffer in self.get_buffers([channel]):
            self.remove(buffer, error)

    def record_disconnect(self, last_received_at: float) -> None:
        """Suspend each buffer that may have been receiving, and mark all channels as pending."""
        for buffer in self.get_buffers():
            was_receiving = not buffer.channels.isdisjoint(self._active_channels)
            if was_receiving or buffer in self._suspended_buffers:
                self.suspend(buffer, last_received_at)
        self._active_channels = set()
        self._changed_channels = dict.fromkeys(self.subscribers)
