"""Small asyncio utilities."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable


class BroadcastEvent:
    """Wakes the tasks that are waiting at the time of `notify_all`.

    Unlike with `asyncio.Event`, a cancelled waiter costs the same however many others there are.
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify_all(self) -> None:
        for waiter in self._waiters:
            _wake_waiter(waiter)

    async def wait(self, timeout: float | None = None) -> None:
        """Return at the next `notify_all`, or after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, _wake_waiter, waiter)
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer is not None:
                timer.cancel()


def _wake_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def call_handler[T](function: Callable[..., T | Awaitable[T]], *args: object) -> T:
    """Call a user's function, sync or async, and return its result."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def is_failure(error: BaseException) -> bool:
    """Return True if `error` is a failure of the code, and no cancellation of the current task.

    Code that awaits a cancelled future raises `CancelledError`, although its task is not cancelled.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return isinstance(error, Exception)
