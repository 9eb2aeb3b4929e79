"""Run a function in an ORM transaction that is committed exactly once."""

import asyncio
from collections.abc import Awaitable, Callable

import asyncpg
from sqlalchemy import Connection, event, exc
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, SessionTransaction

from .._common.errors import OutcomeUnknownError
from .._common.validation import validate_number
from .._execution.transaction_runner import CONFLICT_BACKOFF, RetryAction, decide_transaction_retry
from ._connection import DBAPIConnection, TransactionReport


async def run_transaction[S: AsyncSession, T](
    sessionmaker_or_engine: async_sessionmaker[S] | AsyncEngine,
    fn: Callable[[S], Awaitable[T]],
    *,
    max_attempts: int = 10,
) -> T:
    """Call `fn(session)` in a transaction, commit it exactly once, and return the result.

    `fn` is called again, with a new session, only after an attempt that is proven not to have
    committed: a lost connection, a failover, a serialization failure or a deadlock. It should
    have no effect outside the database. The objects that it returns are detached, but not expired.

    Args:
        sessionmaker_or_engine: The source of each attempt's `AsyncSession`.
        fn: The body of the transaction. It must not commit.
        max_attempts: The maximum number of calls of `fn`.

    Raises:
        sqlalchemy.exc.OperationalError: No attempt committed.
        OutcomeUnknownError: The response to COMMIT was lost, and its outcome cannot be proven.
        asyncpg.InterfaceError: `fn` ended the transaction, or the session uses AUTOCOMMIT,
            another dialect or several engines, or a listener got a database error after COMMIT.
    """
    validate_number("max_attempts", max_attempts, 1)
    create_session: Callable[..., S]
    if isinstance(sessionmaker_or_engine, AsyncEngine):
        create_session = async_sessionmaker(sessionmaker_or_engine)  # type: ignore[assignment]
    elif isinstance(sessionmaker_or_engine, async_sessionmaker):
        create_session = sessionmaker_or_engine
    else:
        raise TypeError(
            "run_transaction requires an async_sessionmaker or an AsyncEngine, "
            f"not {type(sessionmaker_or_engine).__name__}"
        )
    delays = CONFLICT_BACKOFF.waits()
    attempt_count = 0
    while True:
        attempt_count += 1
        attempt = _Attempt()
        try:
            return await attempt.run(create_session(expire_on_commit=False), fn)
        except exc.DBAPIError as error:
            action = await attempt.decide_retry(error)
            if action is RetryAction.RAISE or attempt_count >= max_attempts:
                raise
        if action is RetryAction.RETRY_AFTER_DELAY:
            await asyncio.sleep(next(delays))


class _Attempt:
    """One call of the user's function, and what became of its transaction."""

    def __init__(self) -> None:
        self._report = TransactionReport()
        self._connection: Connection | None = None
        self._is_repeatable = self._is_read_only = self._was_ended_by_function = False

    async def run[S: AsyncSession, T](self, session: S, fn: Callable[[S], Awaitable[T]]) -> T:
        event.listen(session.sync_session, "after_begin", self._check_connection)
        cause = None
        try:
            async with session:
                result = await self._call_and_commit(session, fn)
        except Exception as error:
            # An event listener's error replaces that of `commit()`, or follows its success.
            unknown_error = self._report.unknown_outcome_error
            if unknown_error is not None and unknown_error is not error:
                raise unknown_error from unknown_error.__cause__
            has_committed = self._report.has_committed and not self._was_ended_early()
            if has_committed and isinstance(error, exc.DBAPIError):
                raise asyncpg.InterfaceError(
                    "the transaction of run_transaction has committed, and is not retried, but an "
                    "event listener then got a database error"
                ) from error
            if isinstance(error, OutcomeUnknownError) or not self._was_ended_early():
                raise
            cause = error
        if self._was_ended_early():
            raise asyncpg.InterfaceError(
                "the function of run_transaction ended the transaction itself. What it committed "
                "stays committed, and it is not retried: remove its commit() or rollback(), or use "
                "begin_nested()"
            ) from cause
        return result

    async def _call_and_commit[S: AsyncSession, T](
        self, session: S, fn: Callable[[S], Awaitable[T]]
    ) -> T:
        transaction = session.sync_session.begin()
        try:
            result = await fn(session)
        finally:
            self._was_ended_by_function |= self._report.was_commit_called
        self._was_ended_by_function |= session.sync_session.get_transaction() is not transaction
        if not self._was_ended_early():
            # Unlike the exit of `begin()`, this raises if `fn` has ignored a failed flush.
            await session.commit()
        return result

    def _was_ended_early(self) -> bool:
        return self._was_ended_by_function or self._report.was_ended_by_statement

    async def decide_retry(self, error: exc.DBAPIError) -> RetryAction:
        """Apply the rules of the native `run_transaction` to asyncpg's error."""
        # The stock dialect's InvalidCachedStatementError has asyncpg's error only as its cause.
        cause, lease = error.orig and error.orig.__cause__, self._report.lease
        if cause is None or lease is None or not self._is_repeatable:
            return RetryAction.RAISE
        await lease.entry.wait_for_cleanup()  # After a refused write, it checks the server's role.
        return decide_transaction_retry(
            cause,
            is_stale_statement=cause is self._report.stale_statement_error
            or lease.session.driver.is_stale_statement_error(cause),
            is_session_lost=lease.session.is_lost,
            has_failed_over=lease.entry.has_failed_over,
            is_read_only=self._is_read_only,
        )

    def _check_connection(
        self, session: Session, transaction: SessionTransaction, connection: Connection
    ) -> None:
        """Start to observe `connection`, or refuse it if a retry could repeat a write."""
        if connection is self._connection:
            return
        dbapi_connection = connection.connection.dbapi_connection
        if self._connection is not None:
            problem = "uses a second connection, which cannot commit atomically with the first"
        elif not isinstance(dbapi_connection, DBAPIConnection):
            problem = "is not bound to an engine for postgresql+asyncpg_resilient://"
        elif dbapi_connection.autocommit:
            problem = "has the isolation level AUTOCOMMIT"
        else:
            self._connection = connection
            # A session that is bound to a connection may be part of a larger transaction.
            self._is_repeatable = not isinstance(session.bind, Connection)
            self._is_read_only = dbapi_connection.readonly
            self._report = dbapi_connection.begin_attempt()
            return
        raise asyncpg.InterfaceError(f"the session of run_transaction {problem}")
