"""Run a single statement: on the session of an enclosing block, or on one from the pool."""

import asyncio
from time import monotonic

import asyncpg

from .._common.errors import OutcomeUnknownError
from .._pool.entry import EntryState, PoolEntry
from .._pool.pool import SessionPool
from .._pool.sharing import SharingPolicy
from .._session.scope import SessionScope, admit_call, may_be_in_scope
from .profiles import MIN_CALL_COUNT, ProfileCache
from .retry import Failure, StatementRetry
from .statement import Statement, StatementForm
from .transaction import create_transaction_loss_error

# The reset is not sent behind a statement with a larger result, which would be parsed twice.
MAX_SMALL_RESULT_BYTES = 16 * 1024
_SHARED = EntryState.SHARED
_PREPARED, _BULK = StatementForm.PREPARED, StatementForm.BULK


def _needs_backend_reservation[T](entry: PoolEntry, statement: Statement[T]) -> bool:
    """Return True if a loss behind a pooler would leave no proof that a retry runs last."""
    session = entry.session
    return session.backend is None and (
        statement.form is StatementForm.SIMPLE or session.driver.is_statement_cache_enabled
    )


class StatementRunner:
    """Acquires a session for each statement, and retries where that is safe."""

    def __init__(self, pool: SessionPool, profiles: ProfileCache, sharing: SharingPolicy) -> None:
        options = pool.options
        self._pool = pool
        self._context = pool.context
        self._profile_cache = profiles
        self._profiles = profiles.profiles
        self._sharing = sharing
        self._classify_statements = profiles.create_classification_job(
            sharing.record_round_trip_time
        )
        self._is_pipelining = options.pipeline and not options.has_call_hooks
        self._attaches_reset = options.is_pool and not options.has_call_hooks

    async def run_statement[T](
        self, statement: Statement[T], retry: StatementRetry | None = None
    ) -> T:
        """Run `statement`, and return its result. Only this class passes `retry`."""
        pool = self._pool
        if retry is None:
            context = self._context
            if not may_be_in_scope(context):
                context.check_open()
            elif (scope := await admit_call(context)) is not None:
                return await self._run_in_scope(scope, statement)
            query = statement.query
            profile = self._profiles.get(query) or self._profile_cache.create_profile(query)
            statement.profile = profile
            if profile.refusal is not None:
                raise asyncpg.InterfaceError(profile.refusal)
            if statement.timeout is not None:
                return await self._run_with_timeout(statement, statement.timeout)
        may_share = not pool.idle_entries or pool.last_shared_entry is not None
        request = self._get_pipeline_request(statement) if may_share else None
        entry = pool.try_acquire_entry(request) or await pool.acquire_entry(request)
        while True:
            transport = entry.transport
            write_count, command_count = transport.write_count, transport.command_count
            is_shared = entry.state is _SHARED
            try:
                if is_shared:
                    result = await statement.call(entry.session.conn)
                else:
                    bytes_received = transport.bytes_received
                    if self._attaches_reset:
                        self._attach_reset(entry, statement)
                    if statement.idempotent and _needs_backend_reservation(entry, statement):
                        await entry.session.driver.reserve_backend()
                    result = await statement.call(entry.session.conn)
                    self._check_result(entry, statement, transport.bytes_received - bytes_received)
            except BaseException as error:
                # A pipelined statement is written in the next iteration of the event loop.
                was_written = is_shared or transport.write_count != write_count
                was_sent = is_shared or transport.command_count != command_count
                retry = retry or StatementRetry(pool, statement)
                if retry.record_failure(entry, error, was_written, was_sent) is Failure.FINAL:
                    pool.release_entry(entry, error)
                    if (final_error := retry.wrap_final_error(error)) is not error:
                        raise self._count_error(final_error) from error
                    raise
                # The retry must be in the queue before later calls can get the entry.
                if is_shared:
                    self._context.loop.call_soon(pool.release_entry, entry)
                else:
                    pool.release_entry(entry, error)
            else:
                pool.release_entry(entry)
                retry = None  # its error's traceback would keep this frame and the result alive
                return result
            try:
                entry = await retry.acquire_entry()
            except OutcomeUnknownError as error:
                self._count_error(error)
                raise

    def _get_pipeline_request[T](self, statement: Statement[T]) -> Statement[T] | None:
        if (
            not self._is_pipelining
            or statement.form is not _PREPARED
            or statement.idempotent is False
        ):
            return None
        # A lone caller also finds no idle session, while the reset of its last call is in flight.
        is_contended = statement.profile.wait_count or len(self._pool.waiters)
        if is_contended and self._profile_cache.record_wait(statement.profile):
            self._pool.schedule_job(self._classify_statements)
        return statement

    def _attach_reset[T](self, entry: PoolEntry, statement: Statement[T]) -> None:
        assert entry.reset is not None
        if statement.form is not _BULK and not statement.profile.has_large_result:
            entry.reset.attach_to_next_statement(statement.profile.is_read)

    def _check_result[T](self, entry: PoolEntry, statement: Statement[T], size: int) -> None:
        """Check and measure a statement that had a session to itself."""
        if entry.session.driver.is_in_transaction():
            raise asyncpg.InterfaceError(
                "the call left a transaction open, and it was rolled back: "
                "use transaction() or run_transaction()"
            )
        if self._attaches_reset:
            profile = statement.profile
            profile.has_large_result = size > MAX_SMALL_RESULT_BYTES
            profile.call_count += 1
            if profile.wait_count:
                now = monotonic()
                duration = now - entry.acquired_at - 2 * self._sharing.round_trip_time
                profile.record_duration(duration, now)
            elif (
                profile.call_count == MIN_CALL_COUNT
                and self._profile_cache.request_classification(profile, monotonic())
            ):
                self._pool.schedule_job(self._classify_statements)

    async def _run_with_timeout[T](self, statement: Statement[T], timeout: float) -> T:
        retry = StatementRetry(self._pool, statement)
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await self.run_statement(statement, retry)
        except TimeoutError:
            if not deadline.expired():
                raise
        raise self._count_error(await retry.create_timeout_error())

    async def _run_in_scope[T](self, scope: SessionScope, statement: Statement[T]) -> T:
        assert scope.binding is not None
        session, conn = scope.binding
        write_count = session.transport.write_count
        try:
            return await statement.call(conn)
        except Exception as error:
            if scope.is_transaction and session.is_disconnect_error(error):
                raise create_transaction_loss_error(session, error) from error
            if not isinstance(error, TimeoutError) or scope.is_transaction:
                raise
            entry = next((e for e in self._pool.entries if e.session is session), None)
            if entry is None or session.driver.is_in_transaction():
                raise
            retry, was_written = (
                StatementRetry(self._pool, statement),
                session.transport.write_count != write_count,
            )
            retry.record_failure(entry, error, was_written, was_written)
            raise self._count_error(await retry.create_timeout_error(session)) from error

    def _count_error(self, error: BaseException) -> BaseException:
        if isinstance(error, OutcomeUnknownError):
            self._context.increment_counter("unknown_outcomes")
        return error
