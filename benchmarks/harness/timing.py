"""Timing loops and result checks that the suites share."""

import asyncio
import statistics
from time import perf_counter, process_time

ROUND_SECONDS = 0.1
WARM_UP_SECONDS = 0.5  # A pool must open its sessions and prepare the statements on each.


async def measure_throughput(call, task_count=1, seconds=ROUND_SECONDS):
    """Await `call()` repeatedly from `task_count` tasks, at least once in each.

    Return a sample with the calls per second, and this process's CPU time per call.
    """
    call_count = 0

    async def repeat_call():
        nonlocal call_count
        while True:
            await call()
            call_count += 1
            if perf_counter() > deadline:
                return

    cpu_started_at, started_at = process_time(), perf_counter()
    deadline = started_at + seconds
    await asyncio.gather(*(repeat_call() for _ in range(task_count)))
    return {
        "value": call_count / (perf_counter() - started_at),
        "cpu_seconds": (process_time() - cpu_started_at) / call_count,
    }


async def sample_throughput(call, task_count=1, seconds=ROUND_SECONDS):
    """Yield once after a warm-up, and then a `measure_throughput` sample for each round."""
    yield await measure_throughput(call, task_count, WARM_UP_SECONDS)
    while True:
        # Refill the CPU caches, which the other subjects have used since the previous round.
        await measure_throughput(call, task_count, seconds / 10)
        yield await measure_throughput(call, task_count, seconds)


async def start_calls_at_rate(call, calls_per_second, seconds):
    """Start `call()` in new tasks at a fixed rate for `seconds`, and wait until all have ended."""
    started_count, started_at = 0, perf_counter()
    async with asyncio.TaskGroup() as tasks:
        while (elapsed := perf_counter() - started_at) < seconds:
            while started_count < elapsed * calls_per_second:
                tasks.create_task(call())
                started_count += 1
            await asyncio.sleep(0.001)


async def measure_duration(call):
    """Return the mean seconds per sequential `await call()` over one round."""
    return 1 / (await measure_throughput(call))["value"]


def compute_p99(values):
    """Return the 99th percentile of `values`."""
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def require(condition, expectation):
    """Fail the case unless `condition` is true, so that a wrong result is never reported."""
    if not condition:
        raise AssertionError(f"expected {expectation}")
