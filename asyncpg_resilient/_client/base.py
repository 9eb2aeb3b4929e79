"""The public methods that the connection and the pool share. They delegate."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from string.templatelib import Template
from typing import Any, Self

import asyncpg

from .._common.values import ConnectionState, Gap, Notification, Stats
from .._config.options import Connection, Options
from .._driver.adapter import fetch_internal
from .._execution.acquire import AcquireContext
from .._execution.commit_resolver import CommitResolver
from .._execution.executor import Executor, ExecutorWrapper
from .._execution.statement import BulkStatement, Statement, StatementForm
from .._execution.transaction import Isolation, TransactionOptions
from .._notifications.buffer import DEFAULT_BUFFER_BYTES
from .._notifications.hub import ListenerCallback
from .._notifications.stream import Stream
from .._notifications.subscription import Subscription
from .._pool.pool import SessionPool
from .._runtime.context import ClientContext
from .._session.scope import suspend_scopes
from .._sql.quoting import MAX_PAYLOAD_BYTES, quote_identifier, validate_channel, validate_text
from .._sql.templates import render_template, render_template_without_parameters
from .copy_streams import CopyOutputTracker, is_regular_file_path
from .lifecycle import ClientLifecycle
from .lock import HeldLock, LockHolder

_PREPARED, _SIMPLE = StatementForm.PREPARED, StatementForm.SIMPLE


class ResilientClient:
    """The base class of `ResilientConnection` and `ResilientPool`. Use it in annotations.

    The query methods are asyncpg's, and wait while the server is down. `execute` documents the
    arguments and exceptions that they share.
    """

    def __init__(self, options: Options) -> None:
        options.validate()
        self._options = options
        self._current_lifecycle: ClientLifecycle | None = None
        self._executor_wrappers: list[ExecutorWrapper] = []
        self._executor: Executor = _UnopenedExecutor()

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<{type(self).__name__}{name} {self.state}>"

    # The interface for the add-ons of this package. It also includes `_options`.

    @property
    def _lifecycle(self) -> ClientLifecycle:
        if self._current_lifecycle is None:
            raise _create_not_open_error()
        return self._current_lifecycle

    @property
    def _context(self) -> ClientContext:
        return self._lifecycle.context

    @property
    def _pool(self) -> SessionPool:
        return self._lifecycle.pool

    @property
    def _commit_resolver(self) -> CommitResolver:
        return self._lifecycle.commit_resolver

    def _start(self) -> ClientLifecycle:
        """Begin to open, without waiting. The client must be closed."""
        lifecycle = self._current_lifecycle = ClientLifecycle(self._options)
        self._build_executor()
        lifecycle.start()
        return lifecycle

    def _wrap_executor(self, wrapper: ExecutorWrapper) -> Callable[[], None]:
        """Pass each call through `wrapper`, also after reopening. Return its removal function."""

        def remove_wrapper() -> None:
            self._executor_wrappers.remove(wrapper)
            self._build_executor()

        self._executor_wrappers.append(wrapper)
        self._build_executor()
        return remove_wrapper

    def _build_executor(self) -> None:
        if self._current_lifecycle is not None:
            self._executor = self._current_lifecycle.executor
            for wrapper in self._executor_wrappers:
                self._executor = wrapper(self._executor)

    async def _fetch_internal(
        self, sql: str, *args: object, idempotent: bool | None = True
    ) -> list[asyncpg.Record]:
        """Like `fetch`, but invisible to tracing, and without the user's codecs."""
        call = partial(fetch_internal, sql=sql, args=args)
        statement = Statement(sql, call, StatementForm.INTERNAL, None, idempotent)
        return await self._executor.run_statement(statement)

    # Opening and closing.

    async def open(self) -> Self:
        """Connect, and return this client. With `background=True` it returns at once.

        Raises:
            DatabaseUnavailableError: No server was reached within `wait_timeout`. An error that
                waiting cannot fix, such as a wrong password, is raised at once, as it is.
            asyncpg.InterfaceError: The client is open already.
        """
        while (previous := self._current_lifecycle) and not previous.shutdown.is_complete:
            if not previous.context.is_closing:
                raise asyncpg.InterfaceError("the client is open already")
            await previous.shutdown.close(None)
        lifecycle = self._start()
        if not self._options.background:
            try:
                await lifecycle.wait_until_opened()
            except BaseException:
                await lifecycle.shutdown.close(0)
                raise
        return self

    async def close(self, timeout: float | None = 10) -> None:
        """Close the client. New calls raise `asyncpg.InterfaceError`.

        Args:
            timeout: The seconds for which running statements, transactions and handlers may
                continue before they are aborted. None waits without limit.
        """
        if self._current_lifecycle is not None:
            await self._current_lifecycle.shutdown.close(timeout)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @property
    def name(self) -> str | None:
        """The name for logs and metrics."""
        return self._options.name

    @property
    def state(self) -> ConnectionState:
        """The current state."""
        lifecycle = self._current_lifecycle
        return ConnectionState.closed if lifecycle is None else lifecycle.state

    @property
    def is_connected(self) -> bool:
        """True if queries can run and every LISTEN is active."""
        return self.state is ConnectionState.connected

    async def wait_connected(self) -> None:
        """Wait, without limit, until `is_connected` is true.

        Raises:
            asyncpg.InterfaceError: The client is not open, or was closed meanwhile.
            DatabaseUnavailableError: The client gave up, after `Backoff.max_attempts`.
        """
        lifecycle = self._lifecycle
        await lifecycle.wait_until(lambda: lifecycle.state is ConnectionState.connected)

    async def wait_closed(self) -> None:
        """Wait until the client has closed.

        Raises:
            DatabaseUnavailableError: The client gave up, after `Backoff.max_attempts`.
        """
        if (lifecycle := self._current_lifecycle) is not None:
            await lifecycle.shutdown.wait_until_complete()
            if lifecycle.context.failure is not None:
                raise lifecycle.context.create_closed_error()

    def stats(self) -> Stats:
        """Return a snapshot of the client's state and counters. Any thread may call it."""
        lifecycle = self._current_lifecycle
        return Stats(ConnectionState.closed) if lifecycle is None else lifecycle.get_stats()

    # Queries.

    async def execute(
        self,
        query: str | Template,
        *args: object,
        timeout: float | None = None,
        idempotent: bool | None = None,
    ) -> str:
        """Run a statement, or without arguments a script, and return its command tag.

        Args:
            query: SQL text, or a template string.
            *args: The values of `$1`, `$2` and so on. A template string takes none.
            timeout: The limit of the whole call, in seconds: the wait, the statement and any retry.
            idempotent: Whether the statement is retried if its response is lost: with None only a
                read is, with True a write too, and with False nothing.

        Raises:
            DatabaseUnavailableError: No session was available in time. Nothing was applied.
            ConnectionLostError: The session was lost, and nothing was applied.
            OutcomeUnknownError: A write may have been committed.
            TimeoutError: `timeout` expired. `PoolTimeoutError` and `WriteTimeoutError` also
                belong to the classes above.
            asyncpg.PostgresError: The server reported an error.
            asyncpg.InterfaceError: The client is not open, or the statement needs a block.
        """
        sql, values = render_template(query, args) if isinstance(query, Template) else (query, args)
        return await self._executor.run_statement(
            Statement(
                sql,
                lambda conn: conn.execute(sql, *values, timeout=timeout),
                _PREPARED if values else _SIMPLE,
                timeout,
                idempotent,
            )
        )

    async def executemany(
        self,
        command: str | Template,
        args: Iterable[Sequence[object]],
        *,
        timeout: float | None = None,
        idempotent: bool | None = None,
    ) -> None:
        """Run `command` for each row of `args`, in one transaction.

        It can be retried only if `args` is a collection, and not an iterator. `timeout`,
        `idempotent` and the exceptions are those of `execute`.
        """
        sql = _render_batch_query(command)
        await self._executor.run_statement(
            BulkStatement(
                sql,
                lambda conn: conn.executemany(sql, args, timeout=timeout),
                timeout,
                idempotent,
                is_replayable=lambda: isinstance(args, Collection),
                batch_size=len(args) if isinstance(args, Collection) else None,
            )
        )

    async def fetch[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        *args: object,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> list[R]:
        """Run a statement, and return all its rows, as instances of `record_class` if it is given.

        `query`, `args`, `timeout`, `idempotent` and the exceptions are those of `execute`.
        """
        sql, values = render_template(query, args) if isinstance(query, Template) else (query, args)
        return await self._executor.run_statement(
            Statement(
                sql,
                lambda conn: conn.fetch(sql, *values, timeout=timeout, record_class=record_class),
                _PREPARED,
                timeout,
                idempotent,
                record_class,
            )
        )

    async def fetchrow[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        *args: object,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> R | None:
        """Run a statement, and return its first row, or None if it has none.

        `query`, `args`, `timeout`, `record_class`, `idempotent` and the exceptions are those of
        `fetch`.
        """
        sql, values = render_template(query, args) if isinstance(query, Template) else (query, args)
        return await self._executor.run_statement(
            Statement(
                sql,
                lambda conn: conn.fetchrow(
                    sql, *values, timeout=timeout, record_class=record_class
                ),
                _PREPARED,
                timeout,
                idempotent,
                record_class,
            )
        )

    async def fetchval(
        self,
        query: str | Template,
        *args: object,
        column: int = 0,
        timeout: float | None = None,
        idempotent: bool | None = None,
    ) -> Any:
        """Run a statement, and return the value at index `column` of its first row, or None.

        `query`, `args`, `timeout`, `idempotent` and the exceptions are those of `execute`.
        """
        sql, values = render_template(query, args) if isinstance(query, Template) else (query, args)
        return await self._executor.run_statement(
            Statement(
                sql,
                lambda conn: conn.fetchval(sql, *values, column=column, timeout=timeout),
                _PREPARED,
                timeout,
                idempotent,
            )
        )

    async def fetchmany[R: asyncpg.Record = asyncpg.Record](
        self,
        query: str | Template,
        args: Iterable[Sequence[object]],
        *,
        timeout: float | None = None,
        record_class: type[R] | None = None,
        idempotent: bool | None = None,
    ) -> list[R]:
        """Run `query` for each row of `args`, like `executemany`, and return all result rows.

        `timeout`, `record_class`, `idempotent` and the exceptions are those of `fetch`.
        """
        sql = _render_batch_query(query)
        return await self._executor.run_statement(
            BulkStatement(
                sql,
                lambda conn: conn.fetchmany(sql, args, timeout=timeout, record_class=record_class),
                timeout,
                idempotent,
                is_replayable=lambda: isinstance(args, Collection),
                batch_size=len(args) if isinstance(args, Collection) else None,
            )
        )

    async def copy_from_table(
        self, table_name: str, *, output: Any, timeout: float | None = None, **options: Any
    ) -> str:
        """Copy the table `table_name` to `output`, and return the command tag.

        It is retried only if `output` is the path of a regular file, or has received nothing.
        `output` and `options` are asyncpg's. `timeout` and the exceptions are those of `execute`.
        """
        tracker = CopyOutputTracker(output)
        return await self._executor.run_statement(
            BulkStatement(
                f"TABLE {quote_identifier(table_name)}",
                lambda conn: conn.copy_from_table(
                    table_name, output=tracker.output, timeout=timeout, **options
                ),
                timeout,
                is_replayable=tracker.is_replayable,
                display_query=f"COPY {quote_identifier(table_name)} TO STDOUT",
            )
        )

    async def copy_from_query(
        self,
        query: str | Template,
        *args: object,
        output: Any,
        timeout: float | None = None,
        **options: Any,
    ) -> str:
        """Copy the rows of `query`, with the values `args`, to `output`. Return the command tag.

        `timeout`, `options`, the retry and the exceptions are those of `copy_from_table`.
        """
        sql, values = render_template(query, args) if isinstance(query, Template) else (query, args)
        tracker = CopyOutputTracker(output)
        return await self._executor.run_statement(
            BulkStatement(
                sql,
                lambda conn: conn.copy_from_query(
                    sql, *values, output=tracker.output, timeout=timeout, **options
                ),
                timeout,
                is_replayable=tracker.is_replayable,
            )
        )

    async def copy_to_table(
        self, table_name: str, *, source: Any, timeout: float | None = None, **options: Any
    ) -> str:
        """Copy `source` into the table `table_name`, and return the command tag.

        `source` and `options` are asyncpg's. `timeout` and the exceptions are those of `execute`.
        """
        is_buffer = isinstance(source, memoryview | bytearray)
        return await self._executor.run_statement(
            BulkStatement(
                "COPY",
                lambda conn: conn.copy_to_table(
                    table_name, source=source, timeout=timeout, **options
                ),
                timeout,
                is_replayable=lambda: is_buffer or is_regular_file_path(source),
                display_query=f"COPY {quote_identifier(table_name)} FROM STDIN",
            )
        )

    async def copy_records_to_table(
        self,
        table_name: str,
        *,
        records: Iterable[Sequence[object]] | AsyncIterable[Sequence[object]],
        timeout: float | None = None,
        **options: Any,
    ) -> str:
        """Copy `records` into the table `table_name`, and return the command tag.

        `options` are asyncpg's. `timeout` and the exceptions are those of `execute`.
        """
        return await self._executor.run_statement(
            BulkStatement(
                "COPY",
                lambda conn: conn.copy_records_to_table(
                    table_name, records=records, timeout=timeout, **options
                ),
                timeout,
                is_replayable=lambda: isinstance(records, Collection),
                display_query=f"COPY {quote_identifier(table_name)} FROM STDIN",
            )
        )

    # Blocks.

    def transaction(
        self,
        *,
        isolation: Isolation | None = None,
        readonly: bool = False,
        deferrable: bool = False,
        timeout: float | None = None,
    ) -> AbstractAsyncContextManager[Connection]:
        """Return a transaction for `async with`, or inside one a savepoint.

        The block gets an asyncpg connection. Calls on the client from the block's body join the
        transaction too.

        Args:
            isolation: The isolation level. None is the session's default.
            readonly: Begin a READ ONLY transaction.
            deferrable: Begin a DEFERRABLE transaction.
            timeout: The limit of the wait for a session, in seconds.

        Raises:
            DatabaseUnavailableError: No session was available in time.
            ConnectionLostError: The session was lost, and the transaction was rolled back.
            OutcomeUnknownError: The response to COMMIT was lost. See `commit_log`.
            asyncpg.InterfaceError: A statement in the block ended the transaction.
        """
        options = TransactionOptions(isolation, readonly, deferrable)
        return self._executor.transaction(options, timeout)

    async def run_transaction[T](
        self,
        fn: Callable[[Connection], Awaitable[T]],
        *,
        isolation: Isolation | None = None,
        readonly: bool = False,
        deferrable: bool = False,
        max_attempts: int = 10,
        timeout: float | None = None,
    ) -> T:
        """Run `fn(conn)` in a transaction that commits exactly once, and return its result.

        After a loss, a failover, a serialization failure or a deadlock, `fn` is called again if the
        attempt is proven not to have committed. So it should have no effect outside the database.

        Args:
            fn: An async function that takes an asyncpg connection.
            isolation: As for `transaction`.
            readonly: As for `transaction`.
            deferrable: As for `transaction`.
            max_attempts: The most calls of `fn`. The error of the last one is raised.
            timeout: The limit of the whole call, in seconds.

        Raises:
            DatabaseUnavailableError: No session was available in time.
            ConnectionLostError: The last attempt lost its session, and did not commit.
            TimeoutError: `timeout` expired. During COMMIT it is a `WriteTimeoutError`.
            OutcomeUnknownError: The response to COMMIT was lost, and no proof exists.
            asyncpg.InterfaceError: It was called inside a transaction, or `fn` ended its own.
        """
        options = TransactionOptions(isolation, readonly, deferrable)
        return await self._executor.run_transaction(fn, options, max_attempts, timeout)

    def acquire(self, timeout: float | None = None) -> AcquireContext:
        """Return a working asyncpg connection for `async with`. Nothing on it is retried.

        Args:
            timeout: The limit of the wait for a session, in seconds.

        Raises:
            DatabaseUnavailableError: No session was available in time.
        """
        return self._executor.acquire(timeout)

    def suspend_transaction(self) -> AbstractContextManager[None]:
        """Return a context manager whose calls and tasks do not join the enclosing block.

        It keeps all other context variables.
        """
        return suspend_scopes(self._context)

    def hold_lock(
        self, key: str | int, timeout: float | None = None
    ) -> AbstractAsyncContextManager[HeldLock]:
        """Return an advisory lock for `async with`. If it is lost, the body is cancelled.

        The lock is held on the primary, by a session outside the pool's limit. Two bodies can
        overlap until a loss is detected, so only writes on `lock.connection` are exclusive.

        Args:
            key: A name, or the int64 key of `pg_advisory_lock`.
            timeout: The limit of the wait, in seconds. None also waits through any outage, and
                0 makes one attempt.

        Raises:
            TimeoutError: The lock was not acquired within `timeout`.
            LockLostError: The lock's session was lost, or the client was closed, during the block.
            asyncpg.InterfaceError: The server is a pooler in transaction mode, or the task
                already holds this lock.
        """
        return LockHolder(self._lifecycle, key, timeout).hold()

    # Notifications.

    async def listen(
        self,
        channel: str,
        handler: Callable[[Notification], object],
        *,
        on_gap: Callable[[Gap], object] | None = None,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Subscription:
        """Call `handler` for each notification on `channel`, in order, across reconnects.

        It returns once LISTEN is active. During an outage it returns at once, and a `Gap` follows.

        Args:
            channel: The exact name of the channel.
            handler: A sync or async function. An exception from it is logged.
            on_gap: A sync or async function that is called where notifications may be missing,
                and is retried until it returns. With None, a gap is logged as a warning.
            max_buffer_bytes: The limit of the backlog, 64 MiB by default. A `Gap` replaces a
                larger one.

        Returns:
            The subscription, which lasts until it or the client is closed.

        Raises:
            ValueError: `channel` is empty, longer than 63 bytes, or contains NUL.
            asyncpg.InterfaceError: The server is a standby or a pooler in transaction mode, or
                the client is closed.
        """
        return await self._lifecycle.notifications.listen(
            channel, handler, on_gap, max_buffer_bytes
        )

    def subscribe(self, *channels: str, max_buffer_bytes: int = DEFAULT_BUFFER_BYTES) -> Stream:
        """Return a stream of the notifications and gaps of `channels`, for `async with`.

        Entering the stream subscribes. `max_buffer_bytes` and the exceptions are those of `listen`.
        """
        return self._lifecycle.notifications.subscribe(channels, max_buffer_bytes)

    async def notify(
        self, channel: str, payload: str = "", *, timeout: float | None = None
    ) -> None:
        """Send a notification. It is a write, and inside a transaction it is sent at COMMIT.

        Args:
            channel: The exact name of the channel.
            payload: The text that listeners receive.
            timeout: As for `execute`, whose exceptions it also raises.

        Raises:
            ValueError: `channel` is invalid, or `payload` is longer than 7,999 bytes.
        """
        validate_channel(channel)
        validate_text("payload", payload, MAX_PAYLOAD_BYTES)
        await self.execute(
            "SELECT pg_notify($1, $2)", channel, payload, timeout=timeout, idempotent=False
        )

    async def add_listener(self, channel: str, callback: ListenerCallback) -> None:
        """Call `callback(client, pid, channel, payload)` for each notification, as asyncpg does.

        The listener survives reconnects, and a gap is logged as a warning. Adding the same
        `callback` again has no effect. The exceptions are those of `listen`.
        """
        await self._lifecycle.notifications.add_listener(self, channel, callback)

    async def remove_listener(self, channel: str, callback: ListenerCallback) -> None:
        """Remove a `callback` of `add_listener` from `channel`. An unknown one is ignored."""
        self._lifecycle.notifications.remove_listener(channel, callback)


def _render_batch_query(query: str | Template) -> str:
    return render_template_without_parameters(query) if isinstance(query, Template) else query


def _create_not_open_error() -> asyncpg.InterfaceError:
    return asyncpg.InterfaceError("the client is not open: use `async with`, or open()")


class _UnopenedExecutor:
    """The `Executor` of a client that has never been opened."""

    def _raise_error(self, *args: object) -> Any:
        raise _create_not_open_error()

    run_statement = transaction = run_transaction = acquire = release = _raise_error
