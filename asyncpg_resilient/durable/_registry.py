"""What all of one client's durable readers share."""

import asyncio
from functools import partial

from .._client.base import ResilientClient
from .._runtime.context import ClientContext
from ._cursor import Cursor
from ._executor import HedgedExecutor
from ._fetcher import ChannelFetcher
from ._retention import run_retention_loop
from ._service import Service
from ._values import Position

_registries: dict[ClientContext, FetcherRegistry] = {}


def get_registry(db: ResilientClient) -> FetcherRegistry:
    """Return the client's registry. The caller must add a cursor before its next `await`."""
    context = db._context
    if context.is_closing:
        raise context.create_closed_error()
    if context not in _registries:
        _registries[context] = FetcherRegistry(db)
        _registries[context].start()
    return _registries[context]


class FetcherRegistry:
    """A client's fetchers, executors and background tasks. It exists while it has a cursor."""

    def __init__(self, db: ResilientClient) -> None:
        # Leases have their own executor, so that a renewal does not wait for a large batch.
        self.lease_executor = HedgedExecutor(db, "durable leases")
        self.read_executor = HedgedExecutor(db, "durable reads")
        self._db = db
        self._context = db._context
        self._fetchers: dict[str, ChannelFetcher] = {}
        self._pruner = Service(db._context, partial(run_retention_loop, db), "pruner")

    def start(self) -> None:
        """Start pruning, and stop the readers when the client starts closing."""
        self._pruner.start()
        self._context.closing_callbacks.add(self._stop_readers)

    def add_cursor(
        self, channel: str, wake_channel: str, position: Position
    ) -> tuple[ChannelFetcher, Cursor]:
        """Return the channel's fetcher, and a new cursor at `position`."""
        if channel not in self._fetchers:
            self._fetchers[channel] = ChannelFetcher(
                self._db, self.read_executor, channel, wake_channel
            )
            self._fetchers[channel].start()
        fetcher = self._fetchers[channel]
        cursor = Cursor(fetcher, position, self._context.record_gap)
        fetcher.cursors.add(cursor)
        return fetcher, cursor

    async def remove_cursor(self, fetcher: ChannelFetcher, cursor: Cursor) -> None:
        """Close a cursor, and stop what only it needed. Only the final wait can be cancelled."""
        if cursor not in fetcher.cursors:
            return
        cursor.stop()
        fetcher.withdraw_request(cursor)
        fetcher.cursors.remove(cursor)
        if fetcher.cursors:
            return
        tasks = self._fetchers.pop(fetcher.channel).stop()
        if not self._fetchers:
            self._stop_readers()
            tasks |= self._pruner.stop() | self.lease_executor.stop() | self.read_executor.stop()
        if tasks:
            await asyncio.wait(tasks)

    def _stop_readers(self) -> None:
        self._context.closing_callbacks.discard(self._stop_readers)
        _registries.pop(self._context, None)
        for fetcher in self._fetchers.values():
            fetcher.stop_cursors()
