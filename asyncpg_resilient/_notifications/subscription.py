"""Delivers a buffer to a handler function."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable
from contextvars import Context
from inspect import isawaitable, iscoroutinefunction
from time import monotonic
from types import CoroutineType

from .._common.backoff import Backoff
from .._common.concurrency import BroadcastEvent, is_failure
from .._common.retry import call_until_success
from .._common.values import Gap, Notification
from .._runtime.context import ClientContext
from .._runtime.tasks import CURRENT_HANDLER
from .._session.scope import get_current_scope
from .buffer import NotificationBuffer

HANDLER_BACKOFF = Backoff(initial=0.1, factor=2, maximum=30)
# An application that cancels a handler is usually shutting down. The pause lets it close the
# client before the next call starts, for which `close` would wait.
PAUSE_AFTER_CANCELLATION = 1.0
_TASK_NAME = "asyncpg_resilient handler"
# A handler whose subscription is closed waits for no other handler, which prevents a deadlock.
_closed_handler_tasks: weakref.WeakSet[asyncio.Task[None]] = weakref.WeakSet()


async def wait_for_handler(context: ClientContext, task: asyncio.Task[None]) -> None:
    """Wait for the handler `task` of a closed subscription, unless it may wait for the caller."""
    _closed_handler_tasks.add(task)
    holds_only_session = context.options.max_size == 1 and get_current_scope(context) is not None
    if CURRENT_HANDLER.get() not in _closed_handler_tasks and not holds_only_session:
        await asyncio.wait([task])


async def _raise_error(error: BaseException) -> None:
    raise error


class Subscription:
    """The result of `listen`. It calls its handler and `on_gap` in order, one call at a time."""

    __slots__ = (
        "_buffer",
        "_context",
        "_handler",
        "_is_paused",
        "_is_sync",
        "_on_gap",
        "_pending_gap",
        "_retry_wakeup",
        "_task",
        "_unsubscribe",
    )

    def __init__(
        self,
        context: ClientContext,
        buffer: NotificationBuffer,
        unsubscribe: Callable[[NotificationBuffer], None],
        handler: Callable[[Notification], object],
        on_gap: Callable[[Gap], object] | None,
    ) -> None:
        self._context = context
        self._buffer = buffer
        self._unsubscribe = unsubscribe
        self._handler = handler
        self._on_gap = on_gap
        self._pending_gap: Gap | None = None  # until `on_gap` has returned
        self._task: asyncio.Task[None] | None = None  # only while there is a backlog
        self._is_paused = False
        self._is_sync = not iscoroutinefunction(handler)  # until it returns an awaitable
        self._retry_wakeup: BroadcastEvent | None = None
        buffer.attach_reader(self._start_delivery)

    @property
    def channel(self) -> str:
        """The name of the channel."""
        return min(self._buffer.channels)

    @property
    def is_current(self) -> bool:
        """False from a detected loss until `on_gap` has returned, and after closing.

        A loss is a disconnect, an overflow or, if there is an `on_gap`, an error in the handler.
        """
        return self._pending_gap is None and self._buffer.is_current

    async def close(self) -> None:
        """Unsubscribe, discard the backlog, and wait for a running handler to return.

        It does not wait if the caller is that handler, or holds the client's only session.
        """
        self._unsubscribe(self._buffer)
        if self._task is not None:
            await wait_for_handler(self._context, self._task)

    def _start_delivery(self, slice_deadline: float) -> None:
        buffer = self._buffer
        if buffer.is_closed:
            buffer.clear()
            if self._retry_wakeup is not None:
                self._retry_wakeup.notify_all()
        elif self._task is None and not self._is_paused:
            handoff = buffer.take_handoff() if self._pending_gap is None else None
            unfinished_call = None
            if handoff is not None and self._is_sync:
                unfinished_call = self._call_without_task(handoff)
                handoff = None
                if unfinished_call is None and buffer.try_accept_next_handoff():
                    return
            # An eager task costs no loop iteration unless the handler suspends. It also cannot be
            # cancelled before it has entered its `try` block.
            task = asyncio.Task(
                self._deliver_backlog(slice_deadline, handoff, unfinished_call),
                loop=self._context.loop,
                name=_TASK_NAME,
                context=Context(),
                eager_start=True,
            )
            if not task.done():
                self._context.track_handler_task(task)

    def _call_without_task(self, notification: Notification) -> Awaitable[object] | None:
        """Call a sync handler, which is faster without a task. Return what is left to await."""
        try:
            result = Context().run(self._handler, notification)
        except (Exception, asyncio.CancelledError) as error:
            return _raise_error(error)
        if result is None or not isawaitable(result):
            return None
        self._is_sync = False
        return result

    async def _deliver_backlog(
        self, slice_deadline: float, handoff: Notification | None, result: object
    ) -> None:
        """Handle `handoff`, or await the `result` of handling one. Then drain the buffer."""
        buffer, handler = self._buffer, self._handler
        self._task = asyncio.current_task()
        token = CURRENT_HANDLER.set(self._task)
        try:
            is_drained = False
            try:
                if handoff is not None:
                    result = handler(handoff)
                if type(result) is CoroutineType or (result is not None and isawaitable(result)):
                    await result
                    is_drained = buffer.try_accept_next_handoff()
            except BaseException as error:
                self._handle_handler_error(error)
            while not is_drained and (entry := self._pending_gap or buffer.take()) is not None:
                if isinstance(entry, Gap):
                    await self._deliver_gap(entry)
                    continue
                try:
                    for notification in entry:
                        result = handler(notification)
                        if result is not None and (
                            type(result) is CoroutineType or isawaitable(result)
                        ):
                            await result
                        if monotonic() > slice_deadline:
                            break
                    else:
                        continue
                except BaseException as error:
                    self._handle_handler_error(error)
                # The time slice is over, or the handler has failed.
                buffer.schedule_delivery()
                break
        except asyncio.CancelledError:
            self._is_paused = True
            self._context.loop.call_later(PAUSE_AFTER_CANCELLATION, self._resume_delivery)
            raise
        finally:
            self._task = None
        CURRENT_HANDLER.reset(token)  # Or the task and its context form a reference cycle.

    def _resume_delivery(self) -> None:
        self._is_paused = False
        self._buffer.schedule_delivery()

    def _handle_handler_error(self, error: BaseException) -> None:
        """Record the missed notification. Raise `error` if it is a cancellation of this task."""
        if self._on_gap is not None and not self._buffer.is_closed:
            self._pending_gap = Gap(
                "handler_error", self._buffer.get_earliest_send_time(), dropped=1
            )
            self._context.record_gap()
        if not is_failure(error):
            raise error
        self._log_error("the handler", error)

    async def _deliver_gap(self, gap: Gap) -> None:
        self._pending_gap = gap
        if (on_gap := self._on_gap) is None:
            message = "notifications on %r may have been missed since %s (%s); see on_gap"
            self._context.log(logging.WARNING, message, self.channel, gap.since, gap.reason)
        else:
            await call_until_success(
                lambda _attempt: on_gap(gap),
                HANDLER_BACKOFF,
                lambda error, _attempt: self._log_error("on_gap", error),
                self._wait_for_retry,
            )
        self._pending_gap = None

    async def _wait_for_retry(self, delay: float) -> bool:
        if not self._buffer.is_closed:
            self._retry_wakeup = BroadcastEvent()
            await self._retry_wakeup.wait(delay)
        return not self._buffer.is_closed

    def _log_error(self, function_name: str, error: BaseException) -> None:
        message = "%s for %r failed"
        self._context.log(logging.ERROR, message, function_name, self.channel, exc_info=error)
