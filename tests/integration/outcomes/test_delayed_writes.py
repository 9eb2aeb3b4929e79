"""A write that is delayed on its way to a pooler never commits after an error that is final."""

import asyncio
from urllib.parse import urlsplit

import pytest
from support import count_rows, count_sleeping_backends, wait_until

from asyncpg_resilient import OutcomeUnknownError, ResilientPool

INSERT = "INSERT INTO payments VALUES (1)"


class DelayingRelay:
    """Forwards connections to `pgbouncer`. At `marker` it drops the client, and holds its data."""

    def __init__(self, pgbouncer, marker):
        self.is_holding, self.release = asyncio.Event(), asyncio.Event()
        self.search_count = 0  # the writes that search `pg_stat_activity` for a lost statement
        self._pgbouncer, self._marker, self._tasks = pgbouncer, marker, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay_connection, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.dsn = (
            urlsplit(self._pgbouncer.dsn)._replace(netloc=f"postgres@127.0.0.1:{port}").geturl()
        )
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _relay_connection(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._pgbouncer.port)

        async def forward_responses():
            while data := await reader.read(65536):
                if not client_writer.is_closing():
                    client_writer.write(data)

        self._tasks |= {asyncio.current_task(), asyncio.create_task(forward_responses())}
        try:
            while data := await client_reader.read(65536):
                self.search_count += b"COPY (" in data  # a parameter of each search
                if self._marker in data and not self.is_holding.is_set():
                    self.is_holding.set()
                    client_writer.transport.abort()
                    await self.release.wait()
                    writer.write(data)
                    await asyncio.Future()  # The pooler sees no disconnect.
                writer.write(data)
        except ConnectionError, asyncio.CancelledError:
            pass
        finally:
            writer.close()
            client_writer.close()


async def insert_in_transaction(pool):
    async with pool.transaction() as conn:
        await conn.execute(INSERT)
        await conn.prepare("SELECT 1", name="one")  # The backend now shows this text, as active.


def insert_with_argument(pool):
    return pool.execute("INSERT INTO payments VALUES (length($1))", "delayed")


def insert_many(pool):
    rows = [("x" * 40_000,)] * 8 + [("delayed",)]  # several writes
    return pool.executemany("INSERT INTO payments SELECT 1 WHERE $1 = 'delayed'", rows)


async def wait_for_searches(relay, call):
    """Fail unless `call` keeps waiting for its lost statement."""
    # A client that does not wait for the backend searches three times.
    expected_count = relay.search_count + 5
    await wait_until(lambda: call.done() or relay.search_count > expected_count)
    assert not call.done()


@pytest.fixture
def postgres(server):
    server.sql(
        """DROP TABLE IF EXISTS payments, gate; CREATE TABLE payments (n int); CREATE TABLE gate ();
        CREATE OR REPLACE PROCEDURE pay_after_commit(label text) LANGUAGE plpgsql AS $$ BEGIN
            COMMIT;
            WHILE NOT EXISTS (TABLE gate) LOOP PERFORM pg_sleep(0.01); END LOOP;
            INSERT INTO payments VALUES (1);
        END $$"""
    )
    return server


@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_delayed_simple_query_raises_error_that_is_not_final(postgres, start_pgbouncer, mode):
    async with (
        DelayingRelay(start_pgbouncer(postgres, mode), b"INSERT") as relay,
        ResilientPool(relay.dsn) as pool,
    ):
        with pytest.raises(OutcomeUnknownError, match="may still commit"):
            await pool.execute(INSERT)
        assert count_rows(postgres, "payments") == 0
        relay.release.set()
        await wait_until(lambda: count_rows(postgres, "payments"))


@pytest.mark.parametrize("track_activities", ["on", "off"])
@pytest.mark.parametrize(
    ("write", "marker"),
    [
        (insert_with_argument, b"delayed"),
        (insert_many, b"\x07delayed"),
        (insert_in_transaction, b"COMMIT"),
    ],
)
async def test_delayed_write_with_assigned_backend_ends_before_final_error(
    postgres, start_pgbouncer, write, marker, track_activities
):
    options = f"connect_query='SET track_activities = {track_activities}'"
    pgbouncer = start_pgbouncer(postgres, "transaction", options)
    async with DelayingRelay(pgbouncer, marker) as relay, ResilientPool(relay.dsn) as pool:
        call = asyncio.create_task(write(pool))
        await wait_for_searches(relay, call)
        relay.release.set()
        with pytest.raises(OutcomeUnknownError) as caught:
            await call
        assert "may still commit" not in str(caught.value)
        assert count_rows(postgres, "payments") == 1


async def test_delayed_procedure_that_commits_ends_before_final_error(postgres, start_pgbouncer):
    pgbouncer = start_pgbouncer(postgres, "transaction")
    async with DelayingRelay(pgbouncer, b"delayed") as relay, ResilientPool(relay.dsn) as pool:
        call = asyncio.create_task(pool.execute("CALL pay_after_commit($1)", "delayed"))
        await wait_for_searches(relay, call)
        relay.release.set()
        try:
            await wait_until(lambda: count_sleeping_backends(postgres))
            await wait_for_searches(relay, call)
        finally:
            postgres.sql("INSERT INTO gate DEFAULT VALUES")
        with pytest.raises(OutcomeUnknownError) as caught:
            await call
        assert "may still commit" not in str(caught.value)
        assert count_rows(postgres, "payments") == 1


@pytest.mark.parametrize(
    ("mode", "options", "statement"),
    [
        ("transaction", {}, ["UPDATE payments SET n = length('delayed')"]),
        ("transaction", {}, ["BEGIN; UPDATE payments SET n = length('delayed'); COMMIT"]),
        ("session", {"statement_cache_size": 9}, ["UPDATE payments SET n = length($1)", "delayed"]),
    ],
    ids=["simple query", "script", "cached statement"],
)
async def test_idempotent_write_is_retried_only_after_its_delayed_attempt(
    postgres, start_pgbouncer, mode, options, statement
):
    postgres.sql(INSERT)
    async with (
        DelayingRelay(start_pgbouncer(postgres, mode), b"delayed") as relay,
        ResilientPool(relay.dsn, max_size=1, **options) as pool,
    ):
        await pool.execute("UPDATE payments SET n = length($1)", "cached")
        call = asyncio.create_task(pool.execute(*statement, idempotent=True))
        await wait_for_searches(relay, call)
        relay.release.set()
        await call
        assert pool.stats().retries == 1
    assert postgres.sql("TABLE payments") == "7"


@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_idempotent_statement_on_reserved_backend_runs_outside_transaction_block(
    postgres, start_pgbouncer, mode
):
    postgres.sql("INSERT INTO gate DEFAULT VALUES")
    async with ResilientPool(start_pgbouncer(postgres, mode).dsn) as pool:
        for statement, expected_tag in [
            ("VACUUM payments", "VACUUM"),
            ("CALL pay_after_commit('')", "CALL"),
            (f"BEGIN ISOLATION LEVEL SERIALIZABLE; {INSERT}; COMMIT", "COMMIT"),
        ]:
            assert await pool.execute(statement, idempotent=True) == expected_tag
    assert count_rows(postgres, "payments") == 2
