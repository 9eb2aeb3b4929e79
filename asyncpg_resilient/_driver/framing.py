"""Encode and split messages of the PostgreSQL wire protocol. All functions are pure."""

import struct

# Types of the client's messages.
BIND, CLOSE, EXECUTE, PARSE, QUERY, COPY_DATA, COPY_FAIL = b"BCEPQdf"
# Types of the server's messages.
COMMAND_COMPLETE, DATA_ROW, ERROR_RESPONSE, PARAMETER_STATUS, READY_FOR_QUERY = b"CDESZ"
# CommandComplete, EmptyQueryResponse and PortalSuspended each end one Execute.
STATEMENT_END_TYPES = frozenset(b"CIs")
# NotificationResponse, NoticeResponse and ParameterStatus can arrive at any time.
ASYNC_MESSAGE_TYPES = frozenset(b"ANS")

HEADER_SIZE = 5
FLUSH_MESSAGE = b"H\0\0\0\4"
SYNC_MESSAGE = b"S\0\0\0\4"
TERMINATE_MESSAGE = b"X\0\0\0\4"
READY_HEADER = b"Z\0\0\0\5"
READY_IDLE_MESSAGE = READY_HEADER + b"I"
LOGIN_RESPONSE = b"R\0\0\0\x08\0\0\0\0" + READY_IDLE_MESSAGE  # AuthenticationOk
READY_MESSAGES = (READY_IDLE_MESSAGE, READY_HEADER + b"T", READY_HEADER + b"E")

# Returns the type of the message at an offset, and its length without the type byte.
unpack_header = struct.Struct("!BI").unpack_from


def encode_message(message_type: int, body: bytes) -> bytes:
    """Return a whole message."""
    return bytes((message_type,)) + (len(body) + 4).to_bytes(4) + body


def encode_prepare(name: bytes, sql: str) -> bytes:
    """Return the messages that prepare `sql` as `name`, and replace any statement of that name."""
    parse = encode_message(PARSE, b"%b\0%b\0\0\0" % (name, sql.encode()))
    return encode_message(CLOSE, b"S%b\0" % name) + parse if name else parse


def encode_execute(name: bytes) -> bytes:
    """Return the messages that run the statement `name`, without parameters and with text rows."""
    return encode_message(BIND, b"\0%b\0%b" % (name, bytes(6))) + encode_message(EXECUTE, bytes(5))


def find_message_end(data: bytes, offset: int) -> int | None:
    """Return the end offset of the message at `offset`, or None if the message is incomplete."""
    if offset + HEADER_SIZE > len(data):
        return None
    end: int = offset + 1 + unpack_header(data, offset)[1]
    return end if end <= len(data) else None


def count_messages(data: bytes, message_type: int) -> int:
    """Return how many of the whole messages in `data` have `message_type`."""
    count = offset = 0
    while offset < len(data):
        current_type, length = unpack_header(data, offset)
        count += current_type == message_type
        offset += 1 + length
    return count


def parse_text_row(message: bytes) -> list[str | None]:
    """Return the values of a DataRow message in text format."""
    values: list[str | None] = []
    offset = HEADER_SIZE + 2
    while offset < len(message):
        size = int.from_bytes(message[offset : offset + 4], signed=True)
        offset += 4
        values.append(None if size < 0 else message[offset : offset + size].decode())
        offset += max(size, 0)
    return values


def parse_error_fields(message: bytes) -> dict[str, str]:
    """Return the fields of an ErrorResponse message, by their one-letter codes."""
    fields = message[HEADER_SIZE:].decode(errors="replace").split("\0")
    return {field[0]: field[1:] for field in fields if field}
