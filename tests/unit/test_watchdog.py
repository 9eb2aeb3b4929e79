"""The inactivity watchdog."""

import asyncio
import itertools
import time

import pytest

from asyncpg_resilient._session.watchdog import InactivityWatchdog

TIMEOUT = 0.04


async def test_watchdog_without_progress_times_out():
    timed_out = asyncio.Event()
    with InactivityWatchdog(TIMEOUT, lambda: True, lambda: 0, timed_out.set):
        await asyncio.wait_for(timed_out.wait(), 5)


@pytest.mark.parametrize("condition", ["progress", "not waiting", "disarmed"])
async def test_watchdog_does_not_time_out(condition):
    timed_out = asyncio.Event()
    get_progress = itertools.count().__next__ if condition == "progress" else lambda: 0
    watchdog = InactivityWatchdog(
        TIMEOUT, lambda: condition != "not waiting", get_progress, timed_out.set
    )
    watchdog.arm()
    if condition == "disarmed":
        watchdog.disarm()
    await asyncio.sleep(4 * TIMEOUT)
    watchdog.disarm()
    assert not timed_out.is_set()


async def test_blocked_event_loop_uses_only_one_tick():
    timed_out = asyncio.Event()
    with InactivityWatchdog(TIMEOUT, lambda: True, lambda: 0, timed_out.set):
        time.sleep(3 * TIMEOUT)
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    assert not timed_out.is_set()
