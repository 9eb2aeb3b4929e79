"""The lease that makes one process the active reader of a name."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from time import monotonic

import asyncpg

from ._reader import Reader
from ._routines import retry_until_success
from ._values import Position

LEASE_DURATION = 7.0
RENEWAL_INTERVAL = 2.5
MIN_REQUEST_INTERVAL = 0.05
RELEASE_TIMEOUT = 2.0

ACQUIRE_SQL = "CALL resilient.acquire_lease($1, $2, $3, $4, $5, $6, NULL, NULL, NULL, NULL, NULL)"
RENEW_SQL = "CALL resilient.renew_lease($1, $2, $3, $4, $5, $6, $7, NULL, NULL, NULL, NULL)"


class ReaderLease:
    """Competes for a name's lease, renews it, and synchronizes the cursor with the stored position.

    With `stores_position`, each renewal stores the cursor's position. Without it, a consumer's
    transactions store the position, and the cursor only follows.
    """

    def __init__(self, reader: Reader, name: str, *, stores_position: bool) -> None:
        self.name = name
        self.key = (reader.fetcher.channel, name, uuid.uuid4())
        self.description = f"reader {name!r} of durable channel {reader.fetcher.channel!r}"
        self._reader = reader
        self._cursor = reader.cursor
        self._stores_position = stores_position
        self._wakeup_event = reader.fetcher.create_lease_event()
        self._is_holder = False
        self._is_releasing = False
        self._needs_position = False
        self._seek_count: int | None = None  # None until the lease is first acquired.
        self._requested_at = self._expires_at = self._next_request_at = 0.0

    @property
    def is_held(self) -> bool:
        """Whether this process may start a handler call."""
        return self._is_holder and not self._needs_position and monotonic() < self._expires_at

    def schedule_checkpoint(self) -> None:
        """Store the cursor's position within `MIN_REQUEST_INTERVAL`."""
        self._wakeup_event.set()

    def reload_position(self) -> None:
        """Suspend delivery until the cursor has been reset to the stored position."""
        self._needs_position = True
        self._wakeup_event.set()

    def record_renewal(self, requested_at: float) -> None:
        """Extend the lease from the time of the request, so that it expires here first."""
        self._expires_at = requested_at + LEASE_DURATION
        self._next_request_at = requested_at + RENEWAL_INTERVAL

    async def try_acquire(self) -> None:
        """Register the name if it is new, and make one attempt to acquire the lease."""
        own_position = (None, None) if self._seek_count is None else self._get_own_position()
        row = await self._send_request(ACQUIRE_SQL, LEASE_DURATION, *own_position)
        if row["outcome"] != "held":
            self._next_request_at = monotonic() + row["retry_delay"]
            return
        self._reader.context.log(logging.INFO, "%s is active in this process", self.description)
        # A cursor that is ahead keeps its position. Otherwise two processes whose handlers both
        # outlast the lease would repeat one message indefinitely.
        is_behind = (row["stored_id"], row["stored_timeline"]) > self._get_own_position()
        self._accept_lease(row, is_behind=is_behind)

    @asynccontextmanager
    async def maintain(self) -> AsyncIterator[None]:
        """Renew the lease or compete for it during the block. Then release it."""
        # With the handler's context variables, the task may use a client that is closing.
        task = self._reader.context.start_task(
            self._run(), f"durable lease of {self.description}", copy_context()
        )
        try:
            yield
            self._is_releasing = True
            self._wakeup_event.set()
            await asyncio.wait([task], timeout=RELEASE_TIMEOUT)  # Otherwise the lease expires.
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _run(self) -> None:
        while self._is_holder or not self._is_releasing:
            while not self._wakeup_event.is_set() and monotonic() < self._next_request_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._next_request_at - monotonic()):
                        await self._wakeup_event.wait()
            if self._is_holder and not self._is_releasing:
                await asyncio.sleep(self._requested_at + MIN_REQUEST_INTERVAL - monotonic())
            await retry_until_success(
                self._reader.context, f"maintain the lease of {self.description}", self._update
            )

    async def _update(self) -> None:
        self._wakeup_event.clear()
        if self._is_holder:
            await self._renew(0 if self._is_releasing else LEASE_DURATION)
        elif not self._is_releasing:
            await self.try_acquire()

    async def _renew(self, duration: float) -> None:
        """Extend the lease by `duration` seconds, or release it if `duration` is 0."""
        own_position = self._get_own_position() if self._stores_position else (None, None)
        row = await self._send_request(RENEW_SQL, duration, *own_position, self._seek_count)
        if row["outcome"] == "locked":
            self._next_request_at = monotonic() + MIN_REQUEST_INTERVAL
        elif row["outcome"] == "held" and duration:
            self._accept_lease(row, is_behind=False)
        else:
            self._is_holder, self._next_request_at = False, 0
            if duration:
                self._reader.context.log(logging.WARNING, "%s has lost its lease", self.description)

    async def _send_request(self, sql: str, *args: object) -> asyncpg.Record:
        self._requested_at = monotonic()
        return await self._reader.registry.lease_executor.fetch_row(sql, *self.key, *args)

    def _get_own_position(self) -> tuple[int, int]:
        message_id, history = self._cursor.position
        return message_id, history.timeline

    def _accept_lease(self, row: asyncpg.Record, *, is_behind: bool) -> None:
        """Record a granted lease, and move the cursor if the stored position takes precedence."""
        history = self._cursor.position.history._replace(timeline=row["stored_timeline"])
        stored_position = Position(row["stored_id"], history)
        if self._stores_position:
            is_outdated = is_behind
        else:
            is_outdated = self._needs_position or stored_position != self._cursor.position
        # A seek to the cursor's own position counts too: a running delivery must not advance it.
        if is_outdated or row["stored_seek_count"] != self._seek_count:
            self._cursor.seek(stored_position)
        self._is_holder, self._needs_position = True, False
        self._seek_count = row["stored_seek_count"]
        self.record_renewal(self._requested_at)
        self._cursor.changed.notify_all()
