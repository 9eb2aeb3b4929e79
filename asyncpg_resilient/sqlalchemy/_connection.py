"""The DBAPI connection: the stock one, with a deferred BEGIN and the rules for a lost session."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypedDict

import asyncpg
from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_connection
from sqlalchemy.util import await_

from .._common.errors import ConnectionLostError, OutcomeUnknownError, create_connection_lost_error
from .._config.options import Connection
from .._driver.adapter import revalidate_statement
from .._driver.staleness import FIRST_USER_OID, may_indicate_stale_statement
from .._execution.retry import MAX_RETRIES_AFTER_LOSS
from .._execution.transaction import Transaction, TransactionOptions
from .._pool.pool import MAX_SESSION_ATTEMPTS
from ._cursors import Cursor, ServerSideCursor
from ._lease import Lease
from ._statement_effects import Effect, classify_statement


class ConnectionOptions(TypedDict, total=False):
    """The connect arguments that belong to SQLAlchemy's asyncpg dialect."""

    prepared_statement_cache_size: int
    prepared_statement_name_func: Callable[[], str]


class LeaseOwner(Protocol):
    """Provides the sessions of a `DBAPIConnection`."""

    async def replace_lease(self, lost_lease: Lease, error: BaseException) -> Lease:
        """Release `lost_lease`, and return a lease on another session."""

    def close_lease(self, lease: Lease) -> None:
        """Start to close the session. A finalizer may call this, from any thread."""

    async def wait_closed(self) -> None:
        """Wait for the cleanup after `close_lease`, unless a pool's client outlives it."""


@dataclass
class TransactionReport:
    """What happened on a connection during one attempt of `run_transaction`.

    Attributes:
        lease: The last lease on which the attempt sent a statement.
        was_commit_called: `commit()` was called.
        has_committed: `commit()` has returned.
        unknown_outcome_error: The error of `commit()`, if it may have committed.
        was_ended_by_statement: A statement such as COMMIT ended the transaction.
        stale_statement_error: The last error that preparing a statement again may fix.
    """

    lease: Lease | None = None
    was_commit_called: bool = False
    has_committed: bool = False
    unknown_outcome_error: OutcomeUnknownError | None = None
    was_ended_by_statement: bool = False
    stale_statement_error: BaseException | None = None


def raise_dbapi_error(dialect: Any, error: Any) -> NoReturn:
    """Raise asyncpg's `error` as the stock dialect would, and any other error unchanged."""
    AsyncAdapt_asyncpg_connection._handle_exception_no_connection(dialect.loaded_dbapi, error)


