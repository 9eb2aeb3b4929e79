"""Helpers that the tests of durable channels share. Their channel is "c", and their reader "n"."""

import asyncio
import subprocess
from pathlib import Path

from support import wait_until

from asyncpg_resilient import Gap

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
# It has no unique index, so a duplicate would be stored.
RESULTS_TABLE_SQL = (
    "CREATE TABLE results (ordinal bigint GENERATED ALWAYS AS IDENTITY, payload text)"
)


def describe_items(items):
    """Return each message's payload, and each gap's reason in brackets."""
    return [f"[{item.reason}]" if isinstance(item, Gap) else item.payload for item in items]


async def read_items(stream, item_count):
    """Return `describe_items` of the stream's next items."""
    async with asyncio.timeout(20):
        return describe_items([await anext(stream) for _ in range(item_count)])


def create_series(count):
    """Return the payloads of `publish_series`."""
    return [str(number) for number in range(1, count + 1)]


async def publish_series(conn, count, payload_sql="n::text"):
    """Publish `count` messages in one transaction."""
    await conn.execute(
        f"SELECT resilient.publish('c', {payload_sql}) FROM generate_series(1, {count}) n"
    )


def publish_payloads(postgres, *payloads):
    """Publish each payload in its own transaction, on a session of the test kit."""
    postgres.sql("".join(f"SELECT resilient.publish('c', '{payload}');" for payload in payloads))


async def expire_messages(conn, *payloads):
    """Make the messages with these payloads older than the default retention."""
    await conn.execute(
        "UPDATE resilient.messages SET published_at = now() - '8 days'::interval"
        " WHERE payload = ANY($1)",
        payloads,
    )


async def fetch_stored_payloads(conn):
    rows = await conn.fetch("SELECT payload FROM resilient.messages ORDER BY seq")
    return [row[0] for row in rows]


def get_stored_position(postgres):
    return int(postgres.sql("SELECT handled_id FROM resilient.readers"))


async def insert_results(conn, messages):
    """A `consume` handler that appends the payloads to the table `results`."""
    payloads = [message.payload for message in messages]
    await conn.execute("INSERT INTO results (payload) SELECT unnest($1::text[])", payloads)


def get_results(postgres):
    return postgres.sql("SELECT payload FROM results ORDER BY ordinal").splitlines()


async def create_detached_standby(postgres):
    """Return a standby that has all commits so far, and receives no further ones."""
    standby = await asyncio.to_thread(postgres.standby)
    standby.configure(primary_conninfo="")
    await wait_until(lambda: postgres.sql("SELECT count(*) FROM pg_stat_replication") == "0")
    return standby


def fail_over(postgres, standby, proxy):
    postgres.crash()
    standby.promote()
    proxy.retarget(standby.dsn)


def dump_schema(postgres, *options):
    """Return pg_dump's output for the schema `resilient`."""
    command = [postgres.bin_dir / "pg_dump", "--no-owner", "--schema=resilient", *options]
    process = subprocess.run(
        [*command, postgres.dsn], check=True, capture_output=True, encoding="utf-8"
    )
    return process.stdout


def read_fixture(format_version):
    """Return the dump of a database in this format. Never edit one: each format has its own."""
    return (FIXTURE_DIRECTORY / f"durable-format-{format_version}.sql").read_text(encoding="utf-8")
