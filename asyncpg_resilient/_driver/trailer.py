"""Extend a caller's request with an internal batch, without a second ReadyForQuery."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from . import framing
from .framing import BIND, EXECUTE, HEADER_SIZE, PARSE, QUERY, STATEMENT_END_TYPES, SYNC_MESSAGE
from .responses import BatchResponse, CallerResponse, Deliver


class Trailer(NamedTuple):
    """The batch that extends one request.

    Attributes:
        response: The response to the batch.
        statement_count: The number of the caller's statements in a Query message.
        is_text: Append the batch to the text of the Query. Otherwise use the extended protocol.
    """

    response: BatchResponse
    statement_count: int
    is_text: bool


class TrailerSource(Protocol):
    """Decides which requests of a session get a trailer."""

    def create_trailer(self, sql: str, is_query: bool) -> Trailer | None:
        """Return the trailer for the next write, which runs `sql` and completes its request."""

    def check_script(self, sql: str) -> None:
        """Raise `asyncpg.InterfaceError` if a caller must not send `sql` as a simple Query."""


class TrailedResponse(CallerResponse):
    """The response to a whole request, of which the caller does not see the trailer's part.

    After an error the server skips the trailer, and the caller receives all that follows.
    """

    __slots__ = ("_remaining_count", "_trailer")

    def __init__(self, deliver: Deliver, records_tags: bool) -> None:
        super().__init__(deliver, records_tags=records_tags)
        self._stop_types |= STATEMENT_END_TYPES
        self._remaining_count = 0  # the caller's statements that were sent, and have not ended
        self._trailer: BatchResponse | None = None

    def extend_request(self, data: bytes, create_trailer: Callable[[], Trailer | None]) -> bytes:
        """Take the next write of the request, and return the bytes to send."""
        is_query = data[0] == QUERY
        if data[0] == BIND:
            self._remaining_count += framing.count_messages(data, EXECUTE)
        is_last_write = is_query or data.endswith(SYNC_MESSAGE)
        if not is_last_write or (trailer := create_trailer()) is None:
            return data
        self._trailer, batch = trailer.response, trailer.response.batch
        if not is_query:
            return b"".join((data[: -len(SYNC_MESSAGE)], batch.request, SYNC_MESSAGE))
        self._remaining_count, text = trailer.statement_count, data[HEADER_SIZE:-1]
        if trailer.is_text:
            return framing.encode_message(QUERY, text + batch.text + b"\0")
        # asyncpg ignores ParseComplete and BindComplete in the response to a Query.
        parse = framing.encode_message(PARSE, b"\0%b\0\0\0" % text)
        return b"".join((parse, framing.encode_execute(b""), batch.request, SYNC_MESSAGE))

    def read(self, data: bytes, offset: int, deliver_to_connection: Deliver) -> int:
        if not self._is_trailer_next():
            offset = super().read(data, offset, deliver_to_connection)
            if self.is_complete or not self._is_trailer_next():
                return offset
        assert self._trailer is not None
        offset = self._trailer.read(data, offset, deliver_to_connection)
        if not self._trailer.is_complete:
            return offset
        return super().read(data, offset, deliver_to_connection)

    def _is_trailer_next(self) -> bool:
        return not (self._remaining_count or self._trailer is None or self._trailer.is_complete)

    def _record_statement_end(self, tag: bytes) -> bool:
        if self._records_tags:
            self.tags.append(tag)
        self._remaining_count -= 1
        return self._is_trailer_next()

    def on_complete(self) -> None:
        if (trailer := self._trailer) is not None:
            trailer.has_failed |= not trailer.is_complete
            trailer.on_complete()

    def on_disconnect(self, cause: Exception | None) -> None:
        if self._trailer is not None:
            self._trailer.on_disconnect(cause)