class _ManualTransaction:
    """Replaces a transaction that a statement has ended. The caller may have begun another."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn

    async def commit(self) -> None:
        if self._conn.is_closed() or self._conn.is_in_transaction():
            await self._conn.execute("COMMIT")

    async def rollback(self) -> None:
        if not self._conn.is_closed() and self._conn.is_in_transaction():
            await self._conn.execute("ROLLBACK")


class DBAPIConnection(AsyncAdapt_asyncpg_connection):
    """A connection that can move to another session while nothing would be lost by it.

    It has a lease while it is checked out. The `connect` listeners use it without one, and it then
    behaves as its base class does.
    """

    _cursor_cls: Any = Cursor
    _ss_cursor_cls = ServerSideCursor
    _connection: Any
    _transaction: Any
    _prepared_statement_cache: Any

    def __init__(
        self, dialect: Any, conn: Connection, owner: LeaseOwner, options: ConnectionOptions
    ) -> None:
        self.lease: Lease | None = None
        super().__init__(dialect.loaded_dbapi, conn, **options)
        self._owner = owner
        self._statement_lock = asyncio.Lock()
        self._report = TransactionReport()
        self._has_session_state = False  # the checkout may depend on this very session
        self._has_only_read = False  # in the open transaction
        self._is_transaction_unused = False  # see `begin_attempt`
        self._needs_ping = False

    def __del__(self) -> None:
        self.terminate()  # Nothing else releases a detached connection that was not closed.

    def attach_lease(self, lease: Lease) -> None:
        """Begin a checkout."""
        self.lease = lease
        self._has_session_state = self._needs_ping = False

    def detach_lease(self) -> Lease | None:
        """End the checkout, and return its lease. The client rolls back an open transaction."""
        lease, self.lease = self.lease, None
        self._transaction, self._report = None, TransactionReport()
        return lease

    def begin_attempt(self) -> TransactionReport:
        """Begin the transaction, and return a report that is updated until the checkout ends.

        Otherwise a call on `driver_connection` before the first statement would commit by itself.
        """
        self._report = TransactionReport(lease := self.lease)
        if lease is not None and self._transaction is None:
            self._is_transaction_unused, self._has_only_read = True, False
            try:
                await_(self._start_transaction())
            except Exception as error:  # The first statement retries it, or reports the error.
                lease.session.abort(error)
        return self._report

    @property
    def driver_connection(self) -> Any:
        """The asyncpg connection. Its user may create session state."""
        self._has_session_state = True
        self._has_only_read = self._is_transaction_unused = False
        return self._connection

    def run_async[T](self, fn: Callable[[Any], Awaitable[T]]) -> T:
        return await_(fn(self.driver_connection))

    # Statements.

    async def run_statement(self, sql: str, send: Callable[[], Awaitable[object]]) -> None:
        """Await `send`, which runs `sql`, and retry it if that is safe.

        Raises:
            Exception: The DBAPI's translation of asyncpg's error, or `OutcomeUnknownError`.
        """
        async with self._statement_lock:
            try:
                if self.lease is None:
                    await send()
                else:
                    await self._run_with_retries(sql, send)
            except Exception as error:
                self._handle_exception(error)

    async def _run_with_retries(self, sql: str, send: Callable[[], Awaitable[object]]) -> None:
        effect = classify_statement(sql)
        self._detect_transaction_end()
        is_first = self._transaction is None or self._is_transaction_unused
        self._is_transaction_unused = False
        self._has_only_read = effect is Effect.READ and (is_first or self._has_only_read)
        attempt_count = loss_count = 0
        try:
            while True:
                lease, cache = self._get_lease(), self._prepared_statement_cache
                transport, was_cached = lease.entry.transport, cache is not None and sql in cache
                attempt_count += 1
                command_count = None  # A loss during the ping has not sent the statement.
                try:
                    if self._needs_ping and self.autocommit:
                        await self._ping(lease)
                    command_count = transport.command_count
                    await send()
                    return
                except Exception as error:
                    lease.record_error(error)
                    if was_cached and await self._repair_stale_statement(sql, error, is_first):
                        continue
                    was_sent = command_count not in (None, transport.command_count)
                    final_error = await self._resolve_error(sql, error, was_sent)
                loss_count += was_sent
                if not (
                    isinstance(final_error, ConnectionLostError)
                    and is_first
                    and not self._has_session_state
                    and loss_count <= MAX_RETRIES_AFTER_LOSS
                    and attempt_count < MAX_SESSION_ATTEMPTS
                ):
                    raise final_error
                await self._move_to_new_session(lease, final_error)
        finally:
            self._has_session_state |= effect is Effect.SESSION_STATE
            self._detect_transaction_end()

    async def _resolve_error(self, sql: str, error: Exception, was_sent: bool) -> BaseException:
        """Return `error`, or, after a loss or a timeout, an error that states the outcome."""
        lease, transaction = self._get_lease(), self._transaction
        is_disconnect = lease.session.is_disconnect_error(error)
        if not (is_disconnect or isinstance(error, TimeoutError)):
            return error
        if isinstance(transaction, Transaction):
            return await transaction.resolve_error(error)
        if transaction is not None:
            return await lease.create_unknown_error(sql, error)
        if was_sent:
            await lease.verify_autocommit_retry(sql, error)
        if not is_disconnect:
            return error
        return create_connection_lost_error("outside a transaction", lease.entry.transport.error)

    async def _repair_stale_statement(self, sql: str, error: Exception, is_first: bool) -> bool:
        """Forget `sql` if a migration may be the cause of `error`. Return True to run it again."""
        lease, cache = self._get_lease(), self._prepared_statement_cache
        is_outdated = isinstance(error, asyncpg.OutdatedSchemaCacheError)
        # The server rejects a stale statement before it runs, and an encoding error sends nothing.
        is_server_error = getattr(error, "severity", None) is not None
        has_run = is_server_error and not lease.entry.transport.was_request_rejected()
        is_stale = is_outdated or (may_indicate_stale_statement(error) and not has_run)
        if not is_stale or lease.session.is_lost:
            return False
        statement, _, _ = cache.pop(sql)
        revalidate_statement(statement)
        if is_outdated or isinstance(error, asyncpg.InvalidSQLStatementNameError):
            cache.clear()
        if is_outdated or any(type_.oid >= FIRST_USER_OID for type_ in statement.get_parameters()):
            lease.session.driver.drop_schema_caches()
        self._report.stale_statement_error = error
        if self._transaction is None:  # An outdated type is detected after the statement has run.
            return not (is_outdated or self._connection.is_in_transaction())
        if is_first:
            await self._call_and_discard(self._transaction.rollback)
        return is_first

    async def _move_to_new_session(self, lost_lease: Lease, error: BaseException) -> None:
        self.lease = self._transaction = None
        lease = self.lease = self._report.lease = await self._owner.replace_lease(lost_lease, error)
        self._connection = lease.state.conn
        if self._prepared_statement_cache is not None:
            self._prepared_statement_cache.clear()

    async def _prepare(self, operation: str, invalidate_timestamp: float) -> Any:
        statement, attributes = await super()._prepare(operation, invalidate_timestamp)
        revalidate_statement(statement)
        return statement, attributes

    async def raise_fetch_error(self, error: Any) -> NoReturn:
        """Raise the DBAPI error for `error`, which a server-side cursor got."""
        if self.lease is not None:
            error = await self._resolve_error("FETCH", error, was_sent=False)
        self._handle_exception(error)

    def _handle_exception(self, error: Exception) -> NoReturn:
        """Keep a lost transaction, so that no later statement counts as its first."""
        self._handle_exception_no_connection(self.dbapi, error)

    def _get_lease(self) -> Lease:
        if self.lease is None:
            raise create_connection_lost_error("and could not be replaced", None)
        return self.lease

    # Transactions.

    async def _start_transaction(self) -> None:
        if self.lease is None:
            await super()._start_transaction()
        elif not self.autocommit:
            options = TransactionOptions(self.isolation_level, self.readonly, self.deferrable)
            transaction = self.lease.create_transaction(options)
            if transaction.can_defer_begin:
                transaction.begin()
            else:
                await transaction.begin_now()
            self._transaction = transaction

    def _detect_transaction_end(self) -> None:
        """Allow COMMIT as SQL text, which two-phase commit and some migrations send."""
        if isinstance(self._transaction, Transaction) and self._transaction.was_ended_by_statement:
            self._transaction.stop_observing()
            self._transaction = _ManualTransaction(self._connection)
            self._report.was_ended_by_statement = True

    def commit(self) -> None:
        self._report.was_commit_called = True
        self._detect_transaction_end()
        if self._transaction is not None:
            try:
                await_(self._commit_transaction())
            except OutcomeUnknownError as error:
                self._report.unknown_outcome_error = error
                self._handle_exception(error)
            except Exception as error:
                self._handle_exception(error)
        self._report.has_committed = True

    async def _commit_transaction(self) -> None:
        transaction, self._transaction = self._transaction, None
        try:
            await transaction.commit()
        except Exception as error:
            if (lease := self.lease) is None:
                raise
            if isinstance(transaction, Transaction):
                await transaction.rollback()  # The error may have preceded COMMIT.
            elif lease.session.is_disconnect_error(error):
                raise await lease.create_unknown_error("COMMIT", error) from error
            raise

    def rollback(self) -> None:
        """Wait for the response only if the transaction may hold a row or advisory lock."""
        self._detect_transaction_end()
        transaction = self._transaction
        is_deferrable = isinstance(transaction, Transaction) and self._has_only_read
        if is_deferrable and transaction.try_rollback_without_waiting():
            self._transaction = None
        else:
            super().rollback()

    # Liveness and closing.

    def ping(self) -> None:
        """Implement `pool_pre_ping`. Where a first statement can be retried, it is the check."""
        if not self._has_session_state:
            self._needs_ping = True
            return
        try:
            await_(self._ping(self._get_lease()))
        except Exception as error:
            self._handle_exception(error)

    async def _ping(self, lease: Lease) -> None:
        self._needs_ping = False
        with lease.session.watchdog:
            await lease.session.ping()

    def close(self) -> None:
        if self.lease is not None:
            try:
                self.rollback()
            finally:
                self.terminate()
            await_(self._owner.wait_closed())

    def terminate(self) -> None:
        if self.lease is not None and (lease := self.detach_lease()) is not None:
            self._owner.close_lease(lease)
