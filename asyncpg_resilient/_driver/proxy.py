"""The connection object that a caller holds inside a block. It stops working at the release."""

import functools
import inspect
from collections.abc import Callable
from string.templatelib import Template
from typing import TYPE_CHECKING, Any

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from .._sql.templates import render_template, render_template_without_parameters

_Base: Any = PoolConnectionProxy
if TYPE_CHECKING:
    _Base = Any


def _defer_call(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a coroutine function that looks up the proxy's connection only when it is awaited.

    A task can start after the release, when the session belongs to another caller.
    """

    @functools.wraps(method)
    async def await_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (conn := self._con) is not None and conn._transport.interceptor.savepoints.stack:
            await conn._transport.interceptor.savepoints.wait_for_abandoned_generators()
        return await method(self, *args, **kwargs)

    return await_method


def _defer_coroutine_methods[T](proxy_class: type[T]) -> type[T]:
    for name, _ in inspect.getmembers(asyncpg.Connection, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            setattr(proxy_class, name, _defer_call(getattr(proxy_class, name)))
    return proxy_class


def _accept_template(name: str, takes_arguments: bool) -> Callable[..., Any]:
    """Return the proxy's method `name`, extended to take a template in place of SQL text."""
    inherited = getattr(PoolConnectionProxy, name)
    query_keyword = "command" if name == "executemany" else "query"

    @functools.wraps(getattr(asyncpg.Connection, name))
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and type(kwargs.get(query_keyword)) is Template:
            args = (kwargs.pop(query_keyword),)
        if args and type(args[0]) is Template:
            if takes_arguments:
                query, values = render_template(args[0], args[1:])
            else:
                query, values = render_template_without_parameters(args[0]), args[1:]
            args = (query, *values)
        if self._con is None:
            return inherited(self, *args, **kwargs)  # raises asyncpg's error
        return getattr(self._con, name)(*args, **kwargs)

    return call_method


@_defer_coroutine_methods
class ConnectionProxy(_Base):  # type: ignore[misc]
    """asyncpg's pool proxy, with template strings. Its connection does not keep it alive."""

    __slots__ = ("__weakref__", "_on_close")

    def __init__(self, owner: object, conn: Any, on_close: Callable[[], None]) -> None:
        self._holder, self._con = owner, conn  # type: ignore[misc]
        self._on_close = on_close

    execute = _accept_template("execute", True)
    fetch = _accept_template("fetch", True)
    fetchrow = _accept_template("fetchrow", True)
    fetchval = _accept_template("fetchval", True)
    cursor = _accept_template("cursor", True)
    copy_from_query = _accept_template("copy_from_query", True)
    executemany = _accept_template("executemany", False)
    fetchmany = _accept_template("fetchmany", False)
    prepare = _accept_template("prepare", False)

    async def close(self, *, timeout: float | None = None) -> None:
        """Close the connection. The client replaces it."""
        if self._con is not None:
            self._on_close()
        await super().close(timeout=timeout)

    def terminate(self) -> None:
        """Close the connection at once. The client replaces it."""
        if self._con is not None:
            self._on_close()
        super().terminate()


def is_released(proxy: Any) -> bool:
    """Return True if the block that acquired `proxy` has ended."""
    return proxy._con is None


def get_proxy_owner(proxy: object) -> object:
    """Return the pool that created `proxy`, or None if it is another kind of object."""
    return proxy._holder if type(proxy) is ConnectionProxy else None
