"""The limits on waiting for a session, and the errors that they cause."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._common.errors import (
    DatabaseUnavailableError,
    PoolTimeoutError,
    TooManyRequestsError,
    create_unavailable_error,
)
from .entry import HELD_STATES, PoolEntry
from .holders import format_holders
from .sharing import PipelineRequest
from .wait_queue import WaitQueue

if TYPE_CHECKING:
    from .pool import SessionPool


class AdmissionControl:
    """Applies `wait_timeout`, `acquire_timeout` and `max_waiting` to the callers of a pool."""

    def __init__(self, pool: SessionPool) -> None:
        self._pool = pool
        self._context = pool.context
        self._options = pool.options
        self.waiters = WaitQueue[PoolEntry, PipelineRequest](
            pool.options.wait_timeout,
            self._get_progress_time,
            self._create_wait_timeout_error,
            partial(pool.release_entry, needs_reset=False),
        )

    def wait_for_entry(
        self, request: PipelineRequest | None, is_retry: bool
    ) -> Awaitable[PoolEntry]:
        """Queue a caller, or raise if `max_waiting` callers wait already."""
        options = self._options
        if self._pool.is_closed:
            raise self._context.create_closed_error()
        if options.max_waiting is not None and not is_retry and self._is_queue_full():
            self._context.increment_counter("rejected")
            reason = (
                f"{len(self.waiters)} callers are waiting, and max_waiting={options.max_waiting}"
            )
            raise create_unavailable_error(reason, None, TooManyRequestsError)
        waiting = self.waiters.wait(request, is_retry, self._on_waiter_added)
        if options.acquire_timeout is None:
            return waiting
        limit = options.acquire_timeout
        return self.limit_wait(waiting, limit, f"acquire_timeout={limit:g}")

    def _is_queue_full(self) -> bool:
        if waiter_count := len(self.waiters):
            return waiter_count >= (self._options.max_waiting or 0)
        # With max_waiting=0, one caller may still wait for a reset or a login.
        is_exhausted = len(self._pool.get_held_entries()) >= self._options.max_size
        return self._options.max_waiting == 0 and (is_exhausted or self.waiters.is_outage)

    async def limit_wait(
        self, acquiring: Awaitable[PoolEntry], timeout: float, option: str
    ) -> PoolEntry:
        """Await `acquiring` for up to `timeout` seconds. `option` names the limit in the error."""
        try:
            async with asyncio.timeout(timeout) as scope:
                return await acquiring
        except TimeoutError:
            if not scope.expired():
                raise
        raise self.create_timeout_error(option)

    def _on_waiter_added(self) -> None:
        if self._pool.sizer.can_grow() or self._context.is_closing:
            self._pool.update_state()

    def _get_progress_time(self) -> float:
        """Return the last time at which a session ran a statement or got a new holder."""
        progress_at = 0.0
        for entry in self._pool.entries:
            transport = entry.transport
            is_running = transport.is_awaiting_response or transport.has_pending_waiter()
            if is_running and entry.state in HELD_STATES:
                return monotonic()
            progress_at = max(progress_at, entry.acquired_at, entry.released_at)
            if entry.state in HELD_STATES:
                progress_at = max(progress_at, transport.last_activity_at)
        return progress_at

    def _create_wait_timeout_error(self) -> DatabaseUnavailableError:
        option = f"wait_timeout={self._options.wait_timeout:g}"
        return self.create_timeout_error(option, DatabaseUnavailableError)

    def create_timeout_error(
        self, option: str, error_class: type[DatabaseUnavailableError] = PoolTimeoutError
    ) -> DatabaseUnavailableError:
        """Return the error for a caller that got no session within the limit `option`."""
        self._context.increment_counter("timeouts")
        held_entries = self._pool.get_held_entries()
        address = self._pool.supervisor.address or "the server"
        reason = f"no session at {address} was free within {option}"
        if held_entries:
            usage = f"{len(held_entries)} of max_size={self._options.max_size} sessions are held"
            reason += f"; {usage}, by {format_holders(held_entries)}"
        is_exhausted = len(held_entries) >= self._options.max_size
        cause = None if is_exhausted else self._context.last_error
        return create_unavailable_error(reason, cause, error_class)
