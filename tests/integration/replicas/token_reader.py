"""A second process. For each input line "ID TOKEN" it prints the row of the given query."""

import asyncio
import sys

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool


async def serve_reads(dsn, query):
    async with ResilientPool(dsn, health_check_interval=0.5) as db, ReplicaPool(db) as replicas:
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            item_id, token = line.split()
            print(*await replicas.fetchrow(query, int(item_id), after=token), flush=True)


if __name__ == "__main__":
    asyncio.run(serve_reads(*sys.argv[1:]))
