"""A process that writes rows for as long as it holds a lock, and then competes for it again."""

import asyncio
import itertools
import os
import sys

from asyncpg_resilient import LockLostError, ResilientPool

INSERT_QUERY = "INSERT INTO job_writes (process_id, term) VALUES ($1, $2)"


async def run_worker(dsn):
    async with ResilientPool(dsn, health_check_interval=0.1, health_check_timeout=0.5) as db:
        print("ready", flush=True)
        for term in itertools.count():
            try:
                async with db.hold_lock("job") as lock:
                    while True:
                        await lock.connection.execute(INSERT_QUERY, os.getpid(), term)
                        await asyncio.sleep(0.01)
            except LockLostError:
                print("lost", flush=True)
                await asyncio.to_thread(sys.stdin.readline)  # until another process has the lock


if __name__ == "__main__":
    asyncio.run(run_worker(sys.argv[1]))
