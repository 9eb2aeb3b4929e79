"""Resource leak checks. Each `describe_*` function returns "" if it finds no leak."""

import asyncio
import gc
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import asyncpg
import psutil

from .caller import Caller

WARM_UP_ROUNDS = 2
# One sample can exceed its neighbors by more than the limit, so a leak must show in several.
CONFIRMING_ROUNDS = 3
# The limits do not grow with the run, so a longer run finds a smaller leak.
MAX_BLOCK_GROWTH = 15_000
MAX_RESIDENT_GROWTH = 100_000_000  # Bytes. The proxies' large reads fragment the heap.

# Backends that have run `init`, and listening ones. A connection that is black-holed during login
# leaves a backend whose identity the client never received.
_BACKENDS_QUERY = """SELECT pid, application_name, state, left(query, 60) AS query
    FROM pg_stat_activity
    WHERE application_name = $1 || ' queries'
       OR application_name = $1 AND query ~ '^(LISTEN|UNLISTEN|SELECT 1, current_user$)'"""


class MemorySample(NamedTuple):
    """The memory of this process after a garbage collection."""

    block_count: int  # Blocks allocated by the interpreter.
    resident_bytes: int

    def __str__(self) -> str:
        return f"{self.resident_bytes / 1e6:.1f} MB in {self.block_count:,} blocks"


def measure_memory() -> MemorySample:
    gc.collect()
    return MemorySample(sys.getallocatedblocks(), psutil.Process().memory_info().rss)


def describe_memory_leak(samples: list[MemorySample]) -> str:
    if len(samples) < WARM_UP_ROUNDS + CONFIRMING_ROUNDS:
        return ""
    baseline = samples[WARM_UP_ROUNDS - 1]
    if all(
        sample.block_count - baseline.block_count > MAX_BLOCK_GROWTH
        or sample.resident_bytes - baseline.resident_bytes > MAX_RESIDENT_GROWTH
        for sample in samples[-CONFIRMING_ROUNDS:]
    ):
        return f"memory grew from {baseline} to {samples[-1]}"
    return ""


def _count_sessions(caller: Caller) -> int:
    stats = caller.db.stats()
    return stats.size + bool(stats.channels)


async def describe_backend_leak(caller: Caller, admin: asyncpg.Connection) -> str:
    if caller.network.has_pooler:  # The pooler owns the backends.
        return ""
    rows = await admin.fetch(_BACKENDS_QUERY, caller.name)
    session_count = _count_sessions(caller)
    if len(rows) > session_count or any(row["state"] != "idle" for row in rows):
        backends = "".join(f"\n{tuple(row)}" for row in rows)
        return f"the {caller.name} has {session_count} idle sessions; the server has:{backends}"
    return ""


def describe_connection_leak(caller: Caller) -> str:
    """Count the client's sockets, because a frozen proxy misses a close behind a large upload."""
    addresses = {(proxy.host, proxy.port) for proxy in caller.network.proxies}
    connections = psutil.Process().net_connections("tcp")
    connection_count = sum(connection.raddr in addresses for connection in connections)
    if connection_count > (session_count := _count_sessions(caller)):
        return f"the {caller.name} has {session_count} sessions and {connection_count} connections"
    return ""


def count_sockets() -> int:
    """Count file descriptors, because the system's connection table omits a reset socket."""
    return sum(descriptor.is_socket() for descriptor in list(Path("/dev/fd").iterdir()))


def describe_socket_leak(expected_count: int) -> str:
    socket_count = count_sockets()
    if socket_count > expected_count:
        return f"{socket_count} sockets are open, expected {expected_count}"
    return ""


def describe_tasks(tasks: Iterable[asyncio.Task[Any]]) -> str:
    """Return a line for each pending task, with the chain of coroutines that it awaits."""
    return "\n".join(
        f"{task.get_name()}, at {' > '.join(_format_await_chain(task.get_coro()))}"
        for task in tasks
        if not task.done()
    )


def _format_await_chain(coroutine: Any) -> Iterator[str]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield f"{frame.f_code.co_qualname}:{frame.f_lineno}"
        coroutine = coroutine.cr_await
