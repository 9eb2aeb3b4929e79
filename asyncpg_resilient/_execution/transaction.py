"""One transaction on one session: BEGIN, COMMIT, and what each error means for its outcome."""

import functools
from collections.abc import Awaitable
from typing import Literal, NamedTuple

import anyio
import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.errors import (
    ResilientError,
    create_connection_lost_error,
    create_outcome_unknown_error,
)
from .._driver.framing import parse_text_row
from .._driver.responses import BatchResponse, InternalBatch
from .._pool.entry import PoolEntry
from .._session.session import Session
from .commit_resolver import CommitResolver
from .commit_status import CommitMarker
from .finality import UnansweredCommand

type Isolation = Literal["read_committed", "read_uncommitted", "repeatable_read", "serializable"]


class TransactionOptions(NamedTuple):
    """The arguments of `transaction()`."""

    isolation: Isolation | None = None
    readonly: bool = False
    deferrable: bool = False

    def build_begin_sql(self) -> str:
        """Return the BEGIN statement. `isolation` must have been validated."""
        words = ["BEGIN"]
        if self.isolation:
            words.append(f"ISOLATION LEVEL {self.isolation.replace('_', ' ').upper()}")
        return " ".join(words + ["READ ONLY"] * self.readonly + ["DEFERRABLE"] * self.deferrable)


@functools.cache
def _get_begin_batch(options: TransactionOptions) -> InternalBatch:
    return InternalBatch([options.build_begin_sql()], is_cached=False, caller_error_count=1)


