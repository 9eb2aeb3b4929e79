"""Keep asyncpg's prepared statements valid across migrations."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from time import monotonic
from typing import Any, NamedTuple, cast

import asyncpg

from .._sql.lexer import analyze_statement
from .multiplexer import BindRequest, Multiplexer
from .replay import decode_response
from .staleness import (
    FIRST_USER_OID,
    ValueCheck,
    are_rows_exact,
    are_values_exact,
    can_lose_information,
    get_value_checks,
    is_server_error,
    may_indicate_stale_statement,
)
from .type_repair import TypeRepairMixin

# No error reveals that a column was widened, so a statement whose arguments may lose precision is
# prepared again at this age.
MAX_INEXACT_STATEMENT_AGE = 1.0
# Nor does an error reveal a renamed attribute. A composite type is verified at this age.
MAX_COMPOSITE_TYPE_AGE = 1.0
# Each repair is lost if the next migration commits before the statement has been bound.
MAX_REPAIRS = 5

# None if instrumentation has patched the method before this module was imported.
_ASYNCPG_EXECUTE = cast(Any, asyncpg.Connection)._execute
if _ASYNCPG_EXECUTE.__code__.co_filename != asyncpg.connection.__file__:
    _ASYNCPG_EXECUTE = None

type Executor = Callable[[Any, float | None], Awaitable[Any]]


class _StatementRecord(NamedTuple):
    """What is known about a cached statement."""

    statement: Any
    expires_at: float
    value_checks: list[tuple[int, ValueCheck]]
    has_user_types: bool
    composites_expire_at: float | None  # None if it has no composite type

    def is_expired(self, args: Any, are_exact: Callable[[Any, Any], bool]) -> bool:
        """Return True if the statement must be prepared again for `args`, going by `are_exact`."""
        _, expires_at, checks, _, composites_expire_at = self
        if composites_expire_at is not None and monotonic() >= composites_expire_at:
            return True
        return bool(checks) and monotonic() >= expires_at and not are_exact(checks, args)


class SchemaRepairMixin(TypeRepairMixin):
    """Overrides the statement cache of `asyncpg.Connection`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._multiplexer = Multiplexer(self)
        self._request: BindRequest | None = None  # passes from `_execute` to `_do_execute`
        self._default_record_class = self._protocol.get_record_class()
        self._max_inexact_age = MAX_INEXACT_STATEMENT_AGE
        self._statement_records: dict[tuple[str, type], _StatementRecord] = {}
        self._returns_status = False  # passes from `_execute` to `_do_execute`
        self._is_call_replayable = True
        # The last error that preparing again would fix, but that has aborted a transaction.
        self._stale_statement_error: BaseException | None = None

    def _execute(
        self,
        query: str,
        args: Sequence[object],
        limit: int,
        timeout: float | None,
        *,
        return_status: bool = False,
        ignore_custom_codec: bool = False,
        record_class: type | None = None,
    ) -> Awaitable[Any]:
        record_class = record_class or self._default_record_class
        record = None if ignore_custom_codec else self._statement_records.get((query, record_class))
        if record is not None and record.is_expired(args, are_values_exact):
            self._evict_statement(record.statement)
            record = None
        request = (args, "", limit, return_status)
        # asyncpg's own layers serve query loggers, Sentry's patch and overrides. They are slow.
        is_observed = self._query_loggers or self._base_class._execute is not _ASYNCPG_EXECUTE
        if record is not None and not is_observed:
            if timeout is not None:
                timeout = self._protocol._get_timeout(timeout)  # validates it
            statement = self._stmt_cache.get((query, record_class, False))
            if self._multiplexer.is_enabled:
                return self._multiplexer.execute(statement, request, timeout)
            is_plain = statement is not None and record.composites_expire_at is None
            if is_plain and not self._stmt_exclusive_section._acquired:
                return self._execute_cached(statement, request, timeout)
        self._request = request if self._multiplexer.is_enabled else None
        self._returns_status = return_status
        call: Awaitable[Any] = super()._execute(
            query,
            args,
            limit,
            timeout,
            return_status=return_status,
            ignore_custom_codec=ignore_custom_codec,
            record_class=record_class,
        )
        return call

    async def _execute_cached(
        self, statement: Any, request: BindRequest, timeout: float | None
    ) -> Any:
        command_count = self._transport.command_count
        try:
            return await self._protocol.bind_execute(statement, *request, timeout)
        except Exception as error:
            if not self._repair_caches(statement, error, True, command_count):
                raise
        args, _, limit, return_status = request
        options = {"return_status": return_status, "record_class": statement.record_class}
        return await self._execute(statement.query, args, limit, timeout, **options)

    async def _executemany(self, query: str, args: Any, *rest: Any, **options: Any) -> Any:
        # A procedure can commit the first rows before a later one fails.
        is_replayable = isinstance(args, Collection) and analyze_statement(query).is_atomic
        key = (query, options.get("record_class") or self._default_record_class)
        record = self._statement_records.get(key)
        if record is not None and (not is_replayable or record.is_expired(args, are_rows_exact)):
            self._evict_statement(record.statement)
        if not is_replayable:  # an error cannot be repaired by a second attempt
            self._composite_types.expire()
        self._returns_status = False
        self._is_call_replayable = is_replayable
        try:
            return await super()._executemany(query, args, *rest, **options)
        finally:
            self._is_call_replayable = True

    def _prepare(self, query: str, *, use_cache: bool = False, **options: Any) -> Any:
        # Only `copy_records_to_table` uses the cache here, and it never runs the statement. No
        # error would reveal that the column types have changed.
        if use_cache:
            options["name"] = ""
        self._composite_types.expire()
        return super()._prepare(query, **options)

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        if "use_cache" not in options and options.get("named"):
            # A cursor is inside a transaction, which a stale statement would abort.
            options["use_cache"] = False
            self._composite_types.expire()
        interceptor = self._transport.interceptor
        suffix = interceptor.set_suffix(None)  # it must not follow a type introspection query
        try:
            statement = await self._prepare_with_current_types(query, timeout, options)
        finally:
            if suffix is not None:
                interceptor.set_suffix(suffix)
        if options.get("named") == "":
            statement.mark_unprepared()  # an internal batch can replace the unnamed statement
        key = (query, statement.record_class)
        record = self._statement_records.get(key)
        is_new = record is None or record.statement is not statement
        if is_new and self._stmt_cache.get((*key, False)) is statement:
            oids = [parameter.oid for parameter in statement._get_parameters()]
            composites_expire_at = self._composite_types.verified_at + MAX_COMPOSITE_TYPE_AGE
            has_composites = self._composite_types.is_used_by(statement)
            value_checks = get_value_checks(oids)
            is_lossy = can_lose_information(value_checks)
            self._statement_records[key] = _StatementRecord(
                statement,
                monotonic() + (self._max_inexact_age if is_lossy else MAX_INEXACT_STATEMENT_AGE),
                value_checks,
                has_user_types=max(oids, default=0) >= FIRST_USER_OID,
                composites_expire_at=composites_expire_at if has_composites else None,
            )
        return statement

    async def _prepare_with_current_types(
        self, query: str, timeout: float | None, options: dict[str, Any]
    ) -> Any:
        composite_types = self._composite_types
        oldest_valid_time = monotonic() - MAX_COMPOSITE_TYPE_AGE
        for _ in range(MAX_REPAIRS):
            if self._are_codecs_stale:
                await self._register_codecs_again()
            introspection_count = self._introspection_count
            statement = await super()._get_statement(query, timeout, **options)
            is_old = composite_types.verified_at < oldest_valid_time
            if is_old and composite_types.is_used_by(statement):
                is_current = await self._verify_composite_types(timeout)
                if not is_current:
                    self._drop_local_type_cache()
                    self._evict_statement(statement)
                    self._maybe_gc_stmt(statement)
                    await self._cleanup_stmts()  # the caller may have chosen its name
                    continue
            # An unnamed statement is parsed again with its Bind. If an introspection has
            # released its locks, the result types can change, and the server would not object.
            if statement.name or introspection_count == self._introspection_count:
                break
        return statement

    def _maybe_gc_stmt(self, stmt: Any) -> None:
        key = (stmt.query, stmt.record_class)
        record = self._statement_records.get(key)
        if record and record.statement is stmt and not self._stmt_cache.has((*key, False)):
            del self._statement_records[key]
        super()._maybe_gc_stmt(stmt)

    def _evict_statement(self, statement: Any) -> None:
        key = (statement.query, statement.record_class, statement.ignore_custom_codec)
        if (entry := self._stmt_cache._entries.pop(key, None)) is not None:
            self._stmt_cache._clear_entry_callback(entry)
            self._maybe_gc_stmt(entry._statement)

    async def _do_execute(
        self,
        query: str,
        executor: Executor,
        timeout: float | None,
        retry: int = MAX_REPAIRS,
        *,
        ignore_custom_codec: bool = False,
        record_class: type | None = None,
    ) -> tuple[Any, Any]:
        key = (query, record_class or self._default_record_class, ignore_custom_codec)
        statement, returns_status = self._stmt_cache.get(key), self._returns_status
        # `_execute` can raise before it gets here, and then leaves its request behind.
        request, self._request = self._request, None
        if request is not None and self._multiplexer.is_enabled:
            self._stmt_exclusive_section._acquired = 0
            return await self._multiplexer.execute(statement, request, timeout), statement
        record = None if ignore_custom_codec else self._statement_records.get(key[:2])
        # A statement has no record if its verification was interrupted.
        was_cached = statement is not None and (ignore_custom_codec or record is not None)
        if not was_cached:
            if statement is not None:
                self._evict_statement(statement)
            started_at = monotonic()
            statement = await self._get_statement(
                query, timeout, record_class=record_class, ignore_custom_codec=ignore_custom_codec
            )
            timeout = timeout and timeout - (monotonic() - started_at)
            has_composites = self._composite_types.is_used_by(statement)
        else:
            has_composites = record is not None and record.composites_expire_at is not None
        command_count = self._transport.command_count
        try:
            if has_composites:
                call = self._execute_with_replay(statement, executor, timeout, returns_status)
                return await call, statement
            return await executor(statement, timeout), statement
        except Exception as error:
            if not (self._repair_caches(statement, error, was_cached, command_count) and retry):
                raise
            if not isinstance(error, asyncpg.InvalidCachedStatementError):
                retry = 1  # any other error may be the caller's own, and would only recur
        options: dict[str, Any] = {
            "ignore_custom_codec": ignore_custom_codec,
            "record_class": record_class,
        }
        self._returns_status = returns_status
        return await self._do_execute(query, executor, timeout, retry - 1, **options)

    async def _execute_with_replay(
        self, statement: Any, executor: Executor, timeout: float | None, returns_status: bool
    ) -> Any:
        """Run `statement` once. If a type in its result has changed, decode the response again."""
        started_at = monotonic()
        remaining_timeout = await self._protocol._wait_for_cancellation(timeout)
        chunks: list[bytes] = []
        self._transport.recorded_response = chunks
        try:
            return await executor(statement, remaining_timeout)
        except asyncpg.OutdatedSchemaCacheError:
            self._transport.recorded_response = None
            await self.reload_schema_state()
            is_same_result = False
            # The statement has run, so no other error may replace this one.
            with contextlib.suppress(Exception):
                current = await self._get_statement(
                    statement.query,
                    timeout and timeout - (monotonic() - started_at),
                    record_class=statement.record_class,
                )
                is_same_result = current._get_attributes() == statement._get_attributes()
            if not is_same_result:
                raise
        finally:
            self._transport.recorded_response = None
        return await decode_response(self, current, b"".join(chunks), returns_status)

    def _repair_caches(
        self, statement: Any, error: Exception, was_cached: bool, command_count: int
    ) -> bool:
        """Evict what `error` shows to be stale. Return True if the statement can run again now.

        `command_count` is the transport's count before the statement.
        """
        if isinstance(error, asyncpg.OutdatedSchemaCacheError):  # raised after the statement ran
            self._drop_global_type_cache()
            self._drop_global_statement_cache()
            return False
        record = self._statement_records.get((statement.query, statement.record_class))
        has_user_types = record is None or record.has_user_types
        # The introspection of a result type releases the locks of Parse, so DDL can precede Bind.
        may_be_stale = (
            was_cached or has_user_types or isinstance(error, asyncpg.InvalidCachedStatementError)
        )
        if not (may_be_stale and may_indicate_stale_statement(error)):
            return False
        if is_server_error(error) and not self._transport.was_request_rejected():
            return False  # the statement had started to run
        self._evict_statement(statement)
        if has_user_types:
            self._drop_local_type_cache()
        if isinstance(error, asyncpg.InvalidCachedStatementError):
            self._drop_global_statement_cache()
        elif isinstance(error, asyncpg.InvalidSQLStatementNameError):  # after DISCARD ALL
            self._drop_local_statement_cache()
        was_sent = self._transport.command_count != command_count
        if was_sent and not self.is_closed() and self._protocol.is_in_transaction():
            self._stale_statement_error = error
            return False
        if not self._is_call_replayable:
            return False
        self._transport.forget_commands_since(command_count)
        self._check_open()
        return True
