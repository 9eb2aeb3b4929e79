"""The parts of the server's byte stream that a pipeline expects, in the order of the requests."""

import zlib
from collections.abc import Callable, Sequence

from . import framing
from .framing import (
    ASYNC_MESSAGE_TYPES,
    COMMAND_COMPLETE,
    DATA_ROW,
    ERROR_RESPONSE,
    HEADER_SIZE,
    PARAMETER_STATUS,
    READY_FOR_QUERY,
    READY_IDLE_MESSAGE,
    STATEMENT_END_TYPES,
    unpack_header,
)

type Deliver = Callable[[bytes], None]


class InternalBatch:
    """Statements of the library that share a write with a caller's statement.

    Args:
        statements: The SQL of each statement, without parameters.
        is_cached: Prepare the statements under a name, once for the session.
        uncached_count: This many leading statements are prepared each time, regardless.

    Attributes:
        text: The statements, as a continuation of a Query message.
        request: The messages to send, without Sync. They prepare the statements if necessary.
        statement_count: The number of statements.
        caller_error_count: An error in this many leading statements also fails the caller's
            statement, so the caller receives it.
        success_response: A response that is known to mean success, or None. Comparing with it is
            faster than parsing.
    """

    def __init__(
        self,
        statements: Sequence[str],
        *,
        is_cached: bool,
        caller_error_count: int = 0,
        uncached_count: int = 0,
    ) -> None:
        self.statement_count = len(statements)
        self.text = f"\n;{';'.join(statements)}".encode()  # the newline ends a comment
        self.caller_error_count = caller_error_count
        self._first_request = self._cached_request = b""
        for index, sql in enumerate(statements):
            name = _get_statement_name(sql) if is_cached and index >= uncached_count else b""
            prepare, execute = framing.encode_prepare(name, sql), framing.encode_execute(name)
            self._first_request += prepare + execute
            self._cached_request += execute if name else prepare + execute
        self.request = self._first_request
        self.success_response: bytes | None = None

    def record_success(self, response: bytes | None) -> None:
        """Record that the server has the statements, and the response to expect next."""
        self.request, self.success_response = self._cached_request, response

    def mark_prepared(self) -> None:
        """Record that another batch has prepared the same statements."""
        self.request = self._cached_request

    def forget_statements(self) -> None:
        """Prepare the statements again with the next request."""
        self.request = self._first_request


def _get_statement_name(sql: str) -> bytes:
    return b"__asyncpg_resilient_%x_%x__" % (len(sql), zlib.crc32(sql.encode()))


class Response:
    """One expected part of the byte stream."""

    __slots__ = ("is_complete",)

    is_complete: bool

    def read(self, data: bytes, offset: int, deliver_to_connection: Deliver) -> int:
        """Consume from `offset`, and return the offset of the first byte that was not consumed.

        Unless `is_complete` is then true, the rest of `data` is an incomplete message, and the
        next call receives it again with more data. `deliver_to_connection` takes the messages
        that concern the session and no single statement.
        """
        raise NotImplementedError

    def on_complete(self) -> None:
        """Act on the complete response. It is no longer in the pipeline."""

    def on_disconnect(self, cause: Exception | None) -> None:
        """Act on the loss of the connection before the response was complete."""


class CallerResponse(Response):
    """The response to a caller's statement, up to its ReadyForQuery. asyncpg decodes it.

    Args:
        deliver: Receives the bytes of the response.
        ends_with_statement: End at the end of the statement, or before its ErrorResponse, because
            an internal batch follows before the Sync.
        records_tags: Collect the command tags in `tags`.

    Attributes:
        is_idle: True if the ReadyForQuery reported no open transaction.
    """

    __slots__ = (
        "_deliver",
        "_ends_with_statement",
        "_records_tags",
        "_stop_types",
        "_unread",
        "is_idle",
        "tags",
    )

    def __init__(
        self, deliver: Deliver, *, ends_with_statement: bool = False, records_tags: bool = False
    ) -> None:
        self.is_complete = self.is_idle = False
        self.tags: list[bytes] = []
        self._deliver = deliver
        self._ends_with_statement = ends_with_statement
        self._records_tags = records_tags
        self._unread = 0  # bytes of a partly delivered message that have not arrived
        self._stop_types = {READY_FOR_QUERY, PARAMETER_STATUS}
        if ends_with_statement:
            self._stop_types |= {ERROR_RESPONSE, *STATEMENT_END_TYPES}
        elif records_tags:
            self._stop_types.add(COMMAND_COMPLETE)

    def read(self, data: bytes, offset: int, deliver_to_connection: Deliver) -> int:
        start, size, stop_types = offset, len(data), self._stop_types
        last_header = size - HEADER_SIZE
        offset += self._unread
        # Row data can imitate any message, so only the lengths show where a message starts.
        while offset <= last_header:
            message_type, length = unpack_header(data, offset)
            end = offset + 1 + length
            if message_type not in stop_types:
                offset = end
            elif end > size:
                break
            elif message_type == READY_FOR_QUERY:
                self.is_complete, self.is_idle = True, data[end - 1] == READY_IDLE_MESSAGE[-1]
                offset = end
                break
            elif message_type == PARAMETER_STATUS:
                self._deliver(data[start:offset])
                deliver_to_connection(data[offset:end])
                start = offset = end
            elif self._ends_with_statement:
                self.is_complete = True
                offset = offset if message_type == ERROR_RESPONSE else end
                break
            else:
                tag, offset = data[offset + HEADER_SIZE : end - 1], end
                if self._record_statement_end(tag):
                    break
        if offset > size:
            self._unread, offset = offset - size, size
        else:
            self._unread = 0
        if offset > start:
            self._deliver(data[start:offset])
        return offset

    def _record_statement_end(self, tag: bytes) -> bool:
        """Return True if `read` must return after this message."""
        self.tags.append(tag)
        return False


