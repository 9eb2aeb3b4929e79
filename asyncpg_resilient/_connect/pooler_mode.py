"""Determine whether a pooler shares a session's backend with other clients.

A pooler does not report its mode, so this module compares the backends of two sessions.
"""

import asyncio
from collections.abc import Awaitable, Callable

from .._driver.adapter import AsyncpgAdapter
from .._driver.responses import InternalBatch

# The address identifies the pooler's host. A load balancer can route each login to another one.
_BACKEND_SQL = "SELECT pg_backend_pid(), inet_client_addr()"
MAX_LOGIN_COUNT = 8
ROUND_COUNT = 2
# After this many seconds, a query without a response may be waiting in the pooler's queue.
QUEUE_DETECTION_DELAY = 0.25

type _Backend = tuple[str | None, ...]


async def detect_shared_backend(
    driver: AsyncpgAdapter, log_in: Callable[[], Awaitable[AsyncpgAdapter | None]]
) -> bool | None:
    """Return True for a pooler in transaction mode, and False for one in session mode.

    Args:
        driver: The session, outside a transaction.
        log_in: Opens another session at the same address, or returns None. The caller closes it.

    Returns:
        None if the session kept its backend, but no second session reached the same pooler.
    """
    backend = await _fetch_backend(driver)
    for _ in range(MAX_LOGIN_COUNT):
        # A pooler that rotates its backends fails this comparison.
        if await _fetch_backend(driver) != backend:
            return True
        if (other_driver := await log_in()) is None:
            break
        if (is_shared := await _compare_sessions(driver, backend, other_driver)) is not None:
            return is_shared
    return None


async def _compare_sessions(
    driver: AsyncpgAdapter, backend: _Backend, other_driver: AsyncpgAdapter
) -> bool | None:
    """A pooler that reuses the most recent backend gives `backend` to both sessions."""
    other_backends = set()
    for _ in range(ROUND_COUNT):
        other_query = asyncio.ensure_future(_fetch_backend(other_driver))
        try:
            await asyncio.wait([other_query], timeout=QUEUE_DETECTION_DELAY)
            if {await _fetch_backend(driver), await _fetch_backend(driver)} != {backend}:
                return True
            await asyncio.wait([other_query], timeout=QUEUE_DETECTION_DELAY)
            if not other_query.done():
                return False  # Only a session that owns its backend can overtake the queue.
            other_backends.add(other_backend := other_query.result())
        finally:
            other_query.cancel()
        if other_backend == backend or len(other_backends) > 1:
            return True
        if other_backend[1] != backend[1]:
            return None
    return False


async def _fetch_backend(driver: AsyncpgAdapter) -> _Backend:
    return tuple(await driver.fetch_text_row(InternalBatch([_BACKEND_SQL], is_cached=False)))
