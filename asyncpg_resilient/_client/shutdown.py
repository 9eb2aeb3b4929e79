"""Close a client: drain its work, close its sessions, and stop its tasks."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any

import anyio

from .._common.values import ConnectionEvent
from .._connect.connector import Connector
from .._notifications.hub import NotificationHub
from .._pool.pool import SessionPool
from .._runtime.context import ClientContext, ClientState
from .._runtime.tasks import CURRENT_HANDLER

SESSION_CLOSE_TIMEOUT = 0.25  # for a server to close its end of the socket
SHUTDOWN_STEP_TIMEOUT = 0.5  # for terminating stale backends, and for cancelled tasks to end
MAX_LAST_EVENT_TIMEOUT = 10.0
DRAIN_POLL_INTERVAL = 0.002


class Shutdown:
    """Runs the closing steps in a task of its own, which a caller's cancellation does not stop."""

    def __init__(
        self,
        context: ClientContext,
        connector: Connector,
        pool: SessionPool,
        notifications: NotificationHub,
    ) -> None:
        self._context = context
        self._connector = connector
        self._pool = pool
        self._notifications = notifications
        self._deadline = math.inf
        # Closing must not wait for the tasks that are waiting for it.
        self._closing_tasks: set[asyncio.Task[Any] | None] = set()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_complete(self) -> bool:
        """True once the client is closed."""
        return self._context.state is ClientState.CLOSED

    def begin(self, timeout: float | None) -> None:
        """Start to close, or shorten the time for which running work may continue."""
        context = self._context
        if timeout is not None:
            self._deadline = min(self._deadline, monotonic() + timeout)
        if self._task is None and not self.is_complete:
            context.advance_state(ClientState.DRAINING)
            self._notifications.end_subscriptions()
            self._pool.update_state()
            self._task = asyncio.Task(
                self._run(), loop=context.loop, name="asyncpg_resilient shutdown", context=Context()
            )
            self._task.add_done_callback(self._finish)

    def terminate(self) -> None:
        """Start to close, and abort each query session now."""
        if not self.is_complete:
            self.begin(0)
            self._context.advance_state(ClientState.CLOSING)
            self._pool.abort_sessions()

    async def close(self, timeout: float | None) -> None:
        """Close, and wait for it. If the caller is cancelled, running work is aborted."""
        if self.is_complete:
            return
        self._context.check_loop()
        self._closing_tasks |= {asyncio.current_task(), CURRENT_HANDLER.get()}
        self.begin(timeout)
        try:
            await self.wait_until_complete()
        except asyncio.CancelledError:
            self.begin(0)
            with anyio.CancelScope(shield=True):
                await self.wait_until_complete()
            raise

    async def wait_until_complete(self) -> None:
        """Wait until the client is closed."""
        while not self.is_complete:
            self._context.check_loop()
            await self._context.state_changed.wait()

    def _is_busy(self) -> bool:
        owners = (entry.get_owner_task() for entry in self._pool.get_held_entries())
        return bool(
            len(self._pool.waiters)
            or self._context.tasks.handler_tasks - self._closing_tasks
            or any(task is None or task not in self._closing_tasks for task in owners)
        )

    async def _run(self) -> None:
        context, pool, hub = self._context, self._pool, self._notifications
        registry, events = context.tasks, context.events
        while self._is_busy() and monotonic() < self._deadline:
            await asyncio.sleep(DRAIN_POLL_INTERVAL)
        context.advance_state(ClientState.CLOSING)
        excluded_tasks = {*self._closing_tasks, events.task}
        for task in registry.handler_tasks - excluded_tasks:
            task.cancel()
        await asyncio.gather(
            pool.close(SESSION_CLOSE_TIMEOUT), hub.close_session(SESSION_CLOSE_TIMEOUT)
        )
        await _cancel_tasks(lambda: registry.tasks | (registry.handler_tasks - excluded_tasks))
        await asyncio.gather(
            pool.stale_backends.terminate_at_close(self._connector, SHUTDOWN_STEP_TIMEOUT),
            hub.listener.stale_backends.terminate_at_close(self._connector, SHUTDOWN_STEP_TIMEOUT),
        )
        context.log(logging.DEBUG, "closed")
        events.emit_event(
            ConnectionEvent("closed", "query", pool.supervisor.address, context.failure)
        )
        if events.task is not None and events.task not in self._closing_tasks:
            timeout = max(self._deadline - monotonic(), SHUTDOWN_STEP_TIMEOUT)
            await asyncio.wait([events.task], timeout=min(timeout, MAX_LAST_EVENT_TIMEOUT))
        await _cancel_tasks(lambda: registry.tasks | (registry.handler_tasks - self._closing_tasks))
        await asyncio.sleep(0)  # the event loop closes aborted sockets in its next iteration

    def _finish(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():  # the application has cancelled all tasks
            self._context.advance_state(ClientState.CLOSING)
            self._pool.abort_sessions()
            self._pool.update_state()
            for other_task in self._context.tasks.tasks:
                other_task.cancel()
        self._closing_tasks.clear()
        self._context.advance_state(ClientState.CLOSED)


async def _cancel_tasks(get_tasks: Callable[[], set[asyncio.Task[None]]]) -> None:
    """Cancel the tasks, and once more if user code suppresses the cancellation."""
    for _ in range(2):
        if tasks := get_tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=SHUTDOWN_STEP_TIMEOUT)
