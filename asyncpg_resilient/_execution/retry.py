"""Decide what follows a failed attempt of a single statement: a retry, or which error."""

import asyncio
import contextlib
import functools
import weakref
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import Any

import asyncpg

from .._common.errors import (
    ResilientError,
    create_connection_lost_error,
    create_outcome_unknown_error,
)
from .._driver.multiplexer import NotPipelinedError, QueuedTimeoutError
from .._pool.entry import EntryState, PoolEntry
from .._pool.pool import MAX_SESSION_ATTEMPTS, SessionPool
from .._session.session import Session
from .._sql.lexer import StatementInfo, analyze_statement
from .finality import TIMEOUT_GRACE_PERIOD, UnansweredCommand, borrow_session_if_reachable
from .read_analysis import is_provably_read_without_catalog, is_read
from .statement import Statement

MAX_RETRIES_AFTER_LOSS = 3
_LOST_WRITE_REASON = "the connection was lost during a statement that may write"
_RECOVERY_CONFLICTS = (asyncpg.SerializationError, asyncpg.DeadlockDetectedError)
_MISSING_OBJECT_ERRORS = (
    asyncpg.InvalidSchemaNameError,
    asyncpg.UndefinedFunctionError,
    asyncpg.UndefinedTableError,
)


@dataclass
class _Verdict:
    """The classification of one statement, which the calls that lost it together share."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    queried_at: float = 0.0
    is_read: bool = False


# A verdict lasts only as long as the calls that use it.
_verdicts = weakref.WeakValueDictionary[tuple[SessionPool, str], _Verdict]()


class Failure(Enum):
    """The kinds of failed attempt."""

    FINAL = auto()  # the caller gets the error as it is
    TIMEOUT = auto()
    NOT_RUN = auto()  # the session was lost before the statement, or it left the pipeline
    LOST = auto()  # the statement was sent, and its response was lost
    ABANDONED = auto()  # `command_timeout` expired behind other statements, which does not count
    READ_ONLY = auto()  # the server refused a write
    RECOVERY_CONFLICT = auto()  # a standby cancelled it
    UNDECODABLE = auto()  # it ran, and a migration has changed a type in its result


# The failures after which a write may have committed, each with the reason for its error.
_UNKNOWN_OUTCOME_REASONS = {
    Failure.LOST: _LOST_WRITE_REASON,
    Failure.ABANDONED: "a write did not finish within command_timeout",
    Failure.UNDECODABLE: "the result of a write could not be decoded",
}


def classify_failure(
    error: BaseException, is_disconnect: bool, was_sent: bool, is_standby: bool
) -> Failure:
    """Return the kind of a failed attempt."""
    if is_disconnect:
        return Failure.LOST if was_sent else Failure.NOT_RUN
    if isinstance(error, NotPipelinedError):
        return Failure.NOT_RUN
    if isinstance(error, QueuedTimeoutError):
        return Failure.ABANDONED
    if isinstance(error, TimeoutError) and not isinstance(error, ResilientError):
        return Failure.TIMEOUT
    if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
        return Failure.READ_ONLY
    if isinstance(error, asyncpg.OutdatedSchemaCacheError):
        return Failure.UNDECODABLE
    if is_standby and isinstance(error, _RECOVERY_CONFLICTS):
        return Failure.RECOVERY_CONFLICT
    return Failure.FINAL


async def _is_proven_read(session: Session, info: StatementInfo) -> bool:
    try:
        return await is_read(session, info)
    except (asyncpg.PostgresError, TimeoutError) as error:
        if session.is_disconnect_error(error):
            raise
        return False


class StatementRetry:
    """The history of a call that has a timeout, or whose first attempt failed.

    Attributes:
        failure: The kind of the last failed attempt, or None before the first.
    """

    def __init__(self, pool: SessionPool, statement: Statement[Any]) -> None:
        self.failure: Failure | None = None
        self._pool = pool
        self._statement = statement
        self._attempt_count = self._loss_count = 0
        self._was_written = self._was_shared = False
        self._error: BaseException | None = None
        self._entry: PoolEntry | None = None
        # The last attempt that may have had an effect.
        self._command: UnansweredCommand | None = None
        self._unknown_reason = _LOST_WRITE_REASON
        self._catalog_verdict: bool | None = None
        self._shared_verdict: _Verdict | None = None
        self._failed_at = 0.0

    @functools.cached_property
    def _info(self) -> StatementInfo:
        return analyze_statement(self._statement.query)

    @property
    def _is_read(self) -> bool | None:
        """None until the catalog has been queried, unless the text decides it."""
        if not self._info.is_select_like:
            return False
        return is_provably_read_without_catalog(self._info) or self._catalog_verdict

    def record_failure(
        self, entry: PoolEntry, error: BaseException, was_written: bool, was_sent: bool
    ) -> Failure:
        """Record a failed attempt, before its entry is released.

        Args:
            entry: The entry that it used.
            error: Its error, or its cancellation.
            was_written: True if anything was written, such as the request to prepare it.
            was_sent: True if the statement may have started to run.
        """
        session = entry.session
        is_disconnect = session.is_disconnect_error(error)
        failure = classify_failure(error, is_disconnect, was_sent, session.server.is_standby)
        self.failure, self._error, self._entry = failure, error, entry
        self._failed_at = monotonic()
        self._attempt_count += 1
        self._loss_count += failure is Failure.LOST
        self._was_written |= was_written
        is_interrupted = failure is Failure.TIMEOUT or isinstance(error, asyncio.CancelledError)
        self._was_shared = entry.state is EntryState.SHARED
        if failure in _UNKNOWN_OUTCOME_REASONS or (is_interrupted and was_written):
            self._command = UnansweredCommand(self._pool, entry, self._statement.query)
            self._unknown_reason = _UNKNOWN_OUTCOME_REASONS.get(failure, _LOST_WRITE_REASON)
        return failure

    async def acquire_entry(self) -> PoolEntry:
        """Return an entry on which a retry is safe, or raise the error that the caller must get."""
        await self._raise_unless_retryable()
        for _ in range(MAX_SESSION_ATTEMPTS):
            try:
                entry = await self._pool.acquire_entry(is_retry=True)
            except Exception as error:
                if self._may_have_written():
                    raise self._create_unknown_error(error, is_final=False) from error
                raise
            try:
                await self._verify_retry_is_safe(entry.session)
            except BaseException as error:
                is_disconnect = entry.session.is_disconnect_error(error)
                self._pool.release_entry(entry)
                if not is_disconnect:
                    raise
            else:
                self._statement.retry_count += 1
                self._pool.context.increment_counter("retries")
                return entry
        raise await self._create_final_error(f"{MAX_SESSION_ATTEMPTS} times during one call")

    async def _raise_unless_retryable(self) -> None:
        """Make the checks that need no session."""
        statement, failure, error, entry = self._statement, self.failure, self._error, self._entry
        assert error is not None and entry is not None
        has_attempts_left = self._attempt_count < MAX_SESSION_ATTEMPTS
        if failure is Failure.TIMEOUT:
            raise await self.create_timeout_error() from error
        if failure is Failure.READ_ONLY:
            await entry.wait_for_cleanup()  # it checks the server's role
            can_retry = has_attempts_left and self._info.is_atomic and statement.is_replayable()
            if not (can_retry and entry.has_failed_over):
                raise await self._create_error_for_refusal(error)
        elif failure is Failure.NOT_RUN:
            if not has_attempts_left:
                raise await self._create_final_error(f"{self._attempt_count} times during one call")
        elif failure is Failure.LOST:
            is_write = self._is_read is False and not statement.idempotent
            if is_write or statement.idempotent is False:
                raise await self._create_final_error("", is_write=True)
            if self._loss_count > MAX_RETRIES_AFTER_LOSS or not has_attempts_left:
                raise await self._create_final_error(f"{self._attempt_count} times during one call")
        elif statement.idempotent is False or not (has_attempts_left and statement.is_replayable()):
            raise await self._create_error_for_refusal(error)

    async def _verify_retry_is_safe(self, session: Session) -> None:
        """Make the checks that need a session."""
        statement, command, error = self._statement, self._command, self._error
        assert error is not None
        if command is None and self.failure is not Failure.RECOVERY_CONFLICT:
            return
        await self._classify_statement(session)
        is_final = True
        if not (self._is_read or command is None or self.failure is Failure.UNDECODABLE):
            try:  # an earlier attempt must not commit after the retry
                is_final = await command.wait_for_end(session, self._pool.options.wait_timeout)
            except asyncpg.PostgresError as query_error:
                if session.is_disconnect_error(query_error):
                    raise
                is_final = False
        if self._is_read and not statement.is_replayable():
            when = "after part of the call's input or output was used"
            raise create_connection_lost_error(when, self._get_cause())
        if not (self._is_read or (statement.idempotent and is_final and statement.is_replayable())):
            raise error if command is None else self._create_unknown_error(None, is_final)

    async def _classify_statement(self, session: Session | None) -> None:
        """Query the catalog. A statement that cannot be classified counts as a write.

        Without a `session`, a temporary one is opened, unless another call's verdict is enough.
        """
        if self._is_read is not None:
            return
        key = (self._pool, self._statement.query)
        verdict = self._shared_verdict = _verdicts.setdefault(key, _Verdict())
        async with verdict.lock:
            if verdict.queried_at <= self._failed_at:  # an earlier one would be a time window
                async with contextlib.AsyncExitStack() as stack:
                    if session is None:
                        assert self._entry is not None
                        connector = self._pool.connector
                        session = await connector.open_auxiliary_session(self._entry.session)
                        stack.push_async_callback(session.close, 0)
                    queried_at = monotonic()
                    verdict.is_read = await _is_proven_read(session, self._info)
                    verdict.queried_at = queried_at
        self._catalog_verdict = verdict.is_read

    def _may_have_written(self) -> bool:
        return self._command is not None and not self._is_read

    def _get_cause(self) -> BaseException | None:
        return (self._entry and self._entry.transport.error) or self._error

    def _create_unknown_error(self, cause: BaseException | None, is_final: bool) -> ResilientError:
        cause = cause or self._get_cause()
        return create_outcome_unknown_error(self._unknown_reason, cause, is_final=is_final)

    async def _create_final_error(self, when: str, is_write: bool = False) -> ResilientError:
        if self._command is not None and (is_write or not self._is_read):
            return await self._command.create_lost_error(_LOST_WRITE_REASON, self._get_cause())
        return create_connection_lost_error(when, self._get_cause())

    async def _create_error_for_refusal(self, error: BaseException) -> BaseException:
        """The error of the last attempt would hide that an earlier one may have committed."""
        return (
            self._create_unknown_error(error, is_final=True) if self._may_have_written() else error
        )

    def wrap_final_error(self, error: BaseException) -> BaseException:
        """Return the error for an attempt that failed with `error`, which allows no retry."""
        if isinstance(error, _MISSING_OBJECT_ERRORS):
            self._catalog_verdict = False  # the catalog shows no effects of a dropped object
        if isinstance(error, Exception) and self._may_have_written():
            return self._create_unknown_error(error, is_final=True)
        return error

    async def create_timeout_error(self, session: Session | None = None) -> BaseException:
        """Return the error for an expired timeout. `session` is that of an enclosing block."""
        statement, command, started_at = self._statement, self._command, monotonic()
        limit = "command_timeout" if statement.timeout is None else f"timeout={statement.timeout:g}"
        if not self._was_written:
            return self._pool.admission.create_timeout_error(limit)
        if command is not None and self._is_read is None:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(TIMEOUT_GRACE_PERIOD / 2):
                    # A connection's only session may be blocked by the statements ahead.
                    if session or (self._was_shared and not self._pool.options.is_pool):
                        await self._classify_statement(session)
                    else:
                        async with borrow_session_if_reachable(self._pool) as other:
                            await self._classify_statement(other)
        if command is None or self._is_read:
            return TimeoutError(f"the statement did not finish within {limit}")
        return await command.create_timeout_error(
            f"a write did not finish within {limit}", started_at
        )
