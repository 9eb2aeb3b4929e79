"""The callers that wait for a session, in order of arrival."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

# With `wait_timeout=0` an outage fails a caller at once, but a busy pool must not.
ZERO_TIMEOUT_STALL_LIMIT = 1.0

# A waiter's arrival time, the total downtime at its arrival, and its request.
type _Waiter[R] = tuple[float, float, R | None]


class WaitQueue[T, R]:
    """Hands items to waiters. Retries go before new calls.

    A waiter times out after `timeout` seconds of outage, or of waiting without progress. All have
    the same timeout, so the first in a queue expires first, and one timer serves them all.

    Args:
        timeout: None waits without limit.
        get_progress_time: Returns the last time at which a holder of an item made progress.
        create_timeout_error: Creates the error for one expired waiter.
        release_item: Takes back an item whose waiter was cancelled during the handover.
    """

    def __init__(
        self,
        timeout: float | None,
        get_progress_time: Callable[[], float],
        create_timeout_error: Callable[[], BaseException],
        release_item: Callable[[T], object],
    ) -> None:
        self.is_outage = False
        self._loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._get_progress_time = get_progress_time
        self._create_timeout_error = create_timeout_error
        self._release_item = release_item
        self._retry_waiters = OrderedDict[asyncio.Future[T], _Waiter[R]]()
        self._new_waiters = OrderedDict[asyncio.Future[T], _Waiter[R]]()
        self._queues = (self._retry_waiters, self._new_waiters)
        self._earlier_downtime = self._outage_started_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._retry_waiters) + len(self._new_waiters)

    async def wait(self, request: R | None, is_retry: bool, on_added: Callable[[], None]) -> T:
        """Wait for an item. `on_added` is called once the waiter is in the queue."""
        queue = self._retry_waiters if is_retry else self._new_waiters
        future: asyncio.Future[T] = self._loop.create_future()
        now = monotonic()
        queue[future] = (now, self._get_downtime(now), request)
        if self._timer is None or (self.is_outage and len(queue) == 1):
            self._expire_waiters()
        on_added()
        try:
            return await future
        except BaseException:
            queue.pop(future, None)
            if future.done() and not future.cancelled() and future.exception() is None:
                self._release_item(future.result())
            raise

    def get_next_request(self) -> R | None:
        """Return the request of the next waiter, or None if it has none or nobody waits."""
        for queue in self._queues:
            while queue:
                future = next(iter(queue))
                if not future.done():
                    return queue[future][2]
                del queue[future]
        return None

    def wake_next_waiter(self, item: T) -> bool:
        """Give `item` to the next waiter. Return False if nobody waits."""
        for queue in self._queues:
            while queue:
                future, _ = queue.popitem(last=False)
                if not future.done():
                    future.set_result(item)
                    return True
        return False

    def get_longest_wait(self) -> float:
        """Return the seconds since the earliest waiter arrived. Any thread may call it."""
        now = monotonic()
        return max(
            (now - w[0] for queue in self._queues for w in list(queue.values())[:1]), default=0
        )

    def fail_all(self, create_error: Callable[[], BaseException]) -> None:
        """Raise an error in each waiter."""
        for queue in self._queues:
            while queue:
                _fail_first_waiter(queue, create_error)

    def set_outage(self, is_outage: bool) -> None:
        """Start or stop counting downtime."""
        if is_outage != self.is_outage:
            now = monotonic()
            self._earlier_downtime, self._outage_started_at = self._get_downtime(now), now
            self.is_outage = is_outage
            self._expire_waiters()

    def cancel_timer(self) -> None:
        """Cancel the timer, which outlasts the waiters that it was started for."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _get_downtime(self, now: float) -> float:
        return self._earlier_downtime + (now - self._outage_started_at if self.is_outage else 0)

    def _expire_waiters(self) -> None:
        """Fail the waiters that have timed out, and schedule the next check."""
        self.cancel_timer()
        if self._timeout is None or not len(self):
            return
        now, progress_at = monotonic(), self._get_progress_time()
        stall_limit = self._timeout or ZERO_TIMEOUT_STALL_LIMIT
        delays = []
        for queue in self._queues:
            while queue:
                arrived_at, downtime_at_arrival, _ = next(iter(queue.values()))
                delay = max(arrived_at, progress_at) + stall_limit - now
                if self.is_outage:
                    delay = min(
                        delay, downtime_at_arrival + self._timeout - self._get_downtime(now)
                    )
                if delay > 0:
                    delays.append(delay)
                    break
                _fail_first_waiter(queue, self._create_timeout_error)
        if delays:
            self._timer = self._loop.call_later(min(delays), self._expire_waiters)


def _fail_first_waiter[T, W](
    queue: OrderedDict[asyncio.Future[T], W], create_error: Callable[[], BaseException]
) -> None:
    future, _ = queue.popitem(last=False)
    if not future.done():
        future.set_exception(create_error())
