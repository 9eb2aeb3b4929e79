"""Deleting expired messages in the background."""

import asyncio

from .._client.base import ResilientClient
from ._routines import fetch_rows, retry_until_success

# Each call is short, so that it delays no other call on a `ResilientConnection` for long.
PRUNE_SQL = "CALL resilient.prune($1, 0.02)"
RETENTION_SQL = "SELECT retention FROM resilient.settings"
INITIAL_DELAY = 1.0  # A reader that starts behind the retention can read before the first pruning.
MIN_PRUNE_INTERVAL = 1.0
MAX_PRUNE_INTERVAL = 300.0


async def run_retention_loop(db: ResilientClient) -> None:
    """Prune all channels every half retention, until cancelled."""

    async def prune_channels() -> float:
        resume_at = None
        while (resume_at := (await fetch_rows(db, PRUNE_SQL, resume_at))[0][0]) is not None:
            pass
        return float((await fetch_rows(db, RETENTION_SQL))[0][0].total_seconds())

    await asyncio.sleep(INITIAL_DELAY)
    while True:
        retention = await retry_until_success(db._context, "prune durable channels", prune_channels)
        await asyncio.sleep(min(max(retention / 2, MIN_PRUNE_INTERVAL), MAX_PRUNE_INTERVAL))
