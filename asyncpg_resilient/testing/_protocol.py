"""Parse PostgreSQL's wire protocol, and pair responses with requests. No I/O."""

import enum
from collections import deque
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

MAX_PREFIX_SIZE = 64 * 1024  # The bytes of a message that are buffered and searched.

_ENCRYPTION_REQUESTS = (bytes.fromhex("0000000804d2162f"), bytes.fromhex("0000000804d21630"))

# For each type of request, the types of server message that complete its response.
_FINAL_RESPONSE_TYPES = frozendict(
    {
        b"P": b"1",  # Parse: ParseComplete
        b"B": b"2",  # Bind: BindComplete
        b"C": b"3",  # Close: CloseComplete
        b"D": b"Tn",  # Describe: RowDescription, NoData
        b"E": b"CIs",  # Execute: CommandComplete, EmptyQueryResponse, PortalSuspended
        b"S": b"Z",  # Sync: ReadyForQuery
        b"Q": b"Z",  # Query
        b"F": b"Z",  # FunctionCall
    }
)


class Message(NamedTuple):
    """A message's type byte, and the start of its body."""

    type: bytes
    prefix: bytes


class _Phase(enum.Enum):
    """The framing of a byte stream."""

    STARTUP = enum.auto()  # Messages have no type byte.
    PLAINTEXT = enum.auto()
    ENCRYPTED = enum.auto()


class MessageSplitter:
    """Finds the message boundaries in one direction of a connection."""

    def __init__(self, from_client: bool) -> None:
        self._from_client = from_client
        self._phase = _Phase.STARTUP
        self._buffer = b""
        self._remaining_size = 0  # Bytes of the current message that have not arrived.
        self._is_reported = False  # A `Message` was yielded for the current message.

    def split_data(self, data: bytes, types: Container[bytes]) -> Iterator[bytes | Message | None]:
        """Yield all bytes, with a `Message` before each message of these `types` and None after."""
        data = self._buffer + data
        start = offset = 0
        while offset < len(data):
            if self._remaining_size:
                step = min(self._remaining_size, len(data) - offset)
                offset += step
                self._remaining_size -= step
                if self._is_reported and not self._remaining_size:
                    self._is_reported = False
                    yield data[start:offset]
                    yield None
                    start = offset
            elif self._phase is _Phase.PLAINTEXT:
                if len(data) - offset < 5:
                    break
                message_type = data[offset : offset + 1]
                size = 1 + int.from_bytes(data[offset + 1 : offset + 5])
                if message_type in types:
                    end = offset + min(size, MAX_PREFIX_SIZE)
                    if end > len(data):
                        break
                    if start < offset:
                        yield data[start:offset]
                    yield Message(message_type, data[offset + 5 : end])
                    start = offset
                    self._is_reported = True
                self._remaining_size = size
            elif self._phase is _Phase.ENCRYPTED:
                offset = len(data)
            elif not self._parse_startup_header(data[offset : offset + 8]):
                break
        self._buffer = data[offset:]
        yield data[start:offset]

    def _parse_startup_header(self, header: bytes) -> bool:
        """Advance through the startup phase. Return False if `header` is incomplete."""
        if not self._from_client:
            if header.startswith(b"N"):  # The server declines encryption.
                self._remaining_size = 1
            else:
                self._phase = _Phase.PLAINTEXT if header[:1] in b"REv" else _Phase.ENCRYPTED
        elif header[0]:  # A length would begin with a zero byte.
            self._phase = _Phase.ENCRYPTED
        elif len(header) < 8:
            return False
        else:
            self._remaining_size = int.from_bytes(header[:4])
            if header not in _ENCRYPTION_REQUESTS:
                self._phase = _Phase.PLAINTEXT
        return True


class Command:
    """The client's messages up to a Sync, a Flush or a Query, after which the server responds.

    The data of a COPY belongs to the command that started it.
    """

    def __init__(self) -> None:
        self.statements: set[bytes] = set()
        self.is_complete = False  # The client has sent its last message.
        self.has_copy_end = False  # The client has sent CopyDone or CopyFail.


class _Request(NamedTuple):
    """A client message whose response is incomplete."""

    type: bytes
    statements: Collection[bytes]
    command: Command


class RequestTracker:
    """Determines the command and the SQL of each message, also when commands are pipelined."""

    CLIENT_TYPES = frozenset([*_FINAL_RESPONSE_TYPES, b"H", b"c", b"f"])
    SERVER_TYPES = frozenset(bytes([code]) for code in b"123TnCIsZEG")

    def __init__(self) -> None:
        self.command = Command()  # The command of the client's latest message.
        # The startup message gets a ReadyForQuery, as a Query does.
        self._pending = deque([_Request(b"Q", (), Command())])
        self._is_skipping_to_sync = False  # As the server does after an error.
        self._statement_sql: dict[bytes, bytes] = {}
        self._portal_sql: dict[bytes, bytes] = {}

    @property
    def responding_command(self) -> Command | None:
        """The oldest command whose response is incomplete."""
        return self._pending[0].command if self._pending else None

    def record_client_message(self, message: Message) -> Collection[bytes]:
        """Return the SQL of the statements that `message` belongs to."""
        # asyncpg sends the data of a COPY before it has received CopyInResponse.
        if self.command.is_complete and message.type not in b"dcf":
            self.command = Command()
        command = self.command
        statements: Collection[bytes] = command.statements
        if message.type in b"QPBEDC":
            statements = (self._resolve_sql(message),)
            command.statements.update(statements)
        if message.type == b"S":
            self._is_skipping_to_sync = False
        if message.type in _FINAL_RESPONSE_TYPES and not self._is_skipping_to_sync:
            self._pending.append(_Request(message.type, statements, command))
        if message.type in b"cf":  # In the extended protocol, a Sync follows CopyDone or CopyFail.
            command.has_copy_end = True
            command.is_complete = not self._pending or self._pending[-1].type == b"Q"
        else:
            command.is_complete = message.type in b"SHQF"
        return statements

    def record_server_message(self, message: Message) -> Collection[bytes]:
        """Return the SQL of the statements that `message` belongs to."""
        if message.type == b"A" or not self._pending:  # A notification is not a response.
            return ()
        request = self._pending[0]
        if message.type in _FINAL_RESPONSE_TYPES[request.type]:
            self._pending.popleft()
        elif message.type == b"E" and request.type not in b"SQF":
            while self._pending and self._pending[0].type != b"S":
                self._pending.popleft()
            self._is_skipping_to_sync = not self._pending
        elif message.type == b"G" and not request.command.has_copy_end:
            # After CopyInResponse, the server waits for data, and ignores a Sync.
            self._pending = deque([request])
            self.command = request.command
            self.command.is_complete = False
        if message == (b"Z", b"I") and not self._pending:  # Portals end with their transaction.
            self._portal_sql.clear()
        return request.statements

    def _resolve_sql(self, message: Message) -> bytes:
        first, second, *_ = *message.prefix.split(b"\0", 2), b""
        match message.type:
            case b"Q":
                return first
            case b"P":
                self._statement_sql[first] = second
                return second
            case b"B":
                sql = self._portal_sql[first] = self._statement_sql.get(second, b"")
                return sql
            case b"E":
                return self._portal_sql.get(first, b"")
            case _:  # Describe or Close
                sql_by_name = self._statement_sql if first[:1] == b"S" else self._portal_sql
                if message.type == b"D":
                    return sql_by_name.get(first[1:], b"")
                sql_by_name.pop(first[1:], None)
                return b""
