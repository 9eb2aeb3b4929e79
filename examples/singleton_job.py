"""A periodic job that runs in one process at a time. Start it as often as you like."""

import argparse
import asyncio
import os
import signal
from contextlib import ExitStack, suppress

from asyncpg_resilient import LockLostError, ResilientConnection
from asyncpg_resilient.testing import Postgres

SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('job_runs'));  -- The processes start concurrently.
CREATE TABLE IF NOT EXISTS job_runs (run_number int PRIMARY KEY, process_id int NOT NULL)
"""


async def run_job(conn):
    """Read, then write. Two processes in here at once would insert the same number."""
    run_number = await conn.fetchval("SELECT coalesce(max(run_number), 0) + 1 FROM job_runs")
    await conn.execute("INSERT INTO job_runs VALUES ($1, $2)", run_number, os.getpid())
    print(f"finished run {run_number}")


async def run_scheduler(dsn, interval):
    async with ResilientConnection(dsn) as db:
        await db.execute(SCHEMA, idempotent=True)
        while True:
            print("waiting for the lock")
            try:
                async with db.hold_lock("singleton-job") as lock:
                    while True:
                        # Not `db`: only on this connection can nothing commit after a loss.
                        await run_job(lock.connection)
                        await asyncio.sleep(interval)
            except LockLostError as error:
                print(error)


async def main(dsn, interval):
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, asyncio.current_task().cancel)
    with suppress(asyncio.CancelledError):
        await run_scheduler(dsn, interval)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    parser.add_argument("--interval", type=float, default=1.0, help="seconds between two runs")
    args = parser.parse_args()
    with ExitStack() as stack:
        if args.dsn is None:
            args.dsn = stack.enter_context(Postgres()).dsn
            print(f"Start another process with: python {__file__} {args.dsn}")
        asyncio.run(main(args.dsn, args.interval))
