"""The order and the timeouts of waiters."""

import asyncio
from time import monotonic

import pytest

from asyncpg_resilient._pool.wait_queue import WaitQueue

TIMEOUT = 0.05


class Harness:
    def __init__(self, timeout=TIMEOUT):
        self.is_progressing, self.released_items = True, []
        self.queue = WaitQueue(
            timeout,
            lambda: monotonic() if self.is_progressing else 0,
            TimeoutError,
            self.released_items.append,
        )

    def add_waiter(self, request=None, is_retry=False):
        waiting = self.queue.wait(request, is_retry, lambda: None)
        return asyncio.create_task(waiting, eager_start=True)


async def test_wake_next_waiter_serves_retries_first_and_then_arrival_order():
    harness = Harness()
    waiters = [harness.add_waiter(index, is_retry=index in (2, 3)) for index in range(5)]
    waiters[0].cancel()
    requests = []
    for item in "abcd":
        requests.append(harness.queue.get_next_request())
        assert harness.queue.wake_next_waiter(item)
    assert not harness.queue.wake_next_waiter("e")
    assert requests == [2, 3, 1, 4]
    assert await asyncio.gather(*waiters[1:]) == ["c", "a", "b", "d"]


async def test_waiter_cancelled_during_handover_releases_its_item():
    harness = Harness()
    waiter = harness.add_waiter()
    harness.queue.wake_next_waiter("item")
    waiter.cancel()
    await asyncio.wait([waiter])
    assert harness.released_items == ["item"]


async def test_waiter_times_out_only_after_progress_stops():
    harness = Harness()
    waiter = harness.add_waiter()
    await asyncio.sleep(3 * TIMEOUT)
    assert not waiter.done()
    assert harness.queue.get_longest_wait() >= 2 * TIMEOUT
    harness.is_progressing = False
    with pytest.raises(TimeoutError):
        await waiter


async def test_waiter_adds_up_separate_outages():
    harness = Harness()
    waiter = harness.add_waiter()
    async with asyncio.timeout(5):
        while not waiter.done():
            harness.queue.set_outage(True)
            await asyncio.sleep(TIMEOUT / 4)
            harness.queue.set_outage(False)
    assert isinstance(waiter.exception(), TimeoutError)


async def test_zero_timeout_fails_waiter_only_during_outage():
    harness = Harness(timeout=0)
    waiter = harness.add_waiter()
    await asyncio.sleep(0)
    assert not waiter.done()
    harness.queue.set_outage(True)
    results = await asyncio.gather(waiter, harness.add_waiter(), return_exceptions=True)
    assert [type(result) for result in results] == [TimeoutError, TimeoutError]
