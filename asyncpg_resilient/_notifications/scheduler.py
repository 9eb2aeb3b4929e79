"""Shares the event loop between the readers of notifications and the rest of the application."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

TIME_SLICE_SECONDS = 0.005
MAX_WAKEUPS_PER_SLICE = 200


class DeliveryScheduler:
    """Wakes readers in FIFO order, for at most one time slice per event loop iteration."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wakeups: deque[Callable[[float], None]] = deque()
        self._stream_deadline: float | None = None
        self._is_slice_scheduled = False
        # Queues a wakeup, which receives the monotonic time at which its slice ends.
        # The caller then calls `run_slice` or `schedule_slice`.
        self.add_wakeup = self._wakeups.append

    def schedule_slice(self) -> None:
        """Run a slice in the next event loop iteration."""
        if not self._is_slice_scheduled:
            self._is_slice_scheduled = True
            self._loop.call_soon(self._run_scheduled_slice)

    def run_slice(self) -> None:
        """Call queued wakeups now. They run users' handlers, so only loop callbacks call this."""
        wakeups, deadline = self._wakeups, monotonic() + TIME_SLICE_SECONDS
        self._stream_deadline = None
        try:
            for _ in range(min(len(wakeups), MAX_WAKEUPS_PER_SLICE)):
                wakeups.popleft()(deadline)
                if monotonic() > deadline:
                    break
        finally:  # A handler can raise SystemExit or KeyboardInterrupt.
            if wakeups:
                self.schedule_slice()

    def get_stream_deadline(self) -> float:
        """Return the end of the slice of the streams just woken, which starts with the first.

        Unlike a handler, a stream's task resumes only in the next event loop iteration.
        """
        if self._stream_deadline is None:
            self._stream_deadline = monotonic() + TIME_SLICE_SECONDS
        return self._stream_deadline

    def _run_scheduled_slice(self) -> None:
        self._is_slice_scheduled = False
        self.run_slice()
