"""What the components of one open client share: its state, tasks, events, counters and log."""

import asyncio
import collections
import copy
import logging
import os
import sys
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.errors import create_fork_error
from .._config.options import Counter, Options
from .events import EventDispatcher
from .tasks import CURRENT_HANDLER, TaskRegistry

logger = logging.getLogger("asyncpg_resilient")


class ClientState(IntEnum):
    """The stages of one open-to-close cycle. The state only moves forward."""

    OPEN = 0
    DRAINING = 1  # running calls and handlers may finish
    CLOSING = 2  # the sessions are being closed
    CLOSED = 3


class ClientContext:
    """The state that all components of one open client can read.

    Args:
        options: The client's options.
        on_failure: Starts to close the client, after `record_failure`.

    Attributes:
        is_closing: True in each state after OPEN.
        failure: The reason for closing, if the user did not request it.
        state_changed: Notified when `state` or the state of a supervisor changes.
        closing_callbacks: Add-ons add functions here, which are called when closing begins.
        last_error: The reason for the last loss or failed connection attempt.
        generator_scopes: The open blocks that belong to an async generator.
    """

    def __init__(self, options: Options, on_failure: Callable[[], None]) -> None:
        self.options = options
        self.loop = asyncio.get_running_loop()
        self.state = ClientState.OPEN
        self.is_closing = False
        self.failure: BaseException | None = None
        self.state_changed = BroadcastEvent()
        self.closing_callbacks: set[Callable[[], None]] = set()
        self.last_error: BaseException | None = None
        self.counts = collections.Counter[Counter]()
        self.generator_scopes: list[Any] = []
        self.tasks = TaskRegistry(self._on_task_failure)
        self.start_task = self.tasks.start_task
        self.start_handler_task = self.tasks.start_handler_task
        self.track_handler_task = self.tasks.track_handler_task
        self.events = EventDispatcher(options.on_event, self.tasks, self._log_event_error)
        self._on_failure = on_failure
        _contexts.add(self)

    def advance_state(self, state: ClientState) -> None:
        """Move to `state`, unless the client is past it."""
        if state > self.state:
            self.state, self.is_closing = state, True
            if state >= ClientState.CLOSING:
                self.tasks.stop_restarting_services()
            while self.closing_callbacks:
                self.closing_callbacks.pop()()
            self.state_changed.notify_all()

    def check_open(self) -> None:
        """Raise if the client is closing, unless the call comes from a running handler."""
        if self.is_closing and CURRENT_HANDLER.get() not in self.tasks.handler_tasks:
            raise self.create_closed_error()
        if asyncio.get_running_loop() is not self.loop:
            self.check_loop()

    def check_loop(self) -> None:
        """Raise if the running event loop is not the client's."""
        if asyncio.get_running_loop() is not self.loop:
            raise asyncpg.InterfaceError(
                "the client was opened on another event loop; open one on each loop"
            )

    def create_closed_error(self) -> BaseException:
        """Return the error for a call on the closed client."""
        if self.failure is None:
            return asyncpg.InterfaceError("the client is closed")
        error = copy.copy(self.failure)  # each caller gets its own traceback
        error.__cause__ = self.failure.__cause__
        return error

    def record_failure(self, error: BaseException) -> None:
        """Close the client. Later calls raise `error`."""
        if not self.is_closing:
            self.failure = error
        self._on_failure()

    def record_error(self, error: BaseException) -> None:
        """Store the reason for a loss or a failed connection attempt."""
        self.last_error = error

    def increment_counter(self, counter: Counter) -> None:
        """Count one occurrence, for `stats()` and the metrics."""
        self.counts[counter] += 1
        self.options.record_measurement(counter, 1)

    def record_gap(self) -> None:
        """Count a gap that was reported to a subscriber."""
        self.increment_counter("gaps")

    def log(self, level: int, message: str, *args: object, **kwargs: Any) -> None:
        """Log `message`, prefixed with the client's name."""
        if self.options.name is not None:
            message, args = f"%s: {message}", (self.options.name, *args)
        logger.log(level, message, *args, **kwargs)

    def mark_inherited(self) -> None:
        """In a forked child, close the client without any I/O."""
        if self.state is not ClientState.CLOSED:
            self.failure, self.state, self.is_closing = (
                create_fork_error(),
                ClientState.CLOSED,
                True,
            )
            self.generator_scopes.clear()
            if not self.loop.is_closed():
                self.tasks.stop_restarting_services()
                for task in self.tasks.tasks | self.tasks.handler_tasks:
                    task.cancel()
            self.tasks.handler_tasks.clear()

    def _on_task_failure(self, name: str, error: Exception) -> None:
        # Without one of its tasks the client would hang its callers.
        self.log(logging.CRITICAL, "%s failed; closing", name, exc_info=error)
        self.record_failure(error)

    def _log_event_error(self, error: BaseException) -> None:
        self.log(logging.ERROR, "on_event failed", exc_info=error)


_contexts: weakref.WeakSet[ClientContext] = weakref.WeakSet()


def _close_inherited_clients() -> None:
    for context in _contexts:
        context.mark_inherited()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_clients)
