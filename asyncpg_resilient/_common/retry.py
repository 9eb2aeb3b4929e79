"""Loops that repeat an operation with increasing delays."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from .backoff import Backoff
from .concurrency import call_handler, is_failure

POLL_BACKOFF = Backoff(initial=0.001, factor=2, maximum=0.1, jitter=0)


async def poll_until(check: Callable[[], Awaitable[bool]], timeout: float | None) -> bool:
    """Call `check` until it returns True. Return False if `timeout` seconds pass first.

    `check` is called at least once, and a running call is not interrupted.
    """
    started_at, delays = monotonic(), POLL_BACKOFF.waits()
    while not await check():
        if timeout is not None and monotonic() - started_at >= timeout:
            return False
        await asyncio.sleep(next(delays))
    return True


async def call_until_success(
    call: Callable[[int], object],
    backoff: Backoff,
    on_error: Callable[[BaseException, int], None],
    wait_for_retry: Callable[[float], Awaitable[bool]],
) -> bool:
    """Call a user's handler until it returns. Return False if the retries were abandoned.

    Args:
        call: Calls the handler, sync or async. It receives the attempt number, from 1.
        backoff: The delays between attempts.
        on_error: Logs the handler's exception. It also receives the attempt number.
        wait_for_retry: Waits for the given seconds. It returns False to abandon the retries.
    """
    attempt, delays = 1, backoff.waits()
    while True:
        try:
            await call_handler(call, attempt)
            return True
        except BaseException as error:
            if not is_failure(error):
                raise
            on_error(error, attempt)
        if not await wait_for_retry(next(delays)):
            return False
        attempt += 1
