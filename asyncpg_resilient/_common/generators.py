"""Find the async generators that the running code is inside."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FrameType

# The event loop closes an abandoned generator in a task, within this many iterations.
GENERATOR_CLOSE_ITERATIONS = 10
_CONTEXT_MANAGER_ENTRY_CODE = contextlib._AsyncGeneratorContextManager.__aenter__.__code__


def iter_generator_frames() -> Iterator[FrameType]:
    """Yield the running async generators of this task that are not context managers, inner first.

    A generator shares the context variables of its consumer, so they alone would put the consumer
    inside the generator's block.
    """
    # The stack of an eager task continues into the frames of the task that started it.
    task = asyncio.current_task()
    task_frame = getattr(task and task.get_coro(), "cr_frame", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not task_frame:
        caller = frame.f_back
        is_generator = frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        if is_generator and (caller is None or caller.f_code is not _CONTEXT_MANAGER_ENTRY_CODE):
            yield frame
        frame = caller
