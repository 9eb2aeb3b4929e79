"""The stock cursors, with each request routed through the connection's retry rules."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, Protocol

from sqlalchemy.dialects.postgresql.asyncpg import (
    AsyncAdapt_asyncpg_cursor,
    AsyncAdapt_asyncpg_ss_cursor,
)


class StatementRunner(Protocol):
    """The part of `DBAPIConnection` that the cursors need."""

    async def run_statement(self, sql: str, send: Callable[[], Awaitable[object]]) -> None: ...
    async def raise_fetch_error(self, error: Exception) -> NoReturn: ...


class Cursor(AsyncAdapt_asyncpg_cursor):
    """A cursor that fetches all rows when it executes."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._runner: StatementRunner = connection

    async def _prepare_and_execute(self, operation: str, parameters: Any) -> None:
        send = partial(super()._prepare_and_execute, operation, parameters)
        await self._runner.run_statement(operation, send)

    async def _executemany(self, operation: str, seq_of_parameters: Any) -> None:
        rows, execute_rows = list(seq_of_parameters), super()._executemany

        def send() -> Any:
            self._connection = self._adapt_connection._connection  # A retry changes it.
            return execute_rows(operation, rows)

        await self._runner.run_statement(operation, send)

    def _handle_exception(self, error: Exception) -> NoReturn:
        """Leave the translation to `run_statement`, which needs asyncpg's error."""
        raise error


class ServerSideCursor(Cursor, AsyncAdapt_asyncpg_ss_cursor):
    """A cursor that fetches rows on demand, for `stream()`."""

    async def _prepare_and_execute(self, operation: str, parameters: Any) -> None:
        await super()._prepare_and_execute(operation, parameters)
        self._cursor = _Portal(self._cursor, self._runner)


class _Portal:
    """An asyncpg cursor whose errors are translated. The stock cursor raises them as they are."""

    def __init__(self, cursor: Any, runner: StatementRunner) -> None:
        self._cursor = cursor
        self._runner = runner

    async def fetch(self, size: int) -> Any:
        try:
            return await self._cursor.fetch(size)
        except Exception as error:
            await self._runner.raise_fetch_error(error)
