"""`transaction()`: a transaction or a savepoint, for the length of an `async with` block."""

from typing import Any

from .._common.errors import OutcomeUnknownError, create_connection_lost_error
from .._config.options import Connection
from .._driver.proxy import is_released
from .._driver.savepoints import create_orphan_error
from .._pool.entry import PoolEntry
from .._pool.pool import MAX_SESSION_ATTEMPTS
from .._session.scope import (
    ScopeKind,
    SessionBinding,
    SessionScope,
    admit_call,
)
from .commit_resolver import CommitResolver
from .finality import UnansweredCommand
from .transaction import (
    Transaction,
    TransactionOptions,
    create_transaction_loss_error,
    run_rollback,
)


class TransactionBlock:
    """The context manager of one transaction or savepoint. It can be entered once.

    Args:
        resolver: Gives access to the pool, and settles a lost COMMIT.
        options: The options of BEGIN.
        timeout: The limit of the wait for a session, in seconds.
        is_attempt: True for an attempt of `run_transaction`. Its BEGIN is sent with its first
            statement, because a loss there is retried too, and a lost COMMIT is verified.
        is_retry: The call has had a session before.

    Attributes:
        transaction: The top-level transaction, once a session was acquired for it.
        interrupted_commit: After a cancellation, the command that may have committed.
    """

    def __init__(
        self,
        resolver: CommitResolver,
        options: TransactionOptions,
        timeout: float | None = None,
        *,
        is_attempt: bool = False,
        is_retry: bool = False,
    ) -> None:
        self.transaction: Transaction | None = None
        self.interrupted_commit: UnansweredCommand | None = None
        self._resolver = resolver
        self._pool = resolver.pool
        self._options = options
        self._timeout = timeout
        self._is_attempt = is_attempt
        self._is_retry = is_retry
        self._scope: SessionScope | None = None
        self._savepoint: Any = None
        self._owns_entry = False

    async def __aenter__(self) -> Connection:
        if self._scope is not None:
            raise RuntimeError("a transaction() block can be entered only once")
        context = self._pool.context
        outer_scope = await admit_call(context)
        if outer_scope is None:
            binding = await self._begin_on_new_entry()
        else:
            binding = await self._begin_in_scope(outer_scope)
        self._scope = SessionScope(context, ScopeKind.TRANSACTION, binding, not self._is_attempt)
        self._scope.__enter__()
        return binding.conn

    def _create_transaction(self, entry: PoolEntry) -> Transaction:
        is_verified = self._is_attempt or self._pool.options.commit_log
        self.transaction = Transaction(entry, self._options, self._resolver, is_verified)
        return self.transaction

    async def _begin_on_new_entry(self) -> SessionBinding:
        """Nothing is at stake until BEGIN has a response, so a lost session is replaced."""
        pool, is_retry = self._pool, self._is_retry
        for _ in range(MAX_SESSION_ATTEMPTS):
            entry = pool.try_acquire_entry() or await pool.acquire_entry(
                timeout=self._timeout, is_retry=is_retry
            )
            try:
                transaction = self._create_transaction(entry)
                if self._is_attempt and transaction.can_defer_begin:
                    transaction.begin()
                else:
                    await transaction.begin_now()
            except BaseException as error:
                is_retry = entry.session.is_disconnect_error(error)
                pool.release_entry(entry, error)
                if not is_retry:
                    raise
            else:
                self._owns_entry = True
                return SessionBinding(entry.session, pool.get_proxy(entry))
        when = f"{MAX_SESSION_ATTEMPTS} times during BEGIN"
        raise create_connection_lost_error(when, entry.transport.error)

    async def _begin_in_scope(self, outer_scope: SessionScope) -> SessionBinding:
        """Create a savepoint, or begin a transaction inside a connection's `acquire()` block."""
        assert outer_scope.binding is not None
        session, conn = binding = outer_scope.binding
        is_nested = outer_scope.is_transaction or session.driver.is_in_transaction()
        try:
            if is_nested:
                self._savepoint = conn.transaction(**self._options._asdict())
                await self._savepoint.__aenter__()
            else:
                await session.driver.wait_for_cancellation()
                session.driver.check_idle()
                entry = next(e for e in self._pool.entries if e.session is session)
                await self._create_transaction(entry).begin_now()
        except BaseException as error:
            if not session.is_disconnect_error(error):
                if self.transaction is not None and not isinstance(error, GeneratorExit):
                    await self.transaction.rollback()
                raise
            if is_nested:
                raise create_transaction_loss_error(session, error) from error
            raise create_connection_lost_error("before BEGIN", error) from error
        return binding

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._scope is not None and self._scope.binding is not None
        binding = self._scope.binding
        self._scope.__exit__()
        if not self._owns_entry and is_released(binding.conn):  # the session is another caller's
            if error is None:
                raise create_orphan_error()
            return
        if self.transaction is None:
            await self._end_savepoint(binding, error)
            return
        transaction, final_error = self.transaction, error
        try:
            if error is None:
                await transaction.commit(is_last_command=self._owns_entry)
            elif isinstance(error, Exception):
                final_error = await transaction.resolve_error(error)
        except BaseException as commit_error:
            final_error = commit_error
        if final_error is None:
            if self._owns_entry:
                self._pool.release_entry(transaction.entry)
            return
        if isinstance(final_error, OutcomeUnknownError) and transaction.unanswered_commit:
            self._pool.context.increment_counter("unknown_outcomes")
        self.interrupted_commit = transaction.get_interrupted_commit()
        if self._owns_entry:
            await self._pool.release_and_wait(transaction.entry, final_error)
        else:
            await transaction.rollback()
        if final_error is not error:
            raise final_error

    async def _end_savepoint(self, binding: SessionBinding, error: BaseException | None) -> None:
        session = binding.session
        if error is None:
            try:
                await self._savepoint.__aexit__(None, None, None)
                return
            except Exception as release_error:  # it is the error of the outer transaction
                if not session.is_disconnect_error(release_error):
                    raise
                error = release_error
        if session.is_disconnect_error(error):
            raise create_transaction_loss_error(session, error) from error
        if not session.is_lost:
            await run_rollback(session, self._savepoint.__aexit__(type(error), error, None))
