"""Add internal batches to the requests of asyncpg's connection."""

from collections.abc import Callable

from .framing import BIND, COPY_DATA, EXECUTE, PARSE, QUERY, SYNC_MESSAGE
from .pipeline import Pipeline
from .responses import BatchResponse, CallerResponse, Deliver, InternalBatch
from .savepoints import SavepointTracker
from .trailer import TrailedResponse, TrailerSource
from .transaction_monitor import StatementKind, TransactionMonitor

# Creates the response of a batch. The argument is True if the batch can share the Sync of the
# caller's statement. A simple Query has no Sync to share.
type SuffixFactory = Callable[[bool], BatchResponse]

_REQUEST_TYPES = frozenset((BIND, EXECUTE, PARSE, QUERY))


class RequestInterceptor:
    """Sends BEGIN, the commit marker and the reset in the same write as a caller's statement.

    A prefix has no Sync. If it fails, the server skips the caller's statement, which therefore
    never runs outside its transaction.

    Attributes:
        is_active: False if only Parse and Close messages need to be intercepted.
        monitor: Observes the statements of the open transaction block.
        savepoints: The savepoints of that block.
        last_suffix: The response to the suffix that was sent last.
        trailer_source: The argument of `set_trailer_source`, or None.
    """

    def __init__(self, pipeline: Pipeline, deliver: Deliver, send: Deliver) -> None:
        self.is_active = False
        self.monitor = TransactionMonitor()
        self.savepoints = SavepointTracker()
        self.last_suffix: BatchResponse | None = None
        self._pipeline = pipeline
        self._deliver = deliver
        self._send = send
        self._is_in_block = False
        self._prefix: InternalBatch | None = None
        self._suffix: SuffixFactory | None = None
        self.trailer_source: TrailerSource | None = None
        # The last request that was offered to `trailer_source`.
        self._trailed_response: TrailedResponse | None = None
        self._trailed_sql = b""

    @property
    def has_pending_prefix(self) -> bool:
        """True if a prefix waits for the next request."""
        return self._prefix is not None

    @property
    def is_block_open(self) -> bool:
        """True inside a transaction block, unless a statement has ended its transaction."""
        return self._is_in_block and not self.monitor.has_ended

    def begin_block(self, prefix: InternalBatch | None, suffix: SuffixFactory | None) -> None:
        """Observe a transaction block.

        Args:
            prefix: Precedes the first request.
            suffix: Follows the first write, unless a savepoint may be open.
        """
        self.monitor.reset()
        self._prefix, self._suffix, self.last_suffix = prefix, suffix, None
        self.is_active = self._is_in_block = True

    def end_block(self) -> None:
        """Stop observing, and discard a prefix or suffix that was not sent."""
        self.savepoints.reset()
        self._prefix = self._suffix = None
        self._is_in_block, self.is_active = False, self.trailer_source is not None

    def set_suffix(self, suffix: SuffixFactory | None) -> SuffixFactory | None:
        """Send `suffix` behind the next statement. Return the suffix that it replaces."""
        previous, self._suffix = self._suffix, suffix
        self.is_active = self._is_in_block or not (suffix is None and self.trailer_source is None)
        return previous

    def set_trailer_source(self, source: TrailerSource) -> None:
        """Offer each later request to `source`. The session must use no prefix or suffix."""
        self.trailer_source, self.is_active = source, True

    def intercept_request(self, data: bytes, is_single_statement: bool) -> bytes:
        """Register the responses for one write of asyncpg, and return the bytes to send."""
        message_type, responses = data[0], self._pipeline.responses
        if not is_single_statement and (partial := self._get_partial_request()) is not None:
            return self._extend_request(partial, data)
        if message_type == COPY_DATA or data == SYNC_MESSAGE:
            return data
        if message_type == PARSE and data.endswith(SYNC_MESSAGE) and self.is_block_open:
            # asyncpg ends a failed executemany with ROLLBACK if it has seen no transaction status,
            # as after a deferred BEGIN. Later statements of the block would commit on their own.
            return SYNC_MESSAGE
        if self.savepoints.stack:
            self.savepoints.record_statement()
        is_observed = self._is_in_block or message_type not in (BIND, QUERY)
        kind = self.monitor.classify_request(data) if is_observed else StatementKind.OTHER
        if message_type not in _REQUEST_TYPES or not self.is_active:
            return data
        if self.trailer_source is not None and message_type in (BIND, QUERY):
            return self._begin_trailed_request(data, kind is StatementKind.CONTROL)
        prefix = b""
        if self._prefix is not None:
            prefix = self._register_prefix(self._prefix, message_type == QUERY)
        if self._is_in_block:
            if kind is StatementKind.CONTROL and not self.monitor.is_observing:
                responses.append(response := CallerResponse(self._deliver, records_tags=True))
                self.monitor.observe_response(response)
            accepts_suffix = kind is StatementKind.WRITE and not self.monitor.has_seen_control
        else:
            accepts_suffix = message_type in (BIND, QUERY)
        if self._suffix is not None and accepts_suffix and is_single_statement:
            data = self._append_suffix(data, self._suffix(message_type == BIND))
        return prefix + data if prefix else data

    def _register_prefix(self, batch: InternalBatch, precedes_query: bool) -> bytes:
        def on_complete(response: BatchResponse) -> None:
            if response.error is not None:
                self._prefix = batch if self._is_in_block else None
                if precedes_query:  # the server is waiting for a Sync, and a Query has none
                    self._send(SYNC_MESSAGE)

        self._prefix = None
        self._pipeline.responses.append(BatchResponse(batch, False, on_complete))
        return batch.request

    def _begin_trailed_request(self, data: bytes, is_observed: bool) -> bytes:
        response = self._trailed_response = TrailedResponse(self._deliver, is_observed)
        self._trailed_sql = self.monitor.get_statement_text(data)
        self._pipeline.responses.append(response)
        if is_observed:
            self.monitor.observe_response(response)
        return self._extend_request(response, data)

    def _get_partial_request(self) -> TrailedResponse | None:
        """Return the response to the `executemany` that a write continues, if there is one."""
        response = self._trailed_response
        return None if response is None or response.is_complete else response

    def _extend_request(self, response: TrailedResponse, data: bytes) -> bytes:
        source, sql = self.trailer_source, self._trailed_sql.decode(errors="replace")
        assert source is not None
        return response.extend_request(data, lambda: source.create_trailer(sql, data[0] == QUERY))

    def _append_suffix(self, data: bytes, suffix: BatchResponse) -> bytes:
        self.set_suffix(None)
        self.last_suffix = suffix
        statement = CallerResponse(self._deliver, ends_with_statement=not suffix.has_sync)
        self._pipeline.responses.extend((statement, suffix))
        if suffix.has_sync:
            return b"".join((data, suffix.batch.request, SYNC_MESSAGE))
        # The ReadyForQuery gets a response too, so that later responses queue behind it.
        self._pipeline.responses.append(CallerResponse(self._deliver))
        return b"".join((data[: -len(SYNC_MESSAGE)], suffix.batch.request, SYNC_MESSAGE))
