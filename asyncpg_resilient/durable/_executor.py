"""Running the readers' statements without waiting behind the user's calls."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

import asyncpg

from .._client.auxiliary import get_single_session_options
from .._client.base import ResilientClient
from .._common.errors import PoolTimeoutError, TooManyRequestsError
from ._routines import fetch_rows

HEDGE_DELAY = 0.1
# A short lifetime returns the connection slot, and applies `set_connect_args` and failovers.
AUXILIARY_CLIENT_LIFETIME = 3.0

type Operation[T] = Callable[[ResilientClient], Awaitable[T]]


class HedgedExecutor:
    """Runs idempotent operations on the user's client, and on an auxiliary one if that is busy.

    An operation that has to queue for a session is also started on the auxiliary client after
    `HEDGE_DELAY`, and the first result is used. The auxiliary client has one session, and exists
    only on demand. If the server refuses that session, the queued operation still completes.
    """

    def __init__(self, db: ResilientClient, purpose: str) -> None:
        self._db = db
        self._context = db._context
        self._client_name = f"{db.name or 'client'} ({purpose})"
        self._auxiliary_client: ResilientClient | None = None
        self._client_tasks: set[asyncio.Task[None]] = set()

    async def fetch_row(self, sql: str, *args: object) -> asyncpg.Record:
        """Run an idempotent statement that returns one row."""
        return (await self.run(lambda client: fetch_rows(client, sql, *args)))[0]

    async def run[T](self, operation: Operation[T]) -> T:
        """Return the first result of `operation`, or raise its error on the user's client."""
        pool = self._db._pool
        if len(pool.get_held_entries()) + len(pool.waiters) < pool.options.max_size:
            return await operation(self._db)

        try:
            return await self._run_hedged(operation)
        except PoolTimeoutError, TooManyRequestsError:  # The user's limits on queueing.
            return await self._run_on_auxiliary_client(operation)

    def stop(self) -> set[asyncio.Task[None]]:
        """Start closing the auxiliary client, and return the tasks to wait for."""
        return {task for task in self._client_tasks if task.cancel()}

    async def _run_hedged[T](self, operation: Operation[T]) -> T:
        with self._db.suspend_transaction():
            queued = asyncio.ensure_future(operation(self._db))
        attempts = [queued]
        try:
            while not (await asyncio.wait([queued], timeout=HEDGE_DELAY))[0]:
                if self._db.stats().size == 0:  # The server is unavailable, not the client busy.
                    continue
                hedge = asyncio.create_task(self._run_on_auxiliary_client(operation))
                attempts = [queued, hedge]
                await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
                if hedge.done() and not hedge.cancelled() and hedge.exception() is None:
                    return hedge.result()
            return queued.result()
        finally:
            for attempt in attempts:
                attempt.cancel()
            await asyncio.gather(*attempts, return_exceptions=True)

    async def _run_on_auxiliary_client[T](self, operation: Operation[T]) -> T:
        client = self._auxiliary_client
        if client is None or client._context.is_closing:
            client = self._auxiliary_client = self._start_auxiliary_client()
        return await operation(client)

    def _start_auxiliary_client(self) -> ResilientClient:
        options = dataclasses.replace(
            self._db._options,
            name=self._client_name,
            on_event=None,
            meters=[],
            commit_log=False,
            **get_single_session_options(),
        )
        client = ResilientClient(options)
        lifecycle = client._start()
        lifecycle.topology.adopt_primary(self._db._lifecycle.topology)
        task = self._context.start_task(_close_after_lifetime(client), self._client_name)
        self._client_tasks.add(task)
        task.add_done_callback(self._client_tasks.discard)
        task.add_done_callback(lambda _: lifecycle.shutdown.begin(0))  # If it never started.
        task.add_done_callback(lambda _: self._adopt_stale_backends(client))
        return client

    def _adopt_stale_backends(self, client: ResilientClient) -> None:
        """Let the user's client terminate the backends that the closed `client` could not reach."""
        if stale_backends := client._pool.stale_backends:
            self._db._pool.stale_backends.adopt_backends(stale_backends)
            self._db._pool.require_validation()


async def _close_after_lifetime(client: ResilientClient) -> None:
    try:
        await asyncio.sleep(AUXILIARY_CLIENT_LIFETIME)
        await client.close(timeout=None)
    finally:
        await client.close(timeout=0)