class Transaction:
    """A top-level transaction on an entry that the caller holds.

    Args:
        entry: The entry.
        options: The options of BEGIN.
        resolver: Settles a lost COMMIT.
        is_verified: Record a commit marker. Without one, a lost COMMIT is unknown.

    Attributes:
        unanswered_commit: The COMMIT that was sent, until its outcome is known.
    """

    def __init__(
        self,
        entry: PoolEntry,
        options: TransactionOptions,
        resolver: CommitResolver,
        is_verified: bool = True,
    ) -> None:
        self.entry = entry
        self.unanswered_commit: UnansweredCommand | None = None
        self._session = entry.session
        self._interceptor = entry.transport.interceptor
        self._options = options
        self._resolver = resolver
        self._is_verified = is_verified
        self._marker: CommitMarker | None = None
        self._marker_response: BatchResponse | None = None
        self._marker_row = b""  # it is parsed only if the response to COMMIT is lost
        self._marker_received = BroadcastEvent()
        self._has_begun = False

    @property
    def can_defer_begin(self) -> bool:
        """True if `begin` may be used in place of `begin_now`."""
        return self._resolver.pool.options.pipeline and self._session.supports_pipelining

    def begin(self) -> None:
        """Send BEGIN in the same write as the next statement on the connection."""
        self._begin_block(_get_begin_batch(self._options), self._create_asyncpg_transaction())

    async def begin_now(self) -> None:
        """Send BEGIN, and wait for its response."""
        asyncpg_transaction = self._create_asyncpg_transaction()
        await self._session.driver.execute(self._options.build_begin_sql())
        self._begin_block(None, asyncpg_transaction)

    def _create_asyncpg_transaction(self) -> object:
        """It validates the options, and makes `conn.transaction()` create a savepoint."""
        isolation, readonly, deferrable = self._options
        return self._session.conn.transaction(
            isolation=isolation, readonly=readonly, deferrable=deferrable
        )

    def _begin_block(self, prefix: InternalBatch | None, asyncpg_transaction: object) -> None:
        session = self._session
        session.driver.set_top_transaction(asyncpg_transaction)
        if self._is_verified:
            self._marker = self._resolver.verifier.create_marker(session, self._options.readonly)
        is_marker_early = (
            self._marker and self._marker.can_precede_statements and self.can_defer_begin
        )
        self._interceptor.begin_block(prefix, self._attach_marker if is_marker_early else None)
        self._has_begun = True

    def _attach_marker(self, can_share_sync: bool) -> BatchResponse:
        assert self._marker is not None
        batch = self._session.driver.get_marker_batch(self._marker.sql)
        self._marker_response = BatchResponse(
            batch, not can_share_sync, lambda _: self._marker_received.notify_all(), needs_row=True
        )
        return self._marker_response

    async def commit(self, is_last_command: bool = False) -> None:
        """Commit. If the response is lost and the COMMIT is proven, return normally.

        Args:
            is_last_command: The entry will be released next, so the reset can share the write.

        Raises:
            ConnectionLostError: The transaction is proven not to have committed.
            OutcomeUnknownError: It may have committed.
            asyncpg.InterfaceError: A statement had already ended it.
        """
        session, transport = self._session, self.entry.transport
        if self._interceptor.has_pending_prefix:  # nothing was sent
            self._end_block()
            return
        try:
            if transport.has_unread_data():
                await transport.process_pending_io()
            savepoints = self._interceptor.savepoints
            if savepoints.stack or savepoints.is_transaction_invalid:
                await savepoints.prepare_commit(session.driver.execute)
            await session.driver.wait_for_cancellation()
            session.driver.check_idle()
            is_open = session.driver.is_in_transaction() or transport.has_unreported_begin()
            if self._interceptor.monitor.has_ended or not is_open:
                raise _create_ended_error()
            if self._marker is not None:
                await self._receive_marker_row(self._marker)
        except Exception as error:
            if (resolved_error := await self.resolve_error(error)) is not error:
                raise resolved_error from resolved_error.__cause__
            raise
        if await self._send_commit(is_last_command) == "ROLLBACK":
            raise asyncpg.InFailedSQLTransactionError(
                "the server answered COMMIT with ROLLBACK, because an error inside the transaction "
                "was caught and ignored. To continue after an error, nest a transaction()."
            )

    async def _receive_marker_row(self, marker: CommitMarker) -> None:
        response, driver = self._marker_response, self._session.driver
        if response is not None and not response.is_complete:  # behind a simple query
            await self._marker_received.wait()
        if response is None or response.has_failed:
            try:
                response = await driver.run_batch(
                    driver.get_marker_batch(marker.sql), needs_row=True
                )
            except asyncpg.InFailedSQLTransactionError:
                self._marker = None  # COMMIT will report it
                return
        assert response.row is not None
        self._marker_row = response.row

    async def _send_commit(self, is_last_command: bool) -> str:
        session, entry, pool = self._session, self.entry, self._resolver.pool
        command_count = entry.transport.command_count
        self._end_block()
        if is_last_command and entry.reset is not None:
            entry.reset.attach_to_next_statement()
        try:
            return await session.driver.execute("COMMIT")
        except BaseException as error:
            is_disconnect = session.is_disconnect_error(error)
            if entry.transport.command_count == command_count:
                if is_disconnect:
                    raise create_transaction_loss_error(session, error) from error
                raise
            if isinstance(error, asyncpg.PostgresError) and not is_disconnect:
                raise
            command = self.unanswered_commit = UnansweredCommand(pool, entry, "COMMIT")
            if isinstance(error, TimeoutError):
                reason = "COMMIT did not finish within command_timeout"
                raise await command.create_timeout_error(reason) from error
            if not is_disconnect:
                raise
            cause = entry.transport.error
        if self._marker is None:
            raise await command.create_lost_error("the connection was lost during COMMIT", cause)
        self._marker.record(parse_text_row(self._marker_row))
        was_committed = await self._resolver.was_committed(self._marker)
        self.unanswered_commit = None
        if not was_committed:
            raise create_connection_lost_error("during a COMMIT that did not happen", cause)
        return "COMMIT"

    def _end_block(self) -> None:
        self._interceptor.end_block()
        self._session.driver.set_top_transaction(None)

    async def rollback(self) -> None:
        """Roll back, even in a cancelled anyio scope. If that fails, abort the session."""
        was_sent = not self._interceptor.has_pending_prefix
        self._end_block()
        if was_sent and not self._session.is_lost:
            await run_rollback(self._session, self._session.rollback_open_transaction())

    def try_rollback_without_waiting(self) -> bool:
        """Send ROLLBACK and return True, unless its response would have to be awaited."""
        session, transport = self._session, self.entry.transport
        is_busy = self._interceptor.has_pending_prefix or transport.has_pending_request()
        if is_busy or session.is_lost or not self.can_defer_begin:
            return False
        self._end_block()
        session.driver.send_rollback()
        return True

    @property
    def was_ended_by_statement(self) -> bool:
        """True if the server has reported that a caller's statement ended the transaction."""
        return self._interceptor.monitor.has_ended

    def stop_observing(self) -> None:
        """Leave the session to the caller, who has ended the transaction."""
        self._end_block()

    async def resolve_error(self, error: Exception) -> BaseException:
        """Return the error to raise for `error`, which left the block before COMMIT."""
        session, monitor = self._session, self._interceptor.monitor
        if not self._has_begun:
            is_disconnect = session.is_disconnect_error(error)
            return create_connection_lost_error("before BEGIN", error) if is_disconnect else error
        if (sql := monitor.unanswered_commit) is not None:
            command = self.unanswered_commit = UnansweredCommand(
                self._resolver.pool, self.entry, sql
            )
            if session.is_lost:
                return await command.create_lost_error(_LOST_OWN_COMMIT_REASON, error)
            return await command.create_timeout_error("the block's own COMMIT was interrupted")
        if monitor.has_ended:
            return error if _ENDED_MESSAGE in error.args else _create_ended_error(error)
        if session.is_disconnect_error(error) and not isinstance(error, ResilientError):
            return create_transaction_loss_error(session, error)
        return error

    def get_interrupted_commit(self) -> UnansweredCommand | None:
        """After a cancellation, return the command that may have committed, if there is one."""
        monitor = self._interceptor.monitor
        sql = monitor.unanswered_commit
        if self._has_begun and self.unanswered_commit is None and (sql or monitor.has_ended):
            return UnansweredCommand(self._resolver.pool, self.entry, sql or "COMMIT")
        return self.unanswered_commit


_LOST_OWN_COMMIT_REASON = "the connection was lost during the block's own COMMIT"
_ENDED_MESSAGE = (
    "the transaction was ended by a statement inside its block, such as COMMIT or ROLLBACK. What "
    "that statement committed stays committed, and the block is not retried."
)


def _create_ended_error(cause: BaseException | None = None) -> asyncpg.InterfaceError:
    error = asyncpg.InterfaceError(_ENDED_MESSAGE)
    error.__cause__ = cause
    return error


def create_transaction_loss_error(session: Session, error: BaseException) -> Exception:
    """Return the error for the loss of `session` inside a transaction block."""
    cause, monitor = session.transport.error or error, session.transport.interceptor.monitor
    if monitor.unanswered_commit is not None:
        return create_outcome_unknown_error(_LOST_OWN_COMMIT_REASON, cause, is_final=False)
    if monitor.has_ended:
        return _create_ended_error(cause)
    return create_connection_lost_error("inside a transaction, which was rolled back", cause)


async def run_rollback(session: Session, rollback: Awaitable[object]) -> None:
    """Await `rollback` in the caller's task. If it fails, abort, so that nothing else commits."""
    try:
        with anyio.CancelScope(shield=True), session.watchdog:
            await rollback
    except BaseException as error:
        session.abort(error)
        if not isinstance(error, Exception):
            raise
