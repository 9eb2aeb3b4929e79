"""`force_rollback`: test isolation by a transaction that is rolled back."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, cast

import asyncpg

from .._client.base import ResilientClient
from .._config.options import Connection
from .._execution.acquire import AcquireContext
from .._execution.executor import Executor
from .._execution.profiles import StatementProfile
from .._execution.statement import Statement
from .._execution.transaction import TransactionOptions
from ._savepoints import SharedTransaction

type _Savepoint = AbstractAsyncContextManager[Connection]

_transactions = weakref.WeakKeyDictionary[ResilientClient, SharedTransaction]()


@asynccontextmanager
async def force_rollback(db: ResilientClient) -> AsyncIterator[None]:
    """Run all calls on `db` in one transaction, and roll it back when the block ends.

    The calls of all tasks run one at a time on one session, each in a savepoint. So a failed
    statement, `transaction()` and `run_transaction` roll back only their own changes. A nested
    `force_rollback` discards the changes since its own start.

    Args:
        db: An open `ResilientConnection` or `ResilientPool`.

    Raises:
        DatabaseUnavailableError: No session was available within `wait_timeout`, or at the end of
            the block another task's call did not finish within that time.
    """
    if (outer_transaction := _transactions.get(db)) is not None:
        async with outer_transaction.discard_changes():
            yield
        return
    pool = db._pool
    entry = await pool.acquire_entry()
    try:
        transaction = SharedTransaction(pool, entry)
        await transaction.begin()
        remove_wrapper = db._wrap_executor(lambda inner: _SavepointExecutor(inner, transaction))
        _transactions[db] = transaction
        try:
            yield
        finally:
            try:
                await transaction.close()
            finally:
                del _transactions[db]
                remove_wrapper()
    finally:
        pool.release_entry(entry)
    await entry.wait_for_cleanup()


class _SavepointExecutor:
    """The `Executor` that runs each operation in a savepoint of `transaction`."""

    def __init__(self, inner: Executor, transaction: SharedTransaction) -> None:
        self._inner = inner
        self._transaction = transaction

    async def run_statement[T](self, statement: Statement[T], /) -> T:
        refusal = StatementProfile(statement.query, is_fast=False).refusal
        if refusal is not None and not self._transaction.is_in_savepoint:
            raise asyncpg.InterfaceError(refusal)
        return await self._run_function(statement.call, statement.timeout, statement.is_replayable)

    def transaction(self, options: TransactionOptions, timeout: float | None) -> _Savepoint:
        return self._transaction.open_savepoint(timeout, readonly=options.readonly)

    async def run_transaction[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
        timeout: float | None,
    ) -> T:
        async with asyncio.timeout(timeout):
            return await self._run_function(
                function, timeout, lambda: max_attempts > 1, options.readonly
            )

    async def _run_function[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        timeout: float | None,
        can_retry: Callable[[], bool],
        readonly: bool = False,
    ) -> T:
        """Retry once after a stale statement, which the driver cannot repair in a transaction."""
        driver = self._transaction.session.driver
        try:
            async with self._transaction.open_savepoint(timeout, readonly=readonly) as conn:
                return await function(conn)
        except asyncpg.PostgresError as error:
            if not (driver.is_stale_statement_error(error) and can_retry()):
                raise
        async with self._transaction.open_savepoint(timeout, readonly=readonly) as conn:
            driver.drop_schema_caches()
            return await function(conn)

    def acquire(self, timeout: float | None) -> AcquireContext:
        savepoint = self._transaction.open_savepoint(timeout, is_atomic=False)
        return cast(AcquireContext, _SavepointAcquireContext(savepoint, self._transaction))

    async def release(self, connection: Connection) -> None:
        await self._transaction.exit_latest_savepoint(connection)
        await self._inner.release(connection)


class _SavepointAcquireContext:
    """The result of `acquire()`: use it with `async with`, or await it and call `release`."""

    def __init__(self, savepoint: _Savepoint, transaction: SharedTransaction) -> None:
        self._savepoint = savepoint
        self._transaction = transaction

    def __await__(self) -> Generator[Any, None, Connection]:
        return self._transaction.enter_savepoint(self._savepoint).__await__()

    async def __aenter__(self) -> Connection:
        return await self._savepoint.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._savepoint.__aexit__(*exc_info)
