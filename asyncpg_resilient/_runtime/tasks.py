"""The background tasks of one open client."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any

type TaskCoroutine = Coroutine[Any, Any, None]

# A shutdown handler that cancels all tasks must be able to await them, and to end the event loop
# without new ones. So a service restarts after a delay.
SERVICE_RESTART_DELAY = 0.05

# The handler's task, for code that runs in a handler or in a task that a handler has started.
CURRENT_HANDLER: ContextVar[asyncio.Task[None] | None] = ContextVar("handler", default=None)


class TaskRegistry:
    """Starts and tracks tasks. They inherit no context variables of a caller.

    Args:
        on_failure: Receives a task's name and its unexpected exception.

    Attributes:
        tasks: The library's own tasks, which closing cancels.
        handler_tasks: The tasks that run users' handlers, which closing waits for.
    """

    def __init__(self, on_failure: Callable[[str, Exception], None]) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self.handler_tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._on_failure = on_failure
        self._restart_timers: dict[str, asyncio.TimerHandle] = {}
        self._restarts_services = True

    def start_task(
        self, coroutine: TaskCoroutine, name: str, context: Context | None = None
    ) -> asyncio.Task[None]:
        """Start a task that ends with the client."""
        task = self._create_task(coroutine, name, Context() if context is None else context)
        self.tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def start_service(self, run: Callable[[], TaskCoroutine], name: str) -> None:
        """Start a task that starts again if the application cancels it."""

        def restart_if_cancelled(task: asyncio.Task[None]) -> None:
            if task.cancelled() and self._restarts_services:
                self._restart_timers[name] = self._loop.call_later(
                    SERVICE_RESTART_DELAY, self.start_service, run, name, context=Context()
                )

        self.start_task(run(), name).add_done_callback(restart_if_cancelled)

    def stop_restarting_services(self) -> None:
        """Let the next cancellation end each service."""
        self._restarts_services = False
        for timer in self._restart_timers.values():
            timer.cancel()

    def start_handler_task(self, coroutine: TaskCoroutine, name: str) -> asyncio.Task[None]:
        """Start a task that closing waits for, and that may use the client meanwhile."""
        context = Context()
        task = self._create_task(coroutine, name, context)
        context.run(CURRENT_HANDLER.set, task)
        self.track_handler_task(task)
        return task

    def track_handler_task(self, task: asyncio.Task[None]) -> None:
        """Track a running task that has set `CURRENT_HANDLER` itself."""
        self.handler_tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _create_task(
        self, coroutine: TaskCoroutine, name: str, context: Context
    ) -> asyncio.Task[None]:
        # The loop's task factory may be eager, and would then run the task inside our caller.
        name = f"asyncpg_resilient {name}"
        return asyncio.Task(coroutine, loop=self._loop, name=name, context=context)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        self.handler_tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_failure(task.get_name(), error)
