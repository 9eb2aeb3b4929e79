"""Route the server's byte stream to the expected responses, first in, first out."""

from collections import deque
from collections.abc import Callable

from . import framing
from .framing import HEADER_SIZE, READY_HEADER, READY_MESSAGES
from .responses import Deliver, Response


class Pipeline:
    """The responses that one session expects, in the order of their requests.

    Data that no response is registered for belongs to asyncpg's connection, and is not parsed:
    that would slow down a large result. A response may therefore be registered only between the
    requests of asyncpg's connection, or behind another registered response.

    Args:
        deliver: Passes data to asyncpg's connection.
        is_connection_busy: Returns False only if asyncpg's connection expects no data.

    Attributes:
        responses: Append a response here when its request is sent.
    """

    def __init__(self, deliver: Deliver, is_connection_busy: Callable[[], bool]) -> None:
        self.responses: deque[Response] = deque()
        self._deliver = deliver
        self._is_connection_busy = is_connection_busy
        self._buffer = b""  # an incomplete message, from its first byte
        self._unparsed_tail = b""  # the last bytes delivered, which may start a ReadyForQuery

    def receive(self, data: bytes) -> None:
        """Process one read from the socket."""
        if self._buffer:
            data, self._buffer = self._buffer + data, b""
        responses, offset = self.responses, 0
        while responses:
            response = responses[0]
            offset = response.read(data, offset, self._deliver)
            if not responses:  # asyncpg aborted the connection
                return
            if not response.is_complete:
                self._buffer = data[offset:]
                return
            responses.popleft()
            response.on_complete()
            if offset == len(data):
                return
        if offset:
            data = data[offset:]
        if data.endswith(READY_MESSAGES):
            self._deliver(data)
        else:
            self._deliver_whole_messages(data)

    def _deliver_whole_messages(self, data: bytes) -> None:
        """Deliver `data`, but hold back an incomplete message that follows asyncpg's response.

        The next registered response then starts to read at a message boundary.
        """
        offset = 0
        if self._is_connection_busy():
            tail = self._unparsed_tail
            self._unparsed_tail = (tail + data[-HEADER_SIZE:])[-HEADER_SIZE:]
            # If the response ends in `data`, it ends at the last match. asyncpg confirms that.
            offset = _find_last_ready_end(tail, data)
            if offset:
                self._deliver(data[:offset])
            if not offset or self._is_connection_busy():
                self._deliver(data[offset:])
                return
        start = offset
        while (end := framing.find_message_end(data, offset)) is not None:
            offset = end
        self._buffer = data[offset:]
        self._deliver(data[start:offset])

    def fail_responses(self, cause: Exception | None) -> None:
        """Report the loss of the connection to each expected response."""
        responses = list(self.responses)
        self.responses.clear()
        for response in responses:
            response.on_disconnect(cause)


def _find_last_ready_end(tail: bytes, data: bytes) -> int:
    """Return the end offset in `data` of the last bytes that resemble a ReadyForQuery, or 0."""
    index = data.rfind(READY_HEADER, 0, len(data) - 1)
    if index >= 0:
        return index + HEADER_SIZE + 1
    index = (tail + data[:HEADER_SIZE])[: len(tail) + len(data) - 1].rfind(READY_HEADER)
    return 0 if index < 0 else index + HEADER_SIZE + 1 - len(tail)
