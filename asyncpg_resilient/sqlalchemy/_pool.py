"""A SQLAlchemy pool that checks out the sessions of one `ResilientPool`."""

import time
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import asyncpg
from sqlalchemy import exc
from sqlalchemy.pool import AsyncAdaptedQueuePool, ConnectionPoolEntry, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionRecord
from sqlalchemy.util import await_, greenlet_spawn

from ._connection import ConnectionOptions, DBAPIConnection, raise_dbapi_error
from ._lease import Lease, SessionState
from ._session_source import SessionSource

UNLIMITED_SIZE = 2**31 - 1
CUSTOM_CREATOR_MESSAGE = (
    "the asyncpg_resilient dialect must open its own connections, so creator=, async_creator= and "
    "a do_connect listener cannot return one: pass connect_args={'connect': function}, where the "
    "function passes its keyword arguments on to asyncpg.connect"
)

# While this is true, the dialect's `connect` returns its arguments as `ConnectArguments`.
is_reading_arguments = ContextVar("is_reading_arguments", default=False)


class ConnectArguments(NamedTuple):
    """The URL and `connect_args`, after the changes of the `do_connect` listeners."""

    client_arguments: dict[str, Any]
    connection_options: ConnectionOptions


class SessionRecord(_ConnectionRecord):
    """SQLAlchemy's record of one session. Pool events receive it, and it holds `info`.

    Attributes:
        connect_info: The items that the `connect` listeners put in `info`.
    """

    dbapi_connection: Any

    def __init__(self, pool: EnginePool, connection: DBAPIConnection) -> None:
        """Run the `connect` listeners on `connection`."""
        self._engine_pool = pool
        self._new_connections = [connection]
        super().__init__(pool)
        self.connect_info = dict(self.info)
        self._has_been_used = False

    def take_new_connection(self) -> Any:
        """Return the connection that was passed to the constructor, in place of opening one."""
        return self._new_connections.pop()

    def is_expired(self, recycle_seconds: float) -> bool:
        """Return True if the session must be replaced before its next checkout."""
        is_too_old = -1 < recycle_seconds < time.time() - self.starttime
        return (is_too_old and self._has_been_used) or self._is_hard_or_soft_invalidated()

    def get_connection(self) -> Any:
        """Return the connection, or a replacement if a `checkout` listener has rejected it."""
        if self.dbapi_connection is None:
            self.info.clear()
            lease, other = self._engine_pool.acquire_session_for(self)
            self.dbapi_connection = other.dbapi_connection
            self.dbapi_connection.attach_lease(lease)
        self._has_been_used = True
        return self.dbapi_connection

    def copy_session_facts(self, other: SessionRecord) -> None:
        """Become the record of the session that `other` describes."""
        self.starttime, self.connect_info = other.starttime, other.connect_info
        self.info.update(other.connect_info)


