"""Constants and helper functions that several test modules share."""

import asyncio
import inspect
import time

import trustme

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.testing import Postgres

BACKEND_PID_QUERY = "SELECT pg_backend_pid()"
# Client options that detect an unresponsive server within a second.
FAST_HEALTH_CHECK = {"health_check_interval": 0.2, "health_check_timeout": 0.5}


async def wait_until(condition, timeout=20):
    """Poll the sync or async `condition` until its result is truthy, and return that result."""
    started_at = time.monotonic()
    while True:
        polled_at = time.monotonic()
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        now = time.monotonic()
        assert now - started_at < timeout, f"still false after {timeout} s: {condition}"
        # In a long wait, a condition that queries the server would otherwise occupy a core.
        await asyncio.sleep(0.005 + min(4 * (now - polled_at), (now - started_at) / 10, 0.1))


def count_backends(postgres, where="true"):
    """Count the client backends that match `where`, except the one that runs this query."""
    return int(
        postgres.sql(
            "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' "
            f"AND pid <> pg_backend_pid() AND ({where})"
        )
    )


def count_sleeping_backends(postgres):
    """Count the client backends that are executing `pg_sleep`."""
    return count_backends(postgres, "wait_event = 'PgSleep'")


def count_rows(postgres, table):
    return int(postgres.sql(f"SELECT count(*) FROM {table}"))


def get_sorted_values(postgres, table):
    """Return the values of `table`, which has one integer column, in ascending order."""
    return [int(value) for value in postgres.sql(f"TABLE {table} ORDER BY 1").split()]


def get_library_tasks():
    """Return the unfinished tasks that the library started on the running event loop."""
    return [task for task in asyncio.all_tasks() if task.get_name().startswith("asyncpg_resilient")]


def create_single_session_client(client_class, dsn, **options):
    """Return a client with at most one query session, whether it is a connection or a pool."""
    if client_class is ResilientPool:
        options["max_size"] = 1
    return client_class(dsn, **options)


def create_tls_server():
    """Return a `Postgres`, not yet started, with a certificate from a new, untrusted CA."""
    certificate = trustme.CA().issue_cert("127.0.0.1")
    server = Postgres(settings={"ssl": True})
    server.write_file("server.crt", certificate.cert_chain_pems[0].bytes())
    server.write_file("server.key", certificate.private_key_pem.bytes())
    return server
