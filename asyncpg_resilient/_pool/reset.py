"""Return a pooled session to the state in which `init` left it."""

from collections.abc import Callable, Sequence

import asyncpg

from .._config.options import Hook, Options
from .._driver.responses import BatchResponse, InternalBatch
from .._session.session import Session
from .._sql.quoting import quote_identifier
from .reset_commands import END_TRANSACTION, START_TRANSACTION, build_reset_commands
from .reset_trailer import ResetTrailerSource, can_use_plpgsql


class SessionReset:
    """The reset of one session, in each form in which it is sent.

    Args:
        session: A session on which `init` has run.
        options: The pool's options.
        kept_statements: The names of the SQL-level prepared statements that a new session has.
        on_complete: Called when the response to a reset without a task is complete.
    """

    def __init__(
        self,
        session: Session,
        options: Options,
        kept_statements: Sequence[str],
        on_complete: Callable[[], None],
    ) -> None:
        self._session = session
        self._on_complete = on_complete
        self._custom_reset = get_custom_reset(options)
        # Several poolers mishandle a second request in one write.
        self._can_be_attached = (
            self._custom_reset is None and options.pipeline and session.supports_pipelining
        )
        self._is_read_only = options.is_read_only
        self._response: BatchResponse | None = None
        self._write_count = 0  # that of the transport, once the last reset was written
        self._commands = commands = build_reset_commands(session, kept_statements)

        def create_batch(*statements: str, **counts: int) -> InternalBatch:
            is_cached = session.driver.is_statement_cache_enabled and session.backend is not None
            return InternalBatch(statements, is_cached=is_cached, **counts)

        self._batch = create_batch(*commands.checked)
        # Before the Sync of the caller's statement. The first two statements commit that one, so
        # they must work even if it has run DEALLOCATE ALL.
        self._suffix = create_batch(
            *(START_TRANSACTION, END_TRANSACTION, *commands.checked),
            caller_error_count=2,
            uncached_count=2,
        )
        # Before a pipelined statement, which then starts a new transaction with the reset settings.
        self._prefix_after_reads, self._prefix_after_writes = (
            create_batch(
                START_TRANSACTION, *body, END_TRANSACTION, caller_error_count=len(body) + 2
            )
            for body in (commands.unchecked, commands.checked)
        )

    async def attach_to_each_request(self) -> None:
        """If other clients share the backend, reset it whenever the pooler is about to take it."""
        session = self._session
        if session.has_shared_backend and self._custom_reset is None:
            has_plpgsql = await can_use_plpgsql(session)
            source = ResetTrailerSource(
                session, self._commands, has_plpgsql, self._expect_response, self._on_complete
            )
            session.transport.interceptor.set_trailer_source(source)

    def _expect_response(self, response: BatchResponse) -> BatchResponse:
        """Record that the next write has the reset of `response`."""
        self._write_count, self._response = self._session.transport.write_count + 1, response
        return response

    def get_pipeline_prefix(self, follows_write: bool) -> InternalBatch:
        """Return the reset that separates pipelined statements. A read cannot run PREPARE."""
        return self._prefix_after_writes if follows_write else self._prefix_after_reads

    def attach_to_next_statement(self, is_read: bool = False) -> None:
        """Send the reset in the same write as the caller's last statement, if that is safe.

        Args:
            is_read: The statement is one read. The reset can then share its Sync, so that
                the server sends one packet for both. The response to a write is never held back.
        """
        if self._can_be_attached:
            create_response = self._create_suffix if is_read else self._create_own_request
            self._session.transport.interceptor.set_suffix(create_response)

    def _create_suffix(self, can_share_sync: bool) -> BatchResponse:
        if not can_share_sync:
            return self._create_own_request(can_share_sync)
        return self._expect_response(BatchResponse(self._suffix, False, self._on_suffix_response))

    def _on_suffix_response(self, response: BatchResponse) -> None:
        if response.has_failed_with_caller:
            self._response = None  # the reset has not started
        elif not response.has_failed:
            self._batch.mark_prepared()  # so that it reveals a later DISCARD ALL

    def _create_own_request(self, can_share_sync: bool) -> BatchResponse:
        return self._expect_response(BatchResponse(self._batch, True, self._on_response))

    def _on_response(self, _: BatchResponse) -> None:
        self._on_complete()

    def _get_current_response(self) -> BatchResponse | None:
        """Return the response to the last reset, unless something was sent after it."""
        return self._response if self._write_count == self._session.transport.write_count else None

    def has_succeeded(self) -> bool:
        """Return True if the last request was a reset, and it has succeeded."""
        response = self._get_current_response()
        return response is not None and response.is_complete and not response.has_failed

    def is_in_flight(self) -> bool:
        """Return True if the response to the last reset is still expected."""
        return self._response in self._session.transport.pipeline.responses

    def can_run_without_task(self) -> bool:
        """Return True if `start` can be used. Otherwise `run` must be."""
        response = self._get_current_response()
        return self._custom_reset is None and (response is None or not response.has_failed)

    def start(self) -> None:
        """Send the reset, unless it is in flight. `on_complete` is called with its response."""
        if self._get_current_response() is None:
            self._session.driver.send_batch(self._create_own_request(can_share_sync=False))

    async def run(self) -> None:
        """Reset the session and wait for it. This form also repairs what made `start` fail."""
        session, driver = self._session, self._session.driver
        if self._custom_reset is not None:
            await self._custom_reset(session.conn)
            if self._is_read_only:
                await session.refuse_writes()
            return
        if self._response is not None and self._response.has_failed:
            self._forget_statements()
        # Not one script: Pgpool-II would send that only to the primary.
        try:
            await driver.run_batch(self._batch)
        except asyncpg.InvalidSQLStatementNameError:  # after a rollback, no reset has failed yet
            self._forget_statements()
            await driver.run_batch(self._batch)
        except asyncpg.InvalidTextRepresentationError:
            for (name,) in await driver.fetch(f"SELECT name FROM {self._commands.leftovers}"):
                await driver.execute(f"DEALLOCATE {quote_identifier(name)}")
            await driver.run_batch(self._batch)

    def _forget_statements(self) -> None:
        """A caller may have run DISCARD ALL or DEALLOCATE ALL."""
        self._response = None
        self._session.driver.drop_schema_caches()
        prefixes = (self._prefix_after_reads, self._prefix_after_writes)
        for batch in (self._batch, self._suffix, *prefixes):
            batch.forget_statements()


def get_custom_reset(options: Options) -> Hook | None:
    """Return the user's own reset, which replaces ours as it replaces asyncpg's."""
    connection_class = options.connection_class
    overrides_reset = any(
        getattr(connection_class, name) is not getattr(asyncpg.Connection, name)
        for name in ("reset", "get_reset_query")
    )
    return options.reset or (connection_class.reset if overrides_reset else None)
