"""The client's interface to plain notifications."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

from .._common.validation import validate_number
from .._common.values import Gap, Notification
from .._connect.supervisor import Supervisor
from .._runtime.context import ClientContext
from .._session.scope import get_current_scope, refuse_while_connecting
from .._sql.quoting import validate_channel
from .buffer import DEFAULT_BUFFER_BYTES, NotificationBuffer
from .channels import ChannelRegistry
from .dispatcher import Dispatcher
from .listener import Listener
from .memory import MemoryBudget
from .scheduler import DeliveryScheduler
from .stream import Stream
from .subscription import Subscription

type ListenerCallback = Callable[[Any, int, str, str], object]

# Each LISTEN query wakes all callers that wait for a state change. Further callers queue behind
# these, so that the cost of many concurrent `listen` calls is linear.
_MAX_STATE_WAITERS = 100


class NotificationHub:
    """Creates and ends the subscriptions of one client. The client documents the public methods.

    To close it, call `end_subscriptions`, wait for the running handlers, and call `close_session`.
    """

    def __init__(
        self,
        context: ClientContext,
        create_listener: Callable[[ChannelRegistry, Dispatcher], Listener],
    ) -> None:
        scheduler = self._scheduler = DeliveryScheduler(context.loop)
        budget = MemoryBudget(context.options.max_total_buffer_bytes)
        self._context = context
        self._registry = ChannelRegistry(context.state_changed.notify_all)
        self._buffer_factory = partial(
            NotificationBuffer, budget=budget, scheduler=scheduler, on_gap=context.record_gap
        )
        self._waiter_limit = asyncio.Semaphore(_MAX_STATE_WAITERS)
        self._callback_buffers: dict[tuple[str, Hashable], NotificationBuffer] = {}
        self.listener = create_listener(
            self._registry, Dispatcher(self._registry, budget, scheduler)
        )

    @property
    def is_active(self) -> bool:
        """True if LISTEN is active for every subscription."""
        return not self._registry.has_suspended_buffers

    @property
    def channel_count(self) -> int:
        return len(self._registry.subscribers)

    @property
    def supervisor(self) -> Supervisor:
        """The supervisor of the LISTEN session."""
        return self.listener.supervisor

    async def listen(
        self,
        channel: str,
        handler: Callable[[Notification], object],
        on_gap: Callable[[Gap], object] | None,
        max_buffer_bytes: int,
    ) -> Subscription:
        if not callable(handler):
            raise TypeError(f"handler must be callable, not {type(handler).__name__}")
        if not (on_gap is None or callable(on_gap)):
            raise TypeError(f"on_gap must be callable or None, not {type(on_gap).__name__}")
        buffer = self._create_buffer((channel,), max_buffer_bytes)
        await self._add_buffer(buffer)
        return Subscription(self._context, buffer, self._remove_buffer, handler, on_gap)

    def subscribe(self, channels: tuple[str, ...], max_buffer_bytes: int) -> Stream:
        buffer = self._create_buffer(channels, max_buffer_bytes)
        return Stream(self._context, buffer, self._scheduler, self._add_buffer, self._remove_buffer)

    async def add_listener(self, client: object, channel: str, callback: ListenerCallback) -> None:
        """Subscribe `callback`, unless it is subscribed. It receives `client` first."""
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")
        buffer = self._create_buffer((channel,), DEFAULT_BUFFER_BYTES)
        if (key := (channel, callback)) in self._callback_buffers:
            return
        await self._add_buffer(buffer)
        if self._callback_buffers.setdefault(key, buffer) is not buffer:  # a concurrent call
            self._remove_buffer(buffer)
            return

        def call_callback(notification: Notification) -> object:
            return callback(client, notification.pid, channel, notification.payload)

        # The buffer keeps its reader alive.
        Subscription(self._context, buffer, self._remove_buffer, call_callback, None)

    def remove_listener(self, channel: str, callback: ListenerCallback) -> None:
        if buffer := self._callback_buffers.pop((channel, callback), None):
            self._remove_buffer(buffer)

    def end_subscriptions(self) -> None:
        """Start no more handlers, and end each stream after its backlog."""
        for buffer in self._registry.get_buffers():
            buffer.close()

    async def close_session(self, timeout: float) -> None:
        """Close the LISTEN session, waiting up to `timeout` seconds for the server."""
        await self.listener.close(timeout)

    def _create_buffer(self, channels: tuple[str, ...], max_bytes: int) -> NotificationBuffer:
        if not channels:
            raise ValueError("subscribe() requires at least one channel")
        for channel in channels:
            validate_channel(channel)
        validate_number("max_buffer_bytes", max_bytes, 1)
        return self._buffer_factory(frozenset(channels), max_bytes)

    async def _add_buffer(self, buffer: NotificationBuffer) -> None:
        """Return once LISTEN is active or, during an outage, with a pending `Gap` in `buffer`."""
        context, registry = self._context, self._registry
        refuse_while_connecting(get_current_scope(context))
        context.check_open()
        if context.is_closing:  # The caller is a handler that is finishing.
            buffer.close()
            return
        started_at = monotonic()
        registry.add(buffer)
        try:
            self.listener.request_sync()
            if not registry.is_listening(buffer):
                async with self._waiter_limit:
                    await self._wait_for_listen(buffer, started_at)
        except BaseException:
            self._remove_buffer(buffer)
            raise

    async def _wait_for_listen(self, buffer: NotificationBuffer, started_at: float) -> None:
        while not self._registry.is_listening(buffer):
            if self._context.is_closing:
                raise self._context.create_closed_error()
            if buffer.error is not None:
                raise buffer.error
            self.listener.raise_permanent_error()
            if self.listener.is_unavailable:
                self._registry.suspend(buffer, started_at)
                return
            await self._context.state_changed.wait()

    def _remove_buffer(self, buffer: NotificationBuffer) -> None:
        self._registry.remove(buffer)
        self.listener.request_sync()
