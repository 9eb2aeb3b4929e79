"""One transaction that cannot commit, shared by concurrent tasks through nested savepoints."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar

import anyio
import asyncpg

from .._config.options import Connection
from .._execution.transaction import create_transaction_loss_error
from .._pool.entry import PoolEntry
from .._pool.pool import SessionPool

# COMMIT has to materialize this cursor, which raises an error. So no script can commit.
_BEGIN_SQL = """BEGIN; DECLARE asyncpg_resilient_force_rollback CURSOR WITH HOLD FOR
    SELECT ('force_rollback does not allow COMMIT' || left(random()::text, 0))::int"""


class _Scope:
    """The transaction or a savepoint. Its lock serializes the calls that are directly inside it."""

    def __init__(self, parent: _Scope | None) -> None:
        self.parent = parent
        self.lock = asyncio.Lock()
        self.is_open = True

    def close(self) -> None:
        self.is_open = False


class SharedTransaction:
    """A transaction on `entry`, which the caller holds and rolls back.

    A task that is started inside a savepoint nests its calls there, so the savepoint's owner can
    wait for that task. Each other task waits until the savepoint has ended.
    """

    def __init__(self, pool: SessionPool, entry: PoolEntry) -> None:
        self.session = entry.session
        self._pool = pool
        self._conn = pool.get_proxy(entry)
        self._root_scope = _Scope(None)
        self._current_scope = ContextVar("force_rollback scope", default=self._root_scope)
        self._savepoint_names = (f"force_rollback_{number}" for number in itertools.count(1))
        self._entered_savepoints: list[AbstractAsyncContextManager[Connection]] = []

    @property
    def is_in_savepoint(self) -> bool:
        """True if the running code is inside the block of `open_savepoint`."""
        scope = self._current_scope.get()
        while scope.parent is not None and not scope.is_open:
            scope = scope.parent
        return scope.parent is not None

    async def begin(self) -> None:
        await self.session.driver.execute(_BEGIN_SQL)
        self.session.driver.set_top_transaction(self._conn.transaction())

    async def close(self) -> None:
        """Wait for the calls that have started, and refuse later ones."""
        try:
            async with self._lock_scope(self._root_scope, None):
                pass
        finally:
            self._root_scope.close()

    @asynccontextmanager
    async def discard_changes(self) -> AsyncIterator[None]:
        """At exit, roll back what any task has done since entry."""
        name = next(self._savepoint_names)
        async with self._lock_scope(self._current_scope.get(), None):
            await self._execute_control(f"SAVEPOINT {name}")
        try:
            yield
        finally:
            async with self._lock_scope(self._current_scope.get(), None):
                await self._roll_back_to(name)

    @asynccontextmanager
    async def open_savepoint(
        self, timeout: float | None, *, readonly: bool = False, is_atomic: bool = True
    ) -> AsyncIterator[Connection]:
        """Reserve the session for the block, inside a savepoint.

        Args:
            timeout: The limit of the wait for the session. None means the client's `wait_timeout`.
            readonly: Refuse writes in the block.
            is_atomic: Roll back after any exception. Otherwise only an SQL error rolls back.
        """
        name = next(self._savepoint_names)
        async with self._lock_scope(self._current_scope.get(), timeout) as parent:
            await self._execute_control(
                f"SAVEPOINT {name}" + "; SET TRANSACTION READ ONLY" * readonly
            )
            self._current_scope.set(scope := _Scope(parent))
            try:
                yield self._conn
            except BaseException as error:
                await self._end_savepoint(name, scope, should_release=not is_atomic)
                if self.session.is_disconnect_error(error):
                    raise create_transaction_loss_error(self.session, error) from error
                raise
            if not await self._end_savepoint(name, scope, should_release=True) and is_atomic:
                if (cause := self.session.transport.error) is not None:
                    raise create_transaction_loss_error(self.session, cause)
                raise asyncpg.InFailedSQLTransactionError(
                    "the block was rolled back, because an error inside it was caught and ignored"
                )

    async def enter_savepoint(
        self, savepoint: AbstractAsyncContextManager[Connection]
    ) -> Connection:
        """Enter the result of `open_savepoint`, until `exit_latest_savepoint`."""
        conn = await savepoint.__aenter__()
        self._entered_savepoints.append(savepoint)
        return conn

    async def exit_latest_savepoint(self, conn: Connection) -> None:
        if conn is self._conn and self._entered_savepoints:
            await self._entered_savepoints.pop().__aexit__(None, None, None)

    async def _end_savepoint(self, name: str, scope: _Scope, should_release: bool) -> bool:
        """Return False if it was rolled back. A call of a child task may have to finish first."""
        try:
            with anyio.CancelScope(shield=True):
                await scope.lock.acquire()
        except BaseException as error:
            self.session.abort(error)  # The savepoints are no longer nested.
            raise
        finally:
            scope.close()
        try:
            if should_release and not self.session.is_lost:
                try:
                    await self._execute_control(f"RELEASE {name}")
                    return True
                except asyncpg.InFailedSQLTransactionError:
                    pass
            await self._roll_back_to(name)
            return False
        finally:
            scope.lock.release()

    async def _roll_back_to(self, name: str) -> None:
        if not self.session.is_lost and self.session.driver.is_in_transaction():
            await self._execute_control(f"ROLLBACK TO {name}; RELEASE {name}")

    @asynccontextmanager
    async def _lock_scope(
        self, scope: _Scope | None, timeout: float | None
    ) -> AsyncIterator[_Scope]:
        """Lock the innermost scope, from `scope` outward, that is still open."""
        option = "wait_timeout" if timeout is None else "timeout"
        limit = self._pool.options.wait_timeout if timeout is None else timeout
        while scope is not None:
            try:
                async with asyncio.timeout(limit):
                    await scope.lock.acquire()
            except TimeoutError:
                raise self._pool.admission.create_timeout_error(f"{option}={limit:g}") from None
            try:
                if scope.is_open:
                    yield scope
                    return
            finally:
                scope.lock.release()
            scope = scope.parent
        raise asyncpg.InterfaceError("the force_rollback block ended before the call could run")

    async def _execute_control(self, sql: str) -> None:
        """Run `sql` to its end despite a cancellation, which could abort the whole transaction."""
        task = asyncio.create_task(self.session.driver.execute(sql))
        cancellation = None
        with anyio.CancelScope(shield=True):
            while not task.done():
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError as error:
                    cancellation = error
        failure = task.exception()
        if cancellation is not None:
            raise cancellation
        if isinstance(failure, asyncpg.NoActiveSQLTransactionError):
            raise asyncpg.InterfaceError(
                "a statement such as COMMIT or ROLLBACK has ended force_rollback's transaction"
            )
        if failure is not None and self.session.is_disconnect_error(failure):
            raise create_transaction_loss_error(self.session, failure) from failure
        task.result()
