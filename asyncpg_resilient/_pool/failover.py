"""Move a pool's sessions when the topology changes."""

import asyncio
import logging
from typing import TYPE_CHECKING

from .._connect.connector import Connector
from .._connect.topology import PreferredHostError, TopologyTracker, matches_session_attrs
from .._session.identity import ServerIdentity
from .entry import EvictionReason, PoolEntry

if TYPE_CHECKING:
    from .pool import SessionPool


class FailoverHandler:
    """The pool's `TopologyObserver`."""

    def __init__(self, pool: SessionPool, connector: Connector, topology: TopologyTracker) -> None:
        self._pool = pool
        self._connector = connector
        self._topology = topology
        self._search_lock = asyncio.Lock()

    def on_primary_changed(self, primary: ServerIdentity) -> None:
        error = ConnectionAbortedError("another server has become the primary")
        for entry in list(self._pool.entries):
            # A commit on a former primary would be acknowledged, and lost.
            if primary.supersedes(entry.session.server) and not entry.session.read_only:
                entry.session.abort(error)
        self._pool.evict_entries(
            lambda entry: not primary.is_same(entry.session.server),
            EvictionReason.PRIMARY_CHANGED,
            error,
        )

    def on_address_unusable(self, address: str, reason: BaseException) -> None:
        is_outage = not isinstance(reason, PreferredHostError)
        if not is_outage:
            self._pool.context.log(logging.INFO, "leaving %s: %s", address, reason)
        self._pool.evict_entries(
            lambda entry: entry.session.target.address == address,
            EvictionReason.SERVER_SHUTDOWN,
            reason if is_outage else None,
        )

    def on_session_lost(self) -> None:
        self._pool.require_validation()

    def has_writable_session(self, server: ServerIdentity) -> bool:
        return any(
            entry.is_validated
            and not entry.session.read_only
            and server.is_same(entry.session.server)
            for entry in self._pool.get_usable_entries()
        )

    async def handle_role_change(self, entry: PoolEntry) -> None:
        """Leave the server of `entry` if the role that was just queried does not suit."""
        session, topology = entry.session, self._topology
        topology.record_server(session, is_query_session=not entry.has_failed_over)
        must_leave = not matches_session_attrs(session, topology.target_session_attrs)
        if session.read_only and topology.target_session_attrs is None:
            async with self._search_lock:
                must_leave = (
                    not entry.has_failed_over and await self._connector.find_writable_host()
                )
        if must_leave:
            role = "read-only" if session.read_only else "writable"
            self._pool.evict_entries(
                lambda other: session.server.is_same(other.session.server),
                EvictionReason.ROLE_CHANGED,
                ConnectionAbortedError(f"the server has become {role}"),
            )
