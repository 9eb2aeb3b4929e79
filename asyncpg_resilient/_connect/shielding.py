"""Cancel a user's function without cancelling the task that it awaits."""

import asyncio
import functools
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any


@types.coroutine
def shield_awaited_futures[T](
    awaitable: Awaitable[T], is_enabled: Callable[[], bool] = lambda: True
) -> Generator[Any, None, T]:
    """Await `awaitable`. A cancellation interrupts it, but not the future that it is awaiting.

    The Cloud SQL and AlloyDB connectors await one certificate refresh task in every call. If the
    timeout of one attempt cancelled that task, each later attempt would fail. `asyncio.shield`
    would protect it too, but would leave a function that hangs running after the client closes.

    Args:
        awaitable: The call of the user's function.
        is_enabled: Called at each suspension. If it returns False, cancellation is as usual.
    """
    generator = awaitable.__await__()
    resume: Callable[[], Any] = generator.__next__
    while True:
        try:
            future = resume()
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            if asyncio.isfuture(future) and is_enabled():
                future._asyncio_future_blocking = False  # Whoever receives a future must do this.
                yield from asyncio.wait([future]).__await__()
            else:
                yield future
        except BaseException as error:
            resume = functools.partial(generator.throw, error)
        else:
            resume = generator.__next__
