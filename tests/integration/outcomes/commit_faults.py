"""Helpers that lose a COMMIT, and stage what happens to the server before the client returns."""

import asyncio
import contextlib

import psutil
import pytest
from support import wait_until

from asyncpg_resilient.testing import Postgres

WAL_FUNCTIONS = {
    "pg_current_wal_lsn": "pg_lsn",
    "pg_current_wal_insert_lsn": "pg_lsn",
    "pg_last_wal_replay_lsn": "pg_lsn",
    "pg_last_xact_replay_timestamp": "timestamptz",
}

# Whether the server received the COMMIT determines which attempt commits.
parametrize_commit_delivery = pytest.mark.parametrize(
    ("when", "expected_attempt"), [("before", 2), ("answered", 1)]
)


@contextlib.contextmanager
def create_payments_server(**settings):
    # Only a commit flushes WAL, so a crash loses exactly the uncommitted transactions.
    no_background_flush = {"wal_writer_delay": "10s", "bgwriter_delay": "10s", "autovacuum": False}
    with Postgres(settings=no_background_flush | settings) as server:
        server.sql("CREATE TABLE payments (attempt int); CREATE TABLE others (n int)")
        yield server


def disable_wal_functions(postgres):
    """Make the WAL functions raise, as on Aurora. The originals get the prefix `real_`."""
    for name, result_type in WAL_FUNCTIONS.items():
        postgres.sql(
            f"""ALTER FUNCTION {name} RENAME TO real_{name};
            CREATE FUNCTION pg_catalog.{name}() RETURNS {result_type} LANGUAGE plpgsql
                AS 'BEGIN RAISE feature_not_supported; END'"""
        )


class Payment:
    """A transaction function that inserts and returns its attempt number."""

    def __init__(self):
        self.attempt_count = 0

    async def __call__(self, conn):
        self.attempt_count += 1
        self.xid = await conn.fetchval(
            "INSERT INTO payments VALUES ($1) RETURNING pg_current_xact_id()", self.attempt_count
        )
        return self.attempt_count


async def lose_commit(db, proxy, payment, when, fault="reset"):
    """Start `payment`, cut its COMMIT, and refuse connections until `proxy.heal()`."""
    cut = proxy.cut_at("Query", containing="COMMIT", when=when, by=fault, then="refuse")
    call = asyncio.create_task(db.run_transaction(payment))
    await wait_until(cut.is_set)
    return call


def reuse_xid(postgres, xid):
    """Commit unrelated transactions until one of them has been assigned `xid`."""
    assert int(postgres.sql("SELECT pg_snapshot_xmax(pg_current_snapshot())")) <= xid
    postgres.sql("INSERT INTO others SELECT generate_series(1, 100);" * 10)
    assert postgres.sql(f"SELECT pg_xact_status('{xid}')") == "committed"


async def wait_for_replay(standby, primary):
    lsn = primary.sql("SELECT pg_current_wal_flush_lsn()")
    await wait_until(lambda: standby.sql(f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'") == "t")


async def stop_streaming(standby):
    standby.configure(primary_conninfo="")
    await wait_until(lambda: standby.sql("SELECT count(*) FROM pg_stat_wal_receiver") == "0")


def fail_over(primary, standby, proxy):
    primary.crash()
    standby.promote()
    proxy.retarget(standby.dsn)


async def crash_and_start(postgres):
    postgres.crash()
    postgres.start()


async def crash_one_backend(postgres):
    """The postmaster keeps its start time, and restarts all other processes."""
    start_count = postgres.log.count("ready to accept connections")
    pid = postgres.sql("SELECT pid FROM pg_stat_activity WHERE state = 'idle in transaction'")
    psutil.Process(int(pid)).kill()
    await wait_until(lambda: postgres.log.count("ready to accept connections") > start_count)
