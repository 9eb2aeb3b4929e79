"""Delivers a buffer to an `async for` loop."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Self

import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.values import Gap, Notification
from .._runtime.context import ClientContext
from .buffer import NotificationBuffer
from .scheduler import DeliveryScheduler


class Stream:
    """The result of `subscribe`: enter it with `async with`, then iterate over it.

    It yields `Notification` and `Gap` items, and ends when its block exits or the client closes.
    If the client stops reconnecting, it raises `DatabaseUnavailableError`. Cancelling `anext`
    loses no item.
    """

    __slots__ = (
        "_buffer",
        "_context",
        "_is_entered",
        "_is_handling_gap",
        "_scheduler",
        "_slice_deadline",
        "_subscribe",
        "_unsubscribe",
        "_wakeup",
    )

    def __init__(
        self,
        context: ClientContext,
        buffer: NotificationBuffer,
        scheduler: DeliveryScheduler,
        subscribe: Callable[[NotificationBuffer], Awaitable[None]],
        unsubscribe: Callable[[NotificationBuffer], None],
    ) -> None:
        self._context = context
        self._buffer = buffer
        self._scheduler = scheduler
        self._subscribe = subscribe
        self._unsubscribe = unsubscribe
        self._is_entered = False
        self._is_handling_gap = False  # from returning a `Gap` until the next `anext`
        self._slice_deadline = 0.0
        self._wakeup = BroadcastEvent()

    @property
    def is_current(self) -> bool:
        """False from a disconnect or an overflow until the item after its `Gap` is requested."""
        return self._is_entered and not self._is_handling_gap and self._buffer.is_current

    async def __aenter__(self) -> Self:
        if self._is_entered or self._buffer.is_closed:
            raise asyncpg.InterfaceError("a stream can be entered once; call subscribe() again")
        await self._subscribe(self._buffer)
        self._buffer.attach_reader(self._wake_readers)
        self._is_entered = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._unsubscribe(self._buffer)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notification | Gap:
        buffer = self._buffer
        self._is_handling_gap = False
        if monotonic() > self._slice_deadline and buffer.has_items and not buffer.is_closed:
            buffer.schedule_delivery()
            await self._wait_for_slice()
        while (entry := buffer.take()) is None:
            if not self._is_entered:
                raise asyncpg.InterfaceError("use `async with db.subscribe(...) as stream`")
            if buffer.is_closed:
                if self._context.failure is not None:
                    raise self._context.create_closed_error()
                raise buffer.error or StopAsyncIteration
            await self._wait_for_slice()
        if isinstance(entry, Gap):
            self._is_handling_gap = True
            return entry
        return next(entry)

    def _wake_readers(self, _handler_deadline: float) -> None:
        self._wakeup.notify_all()

    async def _wait_for_slice(self) -> None:
        await self._wakeup.wait()
        self._slice_deadline = self._scheduler.get_stream_deadline()