class EnginePool(AsyncAdaptedQueuePool):
    """The default pool of the dialect. It takes the arguments of `QueuePool`.

    The client owns the sessions. This class adds one `SessionRecord` to each, so that SQLAlchemy's
    events and statement cache last as long as the session. `engine.dispose()` replaces the pool.
    """

    def __init__(self, creator: Any, **options: Any) -> None:
        super().__init__(creator, **options)
        self._read_arguments = self._invoke_creator
        self._invoke_creator = cast("Any", SessionRecord.take_new_connection)
        self._source: SessionSource | None = None
        self._records: dict[SessionState, SessionRecord] = {}

    @property
    def source(self) -> SessionSource:
        """The source of the sessions. It is created late, to see all `do_connect` listeners."""
        if self._source is None:
            self._source = self._create_source()
        return self._source

    # The interface of `QueuePool`.

    def checkedin(self) -> int:
        return max(self._source.count_sessions() - self.checkedout(), 0) if self._source else 0

    def checkedout(self) -> int:
        return len(self._source.leases) if self._source else 0

    def overflow(self) -> int:
        return self.checkedin() + self.checkedout() - self.size() if self.size() else 0

    def dispose(self) -> None:
        """Close the idle sessions now, and the client when the last checkout is returned."""
        if self._source is not None:
            for state in list(self._records):
                self._close_idle_record(state)
            await_(self._source.close())

    def _do_get(self) -> ConnectionPoolEntry:
        lease, record = self._acquire_session(is_retry=False)
        record.dbapi_connection.attach_lease(lease)
        return record

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        # An invalidated connection has released its lease, and a detached one keeps it.
        connection = cast("DBAPIConnection | None", record.dbapi_connection)
        if connection is not None and (lease := connection.detach_lease()) is not None:
            self.source.release_lease(lease)
            if lease.session.is_lost:
                self._close_idle_record(lease.state)
            elif pool_size := self.size():
                self.source.trim_overflow(pool_size)

    def _invalidate(
        self,
        connection: PoolProxiedConnection,
        exception: BaseException | None = None,
        _checkin: bool = True,
    ) -> None:
        """Keep the other sessions after a connection loss, because the client validates them."""
        if not isinstance(getattr(exception, "orig", None), asyncpg.PostgresConnectionError):
            super()._invalidate(connection, exception, _checkin)

    # The interface for `DBAPIConnection` and `SessionRecord`.

    async def replace_lease(self, lost_lease: Lease, error: BaseException) -> Lease:
        return await greenlet_spawn(self._replace_lease, lost_lease, error)

    def close_lease(self, lease: Lease) -> None:
        self._records.pop(lease.state, None)
        self.source.close_lease(lease)

    async def wait_closed(self) -> None:
        """Return at once: the client finishes the closing of a session."""

    def acquire_session_for(self, record: SessionRecord) -> tuple[Lease, SessionRecord]:
        """Assign a session to the checked-out `record`. Return its lease and previous record."""
        lease, other = self._acquire_session(is_retry=True)
        self._records[lease.state] = record
        record.copy_session_facts(other)
        return lease, other

    def _replace_lease(self, lost_lease: Lease, error: BaseException) -> Lease:
        record = self._records.pop(lost_lease.state)
        self.source.release_lease(lost_lease)
        lease, other = self.acquire_session_for(record)
        try:
            other.invalidate(error)  # One record is left over. Its events report the loss.
        except BaseException:
            self.close_lease(lease)
            raise
        return lease

    def _acquire_session(self, is_retry: bool) -> tuple[Lease, SessionRecord]:
        source = self.source
        while True:
            try:
                lease = source.try_acquire_lease() or await_(
                    source.acquire_lease(self._timeout, is_retry)
                )
            except Exception as error:
                raise_dbapi_error(self._dialect, error)
            record = self._records.get(lease.state)
            if record is not None and not record.is_expired(self._recycle):
                return lease, record
            source.release_lease(lease, should_close=True)
            self._close_idle_record(lease.state)

    def _close_idle_record(self, state: SessionState) -> None:
        """Emit `close` for the record of a session, and forget it, unless it is checked out."""
        if not state.is_leased and (record := self._records.pop(state, None)) is not None:
            record.close()

    # Opening sessions.

    def _create_source(self) -> SessionSource:
        dialect: Any = self._dialect
        arguments, options = self._get_connect_arguments()
        is_unlimited = self._max_overflow < 0
        defaults = {
            "max_size": UNLIMITED_SIZE if is_unlimited else self.size() + self._max_overflow,
            "wait_timeout": None if self._timeout is None else max(self._timeout, 30),
        }

        async def run_listeners(state: SessionState) -> None:
            connection = DBAPIConnection(dialect, state.conn, self, options)
            await greenlet_spawn(self._create_record, state, connection)

        async def reload_arguments() -> dict[str, Any]:
            return (await greenlet_spawn(self._get_connect_arguments)).client_arguments

        return SessionSource(
            defaults | arguments,
            dialect.install_codecs,
            run_listeners,
            reload_arguments if dialect.dispatch.do_connect else None,
        )

    def _get_connect_arguments(self) -> ConnectArguments:
        with is_reading_arguments.set(True):
            arguments = self._read_arguments(_ConnectionRecord(self, connect=False))
        if not isinstance(arguments, ConnectArguments):
            arguments.close()
            raise exc.ArgumentError(CUSTOM_CREATOR_MESSAGE)
        return arguments

    def _create_record(self, state: SessionState, connection: DBAPIConnection) -> None:
        try:
            record = SessionRecord(self, connection)
            connection.commit()  # A listener's SET then belongs to the state that a reset restores.
        except Exception as error:
            if state.conn.is_closed():  # The client retries only after asyncpg's own error.
                raise asyncpg.ConnectionDoesNotExistError(str(error)) from error
            raise
        self._records[state] = record
        state.conn.add_termination_listener(lambda _: self._close_idle_record(state))
