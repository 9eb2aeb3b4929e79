"""Exit after ten failed attempts, five seconds apart: python backoff_give_up.py DSN"""

import asyncio
import logging
import sys

from asyncpg_resilient import Backoff, DatabaseUnavailableError, ResilientConnection

BACKOFF = Backoff(initial=5, factor=1, jitter=0, max_attempts=10)


async def main(dsn: str) -> None:
    # Ten attempts take longer than the default wait_timeout, at which open() would raise.
    async with ResilientConnection(dsn, backoff=BACKOFF, wait_timeout=None) as db:
        await db.wait_closed()  # raises after max_attempts; run your service concurrently


logging.basicConfig(level=logging.INFO)
try:
    asyncio.run(main(sys.argv[1]))
except DatabaseUnavailableError as error:
    sys.exit(str(error))  # exit status 1, for systemd or Kubernetes
