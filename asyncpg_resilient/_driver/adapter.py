"""The interface of the driver layer: one asyncpg connection, as the library uses it."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import asyncpg

from .._config.options import Connection
from .cancel_request import send_cancel_request
from .framing import READY_IDLE_MESSAGE, SYNC_MESSAGE, parse_error_fields, parse_text_row
from .loop_proxy import create_same_peer_loop
from .multiplexer import Multiplexer
from .proxy import ConnectionProxy
from .responses import BatchResponse, InternalBatch
from .transport import MonitoredTransport

_ROLLBACK_BATCH = InternalBatch(["ROLLBACK"], is_cached=False)  # only its response is used
_RESERVATION_SQL = "/* reserved for an idempotent statement */"
_ROLLBACK_RESPONSE = b"C\0\0\0\x0dROLLBACK\0" + READY_IDLE_MESSAGE


class AsyncpgAdapter:
    """Runs the library's own statements, and exposes the state that asyncpg keeps private.

    Its statements bypass the public methods of the connection. So query loggers, tracing and a
    user's connection class do not see them.

    Attributes:
        is_in_transaction: Returns the transaction status of the last response.
        is_statement_cache_enabled: False if statements must not be prepared under a name.
        was_closed_by_caller: True if a caller closed the connection through its proxy.
    """

    def __init__(self, conn: Any) -> None:
        if not isinstance(getattr(conn, "_transport", None), MonitoredTransport):
            if isinstance(conn, asyncpg.Connection):
                conn.terminate()
            raise asyncpg.InterfaceError(
                "the connect function must pass its keyword arguments on to asyncpg.connect, "
                "and return that connection"
            )
        self.transport: MonitoredTransport = conn._transport
        self.multiplexer: Multiplexer = conn._multiplexer
        self.is_in_transaction: Callable[[], bool] = conn._protocol.is_in_transaction
        self.is_statement_cache_enabled: bool = conn._stmt_cache_enabled
        self.was_closed_by_caller = False
        self._conn = conn
        self._marker_sql = ""
        self._marker_batch: InternalBatch | None = None
        self._protocol = conn._protocol
        conn._loop = create_same_peer_loop(self.transport)  # for cancel requests
        self.transport.mark_established(uses_pipeline=not hasattr(conn, "_is_listener"))

    # The library's own statements.

    async def execute(self, sql: str) -> str:
        """Run `sql` as a simple query, and return the tag of its last statement."""
        self._conn._check_open()
        tag: str = await self._protocol.query(sql, None)
        return tag

    async def fetch(self, sql: str, *args: object) -> list[asyncpg.Record]:
        """Return the rows of `sql`, decoded without the user's codecs and record class.

        Pass arrays as text[] or oid[]. For any other array type asyncpg first queries the catalog,
        which takes a new session longer than its login.
        """
        return await fetch_internal(self._conn, sql, args)

    async def reserve_backend(self) -> None:
        """Make a pooler assign the backend for the next statement, which must follow."""
        self._conn._check_open()
        await self._protocol.prepare("", _RESERVATION_SQL, None, record_class=asyncpg.Record)

    async def wait_for_cancellation(self) -> None:
        """Wait until a cancelled statement has ended."""
        await self._protocol._wait_for_cancellation()

    def check_idle(self) -> None:
        """Raise asyncpg's error if the connection is closed, or a statement is running."""
        self._conn._check_open()
        if self.transport.has_pending_waiter():
            raise asyncpg.InterfaceError(
                "cannot perform operation: another operation is in progress"
            )

    def get_marker_batch(self, sql: str) -> InternalBatch:
        """Return the batch for a commit marker. A text that repeats is prepared under a name."""
        if self._marker_batch is None or sql != self._marker_sql:
            is_cached = sql == self._marker_sql and self.is_statement_cache_enabled
            batch = InternalBatch([sql], is_cached=is_cached, caller_error_count=1)
            self._marker_sql, self._marker_batch = sql, batch if is_cached else None
            return batch
        return self._marker_batch

    def send_batch(self, response: BatchResponse) -> None:
        """Send the batch of `response` with its own Sync. asyncpg must have no pending request."""
        self.transport.pipeline.responses.append(response)
        self.transport.send(response.batch.request + SYNC_MESSAGE)

    async def fetch_text_row(self, batch: InternalBatch) -> list[str | None]:
        """Run `batch` in one round trip, and return its last row in text format."""
        row = (await self.run_batch(batch, needs_row=True)).row
        assert row is not None
        return parse_text_row(row)

    async def run_batch(self, batch: InternalBatch, needs_row: bool = False) -> BatchResponse:
        """Run `batch` in one round trip. Raise the server's error if a statement fails."""
        self.check_idle()
        completed = asyncio.Event()
        response = BatchResponse(batch, True, lambda _: completed.set(), needs_row)
        self.send_batch(response)
        await completed.wait()
        if response.error is not None and self.transport.error is None:
            raise cast(Any, asyncpg.PostgresError).new(parse_error_fields(response.error))
        self._conn._check_open()
        return response

    async def request_cancel(self) -> None:
        """Ask the server to cancel the running statement."""
        await send_cancel_request(self._conn)

    # Transactions.

    def set_top_transaction(self, transaction: object | None) -> None:
        """While this is set, `conn.transaction()` creates a savepoint."""
        self._conn._top_xact = transaction

    def send_rollback(self) -> None:
        """Send ROLLBACK, and let the next request follow it at once. asyncpg must be idle.

        asyncpg takes the transaction status only from the response to a request of its own. So it
        sends the statement and gets the usual response now, and the pipeline takes the real one.
        """
        response = BatchResponse(_ROLLBACK_BATCH, True, self._abort_unless_succeeded)
        self.transport.pipeline.responses.append(response)
        query = self._protocol.query("ROLLBACK", None)
        with contextlib.closing(query), contextlib.suppress(StopIteration):
            query.send(None)
            self._protocol.data_received(_ROLLBACK_RESPONSE)
            query.send(None)

    def _abort_unless_succeeded(self, response: BatchResponse) -> None:
        if response.has_failed:
            self.transport.abort_with_error(ConnectionAbortedError("ROLLBACK failed"))

    def needs_rollback(self) -> bool:
        """Return True if the last caller left a transaction or an unanswered statement."""
        return (
            self._conn._top_xact is not None
            or self.is_in_transaction()
            or self.transport.has_pending_request()
        )

    # Prepared statements.

    def set_statement_cache_enabled(self, is_enabled: bool) -> None:
        """Enable the statement cache, unless `statement_cache_size` is 0, or disable it."""
        self.is_statement_cache_enabled = is_enabled and self._conn._config.statement_cache_size > 0
        self._conn._stmt_cache_enabled = self.is_statement_cache_enabled

    def expire_inexact_statements_at_once(self) -> None:
        """Never reuse a statement for arguments that could lose precision."""
        self._conn._max_inexact_age = 0.0

    def is_prepared(self, query: str, record_class: type | None) -> bool:
        """Return True if `query` is in the statement cache."""
        conn = self._conn
        return (query, record_class or conn._default_record_class) in conn._statement_records

    def is_stale_statement_error(self, error: BaseException) -> bool:
        """Return True if `error` came from a cached statement that a migration made stale."""
        return error is self._conn._stale_statement_error

    def drop_schema_caches(self) -> None:
        """Forget the prepared statements and the type information."""
        self._conn._drop_local_statement_cache()
        self._conn._drop_local_type_cache()
        self._marker_batch = None

    # Proxies.

    def create_proxy(
        self, owner: object, get_peers: Callable[[], Iterable[Connection]]
    ) -> Connection:
        """Return a proxy for the connection, which works until `detach_proxy`.

        `get_peers` returns the connections whose caches `reload_schema_state` clears too.
        """
        proxy = ConnectionProxy(owner, self._conn, self._record_close_by_caller)
        self._conn._bind_proxy(weakref.ref(proxy), get_peers)
        return cast(Connection, proxy)

    def detach_proxy(self) -> None:
        """Invalidate the proxy, and the cursors and prepared statements that came from it."""
        if (proxy := self._conn._get_proxy()) is not None:
            proxy._detach()
        self._conn._bind_proxy(_get_no_proxy, self._conn._get_peers)
        self._conn._on_release()

    def _record_close_by_caller(self) -> None:
        self.was_closed_by_caller = True

    def clear_listeners(self) -> None:
        """Remove the callbacks that the last caller left on the connection."""
        self._conn._listeners.clear()
        self._conn._log_listeners.clear()

    def dispose(self) -> None:
        """Stop the timers and any cancel request, which asyncpg may omit."""
        self._conn._cleanup()
        self.multiplexer.dispose()


