"""Three replicas of a worker that turns each order into exactly one invoice. One is active."""

import argparse
import asyncio
import json
import os
import signal
import sys
from contextlib import ExitStack

from asyncpg_resilient import ResilientPool, durable
from asyncpg_resilient.testing import Postgres

MAX_ATTEMPTS = 3
SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('invoices'));  -- The replicas start concurrently.
CREATE TABLE IF NOT EXISTS invoices (message_id bigint NOT NULL, cents int NOT NULL);
CREATE TABLE IF NOT EXISTS dead_letters (message_id bigint NOT NULL, payload text, error text)
"""


def print_status(text):
    print(f"replica {os.getpid()}: {text}\n", end="", flush=True)


async def create_invoices(conn, messages):
    """Runs in the transaction that stores the reader's position, so it needs no deduplication."""
    try:
        async with conn.transaction():  # After an SQL error, this savepoint permits a dead letter.
            invoices = [(message.id, json.loads(message.payload)["cents"]) for message in messages]
            await conn.executemany("INSERT INTO invoices VALUES ($1, $2)", invoices)
    except Exception as error:
        # A failed batch is delivered again one message at a time, and `attempt` counts only
        # the failures of that message.
        message = messages[0]
        if message.attempt < MAX_ATTEMPTS:
            raise
        await conn.execute(
            "INSERT INTO dead_letters VALUES ($1, $2, $3)", message.id, message.payload, repr(error)
        )
        print_status(f"gave up on {message.payload!r} at attempt {message.attempt}")
    else:
        for _, cents in invoices:
            print_status(f"billed {cents}")


async def wait_for_stop_signal():
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    await stop_event.wait()


async def run_replica(dsn):
    # Closing the pool lets the running batch commit, and releases the lease to another replica.
    async with ResilientPool(dsn) as db:
        await durable.install(db)
        await db.execute(SCHEMA, idempotent=True)
        await durable.consume(db, "billing", create_invoices, name="biller")
        print_status("ready")
        await wait_for_stop_signal()


async def run_demo(dsn):
    """Publish three orders, and run three replicas as a process manager would."""
    async with ResilientPool(dsn) as db:
        await durable.install(db)
        for payload in ('{"cents": 100}', "not JSON", '{"cents": 200}'):
            await durable.publish(db, "billing", payload)
    command = sys.executable, __file__, dsn, "--replica"
    replicas = [await asyncio.create_subprocess_exec(*command) for _ in range(3)]
    await wait_for_stop_signal()
    for process in replicas:
        if process.returncode is None:
            process.terminate()
    for process in replicas:
        await process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    parser.add_argument("--replica", action="store_true", help="run one replica; publish nothing")
    args = parser.parse_args()
    with ExitStack() as stack:
        if args.dsn is None:
            postgres = stack.enter_context(Postgres())
            args.dsn = postgres.dsn
            order = "SELECT resilient.publish('billing', json_build_object('cents', 5)::text)"
            print(f'Try: {postgres.bin_dir}/psql {postgres.dsn} -c "{order}"', flush=True)
        asyncio.run((run_replica if args.replica else run_demo)(args.dsn))
