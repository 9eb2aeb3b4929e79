"""The transport between an asyncpg connection and its socket.

asyncpg does not report whether it is awaiting a response, whether bytes are moving, or whether a
statement was sent. All three are visible here.
"""

import asyncio
import os
import re
import selectors
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, cast

import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.errors import create_fork_error
from .._common.values import Notification
from .._config.plan import HostTarget
from .framing import (
    BIND,
    CLOSE,
    COPY_DATA,
    COPY_FAIL,
    EXECUTE,
    FLUSH_MESSAGE,
    HEADER_SIZE,
    PARSE,
    QUERY,
    READY_MESSAGES,
    SYNC_MESSAGE,
    TERMINATE_MESSAGE,
    parse_error_fields,
)
from .interceptor import RequestInterceptor
from .pipeline import Pipeline

_COMMAND_TYPES = frozenset((BIND, EXECUTE, QUERY))
# Values of `_last_message_type` that are not message types.
_PARTIAL_BATCH = 0  # an `executemany` that is partly sent
_COPY_OUT = 1
_FATAL_PATTERN = re.compile(rb"E\0\0..S[^\0]*\0VFATAL\0C[^\0]*\0M([^\0]*)\0", re.DOTALL)
_MAX_FATAL_ERROR_SIZE = 1024
_TCP_INFO_BYTES_ACKED = struct.Struct("120xQ")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# A socket that was read more recently than this is not polled before a write.
_RECENT_READ_SECONDS = 0.001

type _WaiterReference = Callable[[], asyncio.Future[Any] | None]


def _noop() -> None:
    pass


