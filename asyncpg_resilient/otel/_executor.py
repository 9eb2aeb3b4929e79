"""An `Executor` that traces each call."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from contextvars import Token
from functools import partial
from types import TracebackType
from typing import Any, cast

from opentelemetry import context
from opentelemetry.metrics import Histogram
from opentelemetry.trace import Tracer

from .._config.options import Connection
from .._execution.acquire import AcquireContext, PoolAcquireContext
from .._execution.executor import Executor
from .._execution.statement import BulkStatement, Statement, StatementForm
from .._execution.transaction import TransactionOptions
from .._session.scope import is_in_async_generator
from .._sql.summary import describe_query
from ._calls import Attributes, TracedCall

SYSTEM_NAME = "postgresql"


class CallFactory:
    """Starts the traced calls of one client. It holds no reference to the client.

    Args:
        tracer: Starts the spans.
        histogram: Receives the durations.
        attributes: The attributes that identify the client.
    """

    def __init__(self, tracer: Tracer, histogram: Histogram, attributes: dict[str, str]) -> None:
        self._attributes: Attributes = {"db.system.name": SYSTEM_NAME, **attributes}
        self.set_destination(tracer, histogram)

    def set_destination(self, tracer: Tracer, histogram: Histogram) -> None:
        """Report later calls to `tracer` and `histogram`."""
        self._tracer, self._histogram = tracer, histogram

    def start_statement(self, statement: Statement[Any]) -> TracedCall:
        """Start the call of a query method."""
        sql = statement.query
        span_attributes: Attributes = {}
        if isinstance(statement, BulkStatement):
            sql = statement.display_query
            if statement.batch_size is not None and statement.batch_size != 1:
                span_attributes["db.operation.batch.size"] = statement.batch_size
        span_attributes["db.query.text"], summary = describe_query(sql)
        attributes = self._attributes | ({"db.query.summary": summary} if summary else {})
        name = summary or SYSTEM_NAME
        return TracedCall(self._tracer, self._histogram, name, attributes, span_attributes)

    def start_operation(self, name: str, *, records_duration: bool = True) -> TracedCall:
        """Start the call of the method `name`, which has no SQL text."""
        histogram = self._histogram if records_duration else None
        attributes = self._attributes | {"db.operation.name": name}
        return TracedCall(self._tracer, histogram, name, attributes, {})


class TracingExecutor:
    """Passes each call to `executor`, inside a span from `calls`."""

    def __init__(self, calls: CallFactory, executor: Executor) -> None:
        self._calls = calls
        self._executor = executor

    def run_statement[T](self, statement: Statement[T], /) -> Awaitable[T]:
        # The executor reports a query of another type, as it does without tracing.
        if statement.form is StatementForm.INTERNAL or not isinstance(statement.query, str):
            return self._executor.run_statement(statement)
        call = self._calls.start_statement(statement)
        statement.observe_attempts(call.record_attempt)
        return call.run(partial(self._executor.run_statement, statement))

    def transaction(
        self, options: TransactionOptions, timeout: float | None
    ) -> AbstractAsyncContextManager[Connection]:
        return _TracedTransaction(self._calls, self._executor.transaction(options, timeout))

    def run_transaction[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
        timeout: float | None,
    ) -> Awaitable[T]:
        call = self._calls.start_operation("run_transaction")

        def run_attempt(conn: Connection) -> Awaitable[T]:
            call.record_attempt(conn)
            return function(conn)

        run = self._executor.run_transaction
        return call.run(lambda: run(run_attempt, options, max_attempts, timeout))

    def acquire(self, timeout: float | None) -> AcquireContext:
        return cast(AcquireContext, _TracedAcquire(self._calls, self._executor.acquire(timeout)))

    def release(self, connection: Connection) -> Awaitable[None]:
        return self._executor.release(connection)


class _TracedTransaction:
    """The result of `transaction()`. Its span lasts from the wait to the end of COMMIT."""

    def __init__(self, calls: CallFactory, block: AbstractAsyncContextManager[Connection]) -> None:
        self._calls = calls
        self._block = block
        self._task: asyncio.Task[Any] | None = None
        self._context_token: Token[context.Context] | None = None

    async def __aenter__(self) -> Connection:
        call = self._calls.start_operation("transaction")
        conn = await call.run(self._block.__aenter__, is_last=False)
        call.record_attempt(conn)
        self._call, self._task = call, asyncio.current_task()
        # An async generator would leave the span current in its consumer, at each `yield`.
        if not is_in_async_generator():
            self._context_token = context.attach(call.span_context)
        return conn

    async def __aexit__(
        self,
        error_class: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A token is valid only in the task that created it.
        if self._context_token is not None and asyncio.current_task() is self._task:
            context.detach(self._context_token)
        try:
            await self._block.__aexit__(error_class, error, traceback)
        except BaseException as exit_error:
            self._call.finish(exit_error)
            raise
        self._call.finish(error)


class _TracedAcquire:
    """The result of `acquire()`. Its span ends when the caller has the connection."""

    def __init__(self, calls: CallFactory, block: AcquireContext) -> None:
        self._calls = calls
        self._block = block

    async def _acquire_connection(self, acquire: Callable[[], Awaitable[Connection]]) -> Connection:
        call = self._calls.start_operation("acquire", records_duration=False)

        async def acquire_and_record() -> Connection:
            conn = await acquire()
            call.record_attempt(conn)
            return conn

        return await call.run(acquire_and_record)

    async def __aenter__(self) -> Connection:
        return await self._acquire_connection(self._block.__aenter__)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._block.__aexit__(_, error, __)

    def __await__(self) -> Generator[Any, None, Connection]:
        return self._acquire_connection(lambda: cast(PoolAcquireContext, self._block)).__await__()
