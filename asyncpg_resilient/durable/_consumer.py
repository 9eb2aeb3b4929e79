"""Exactly-once delivery: the handler and the new position commit in one transaction."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from .._common.concurrency import call_handler
from .._common.errors import ResilientError, format_error
from .._common.values import Gap
from .._config.options import Connection
from .._driver.adapter import get_transport
from . import _lease
from ._delivery import Delivery, GapHandler
from ._lease import ReaderLease
from ._reader import Reader
from ._routines import fetch_rows
from ._stale_batches import StaleBatchTerminator
from ._values import Message, Position

BEGIN_SQL = "SELECT * FROM resilient.begin_batch($1, $2, $3, $4, $5, $6, $7, $8)"
FINISH_SQL = "SELECT * FROM resilient.finish_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"

type BatchHandler = Callable[[Connection, list[Message]], object]


class PositionConflictError(Exception):
    """The stored position or lease is not what the consumer assumed. It never reaches the user."""


@dataclass(slots=True)
class BatchAttempt:
    """One attempt to move the stored position from `start` to `end`."""

    start: Position
    end: Position
    items: list[Message] | Gap
    has_called_handler: bool = False
    handler_error: BaseException | None = None  # Only one that left the session open.

    @property
    def item_count(self) -> int:
        """The number of items that the cursor advances by."""
        return 1 if isinstance(self.items, Gap) else len(self.items)

    def is_handler_failure(self, error: BaseException) -> bool:
        """Return True unless `error` is an outage. A failed deferred constraint is a failure."""
        is_outage = isinstance(error, ResilientError) and error is not self.handler_error
        return self.has_called_handler and not is_outage


class BatchDelivery(Delivery):
    """Exactly-once delivery, for `consume`.

    The outcome of a transaction is never inferred. If it is unknown, the batch is retried, and
    the comparison with the stored position rejects a batch that has committed.
    """

    _batch: BatchAttempt  # The running or latest attempt.

    def __init__(
        self,
        reader: Reader,
        lease: ReaderLease,
        terminator: StaleBatchTerminator,
        handler: BatchHandler,
        on_gap: GapHandler | None,
        batch_size: int,
    ) -> None:
        super().__init__(reader, lease, on_gap)
        self._lease: ReaderLease = lease
        self._terminator = terminator
        self._handler = handler
        self._batch_size = batch_size
        self._row_hint: object = None  # See resilient.find_reader_row.
        self._single_message_count = 0  # The rest of a failed batch is delivered one at a time.
        self._failure_count = 0  # Of the cursor's next item, when it was delivered alone.

    async def _attempt_delivery(self, item: Message | Gap, attempt: int) -> None:
        if attempt == 1:
            self._failure_count = 0
        self._batch = batch = self._create_batch(item)
        try:
            renewed_at = await self.reader.db.run_transaction(partial(self._run_batch, batch))
        except PositionConflictError:
            self._single_message_count = 0
            self.reader.fetcher.invalidate_cache()
            self._lease.reload_position()
            return
        if renewed_at is not None:
            self._lease.record_renewal(renewed_at)
        self._single_message_count = max(self._single_message_count - 1, 0)
        self._cursor.advance(item, batch.item_count)

    def _create_batch(self, item: Message | Gap) -> BatchAttempt:
        cursor = self._cursor
        if isinstance(item, Gap):
            return BatchAttempt(cursor.position, cursor.get_position_after(item), item)
        if self._single_message_count:
            messages = [item._replace(attempt=self._failure_count + 1)]
        else:
            messages = cursor.peek_messages(self._batch_size)
        return BatchAttempt(cursor.position, cursor.get_position_after(messages[-1]), messages)

    async def _run_batch(self, batch: BatchAttempt, conn: Connection) -> float | None:
        """Run the body of the transaction. Return the time when it renewed the lease, if it did."""
        db = self.reader.db
        start, end = batch.start, batch.end
        move = (start.message_id, start.history.timeline, end.message_id, end.history.timeline)
        arguments = (*self._lease.key, self._row_hint, *move)
        batch.has_called_handler = False  # `run_transaction` may have called it before.

        ((backend_pid, xid),) = await fetch_rows(db, BEGIN_SQL, *arguments)
        if backend_pid is None:
            raise PositionConflictError
        with self._terminator.watch_backend(backend_pid):
            await self._call_handler(batch, conn)
            requested_at = monotonic()
            (row,) = await fetch_rows(db, FINISH_SQL, *arguments, xid, _lease.LEASE_DURATION)
        if row["new_row_hint"] is None:
            raise PositionConflictError
        if get_transport(conn).interceptor.monitor.has_ended and conn.is_in_transaction():
            # The handler has committed and begun again. Without the position, it would repeat.
            await conn.execute("COMMIT")
        self._row_hint = row["new_row_hint"]
        return requested_at if row["is_holder"] else None

    async def _call_handler(self, batch: BatchAttempt, conn: Connection) -> None:
        batch.has_called_handler = True
        try:
            if isinstance(batch.items, Gap):
                await call_handler(self._on_gap, batch.items)
            else:
                await call_handler(self._handler, conn, batch.items.copy())
        except Exception as error:
            batch.handler_error = None if conn.is_closed() else error
            raise

    def _on_error(self, item: Message | Gap, error: BaseException, attempt: int) -> None:
        batch = self._batch
        if batch.has_called_handler and isinstance(item, Message):
            self._single_message_count = max(self._single_message_count, batch.item_count)
        if not batch.is_handler_failure(error):
            text = "%s could not complete a transaction (%s); retrying"
            self.reader.context.log(logging.WARNING, text, self.description, format_error(error))
        elif isinstance(item, Message) and batch.item_count > 1:
            self._log_handler_error(f"messages {item.id} to {batch.end.message_id}", error, 1)
        else:
            self._failure_count += 1
            super()._on_error(item, error, self._failure_count)
