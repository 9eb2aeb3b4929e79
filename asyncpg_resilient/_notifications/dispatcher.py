"""Distributes received notifications to the buffers of their subscribers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter

from .._common.values import Notification
from .buffer import NotificationBuffer
from .channels import ChannelRegistry
from .memory import Batch, MemoryBudget
from .scheduler import DeliveryScheduler


class Dispatcher:
    """Fills the buffers, and keeps their total size within `budget`. It never waits."""

    def __init__(
        self, registry: ChannelRegistry, budget: MemoryBudget, scheduler: DeliveryScheduler
    ) -> None:
        self._registry = registry
        self._budget = budget
        self._scheduler = scheduler

    def dispatch(self, notifications: list[Notification], sent_after: float) -> None:
        """Buffer the `notifications` of one socket read, and start their delivery."""
        by_channel = _group_by_channel(notifications)
        subscribers, has_several_channels = self._registry.subscribers, len(by_channel) > 1
        multichannel_buffers: dict[NotificationBuffer, None] = {}
        for channel, items in by_channel.items():
            batch = None
            for buffer in subscribers.get(channel, ()):
                if has_several_channels and len(buffer.channels) > 1:
                    multichannel_buffers[buffer] = None
                elif isinstance(items, list) or not buffer.try_hand_off(items, sent_after):
                    if batch is None:
                        batch = Batch(items if isinstance(items, list) else [items], sent_after)
                    buffer.put(batch)
        if multichannel_buffers:
            _fill_multichannel_buffers(multichannel_buffers, notifications, sent_after)
        if self._budget.is_exceeded:
            self._overflow_largest_buffers()
        self._scheduler.run_slice()

    def _overflow_largest_buffers(self) -> None:
        # A shared batch is freed only when all of its buffers have dropped it.
        for buffer in sorted(self._registry.get_buffers(), key=attrgetter("size"), reverse=True):
            buffer.overflow()
            if not self._budget.is_exceeded:
                break


def _group_by_channel(
    notifications: list[Notification],
) -> Mapping[str, Notification | list[Notification]]:
    """Return the only notification of each channel, or a list if it has several."""
    if (count := len(notifications)) == 1:
        return {notifications[0][0]: notifications[0]}
    channels = [each[0] for each in notifications]
    if channels.count(channels[0]) == count:
        return {channels[0]: notifications}
    if len(last_by_channel := dict(zip(channels, notifications, strict=True))) == count:
        return last_by_channel
    by_channel: defaultdict[str, list[Notification]] = defaultdict(list)
    for notification in notifications:
        by_channel[notification[0]].append(notification)
    return {name: items if len(items) > 1 else items[0] for name, items in by_channel.items()}


def _fill_multichannel_buffers(
    buffers: Iterable[NotificationBuffer], notifications: list[Notification], sent_after: float
) -> None:
    """Put one batch into each of `buffers`, which keeps the order across its channels."""
    received_channels = {notification.channel for notification in notifications}
    batches: dict[frozenset[str], Batch] = {}
    for buffer in buffers:
        if (channels := buffer.channels & received_channels) not in batches:
            matches = [each for each in notifications if each.channel in channels]
            batches[channels] = Batch(matches, sent_after)
        buffer.put(batches[channels])
