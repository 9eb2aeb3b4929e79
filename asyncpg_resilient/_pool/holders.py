"""Describe the tasks that hold a pool's sessions, for the error about an exhausted pool."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from types import FrameType

from .entry import EntryState, PoolEntry

MAX_LISTED_HOLDERS = 100
_LIBRARY_PACKAGES = frozenset({"anyio", "asyncio", "asyncpg", "asyncpg_resilient", "contextlib"})


def format_holders(entries: Iterable[PoolEntry]) -> str:
    """Return the name, hold time and current line of each holder, the longest hold first."""
    entries = sorted(entries, key=lambda entry: entry.acquired_at)[:MAX_LISTED_HOLDERS]
    return "; ".join(_format_holder(entry) for entry in entries)


def _format_holder(entry: PoolEntry) -> str:
    duration = f"for {monotonic() - entry.acquired_at:.1f} s"
    if entry.state is EntryState.SHARED:
        return f"{entry.holder_count} pipelined statements {duration}"
    task = entry.get_owner_task()
    if task is None or task.done():
        name = "a task" if task is None else f"task {task.get_name()!r}"
        return f"{name} {duration}, which ended without releasing it"
    frame = _find_application_frame(task)
    location = "" if frame is None else f" at {frame.f_code.co_filename}:{frame.f_lineno}"
    return f"task {task.get_name()!r} {duration}{location}"


def _find_application_frame(task: asyncio.Task[object]) -> FrameType | None:
    graph = asyncio.capture_call_graph(task)
    for item in graph.call_stack if graph else ():  # the innermost frame is first
        if item.frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
            return item.frame
    return None
