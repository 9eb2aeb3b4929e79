"""The measured LISTEN clients.

Each function is an async context manager, in which `handler` receives the notifications of all
`channels`. The handler gets its library's own arguments, so that no wrapper is measured.
"""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg_listen

from asyncpg_resilient import ResilientConnection

from .query_clients import connect_asyncpg

_PING_QUERY = "SELECT true FROM pg_stat_activity WHERE query = 'SELECT 1' AND backend_start > $1"


def get_payload(handler_arguments):
    """Return the payload from the arguments of any library's handler."""
    return getattr(handler_arguments[-1], "payload", handler_arguments[-1])


def _copy_handler(handler):
    """Return a distinct function with the same code, because asyncpg ignores duplicates."""
    return type(handler)(handler.__code__, handler.__globals__, closure=handler.__closure__)


@asynccontextmanager
async def listen_with_handler(dsn, channels, handler):
    async with ResilientConnection(dsn) as db:
        for channel in channels:
            await db.listen(channel, _copy_handler(handler))
        yield


@asynccontextmanager
async def listen_with_stream(dsn, channels, handler):
    """A sync `handler` is the body of each `async for` loop."""

    async def read_stream(stream):
        async for item in stream:
            handler(item)

    async with asyncio.TaskGroup() as readers, AsyncExitStack() as stack:
        db = await stack.enter_async_context(ResilientConnection(dsn))
        for channel in channels:
            stream = await stack.enter_async_context(db.subscribe(channel))
            readers.create_task(read_stream(stream))
        yield


@asynccontextmanager
async def listen_with_asyncpg(dsn, channels, handler):
    async with connect_asyncpg(dsn) as conn:
        for channel in channels:
            await conn.add_listener(channel, _copy_handler(handler))
        yield


@asynccontextmanager
async def listen_with_asyncpg_listen(dsn, channels, handler):
    listener = asyncpg_listen.NotificationListener(asyncpg_listen.connect_func(dsn))
    async with connect_asyncpg(dsn) as conn:
        started_at = await conn.fetchval("SELECT now()")
        task = asyncio.create_task(listener.run(dict.fromkeys(channels, handler)))
        # It does not report that LISTEN is active, but its first ping follows its last LISTEN.
        while not await conn.fetchval(_PING_QUERY, started_at):
            await asyncio.sleep(0.01)
    yield
    task.cancel()
    await asyncio.wait([task])
