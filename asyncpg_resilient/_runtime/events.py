"""Deliver connection events to the user's `on_event` function."""

import asyncio
from collections import deque
from collections.abc import Callable

from .._common.concurrency import call_handler, is_failure
from .._common.values import ConnectionEvent
from .tasks import TaskRegistry

MAX_PENDING_EVENTS = 1000


class EventDispatcher:
    """Calls `on_event` in order, in a task. Beyond `MAX_PENDING_EVENTS` the oldest are dropped.

    Attributes:
        task: The task that delivered or is delivering the last event.
    """

    def __init__(
        self,
        on_event: Callable[[ConnectionEvent], object] | None,
        tasks: TaskRegistry,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._on_event = on_event
        self._tasks = tasks
        self._on_error = on_error
        self._events: deque[ConnectionEvent] = deque(maxlen=MAX_PENDING_EVENTS)

    def emit_event(self, event: ConnectionEvent) -> None:
        """Queue `event` for delivery."""
        if self._on_event is not None:
            self._events.append(event)
            if self.task is None or self.task.done():
                delivery = self._deliver_events(self._on_event)
                self.task = self._tasks.start_handler_task(delivery, "events")

    async def _deliver_events(self, on_event: Callable[[ConnectionEvent], object]) -> None:
        while self._events:
            try:
                await call_handler(on_event, self._events.popleft())
            except BaseException as error:
                if not is_failure(error):
                    raise
                self._on_error(error)
