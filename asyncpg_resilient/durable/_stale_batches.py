"""Terminating a former lease holder's transaction when it blocks the active consumer."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from .._client.base import ResilientClient
from .._connect.stale_backends import IS_TERMINABLE
from .._session.identity import ACTIVITY
from ._lease import ReaderLease
from ._reader import Reader
from ._routines import fetch_rows, retry_until_success

CHECK_INTERVAL = 1.0


class StaleBatchTerminator:
    """Checks whether a long transaction of a consumer waits for another one of the same name.

    A frozen or disconnected process keeps the locks that its handler took, for as long as the
    server considers its connection open. Terminating that backend only rolls back a batch.
    """

    def __init__(self, reader: Reader, lease: ReaderLease) -> None:
        self._reader = reader
        self._lease = lease
        self._backend_pid: int | None = None
        self._transaction_count = 0

    @contextmanager
    def watch_backend(self, backend_pid: int) -> Iterator[None]:
        """Mark the block as the consumer's transaction on the backend `backend_pid`."""
        self._backend_pid = backend_pid
        self._transaction_count += 1
        try:
            yield
        finally:
            self._backend_pid = None

    async def run(self) -> None:
        """Check each transaction that outlasts `CHECK_INTERVAL`, until cancelled."""
        while True:
            transaction_count = self._transaction_count
            await asyncio.sleep(CHECK_INTERVAL)
            if self._backend_pid is not None and transaction_count == self._transaction_count:
                await retry_until_success(
                    self._reader.context,
                    f"terminate a stale transaction of {self._lease.description}",
                    lambda: self._reader.registry.lease_executor.run(self._terminate_blockers),
                )

    async def _terminate_blockers(self, client: ResilientClient) -> None:
        if self._backend_pid is None or not self._lease.is_held:
            return
        find_blockers_sql = "SELECT resilient.find_blocking_batches({})".format
        blocked_pid = self._backend_pid
        for (pid,) in await fetch_rows(client, find_blockers_sql("$1"), blocked_pid):
            text = "%s is blocked by a stale transaction; terminating backend %d"
            self._reader.context.log(logging.WARNING, text, self._lease.description, pid)
            # Unless the pid is a literal in a simple query, Pgpool-II may start a failover.
            # ACTIVITY restores the login role: no other sees the wait, or may send the signal.
            await client.execute(
                f"SELECT pg_terminate_backend({pid}) FROM {ACTIVITY} WHERE pid = {pid} "
                f"AND {IS_TERMINABLE} AND pid IN ({find_blockers_sql(blocked_pid)})",
                idempotent=True,
            )
