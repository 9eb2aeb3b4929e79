"""`run_transaction`: repeat a transaction until it commits, but only after a proven rollback."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto

import asyncpg

from .._common.backoff import Backoff
from .._common.errors import ConnectionLostError
from .._common.validation import validate_number
from .._config.options import Connection
from .._session.scope import get_current_scope
from .commit_resolver import CommitResolver
from .transaction import TransactionOptions
from .transaction_block import TransactionBlock

CONFLICT_BACKOFF = Backoff(initial=0.005, factor=2, maximum=0.5, jitter=1)
_CONFLICT_ERRORS = (asyncpg.SerializationError, asyncpg.DeadlockDetectedError)
_STALE_CACHE_ERRORS = (
    asyncpg.InvalidCachedStatementError,
    asyncpg.InvalidSQLStatementNameError,
    asyncpg.OutdatedSchemaCacheError,
)


class RetryAction(Enum):
    """What follows a failed attempt."""

    RAISE = auto()
    RETRY = auto()
    RETRY_AFTER_DELAY = auto()
    RETRY_WITHOUT_CACHES = auto()


def decide_transaction_retry(
    error: BaseException,
    *,
    is_stale_statement: bool,
    is_session_lost: bool,
    has_failed_over: bool,
    is_read_only: bool,
) -> RetryAction:
    """Return what follows an attempt that was rolled back with `error`."""
    if isinstance(error, _CONFLICT_ERRORS):
        return RetryAction.RETRY_AFTER_DELAY
    if is_stale_statement or isinstance(error, _STALE_CACHE_ERRORS):
        return RetryAction.RETRY_WITHOUT_CACHES
    # With a working session, the error came from another client that the function used.
    if isinstance(error, ConnectionLostError) and is_session_lost:
        return RetryAction.RETRY
    is_refused = isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not is_read_only
    return RetryAction.RETRY if is_refused and has_failed_over else RetryAction.RAISE


class TransactionRunner[T]:
    """One call of `run_transaction`. The arguments are those of the public method.

    Attributes:
        retry_count: The number of attempts after the first.
    """

    def __init__(
        self,
        resolver: CommitResolver,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
    ) -> None:
        validate_number("max_attempts", max_attempts, 1)
        self.retry_count = 0
        self._resolver = resolver
        self._context = resolver.pool.context
        self._function = function
        self._options = options
        self._max_attempts = max_attempts
        self._block: TransactionBlock | None = None
        self._stale_statement_message: str | None = None

    async def run_with_timeout(self, timeout: float) -> T:
        """Like `run`, within `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await self.run()
        except TimeoutError:
            if not deadline.expired():
                raise
        block, limit = self._block, f"timeout={timeout:g}"
        if block is None or (block.transaction is None and not self.retry_count):
            raise self._resolver.pool.admission.create_timeout_error(limit)
        if (command := block.interrupted_commit) is not None:
            self._context.increment_counter("unknown_outcomes")
            raise await command.create_timeout_error(f"COMMIT did not finish within {limit}")
        raise TimeoutError(f"the transaction did not finish within {limit}, and was rolled back")

    async def run(self) -> T:
        """Return the result of the attempt that committed."""
        is_in_block = self._check_scope()
        delays, action = None, RetryAction.RETRY
        while True:
            block = self._block = TransactionBlock(
                self._resolver, self._options, is_attempt=True, is_retry=self.retry_count > 0
            )
            try:
                async with block as conn:
                    if action is RetryAction.RETRY_WITHOUT_CACHES:
                        assert block.transaction is not None
                        block.transaction.entry.session.driver.drop_schema_caches()
                    return await self._function(conn)
            except Exception as error:
                action = self._decide_retry(block, error)
                # The session of an enclosing `acquire()` block cannot be replaced.
                needs_other_session = action is RetryAction.RETRY and is_in_block
                is_last = self.retry_count + 1 >= self._max_attempts
                if action is RetryAction.RAISE or needs_other_session or is_last:
                    raise
            self.retry_count += 1
            self._context.increment_counter("retries")
            if action is RetryAction.RETRY_AFTER_DELAY:
                delays = delays or CONFLICT_BACKOFF.waits()
                await asyncio.sleep(next(delays))

    def _check_scope(self) -> bool:
        """Raise inside a transaction. Return True inside the `acquire()` block of a connection."""
        scope = get_current_scope(self._context)
        if scope is None or scope.binding is None or scope.task is not asyncio.current_task():
            return False
        if scope.is_transaction or scope.binding.session.driver.is_in_transaction():
            raise asyncpg.InterfaceError(
                "run_transaction cannot run inside a transaction, because it could not restart it: "
                "move it outside, or nest a transaction()"
            )
        return True

    def _decide_retry(self, block: TransactionBlock, error: Exception) -> RetryAction:
        if block.transaction is None or block.interrupted_commit is not None:
            return RetryAction.RAISE
        entry = block.transaction.entry
        is_stale_statement = entry.session.driver.is_stale_statement_error(error)
        if is_stale_statement:  # an error that recurs without caches is the caller's own
            is_stale_statement = str(error) != self._stale_statement_message
            self._stale_statement_message = str(error)
        return decide_transaction_retry(
            error,
            is_stale_statement=is_stale_statement,
            is_session_lost=entry.session.is_lost,
            has_failed_over=entry.has_failed_over,
            is_read_only=self._options.readonly,
        )