class MonitoredTransport(asyncio.BufferedProtocol):
    """A protocol to the socket's transport, and a transport to asyncpg's protocol.

    Attributes:
        error: The reason why the connection is unusable, or None.
        target: The host, with the IP address that the socket reached.
        last_activity_at: The time of the last read or write.
        command_sent_at: A time before which the running statement was not sent.
        write_count: The number of writes.
        command_count: The number of writes that make the server run a statement.
        described_sql: The text of an unnamed statement that the server described before the last
            statement was sent, with no Sync in between. None if there is none.
        max_write_size: The largest write of the current request.
        recorded_messages: If not None, each write is appended to it.
        recorded_response: If not None, the data that asyncpg receives is appended to it.
        notifications: The notifications of a LISTEN connection that have not been taken.
    """

    # Without slots, CPython accesses the attributes of an object with over 30 of them more slowly.
    __slots__ = (
        "__weakref__",
        "_current_waiter",
        "_first_response_type",
        "_is_after_describe",
        "_is_established",
        "_last_message_type",
        "_last_read",
        "_loop",
        "_on_disconnect",
        "_on_notifications",
        "_previous_waiter",
        "_protocol",
        "_receive",
        "_selector",
        "_socket_closed",
        "_transport",
        "bytes_received",
        "command_count",
        "command_sent_at",
        "described_sql",
        "error",
        "interceptor",
        "is_writing_paused",
        "last_activity_at",
        "last_received_at",
        "max_write_size",
        "notifications",
        "pipeline",
        "read_buffer",
        "recorded_messages",
        "recorded_response",
        "target",
        "write_count",
    )

    def __init__(self, target: HostTarget, read_buffer: memoryview) -> None:
        self.error: BaseException | None = None
        self.target = target
        self.read_buffer = read_buffer
        self.bytes_received = self.write_count = self.command_count = self.max_write_size = 0
        self.last_received_at = self.last_activity_at = self.command_sent_at = monotonic()
        self.recorded_messages: list[bytes] | None = None
        self.recorded_response: list[bytes] | None = None
        self.notifications: list[Notification] = []
        self.described_sql: bytes | None = None
        self.is_writing_paused = self._is_after_describe = False
        self.pipeline = Pipeline(self._deliver, self._is_protocol_busy)
        self.interceptor = RequestInterceptor(self.pipeline, self._deliver, self.send)
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._protocol = asyncio.Protocol()
        self._receive: Callable[[bytes], None] = self._deliver
        self._selector = _Selector()
        self._is_established = False
        self._last_message_type = -1
        self._last_read = self._first_response_type = b""
        self._on_disconnect: Callable[[], None] = _noop
        self._on_notifications: Callable[[], None] = _noop
        self._socket_closed = BroadcastEvent()
        # asyncpg's last two futures. The references are weak because the futures hold results.
        self._previous_waiter: _WaiterReference = _noop
        self._current_waiter: _WaiterReference = _noop

    # The interface for the library.

    def mark_established(self, uses_pipeline: bool) -> None:
        """Record that the login is complete."""
        self._is_established = True
        if uses_pipeline:
            self._receive = self.pipeline.receive

    def set_callbacks(
        self, on_disconnect: Callable[[], None], on_notifications: Callable[[], None] = _noop
    ) -> None:
        """Register the session's owner. `on_disconnect` is called at most once."""
        self._on_disconnect, self._on_notifications = on_disconnect, on_notifications

    def take_notifications(self) -> list[Notification]:
        """Return the received notifications, and forget them."""
        notifications, self.notifications = self.notifications, []
        return notifications

    @property
    def is_awaiting_response(self) -> bool:
        """True if the server must send next. In COPY FROM the source may have to."""
        if self._last_message_type == COPY_DATA and not self.is_writing_paused:
            return False
        # Between two chunks of COPY TO, asyncpg waits for the caller's output.
        is_expected = bool(self.pipeline.responses) and self._last_message_type != _COPY_OUT
        return is_expected or self.has_pending_waiter()

    @property
    def is_batch_partly_sent(self) -> bool:
        """True if an `executemany` has sent some of its rows, but no Sync."""
        return self._last_message_type == _PARTIAL_BATCH

    def has_pending_waiter(self) -> bool:
        """Return True if asyncpg's connection awaits a response, or the end of a cancellation."""
        previous, current = self._previous_waiter(), self._current_waiter()
        return not ((current is None or current.done()) and (previous is None or previous.done()))

    def has_pending_request(self) -> bool:
        """Like `has_pending_waiter`. Also True after a Parse, which leaves a transaction open."""
        return self._last_message_type == PARSE or self.has_pending_waiter()

    def has_unreported_begin(self) -> bool:
        """Return True if asyncpg may not know of a deferred BEGIN yet. A Parse has no Sync."""
        interceptor = self.interceptor
        is_after_parse = self._last_message_type == PARSE and interceptor.is_block_open
        return is_after_parse or interceptor.has_pending_prefix

    def is_between_requests(self) -> bool:
        """Return True if a batch can be sent, although a caller holds the connection."""
        waiter = self._current_waiter()
        is_cancelled = waiter is not None and waiter.cancelled()
        is_busy = self.pipeline.responses or is_cancelled or self.has_pending_waiter()
        return not is_busy and self._transport.is_reading()  # COPY TO pauses between its chunks

    def was_request_rejected(self) -> bool:
        """Return True if the last response started with an error, so before BindComplete."""
        return self._first_response_type == b"E"

    def get_password_error(self) -> Exception | None:
        """Return the error with which the server has rejected the password, if it has."""
        if self._last_read[:1] != b"E" or b"\0C28P01\0" not in self._last_read:
            return None
        error: Exception = cast(Any, asyncpg.PostgresError).new(parse_error_fields(self._last_read))
        return error

    def forget_commands_since(self, command_count: int) -> None:
        """Stop counting commands that the server rejected, so that a loss is not ambiguous."""
        self.command_count = command_count

    def get_acked_byte_count(self) -> int | None:
        """Return the number of bytes that the peer acknowledged, or None if it is not available."""
        sock = self._transport.get_extra_info("socket")
        if sys.platform != "linux" or sock.family == socket.AF_UNIX:
            return None
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES_ACKED.size)
        if len(info) < _TCP_INFO_BYTES_ACKED.size:  # qemu-user returns 4 bytes
            return None
        return int(_TCP_INFO_BYTES_ACKED.unpack(info)[0])

    def has_unread_data(self) -> bool:
        """Return True if the event loop has yet to read something, such as a FATAL error."""
        is_recent = monotonic() - self.last_received_at <= _RECENT_READ_SECONDS
        return not is_recent and self.poll_socket()

    def poll_socket(self) -> bool:
        """Like `has_unread_data`, even just after a read, behind whose data a reset can wait."""
        return self.error is None and bool(self._selector.select(0))

    async def process_pending_io(self) -> None:
        """Let the event loop poll its sockets, so that nothing is written to a closed one."""
        # Data is read after two iterations. A reset is reported one later, and two later under TLS.
        for _ in range(4):
            await asyncio.sleep(0)

    def send(self, data: bytes | memoryview, command_count: int = 0) -> None:
        """Write bytes whose responses are registered with the pipeline."""
        if self.error is None:
            self._last_message_type, self.described_sql = BIND, None
            self.write_count += 1
            self.command_count += command_count
            self.last_activity_at = monotonic()
            self.max_write_size = max(self.max_write_size, len(data))
            self._transport.write(data)

    def abort_with_error(self, error: BaseException) -> None:
        """Close the socket at once. Pending requests fail with `error` as their cause."""
        if self.error is None:
            self._transport.abort()
            self.detach(error, error)

    def detach(self, error: BaseException, cause: BaseException | None = None) -> None:
        """Fail the pending requests and notify the owner, but leave the socket open."""
        self.error = error
        cause = cause if isinstance(cause, Exception) else None
        protocol, self._protocol = self._protocol, asyncio.Protocol()
        self._receive = self._deliver
        protocol.connection_lost(cause)
        protocol.resume_writing()  # or a writer that is blocked on a full buffer waits forever
        for reference in (self._previous_waiter, self._current_waiter):
            if (waiter := reference()) is not None and waiter.done() and not waiter.cancelled():
                waiter.exception()  # asyncpg abandons the future when a write fails
        on_disconnect = self._on_disconnect
        self.set_callbacks(_noop)
        on_disconnect()
        self.pipeline.fail_responses(cause)

    async def send_terminate(self, timeout: float) -> bool:
        """After `detach`, send Terminate. Return True if the server closed the socket in time."""
        if not self._transport.is_closing():
            self._transport.write(TERMINATE_MESSAGE)
            self._transport.resume_reading()
            await self._socket_closed.wait(timeout)
        return self._transport.is_closing()

    def close_socket(self) -> None:
        """After `detach`, close the socket at once."""
        self._transport.abort()

    def set_socket_options(self) -> None:
        """Apply the keepalive options of the target."""
        for option in self.target.socket_options:
            self._transport.get_extra_info("socket").setsockopt(*option)

    async def start_tls(self, ssl_context: Any, **tls_options: Any) -> bool:
        """Upgrade the socket to TLS. Return False if the connection was lost."""
        if self.error is None:
            tls = await self._loop.start_tls(self._transport, self, ssl_context, **tls_options)
            if tls is not None:
                self._transport = tls
                return True
        return False

    def release_inherited_socket(self) -> None:
        """In a forked child, point the descriptor at the null device, and run no callback."""
        if not self._transport.is_closing():
            null_descriptor = os.open(os.devnull, os.O_RDWR)
            sock = self._transport.get_extra_info("socket")
            os.dup2(null_descriptor, sock.fileno(), inheritable=False)
            os.close(null_descriptor)
        self.error = create_fork_error()

    # The interface for the socket's transport.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if isinstance(peer := transport.get_extra_info("peername"), tuple):
            self.target = replace(self.target, hostaddr=peer[0])
        self._selector.register(transport.get_extra_info("socket").fileno(), selectors.EVENT_READ)
        _connected_transports.add(self)
        self._protocol.connection_made(self)  # type: ignore[arg-type]

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._last_read = self.read_buffer[:nbytes].tobytes()
        self.bytes_received += nbytes
        self.last_received_at = self.last_activity_at = monotonic()
        self._receive(data)
        if self.notifications:
            self._on_notifications()
        if not data.endswith(READY_MESSAGES) and self._has_fatal_error_while_idle():
            self.abort()  # asyncpg would take the session for healthy until the socket closes

    def connection_lost(self, exc: Exception | None) -> None:
        _connected_transports.discard(self)
        self._socket_closed.notify_all()
        if self.error is None:
            closed = asyncpg.ConnectionDoesNotExistError("the server closed the connection")
            self.detach(self._parse_fatal_error() or exc or closed, exc)

    def pause_writing(self) -> None:
        self.is_writing_paused = True
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self.is_writing_paused = False
        self._protocol.resume_writing()

    def _deliver(self, data: bytes) -> None:
        if not self._first_response_type:
            self._first_response_type = data[:1]
        if self.recorded_response is not None:
            self.recorded_response.append(data)
        self._protocol.data_received(data)

    def _has_fatal_error_while_idle(self) -> bool:
        # The error can follow a response in the same read. It is the last message of the stream.
        data = self._last_read
        if not (data.endswith(b"\0\0") and self._is_established):
            return False
        is_in_copy = self._last_message_type in (COPY_DATA, _COPY_OUT) and data[:1] != b"E"
        is_busy = self.pipeline.responses or self.has_pending_waiter() or is_in_copy
        return not is_busy and self._parse_fatal_error() is not None

    def _is_protocol_busy(self) -> bool:
        # A response also continues between the chunks of COPY TO, and after a cancellation that
        # asyncpg has not processed yet.
        waiter = self._current_waiter()
        is_cancelled = waiter is not None and waiter.cancelled()
        return is_cancelled or self._last_message_type == _COPY_OUT or self.has_pending_waiter()

    def _parse_fatal_error(self) -> Exception | None:
        match = _FATAL_PATTERN.search(self._last_read[-_MAX_FATAL_ERROR_SIZE:])
        return match and asyncpg.ConnectionDoesNotExistError(match[1].decode(errors="replace"))

    # The interface for asyncpg.

    def create_future(self) -> asyncio.Future[Any]:
        """asyncpg creates one future for each response, and two for a cancellation."""
        future = self._loop.create_future()
        if self.error is not None and self._is_established:
            # COPY TO requests its next chunk without checking the connection.
            future.set_exception(self._create_closed_error())
            future.exception()
        self._previous_waiter, self._current_waiter = self._current_waiter, weakref.ref(future)
        self.max_write_size = 0
        return future

    def write(self, data: bytes | memoryview, is_single_statement: bool = True) -> None:
        message_type = data[0]
        if self.error is not None:
            # CopyFail is sent while an error or a cancellation propagates, which must continue.
            if self._is_established and message_type != COPY_FAIL:
                raise self._create_closed_error()
            return
        if self.recorded_messages is not None:
            self.recorded_messages.append(bytes(data))
        if message_type == PARSE or self.described_sql is not None:
            self._track_described_statement(data)
        self._last_message_type = message_type
        if message_type in _COMMAND_TYPES:
            self.command_count += 1
            self._first_response_type = b""
            if is_single_statement:
                self.command_sent_at = monotonic()
            if message_type == QUERY and data[5:10] == b"COPY ":
                is_copy_in = data[10:11] == b'"' and b" FROM STDIN " in bytes(data)
                self._last_message_type = COPY_DATA if is_copy_in else _COPY_OUT
                is_single_statement = False
        interceptor = self.interceptor
        if interceptor.is_active or message_type in (PARSE, CLOSE):
            data = interceptor.intercept_request(bytes(data), is_single_statement)
        self.write_count += 1
        self.last_activity_at = monotonic()
        if len(data) > self.max_write_size:
            self.max_write_size = len(data)
        self._transport.write(data)

    def _track_described_statement(self, data: bytes | memoryview) -> None:
        last_message = data[-HEADER_SIZE:]
        # PgBouncer can answer the Parse of a named statement itself, and no backend shows that one.
        if data[0] == PARSE and data[HEADER_SIZE] == 0 and last_message == FLUSH_MESSAGE:
            self.described_sql = bytes(data[HEADER_SIZE + 1 :]).partition(b"\0")[0]
            self._is_after_describe = True
        elif not self._is_after_describe:
            self.described_sql = None
        elif data[0] == QUERY or last_message == SYNC_MESSAGE:
            self._is_after_describe = False

    def writelines(self, buffers: Sequence[memoryview]) -> None:
        for data in buffers:
            self.write(data, is_single_statement=False)
        if buffers[-1][-len(SYNC_MESSAGE) :] != SYNC_MESSAGE:
            self._last_message_type = _PARTIAL_BATCH

    def abort(self) -> None:
        closed = asyncpg.ConnectionDoesNotExistError("the client closed the connection")
        self.abort_with_error(self._parse_fatal_error() or closed)

    close = abort  # an orderly TLS shutdown would wait for an unresponsive peer

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        if self.error is not None:
            raise self._create_closed_error()
        self._protocol = protocol

    def pause_reading(self) -> None:
        if self.error is None:
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if self.error is None:
            self._transport.resume_reading()

    def get_extra_info(self, name: str, default: object = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def _create_closed_error(self) -> Exception:
        error = asyncpg.ConnectionDoesNotExistError("connection was closed")
        error.__cause__ = self.error
        return error


_connected_transports: weakref.WeakSet[MonitoredTransport] = weakref.WeakSet()


def _release_inherited_sockets() -> None:
    for transport in _connected_transports:
        transport.release_inherited_socket()
    _connected_transports.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_inherited_sockets)
