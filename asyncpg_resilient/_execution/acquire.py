"""`acquire()`: a plain asyncpg connection for the length of a block."""

import logging
import weakref
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import asyncpg

from .._config.options import Connection
from .._driver.proxy import get_proxy_owner
from .._pool.entry import PoolEntry
from .._pool.pool import SessionPool
from .._session.scope import ScopeKind, SessionBinding, SessionScope, admit_call

_BUSY_LEAK_RECHECK_DELAY = 0.05


class AcquireContext:
    """The result of `acquire()`. Use it with `async with`."""

    def __init__(self, pool: SessionPool, timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout
        self._is_used = False
        self._entry: PoolEntry | None = None
        self._conn: Connection | None = None
        self._scope: SessionScope | None = None

    async def _acquire_connection(self) -> Connection:
        pool = self._pool
        if self._is_used:
            raise asyncpg.InterfaceError("a connection is already acquired")
        self._is_used = True
        outer_scope = await admit_call(pool.context)
        if outer_scope is not None and outer_scope.binding is not None:
            return outer_scope.binding.conn
        entry = pool.try_acquire_entry() or await pool.acquire_entry(timeout=self._timeout)
        conn = pool.get_proxy(entry)
        # From here only the caller keeps the proxy alive, so that a leak can be detected.
        entry.proxy = None
        entry.acquired_proxy = weakref.ref(conn, partial(_on_proxy_collected, pool, entry))
        self._entry, self._conn = entry, conn
        return conn

    async def __aenter__(self) -> Connection:
        conn = await self._acquire_connection()
        if self._entry is not None and not self._pool.options.is_pool:
            binding = SessionBinding(self._entry.session, conn)
            self._scope = SessionScope(self._pool.context, ScopeKind.ACQUIRE, binding, True)
            self._scope.__enter__()
        return conn

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._scope is not None:
            self._scope.__exit__()
        if self._entry is not None and _is_acquired_as(self._entry, self._conn):
            await _release_entry(self._pool, self._entry, error)


class PoolAcquireContext(AcquireContext):
    """The result of a pool's `acquire()`. Use it with `async with`, or await it and `release`."""

    def __await__(self) -> Generator[Any, None, Connection]:
        return self._acquire_connection().__await__()


async def release_connection(pool: SessionPool, conn: Connection) -> None:
    """Release the result of `acquire()` and wait for its reset, unless it was released before."""
    if get_proxy_owner(conn) is not pool:
        raise asyncpg.InterfaceError(f"{conn!r} is not a member of this pool")
    for entry in pool.entries:
        if _is_acquired_as(entry, conn):
            return await _release_entry(pool, entry, None)
    return None


def _is_acquired_as(entry: PoolEntry, conn: Connection | None) -> bool:
    return entry.acquired_proxy is not None and entry.acquired_proxy() is conn


async def _release_entry(pool: SessionPool, entry: PoolEntry, error: BaseException | None) -> None:
    if error is None and entry.session.driver.is_in_transaction() and not entry.session.is_lost:
        message = "a connection was released inside a transaction, which is rolled back"
        pool.context.log(logging.WARNING, message)
    await pool.release_and_wait(entry, error)


def _on_proxy_collected(pool: SessionPool, entry: PoolEntry, reference: object) -> None:
    """The garbage collector can run in any thread, and in the middle of any method."""
    with suppress(RuntimeError):  # the event loop is closed
        pool.context.loop.call_soon_threadsafe(_release_leaked_entry, pool, entry, reference)


def _release_leaked_entry(pool: SessionPool, entry: PoolEntry, reference: object) -> None:
    if entry.acquired_proxy is not reference or entry.session.is_lost:
        return
    if entry.transport.has_pending_waiter():  # a running call does not refer to the proxy
        delay = _BUSY_LEAK_RECHECK_DELAY
        pool.context.loop.call_later(delay, _release_leaked_entry, pool, entry, reference)
        return
    task = entry.get_owner_task()
    pool.context.log(
        logging.WARNING,
        "a connection that %s acquired was garbage-collected without release(); "
        "it returns to the pool",
        "a finished task" if task is None else f"task {task.get_name()!r}",
    )
    pool.release_entry(entry)
