"""The four operations of a client, as reads that the router sends to a server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from .._client.auxiliary import AuxiliaryClient
from .._common.errors import (
    OutcomeUnknownError,
    PoolTimeoutError,
    create_connection_lost_error,
    create_unavailable_error,
)
from .._common.validation import validate_number
from .._config.options import Connection
from .._driver.adapter import get_transport
from .._execution.statement import Statement
from .._execution.transaction import TransactionOptions
from .._session.session import Session
from ._position import WalPosition
from ._router import Read, Router

type _BlockFactory = Callable[[AuxiliaryClient], AbstractAsyncContextManager[Connection]]


class ReadExecutor:
    """Runs each operation read-only, on a server that has `token` and the client's writes."""

    def __init__(self, router: Router, token: WalPosition | None) -> None:
        self._router = router
        self._token = token

    async def run_statement[T](self, statement: Statement[T]) -> T:
        read, call, timeout = Read(self._token), statement.call, statement.timeout

        def verify_and_call(conn: Connection) -> Awaitable[T]:
            read.verify_session(conn)
            if read.host is None and (session := self._find_writable_session(conn)):
                return _call_in_read_only_transaction(call, session, conn)
            return call(conn)

        statement.call = verify_and_call
        statement.timeout = None  # It limits the attempts on all hosts together.
        routing = self._router.route(
            read,
            lambda client: client.executor.run_statement(statement),
            lambda _: statement.idempotent is not False and statement.is_replayable(),
        )
        try:
            if timeout is None:
                return await routing
            return await _limit_duration(routing, read, timeout)
        except OutcomeUnknownError as error:  # a read-only session has committed nothing
            if isinstance(error, TimeoutError):
                raise TimeoutError("the statement did not finish within its timeout") from error
            raise create_connection_lost_error("during a read", error.__cause__) from error

    def transaction(
        self, options: TransactionOptions, timeout: float | None
    ) -> AbstractAsyncContextManager[Connection]:
        self._router.enable_transactions()
        return self._open_block(lambda client: client.executor.transaction(options, None), timeout)

    def acquire(self, timeout: float | None) -> AbstractAsyncContextManager[Connection]:
        return self._open_block(lambda client: client.executor.acquire(None), timeout)

    async def run_transaction[T](
        self,
        function: Callable[[Connection], Awaitable[T]],
        options: TransactionOptions,
        max_attempts: int,
        timeout: float | None,
    ) -> T:
        validate_number("max_attempts", max_attempts, 1)
        self._router.enable_transactions()
        read, attempts_left, function_error = Read(self._token), max_attempts, None

        async def call(conn: Connection) -> T:
            nonlocal attempts_left, function_error
            read.verify_session(conn)
            attempts_left -= 1
            try:
                return await function(conn)
            except Exception as error:  # it may come from another client that `function` uses
                function_error = error
                raise

        routing = self._router.route(
            read,
            lambda client: client.executor.run_transaction(call, options, attempts_left, None),
            lambda error: attempts_left >= 1 and error is not function_error,
        )
        return await _limit_duration(routing, read, timeout)

    @contextlib.asynccontextmanager
    async def _open_block(
        self, create_block: _BlockFactory, timeout: float | None
    ) -> AsyncIterator[Connection]:
        read = Read(self._token)
        async with contextlib.AsyncExitStack() as stack:

            async def enter_block(client: AuxiliaryClient) -> Connection:
                async with contextlib.AsyncExitStack() as attempt_stack:
                    conn = await attempt_stack.enter_async_context(create_block(client))
                    if read.host is None and self._find_writable_session(conn):
                        await attempt_stack.enter_async_context(conn.transaction(readonly=True))
                    read.verify_session(conn)
                    if read.host is not None:
                        attempt_stack.enter_context(read.host.count_open_block())
                    stack.push_async_exit(attempt_stack.pop_all())
                return conn

            routing = self._router.route(read, enter_block, lambda _: False)
            yield await _limit_duration(routing, read, timeout)

    def _find_writable_session(self, conn: Connection) -> Session | None:
        """Return the session of `conn` if it needs a READ ONLY transaction to refuse writes.

        Behind a pooler in transaction mode, a session on the primary cannot be made read-only.
        """
        transport = get_transport(conn)
        for entry in self._router.cluster.fallback.pool.entries:
            if entry.transport is transport and entry.session.has_shared_backend:
                return None if conn.is_in_transaction() else entry.session
        return None


async def _call_in_read_only_transaction[T](
    call: Callable[[Connection], Awaitable[T]], session: Session, conn: Connection
) -> T:
    await session.driver.execute("BEGIN READ ONLY")
    result = await call(conn)  # after an error, the pool rolls back
    await session.driver.execute("COMMIT")
    return result


async def _limit_duration[T](routing: Awaitable[T], read: Read, timeout: float | None) -> T:
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await routing
    except TimeoutError:
        if not deadline.expired():
            raise
    if read.was_sent:
        raise TimeoutError(f"the read did not finish within timeout={timeout:g}")
    reason = f"no session was free within timeout={timeout:g}"
    raise create_unavailable_error(reason, None, PoolTimeoutError)
