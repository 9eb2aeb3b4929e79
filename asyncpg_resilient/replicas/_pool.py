"""The public class. Its methods delegate."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from string.templatelib import Template
from time import monotonic
from typing import Any, Self, cast

import asyncpg

from .._client.base import ResilientClient
from .._common.errors import create_unavailable_error
from .._common.validation import validate_number
from .._config.options import Connection, Dsn, Options
from .._execution.executor import Executor, ExecutorWrapper
from .._execution.transaction import Isolation
from .._session.scope import suspend_scopes
from ._cluster import ReplicaCluster
from ._executor import ReadExecutor
from ._options import build_options
from ._position import parse_token
from ._router import Router
from ._values import ReplicaStats


class _Reader(ResilientClient):
    """The query methods of a client, on a `ReadExecutor`. It has no sessions of its own."""

    def __init__(self, executor: ReadExecutor, wrappers: list[ExecutorWrapper]) -> None:
        self._executor = cast(Executor, executor)
        for wrapper in wrappers:
            self._executor = wrapper(self._executor)


class ReplicaPool:
    """Runs reads on standbys. Each sees every write that `primary` acknowledged before the call.

    A read waits briefly for a standby that has those writes, and otherwise runs on the primary.
    A write raises `asyncpg.ReadOnlySQLTransactionError` on either.

    The query methods take the arguments of those of `ResilientClient`, raise their exceptions, and
    also take `after`: a result of `get_consistency_token`. With it the read also sees all that was
    committed before the token was taken. A malformed token raises `ValueError`.

    Args:
        primary: The client that writes. It must be open for as long as this pool is.
        dsn: The hosts to use. The default is those of `primary`. Only standbys receive reads.
        max_lag: A standby that is more seconds behind is skipped. None has no limit.
        **pool_options: Arguments of `ResilientPool`, for the pool of each host. The defaults are
            those of `primary`, except for `on_event`.

    Raises:
        TypeError: An argument is unknown, or has the wrong type.
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        primary: ResilientClient,
        dsn: Dsn = None,
        *,
        max_lag: float | None = 5.0,
        **pool_options: Any,
    ) -> None:
        if not isinstance(primary, ResilientClient):
            raise TypeError(f"primary must be a ResilientClient, not {type(primary).__name__}")
        if max_lag is not None:
            validate_number("max_lag", max_lag, 0)
        self._primary = primary
        self._max_lag = max_lag
        self._build_options: Callable[..., Options] = partial(
            build_options, primary._options, dsn, pool_options, []
        )
        self._options = self._build_options(is_for_primary=False)  # validates them
        self._executor_wrappers: list[ExecutorWrapper] = []
        self._router: Router | None = None
        self._reader: _Reader | None = None

    def __repr__(self) -> str:
        return f"<ReplicaPool of {self._primary!r}>"

    def _wrap_executor(self, wrapper: ExecutorWrapper) -> None:
        """Pass each call through `wrapper`. With `_options`, this is the interface for tracing."""
        self._executor_wrappers.append(wrapper)
        if self._router is not None:
            self._reader = _Reader(ReadExecutor(self._router, None), self._executor_wrappers)

    async def open(self) -> Self:
        """Start to monitor the hosts, and return this pool. A host that is down is no error.

        Raises:
            asyncpg.InterfaceError: This pool is open already, or `primary` is not open.
            Exception: `dsn` is invalid, or each host has an error that waiting cannot fix.
        """
        if (router := self._router) is not None:
            if not (router.is_closing or router.cluster.fallback.context.is_closing):
                raise asyncpg.InterfaceError("the replica pool is open already")
            await router.close(None)
        primary = self._primary._lifecycle
        primary.context.check_open()
        cluster = ReplicaCluster(
            primary,
            partial(self._build_options, is_for_primary=True),
            partial(self._build_options, is_for_primary=False),
            self._max_lag,
        )
        self._router = Router(cluster)
        self._reader = _Reader(ReadExecutor(self._router, None), self._executor_wrappers)
        try:
            await cluster.open()
        except BaseException:
            await cluster.close(0)
            raise
        return self

    async def close(self, timeout: float | None = 10) -> None:
        """Close the pool, but not `primary`. New calls raise `asyncpg.InterfaceError`.

        Args:
            timeout: The seconds for which running reads may continue. None waits without limit.
        """
        if self._router is not None:
            await self._router.close(timeout)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def stats(self) -> ReplicaStats:
        """Return the role, the lag and the load of each host. Any thread may call it."""
        if (router := self._router) is None:
            return ReplicaStats()
        hosts = tuple(host.get_stats() for host in router.cluster.hosts)
        return ReplicaStats(hosts, router.primary_call_count)

    async def get_consistency_token(self) -> str:
        """Return a token for `after`, which any process can use. It is safe in a cookie or a URL.

        Raises:
            DatabaseUnavailableError: The primary was not reached within `wait_timeout`.
            asyncpg.PostgresError: The server does not provide its WAL position.
        """
        cluster = self._get_router().cluster
        tracker, options = cluster.tracker, cluster.options
        timeout = options.wait_timeout
        if timeout is not None:
            timeout = max(timeout, options.health_check_timeout)
        if await tracker.sample_after(monotonic(), timeout, waits=options.wait_timeout != 0):
            assert tracker.latest_position is not None
            return tracker.latest_position.format_token()
        if tracker.monitor.error is not None:
            raise tracker.monitor.error.with_traceback(None)
        reason = f"the primary did not respond within wait_timeout={options.wait_timeout:g}"
        raise create_unavailable_error(reason, tracker.monitor.client.context.last_error)

    def _get_router(self) -> Router:
        if self._router is None:
            raise asyncpg.InterfaceError(
                "the replica pool is not open: use `async with`, or open()"
            )
        return self._router

    def _get_reader(self, after: str | None) -> _Reader:
        if after is None and self._reader is not None:
            return self._reader
        token = None if after is None else parse_token(after)
        return _Reader(ReadExecutor(self._get_router(), token), self._executor_wrappers)

    # Queries.

    async def fetch[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        *args: object,
        after: str | None = None,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> list[R]:
        """Run a query, and return all its rows."""
        return await self._get_reader(after).fetch(
            query, *args, timeout=timeout, record_class=record_class, idempotent=idempotent
        )

    async def fetchrow[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        *args: object,
        after: str | None = None,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> R | None:
        """Run a query, and return its first row, or None if it has none."""
        return await self._get_reader(after).fetchrow(
            query, *args, timeout=timeout, record_class=record_class, idempotent=idempotent
        )

    async def fetchval(
        self,
        query: str | Template,
        *args: object,
        after: str | None = None,
        column: int = 0,
        timeout: float | None = None,
        idempotent: bool | None = None,
    ) -> Any:
        """Run a query, and return the value at index `column` of its first row, or None."""
        return await self._get_reader(after).fetchval(
            query, *args, column=column, timeout=timeout, idempotent=idempotent
        )

    async def fetchmany[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        args: Iterable[Sequence[object]],
        *,
        after: str | None = None,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> list[R]:
        """Run a query for each row of `args`, and return the rows of all executions."""
        return await self._get_reader(after).fetchmany(
            query, args, timeout=timeout, record_class=record_class, idempotent=idempotent
        )

    async def copy_from_table(
        self,
        table_name: str,
        *,
        output: Any,
        after: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> str:
        """Copy a table to `output`, and return the command tag. `options` are asyncpg's."""
        return await self._get_reader(after).copy_from_table(
            table_name, output=output, timeout=timeout, **options
        )

    async def copy_from_query(
        self,
        query: str | Template,
        *args: object,
        output: Any,
        after: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> str:
        """Copy the rows of a query to `output`, like `copy_from_table`."""
        return await self._get_reader(after).copy_from_query(
            query, *args, output=output, timeout=timeout, **options
        )

    # Blocks. Each chooses its server when it begins, and sees the writes up to then.

    def transaction(
        self,
        *,
        isolation: Isolation | None = None,
        readonly: bool = True,
        after: str | None = None,
        timeout: float | None = None,
    ) -> AbstractAsyncContextManager[Connection]:
        """Return a read-only transaction for `async with`. Calls in its body join it.

        Args:
            isolation: The isolation level. A standby refuses "serializable".
            readonly: It must be True.
            after: A consistency token.
            timeout: The limit of the wait for a session, in seconds.

        Raises:
            DatabaseUnavailableError: No session was available in time.
            ConnectionLostError: The session was lost.
            asyncpg.SerializationError: WAL replay cancelled the transaction.
        """
        _require_read_only(readonly)
        reader = self._get_reader(after)
        return reader.transaction(isolation=isolation, readonly=True, timeout=timeout)

    async def run_transaction[T](
        self,
        fn: Callable[[Connection], Awaitable[T]],
        *,
        isolation: Isolation | None = None,
        readonly: bool = True,
        after: str | None = None,
        max_attempts: int = 10,
        timeout: float | None = None,
    ) -> T:
        """Run `fn(conn)` in a read-only transaction, and again after a loss or a replay conflict.

        Args:
            fn: An async function that takes an asyncpg connection.
            isolation: As for `transaction`.
            readonly: It must be True.
            after: A consistency token.
            max_attempts: The most calls of `fn`. The error of the last one is raised.
            timeout: The limit of the whole call, in seconds.

        Returns:
            The result of `fn`.

        Raises:
            DatabaseUnavailableError: No session was available in time.
            ConnectionLostError: The last attempt lost its session.
            TimeoutError: `timeout` expired.
        """
        _require_read_only(readonly)
        return await self._get_reader(after).run_transaction(
            fn, isolation=isolation, readonly=True, max_attempts=max_attempts, timeout=timeout
        )

    def acquire(
        self, timeout: float | None = None, *, after: str | None = None
    ) -> AbstractAsyncContextManager[Connection]:
        """Return a read-only asyncpg connection for `async with`. Nothing on it is retried.

        Args:
            timeout: The limit of the wait for a session, in seconds.
            after: A consistency token.

        Raises:
            DatabaseUnavailableError: No session was available in time.
        """
        return self._get_reader(after).acquire(timeout)

    @contextlib.contextmanager
    def suspend_transaction(self) -> Iterator[None]:
        """Return a context manager whose calls and tasks do not join the enclosing block."""
        with contextlib.ExitStack() as stack:
            for client in self._get_router().cluster.get_query_clients():
                stack.enter_context(suspend_scopes(client.context))
            yield


def _require_read_only(readonly: bool) -> None:
    if not readonly:
        raise ValueError("readonly must be True: run a transaction that writes on the primary")
