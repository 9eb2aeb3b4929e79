"""Run the statements of several callers on one session at once.

asyncpg's protocol object handles one statement at a time. So each statement gets a protocol object
of its own, which shares the session's socket and prepared statements.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import asyncpg
from asyncpg.protocol import protocol as asyncpg_protocol

from .cancel_request import send_cancel_request
from .framing import LOGIN_RESPONSE
from .responses import BatchResponse, CallerResponse, InternalBatch
from .staleness import may_indicate_stale_statement
from .transport import MonitoredTransport

MAX_BYTES_IN_FLIGHT = 1024 * 1024
# The server then works on these while the client encodes the next ones.
MAX_REQUESTS_PER_WRITE = 16
# The first statement is stalled if it has no response for this long, plus two round trips.
STALL_TIMEOUT = 0.04
# After one stalled statement, the next ones probably wait for the same lock. The timeout doubles
# with each cancel request that has no effect, as on an unresponsive network.
REPEATED_STALL_TIMEOUT = 0.005
CANCEL_REQUEST_TIMEOUT = 5.0

# The arguments of asyncpg's `bind_execute`: the values, the portal name, the row limit, and True
# to return the command tag too.
type BindRequest = tuple[Sequence[object], str, int, bool]


class NotPipelinedError(Exception):
    """A pipelined statement had no effect, and must be retried on a session of its own."""


class QueuedTimeoutError(Exception):
    """`command_timeout` expired for a statement that was behind others. It can still run."""


class _VirtualConnection(CallerResponse):
    """The loop, transport and connection of one additional protocol object, and its response."""

    __slots__ = (
        "__weakref__",
        "_config",
        "_conn",
        "_loop",
        "_multiplexer",
        "_waiter",
        "call_later",
        "is_abandoned",
        "prefix",
        "protocol",
        "query",
        "sent_at",
        "size",
        "time",
        "was_queued",
    )

    def __init__(self, multiplexer: Multiplexer, conn: Any) -> None:
        loop = self._loop = asyncio.get_running_loop()
        self.call_later, self.time = loop.call_later, loop.time
        self._waiter: asyncio.Future[Any] | None = None
        self.protocol: Any = asyncpg_protocol.Protocol(
            conn._addr, loop.create_future(), conn._params, asyncpg.Record, self
        )
        super().__init__(self.protocol.data_received)
        self.query, self.size, self.sent_at = "", 0, 0.0
        self.prefix: BatchResponse | None = None
        self.is_abandoned = self.was_queued = False
        self._multiplexer, self._conn, self._config = multiplexer, conn, conn._config
        self.protocol.set_connection(self)
        self.protocol.connection_made(self)
        self.protocol.data_received(LOGIN_RESPONSE)

    def on_complete(self) -> None:
        self._multiplexer.on_response_complete(self)

    def on_disconnect(self, cause: Exception | None) -> None:
        self.protocol.connection_lost(cause)
        self._multiplexer.on_response_complete(self)

    # What asyncpg's protocol calls on its event loop, its transport and its connection.

    def create_future(self) -> asyncio.Future[Any]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def write(self, data: memoryview) -> None:
        if (waiter := self._waiter) is not None:
            # The callback only turns a cancellation into a cancel request, and costs a loop event.
            waiter.remove_done_callback(self.protocol._on_waiter_completed)
            self._waiter = None
            self._multiplexer.enqueue_request(self, data)

    def get_extra_info(self, name: str) -> None:
        return None

    def abort(self) -> None:
        self._conn._transport.abort()

    def _cleanup(self) -> None:
        pass

    def _cancel_current_command(self, request_sent: asyncio.Future[None], _: object) -> None:
        # A cancel request would hit whichever statement runs now, so it is sent later.
        self.is_abandoned = True
        request_sent.set_result(None)

    def _process_log_message(self, *message: Any) -> None:
        self._conn._process_log_message(*message)

    def _process_notification(self, *notification: Any) -> None:
        self._conn._process_notification(*notification)


class Multiplexer:
    """While enabled, sends each statement of its connection without waiting for earlier ones.

    Only statements that can be retried may be sent this way, because a cancel request can hit
    any of them.

    Attributes:
        is_enabled: True if the connection's statements go through `execute`.
        is_in_transaction: True if the last response left a transaction open. A failed prefix can.
    """

    def __init__(self, conn: Any) -> None:
        self.is_enabled = self.is_in_transaction = False
        self._conn = conn
        self._transport: MonitoredTransport = conn._transport
        self._loop = asyncio.get_running_loop()
        self._prefix: InternalBatch | None = None
        self._on_stall: Callable[[str], None] | None = None
        self._round_trip_time = 0.0
        self._free: list[_VirtualConnection] = []
        self._in_flight: deque[_VirtualConnection] = deque()
        self._bytes_in_flight = self._response_count = self._cancel_count = 0
        self._unsent: list[bytes | memoryview] = []
        self._unsent_count = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._cancel_task: asyncio.Task[None] | None = None
        self._has_stalled = False
        self._repeated_stall_timeout = REPEATED_STALL_TIMEOUT

    def enable(
        self,
        prefix: InternalBatch | None,
        round_trip_time: float,
        on_stall: Callable[[str], None] | None,
    ) -> None:
        """Start to pipeline, or change the settings.

        Args:
            prefix: Runs before each statement. If it fails, the server skips the statement.
            round_trip_time: The network's delay in seconds, which is no sign of a stall.
            on_stall: If given, a stalled statement that delays others is cancelled and retried,
                and this function receives its text.
        """
        self.is_enabled = True
        self._prefix, self._round_trip_time, self._on_stall = prefix, round_trip_time, on_stall

    def disable(self) -> None:
        """Stop pipelining. Statements of cancelled callers may still be in flight."""
        self.is_enabled = self._has_stalled = False

    def is_busy(self) -> bool:
        """Return True if a statement or a cancel request is in flight."""
        return bool(self._in_flight) or self._cancel_task is not None

    def is_congested(self, now: float, max_queueing_delay: float) -> bool:
        """Return True if one more statement would be delayed, or could be cancelled."""
        if self._has_stalled or self.is_in_transaction or self._cancel_task is not None:
            return True
        in_flight, max_age = self._in_flight, self._round_trip_time + max_queueing_delay
        is_overdue = bool(in_flight) and now - in_flight[0].sent_at > max_age
        return is_overdue or self._bytes_in_flight > MAX_BYTES_IN_FLIGHT

    def get_backlog(self) -> float:
        """Return how long the backend had had the first statement when data last arrived."""
        if not self._in_flight:
            return 0.0
        return self._transport.last_received_at - self._in_flight[0].sent_at - self._round_trip_time

    def clear_transaction_status(self) -> None:
        """Record that the open transaction was rolled back."""
        self.is_in_transaction = False

    async def execute(self, statement: Any, request: BindRequest, timeout: float | None) -> Any:
        """Run a prepared `statement` on an additional protocol object, and return its result.

        Raises:
            NotPipelinedError: The statement had no effect.
            QueuedTimeoutError: Its timeout may have expired only because of earlier statements.
        """
        if statement is None or self._has_stalled or self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
            raise NotPipelinedError
        cancel_count = self._cancel_count
        virtual = self._free.pop() if self._free else _VirtualConnection(self, self._conn)
        virtual.query, virtual.prefix, virtual.is_complete = statement.query, None, False
        try:
            result = await virtual.protocol.bind_execute(statement, *request, timeout)
        except asyncio.CancelledError:
            virtual.is_abandoned = True
            raise
        except TimeoutError as error:
            # With `on_stall`, slow statements are cancelled, and so delay no other for long.
            if self._on_stall is None and virtual.was_queued:
                raise QueuedTimeoutError from error
            raise
        except Exception as error:
            is_loss = self._transport.error is not None and not virtual.is_complete
            if not is_loss and self._is_retryable(virtual, error, cancel_count):
                raise NotPipelinedError from error
            raise
        self._free.append(virtual)
        return result

    def _is_retryable(
        self, virtual: _VirtualConnection, error: Exception, cancel_count: int
    ) -> bool:
        return (
            (virtual.prefix is not None and virtual.prefix.has_failed)
            or (
                isinstance(error, asyncpg.QueryCanceledError) and cancel_count != self._cancel_count
            )
            # Checking the server's role needs a session with one holder.
            or isinstance(error, asyncpg.ReadOnlySQLTransactionError)
            or may_indicate_stale_statement(error)
        )

    def enqueue_request(self, virtual: _VirtualConnection, data: memoryview) -> None:
        """Buffer a request. The requests of one iteration of the event loop share writes."""
        responses, unsent = self._transport.pipeline.responses, self._unsent
        if not unsent:
            self._loop.call_soon(self._flush_requests)
        if (prefix := self._prefix) is not None:
            virtual.prefix = BatchResponse(prefix, False)
            responses.append(virtual.prefix)
            unsent.append(prefix.request)
        responses.append(virtual)
        unsent.append(data)
        virtual.size, virtual.sent_at = len(data), monotonic()
        virtual.was_queued = bool(self._in_flight)
        self._in_flight.append(virtual)
        self._bytes_in_flight += virtual.size
        self._unsent_count += 1
        if self._unsent_count >= MAX_REQUESTS_PER_WRITE:
            self._flush_requests()

    def _flush_requests(self) -> None:
        if not self._unsent:
            return
        self._transport.send(b"".join(self._unsent), self._unsent_count)
        self._unsent.clear()
        self._unsent_count = 0
        if self._stall_timer is None:
            self._schedule_stall_check()

    def on_response_complete(self, virtual: _VirtualConnection) -> None:
        """Remove the first statement from those in flight."""
        self._in_flight.popleft()
        self._bytes_in_flight -= virtual.size
        self._response_count += 1
        self.is_in_transaction = not virtual.is_idle

    def _schedule_stall_check(self) -> None:
        self._stall_timer = None
        if self._in_flight:
            timeout = self._repeated_stall_timeout if self._has_stalled else STALL_TIMEOUT
            self._stall_timer = self._loop.call_later(
                timeout + 2 * self._round_trip_time,
                self._check_stall,
                self._response_count,
                self._transport.bytes_received,
            )

    def _check_stall(self, response_count: int, bytes_received: int) -> None:
        """Cancel the first statement if it is stalled, and is abandoned or delays others."""
        in_flight, transport = self._in_flight, self._transport
        has_progress = (
            response_count != self._response_count
            or bytes_received != transport.bytes_received
            or transport.has_unread_data()
        )
        if has_progress:
            self._repeated_stall_timeout = REPEATED_STALL_TIMEOUT
        elif in_flight and self._cancel_task is None:
            first = in_flight[0]
            delays_others = self._on_stall is not None and len(in_flight) > 1
            if self._on_stall is not None:
                self._on_stall(first.query)
            if delays_others or first.is_abandoned:
                if self._has_stalled:
                    self._repeated_stall_timeout *= 2
                self._has_stalled = True
                self._cancel_count += 1
                self._cancel_task = self._loop.create_task(
                    self._cancel_first_statement(), name="asyncpg_resilient cancel request"
                )
                self._cancel_task.add_done_callback(self._on_cancel_request_done)
        self._schedule_stall_check()

    async def _cancel_first_statement(self) -> None:
        async with asyncio.timeout(CANCEL_REQUEST_TIMEOUT):
            with contextlib.suppress(ConnectionResetError):
                await send_cancel_request(self._conn)

    def _on_cancel_request_done(self, task: asyncio.Task[None]) -> None:
        self._cancel_task = None
        if task.cancelled() or task.exception() is not None:
            # The request may still arrive, and cancel a statement that cannot be retried.
            reason = ConnectionAbortedError("a cancel request could not be delivered")
            self._transport.abort_with_error(reason)

    def dispose(self) -> None:
        """Stop the timer and any cancel request, after the connection has closed."""
        for handle in (self._stall_timer, self._cancel_task):
            if handle is not None:
                handle.cancel()
        self._free.clear()