def _get_no_proxy() -> None:
    return None


def get_codec_arguments(conn: Any, schema: str, type_name: str) -> dict[str, Any] | None:
    """Return the keyword arguments of the last `set_type_codec` for a type, if there was one."""
    return cast("dict[str, Any] | None", conn._codec_arguments.get((schema, type_name)))


def revalidate_statement(statement: Any) -> None:
    """Keep a `PreparedStatement` usable although a proxy of its connection has been released."""
    statement._con_release_ctr = statement._connection._pool_release_ctr


def get_endpoint(conn: Any) -> tuple[str, int | None, str]:
    """Return the host, port and database of a connection or its proxy. A socket has no port."""
    host, port = (conn._addr, None) if isinstance(conn._addr, str) else conn._addr
    return host, port, conn._params.database


def get_transport(conn: Any) -> MonitoredTransport:
    """Return the transport of a connection or its proxy, which identifies its session."""
    transport: MonitoredTransport = conn._transport
    return transport


async def fetch_internal(conn: Any, sql: str, args: tuple[object, ...]) -> list[asyncpg.Record]:
    """Return the rows of the library's own `sql`, from a connection or its proxy."""
    conn._check_open()
    protocol = conn._protocol
    with conn._stmt_exclusive_section:
        rows, _ = await conn._do_execute(
            sql,
            lambda statement, timeout: protocol.bind_execute(
                statement, args, "", 0, False, timeout
            ),
            protocol._get_timeout(None),
            ignore_custom_codec=True,
            record_class=asyncpg.Record,
        )
    return cast(list[asyncpg.Record], rows)
