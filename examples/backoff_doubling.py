"""Reconnect without limit, after 1, 2, 4, 8, 10, 10... seconds: python backoff_doubling.py DSN"""

import asyncio
import sys

from asyncpg_resilient import Backoff, ConnectionEvent, ResilientConnection

BACKOFF = Backoff(initial=1, factor=2, maximum=10, jitter=0)


def print_event(event: ConnectionEvent) -> None:
    if event.kind == "retrying":
        print(f"attempt {event.attempt} failed; next attempt in {event.delay:g} s", flush=True)
    else:
        print(event.kind, flush=True)


async def main(dsn: str) -> None:
    db = ResilientConnection(dsn, backoff=BACKOFF, wait_timeout=None, on_event=print_event)
    async with db:
        await db.wait_closed()  # your service runs here


asyncio.run(main(sys.argv[1]))
