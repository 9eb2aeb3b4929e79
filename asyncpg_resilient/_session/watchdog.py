"""Detect that an expected response makes no progress."""

import asyncio
from collections.abc import Callable

_TICK_COUNT = 4


class InactivityWatchdog:
    """While armed, calls `on_timeout` if there is no progress for `timeout` seconds.

    It counts timer ticks and not elapsed time, so a blocked event loop uses up only one tick.

    Args:
        timeout: The seconds without progress.
        is_waiting: Returns True while progress is expected.
        get_progress: Returns a number that changes with any progress.
        on_timeout: Called at the timeout.
    """

    def __init__(
        self,
        timeout: float,
        is_waiting: Callable[[], bool],
        get_progress: Callable[[], int],
        on_timeout: Callable[[], object],
    ) -> None:
        self._tick_interval = timeout / _TICK_COUNT
        self._is_waiting = is_waiting
        self._get_progress = get_progress
        self._on_timeout = on_timeout
        self._is_armed = self._has_timer = False

    def arm(self) -> None:
        """Start to watch."""
        self._is_armed = True
        if not self._has_timer:  # a busy session is armed thousands of times within one tick
            self._schedule_tick(self._get_progress(), 0)

    def disarm(self) -> None:
        """Stop watching."""
        self._is_armed = False

    def __enter__(self) -> None:
        self.arm()

    def __exit__(self, *exc_info: object) -> None:
        self.disarm()

    def _schedule_tick(self, progress: int, idle_tick_count: int) -> None:
        self._has_timer = True
        loop = asyncio.get_running_loop()
        loop.call_later(self._tick_interval, self._on_tick, progress, idle_tick_count)

    def _on_tick(self, previous_progress: int, idle_tick_count: int) -> None:
        self._has_timer = False
        if not self._is_armed:
            return
        progress = self._get_progress()
        if progress != previous_progress or not self._is_waiting():
            self._schedule_tick(progress, 0)
        elif idle_tick_count + 1 < _TICK_COUNT:
            self._schedule_tick(progress, idle_tick_count + 1)
        else:
            self._on_timeout()