class BatchResponse(Response):
    """The response to an internal batch. asyncpg never sees it.

    Args:
        batch: The statements.
        has_sync: The batch has a Sync of its own. Otherwise it shares that of a caller's statement.
        on_complete: Receives this response when it is complete, or the connection is lost.
        needs_row: Store the last DataRow message in `row`.

    Attributes:
        has_failed: True if a statement did not run.
        error: The ErrorResponse message, if there was one.
    """

    __slots__ = (
        "_callback",
        "_completed_count",
        "_messages",
        "_needs_row",
        "batch",
        "error",
        "has_failed",
        "has_sync",
        "row",
    )

    def __init__(
        self,
        batch: InternalBatch,
        has_sync: bool,
        on_complete: Callable[[BatchResponse], None] | None = None,
        needs_row: bool = False,
    ) -> None:
        self.batch = batch
        self.has_sync = has_sync
        self.is_complete = self.has_failed = False
        self.error: bytes | None = None
        self.row: bytes | None = None
        self._callback = on_complete
        self._needs_row = needs_row
        self._completed_count = 0
        self._messages: list[bytes] | None = None

    def read(self, data: bytes, offset: int, deliver_to_connection: Deliver) -> int:
        batch = self.batch
        if self._messages is None:
            expected = batch.success_response
            if expected is not None and data.startswith(expected, offset):
                end = offset + len(expected)
                if not self.has_sync:
                    self.is_complete = True
                    return end
                if data.startswith(READY_IDLE_MESSAGE, end):
                    self.is_complete = True
                    return end + len(READY_IDLE_MESSAGE)
            self._messages = []
        while not self.is_complete:
            message_end = framing.find_message_end(data, offset)
            if message_end is None:
                return offset
            message = data[offset:message_end]
            if message[0] in ASYNC_MESSAGE_TYPES:
                deliver_to_connection(message)
            elif not self._consume_message(message):
                break
            offset = message_end
        self.has_failed = self.error is not None or self._completed_count < batch.statement_count
        if self.has_failed:
            batch.forget_statements()
        else:
            batch.record_success(None if self._needs_row else b"".join(self._messages))
        return offset

    @property
    def has_failed_with_caller(self) -> bool:
        """True if the batch stopped at an error that the caller's statement received."""
        return self.has_failed and self._completed_count < self.batch.caller_error_count

    def _consume_message(self, message: bytes) -> bool:
        """Return False if `message` is left for the caller's statement."""
        assert self._messages is not None
        message_type = message[0]
        if message_type == READY_FOR_QUERY:
            self.is_complete = True
            return self.has_sync
        if message_type == ERROR_RESPONSE:
            # The server now skips all messages up to the next Sync.
            self.error, self.is_complete = message, not self.has_sync
            return self.has_sync or self._completed_count >= self.batch.caller_error_count
        self._messages.append(message)
        if message_type == DATA_ROW and self._needs_row:
            self.row = message
        elif message_type in STATEMENT_END_TYPES:
            self._completed_count += 1
            is_last = self._completed_count == self.batch.statement_count
            self.is_complete = is_last and not self.has_sync
        return True

    def on_complete(self) -> None:
        if self._callback is not None:
            self._callback(self)

    def on_disconnect(self, cause: Exception | None) -> None:
        self.has_failed = True
        self.on_complete()
