"""A pgqueuer worker that survives a database restart, with pgqueuer itself unchanged."""

import argparse
import asyncio
import logging
from contextlib import ExitStack, asynccontextmanager
from datetime import timedelta

import pgqueuer
from pgqueuer import AsyncpgDriver, Job, PgQueuer, Queries

from asyncpg_resilient import ResilientConnection
from asyncpg_resilient.testing import Postgres


@asynccontextmanager
async def open_worker(dsn):
    # pgqueuer stops only between calls, so in an outage a long wait_timeout delays SIGTERM.
    async with ResilientConnection(dsn, wait_timeout=5) as db:
        # Not AsyncpgPoolDriver, even for a ResilientPool: it listens on a connection from
        # acquire(), and only a LISTEN made through the client is restored after a disconnect.
        queue = PgQueuer(AsyncpgDriver(db))

        @queue.entrypoint("greet")
        async def print_greeting(job: Job) -> None:
            print(f"hello, {job.payload.decode()}", flush=True)

        yield queue


async def main(dsn):
    async with ResilientConnection(dsn) as db:
        queries = Queries(AsyncpgDriver(db))
        if not await queries.schema_is_installed():
            await queries.install()
        await queries.enqueue("greet", b"world")

    await pgqueuer.run(  # until SIGTERM or Ctrl-C
        lambda: open_worker(dsn),
        # Its manager stops on any error, and two still reach it: OutcomeUnknownError, when the
        # response to a write is lost, and DatabaseUnavailableError, after a long outage.
        restart_on_failure=True,
        restart_delay=timedelta(seconds=0.5),
        # A job whose dequeue response was lost is dequeued again after this timeout.
        heartbeat_timeout=timedelta(seconds=5),
        # pgqueuer does not handle gaps. This poll finds a job whose notification was lost.
        dequeue_timeout=timedelta(seconds=5),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    dsn = parser.parse_args().dsn
    logging.basicConfig()  # without it, pgqueuer does not log its restarts
    with ExitStack() as stack:
        if dsn is None:
            postgres = stack.enter_context(Postgres())
            dsn = postgres.dsn
            insert_sql = (
                "INSERT INTO pgqueuer (priority, status, entrypoint, payload) "
                "VALUES (0, 'queued', 'greet', 'you')"
            )
            print(f'Try: {postgres.bin_dir}/psql {dsn} -c "{insert_sql}"', flush=True)
        asyncio.run(main(dsn))
