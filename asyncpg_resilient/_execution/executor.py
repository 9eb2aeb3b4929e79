"""The operations behind a client's query methods. Add-ons wrap this interface."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from .._config.options import Connection
from .._pool.sharing import SharingPolicy
from .acquire import AcquireContext, PoolAcquireContext, release_connection
from .commit_resolver import CommitResolver
from .profiles import ProfileCache
from .statement import Statement
from .statement_runner import StatementRunner
from .transaction import TransactionOptions
from .transaction_block import TransactionBlock
from .transaction_runner import TransactionRunner


class Executor(Protocol):
    """Each public query method of a client calls exactly one of these."""

    def run_statement[T](self, statement: Statement[T], /) -> Awaitable[T]:
        """Run a single statement."""

    def transaction(
        self, options: TransactionOptions, timeout: float | None
    ) -> AbstractAsyncContextManager[Connection]:
        """Return the context manager of a transaction or a savepoint."""

    def run_transaction[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
        timeout: float | None,
    ) -> Awaitable[T]:
        """Run `function` in a transaction that commits at most once."""

    def acquire(self, timeout: float | None) -> AcquireContext:
        """Return the context manager of a plain connection. That of a pool is awaitable too."""

    def release(self, connection: Connection) -> Awaitable[None]:
        """Release the result of `await acquire()`."""


type ExecutorWrapper = Callable[[Executor], Executor]


class PoolExecutor(StatementRunner):
    """The `Executor` that uses the client's sessions."""

    def __init__(
        self, resolver: CommitResolver, profiles: ProfileCache, sharing: SharingPolicy
    ) -> None:
        super().__init__(resolver.pool, profiles, sharing)
        self._resolver = resolver

    def transaction(self, options: TransactionOptions, timeout: float | None) -> TransactionBlock:
        return TransactionBlock(self._resolver, options, timeout)

    def run_transaction[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
        timeout: float | None,
    ) -> Awaitable[T]:
        runner = TransactionRunner(self._resolver, function, options, max_attempts)
        return runner.run() if timeout is None else runner.run_with_timeout(timeout)

    def acquire(self, timeout: float | None) -> AcquireContext:
        context_class = PoolAcquireContext if self._pool.options.is_pool else AcquireContext
        return context_class(self._pool, timeout)

    def release(self, connection: Connection) -> Awaitable[None]:
        return release_connection(self._pool, connection)
