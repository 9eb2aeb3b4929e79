"""Subclasses of the user's connection class: pipelining, and repairs of asyncpg's behavior."""

import asyncio
import functools
import re
import types
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any

import asyncpg

from .._common.values import Notification
from .resources import make_scoped
from .schema_repair import SchemaRepairMixin
from .transport import MonitoredTransport

_new_tuple = tuple.__new__
_DEALLOCATE_ALL_PATTERN = re.compile(
    r"\b(?:deallocate(?:\s++prepare)?|discard)\s++all\b", re.IGNORECASE
)


@types.coroutine
def _make_interruptible(
    call: Coroutine[Any, Any, Any], transport: MonitoredTransport
) -> Generator[Any, None, Any]:
    """Await an `executemany`, which would swallow a cancellation while sending and then hang."""
    interruption: BaseException | None = None
    try:
        step = call.send(None)
        while True:
            try:
                yield step
            except BaseException as error:
                if transport.is_batch_partly_sent:
                    # No Sync was sent, so the server rolls the batch back.
                    reason = ConnectionAbortedError("executemany was cancelled while sending")
                    transport.abort_with_error(reason)
                interruption = error if transport.error is not None else None
                step = call.throw(error)
            else:
                step = call.send(None)
    except StopIteration as stop:
        return stop.value
    except Exception:
        if not isinstance(interruption, asyncio.CancelledError):
            raise
        task = asyncio.current_task()
        # If the task is no longer being cancelled, asyncpg's own timeout interrupted it.
        raise (interruption if task and task.cancelling() else TimeoutError()) from None


@functools.cache
def create_connection_class(base: Any, is_listener: bool) -> Any:
    """Return a subclass of the user's connection class, for a query or a LISTEN session."""

    class QueryConnection(SchemaRepairMixin, base):  # type: ignore[misc]
        """The connection of a query session."""

        _base_class = base

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._get_proxy: Callable[[], object] = lambda: None
            self._get_peers: Callable[[], Iterable[Any]] = tuple
            self._codec_arguments: dict[tuple[str, str], dict[str, Any]] = {}

        def _bind_proxy(
            self, get_proxy: Callable[[], object], get_peers: Callable[[], Iterable[Any]]
        ) -> None:
            # asyncpg's own reference to the proxy is strong, so a leaked one is never collected.
            self._get_proxy, self._get_peers = get_proxy, get_peers

        def _unwrap(self) -> Any:
            return self._get_proxy() or self

        def _drop_global_statement_cache(self) -> None:
            for conn in {self, *self._get_peers()}:
                conn._drop_local_statement_cache()

        def _drop_global_type_cache(self) -> None:
            for conn in {self, *self._get_peers()}:
                conn._drop_local_type_cache()

        async def _prepare(self, *args: Any, **kwargs: Any) -> Any:
            return make_scoped(await super()._prepare(*args, **kwargs))

        def cursor(self, *args: Any, **kwargs: Any) -> Any:
            return make_scoped(super().cursor(*args, **kwargs))

        def transaction(self, *args: Any, **kwargs: Any) -> Any:
            return make_scoped(super().transaction(*args, **kwargs))

        def is_in_transaction(self) -> bool:
            is_begin_deferred: bool = self._transport.has_unreported_begin()
            return is_begin_deferred or super().is_in_transaction()

        async def set_type_codec(
            self, typename: str, *, schema: str = "public", **codec: Any
        ) -> None:
            await super().set_type_codec(typename, schema=schema, **codec)
            self._codec_arguments[schema, typename] = codec

        async def execute(self, query: str, *args: Any, **kwargs: Any) -> Any:
            if not args and (source := self._transport.interceptor.trailer_source) is not None:
                source.check_script(query)
            # A stale statement would otherwise abort the next transaction that uses it.
            if not args and _DEALLOCATE_ALL_PATTERN.search(query) and not self.is_closed():
                self._drop_local_statement_cache()
            return await super().execute(query, *args, **kwargs)

        async def _executemany(self, *args: Any, **kwargs: Any) -> Any:
            call = super()._executemany(*args, **kwargs)
            return await _make_interruptible(call, self._transport)

        async def _copy_out(self, *args: Any) -> Any:
            transport, command_count = self._transport, self._transport.command_count
            try:
                return await super()._copy_out(*args)
            except BaseException as error:
                # Interrupted between two chunks, asyncpg leaves the COPY running. After the last
                # chunk it waits forever for the response to its cancel request.
                was_sent = transport.command_count != command_count
                if was_sent and not isinstance(error, asyncpg.PostgresError):
                    transport.abort_with_error(ConnectionAbortedError("COPY was interrupted"))
                raise

        def _cancel_current_command(self, *waiters: Any) -> None:
            if self._transport.error is None:
                super()._cancel_current_command(*waiters)
                for task in self._cancellations:  # `current_task` fails with the loop proxy
                    task.add_done_callback(self._cancellations.discard)

    class ListenConnection(QueryConnection):
        """The connection of a LISTEN session. It only collects notifications."""

        _is_listener = True

        def _process_notification(self, pid: int, channel: str, payload: str) -> None:
            self._transport.notifications.append(_new_tuple(Notification, (channel, payload, pid)))

    return ListenConnection if is_listener else QueryConnection
