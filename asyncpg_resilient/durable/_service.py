"""A background loop whose owner can stop it, and which survives any other cancellation."""

import asyncio
from collections.abc import Callable

from .._runtime.context import ClientContext
from .._runtime.tasks import TaskCoroutine

type ServiceLoop = Callable[[], TaskCoroutine]


class Service:
    """A service of the client (`TaskRegistry.start_service`) that can end before the client."""

    def __init__(self, context: ClientContext, run_loop: ServiceLoop, name: str) -> None:
        self._context = context
        self._run_loop = run_loop
        self._name = f"durable {name} {id(self):x}"
        self._task: asyncio.Task[None] | None = None
        self._is_stopped = False

    def start(self) -> None:
        """Start the loop."""
        self._context.tasks.start_service(self._run, self._name)

    def stop(self) -> set[asyncio.Task[None]]:
        """Cancel the loop permanently, and return its task if there is one to wait for."""
        self._is_stopped = True
        return {self._task} if self._task is not None and self._task.cancel() else set()

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        try:
            if not self._is_stopped:
                await self._run_loop()
        except asyncio.CancelledError:
            if not self._is_stopped:
                raise
