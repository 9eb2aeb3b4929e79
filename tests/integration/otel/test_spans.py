"""The spans of `otel.instrument`, and the duration metric."""

import asyncio
import contextlib
import io

import asyncpg
import pytest
from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from support import count_sleeping_backends, create_single_session_client, wait_until

from asyncpg_resilient import OutcomeUnknownError, PoolTimeoutError, ResilientPool
from asyncpg_resilient.replicas import ReplicaPool
from asyncpg_resilient.testing import Postgres

OUTCOME = "asyncpg_resilient.outcome"
RETRY_COUNT = "asyncpg_resilient.retry_count"
WAIT_TIME = "asyncpg_resilient.wait_time"


@pytest.fixture
def postgres(server):
    server.sql("DROP TABLE IF EXISTS items; CREATE TABLE items (value int PRIMARY KEY)")
    return server


async def test_statement_span_and_duration_follow_semantic_conventions(sdk, client_class, proxy):
    async with sdk.instrument(client_class(proxy.dsn, name="shop")) as db:
        with sdk.tracer.start_as_current_span("request") as request:
            await db.fetch("SELECT * FROM items WHERE value = $1", 1)
            assert get_current_span() is request
    span = sdk.get_span("SELECT items")
    shared_attributes = {
        "db.system.name": "postgresql",
        "db.namespace": "postgres",
        "db.query.summary": "SELECT items",
        "db.client.connection.pool.name": "shop",
        "server.address": "127.0.0.1",
        "server.port": proxy.port,
        OUTCOME: "success",
    }
    assert dict(span.attributes) == shared_attributes | {
        "db.query.text": "SELECT * FROM items WHERE value = $1",
        RETRY_COUNT: 0,
        WAIT_TIME: sdk.get_point("wait_time").sum,
    }
    assert (span.kind, span.status.status_code) == (SpanKind.CLIENT, StatusCode.UNSET)
    assert span.parent.span_id == request.context.span_id
    duration = sdk.get_point("operation.duration")
    assert (dict(duration.attributes), duration.count) == (shared_attributes, 1)
    assert duration.sum > span.attributes[WAIT_TIME]


async def test_each_query_method_creates_one_span(sdk, db):
    sdk.instrument(sdk.instrument(db))
    await db.execute("INSERT INTO items VALUES (1)")
    await db.executemany("INSERT INTO items VALUES ($1)", [(2,), (3,)])
    await db.fetchmany("DELETE FROM items WHERE value = $1", iter([(2,), (3,)]))
    await db.fetchrow("TABLE items")
    await db.fetchval("SHOW port")
    await db.copy_records_to_table("items", records=[(4,)])
    await db.copy_to_table("items", source=io.BytesIO(b"5\n"))
    await db.copy_from_table("items", output=io.BytesIO())
    await db.copy_from_query("SELECT * FROM items", output=io.BytesIO())
    await db.notify("orders")
    await db.fetch(";")
    assert [(s.name, s.attributes.get("db.operation.batch.size")) for s in sdk.get_spans()] == [
        ("INSERT items", None),
        ("INSERT items", 2),
        ("DELETE items", None),
        ("TABLE items", None),
        ("SHOW", None),
        *[('COPY "items"', None)] * 3,
        ("SELECT items", None),
        ("SELECT", None),
        ("postgresql", None),
    ]


async def test_values_appear_in_no_span_or_metric(sdk, db):
    sdk.instrument(db)
    secret = "hunter2"

    async def raise_error(conn):
        raise ValueError(secret)

    async def raise_error_in_block():
        async with db.transaction() as conn:
            await raise_error(conn)

    await db.fetchval(t"SELECT {secret}::text, {secret:l} /* hunter2 */")
    await db.notify("orders", secret)
    for call in (
        db.fetchval("SELECT $1::text::int", secret),
        db.fetchval("SELECT $1::int", secret),
        db.execute("SELECT 'hunter2"),
        db.execute("DO $$ BEGIN RAISE 'hunter2'; END $$"),
        db.run_transaction(raise_error),
        raise_error_in_block(),
    ):
        with pytest.raises(Exception, match=secret):
            await call
    assert len(sdk.get_spans()) == 8
    assert secret not in "".join(span.to_json() for span in sdk.get_spans())
    assert secret not in sdk.reader.get_metrics_data().to_json()


@pytest.mark.parametrize(
    ("args", "error_type", "status_code"),
    [((0,), "22012", "22012"), (("a",), "asyncpg.exceptions.DataError", None)],
)
async def test_failed_statement_records_error_type(sdk, db, args, error_type, status_code):
    with pytest.raises(asyncpg.DataError):
        await sdk.instrument(db).fetchval("SELECT 1 / $1", *args)
    span = sdk.get_span("SELECT")
    assert span.status.status_code is StatusCode.ERROR
    for attributes in (span.attributes, sdk.get_point("operation.duration").attributes):
        assert (attributes["error.type"], attributes[OUTCOME]) == (error_type, "error")
        assert attributes.get("db.response.status_code") == status_code


async def test_retried_read_has_one_span_with_retry_count(sdk, db, proxy):
    proxy.cut_at("DataRow", containing="first attempt")
    await sdk.instrument(db).fetchval("SELECT 'first attempt'")
    (span,) = sdk.get_spans()
    assert (span.attributes[RETRY_COUNT], span.attributes[OUTCOME]) == (1, "success")


async def test_write_with_lost_response_has_unknown_outcome(sdk, db, proxy):
    proxy.cut_at("CommandComplete", containing="INSERT")
    with pytest.raises(OutcomeUnknownError):
        await sdk.instrument(db).execute("INSERT INTO items VALUES (1)")
    (span,) = sdk.get_spans()
    assert span.attributes[OUTCOME] == "unknown"
    assert span.attributes["error.type"] == "asyncpg_resilient.OutcomeUnknownError"


async def test_wait_time_is_recorded_for_each_waiter_also_after_timeout(sdk, postgres):
    async with sdk.instrument(ResilientPool(postgres.dsn, max_size=1)) as db:
        async with db.acquire():
            waiter = asyncio.create_task(db.fetchval("SHOW port"))
            await wait_until(lambda: db.stats().longest_wait > 0.1)
            with pytest.raises(PoolTimeoutError):
                await db.fetchval("SELECT 1", timeout=0.1)
        await waiter
    timed_out = sdk.get_span("SELECT").attributes
    assert timed_out[OUTCOME] == "not_applied"
    assert "db.response.status_code" not in timed_out
    assert 0 < timed_out[WAIT_TIME] < sdk.get_span("SHOW").attributes[WAIT_TIME] - 0.1
    assert sdk.get_point("wait_time").count == 2


async def test_cancelled_statement_ends_span_without_error_status(sdk, db, postgres):
    task = asyncio.create_task(sdk.instrument(db).fetchval("SELECT pg_sleep(60)"))
    await wait_until(lambda: count_sleeping_backends(postgres))
    task.cancel()
    await asyncio.wait([task])
    span = sdk.get_span("SELECT")
    assert (span.attributes[OUTCOME], span.status.status_code) == ("cancelled", StatusCode.UNSET)


async def test_run_transaction_span_counts_retries_and_contains_its_statements(sdk, db):
    attempts = []

    async def fail_twice(conn):
        attempts.append(await db.fetchval("SELECT 1"))
        if len(attempts) < 3:
            await conn.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    await sdk.instrument(db).run_transaction(fail_twice)
    span = sdk.get_span("run_transaction")
    assert (span.attributes[RETRY_COUNT], span.attributes[OUTCOME]) == (2, "success")
    assert span.attributes["db.namespace"] == "postgres"
    children = sdk.get_spans("SELECT")
    assert [child.parent.span_id for child in children] == [span.context.span_id] * 3
    assert [child.attributes[RETRY_COUNT] for child in children] == [0] * 3


async def test_transaction_span_contains_its_statements_and_reports_commit_error(sdk, db):
    await db.execute("CREATE TABLE tags (tag int UNIQUE INITIALLY DEFERRED)")
    with pytest.raises(asyncpg.UniqueViolationError):
        async with sdk.instrument(db).transaction():
            await db.execute("INSERT INTO tags VALUES (1), (1)")
    assert not get_current_span().get_span_context().is_valid
    await db.execute("DROP TABLE tags")
    span = sdk.get_span("transaction")
    assert sdk.get_span("INSERT tags").parent.span_id == span.context.span_id
    assert span.attributes["error.type"] == "23505"
    assert sdk.get_point("operation.duration", "transaction").count == 1


async def test_transaction_in_async_generator_is_not_parent_of_consumer(sdk, postgres):
    async def generate_rows(db):
        async with db.transaction():
            yield await db.fetchval("SHOW port")

    async with sdk.instrument(ResilientPool(postgres.dsn)) as db:
        async for _ in generate_rows(db):
            await db.fetchval("SELECT 1")
    assert sdk.get_span("SELECT").parent is None
    assert sdk.get_span("transaction").attributes[OUTCOME] == "success"


async def test_transaction_exited_in_another_task_ends_span(sdk, db):
    stack = contextlib.AsyncExitStack()
    await asyncio.create_task(stack.enter_async_context(sdk.instrument(db).transaction()))
    await stack.aclose()
    assert sdk.get_span("transaction").attributes[OUTCOME] == "success"


async def test_acquire_span_ends_when_caller_has_connection(sdk, db):
    async with sdk.instrument(db).acquire() as conn:
        assert len(sdk.get_spans("acquire")) == 1
    conn = await db.acquire()
    await db.release(conn)
    assert [span.attributes["db.namespace"] for span in sdk.get_spans()] == ["postgres"] * 2
    assert not sdk.get_points("operation.duration")


async def test_instrumented_client_pipelines_and_each_call_has_its_own_span(
    sdk, client_class, postgres
):
    async def run_request(db, index):
        with sdk.tracer.start_as_current_span("request"):
            assert await db.fetchval("SELECT $1::int", index) == index

    async def is_batch_pipelined(db):
        sdk.exporter.clear()
        (entry,) = db._pool.entries
        write_count = entry.transport.write_count
        await asyncio.gather(*(run_request(db, index) for index in range(100)))
        return entry.transport.write_count - write_count < 50

    async with sdk.instrument(create_single_session_client(client_class, postgres.dsn)) as db:
        await wait_until(lambda: is_batch_pipelined(db))
    parent_ids = [span.parent.span_id for span in sdk.get_spans("SELECT")]
    assert sorted(parent_ids) == sorted(span.context.span_id for span in sdk.get_spans("request"))
    assert len(parent_ids) == 100


async def test_second_instrument_call_replaces_tracer_provider_across_reopen(sdk, db):
    other_sdk = type(sdk)()
    await sdk.instrument(other_sdk.instrument(db)).close()
    await (await db.open()).fetchval("SELECT 1")
    assert (len(sdk.get_spans()), len(other_sdk.get_spans())) == (1, 0)


async def test_replica_pool_span_names_server_of_each_read(sdk):
    async def read_port(**options):
        sdk.exporter.clear()
        port = await replicas.fetchval("SELECT current_setting('port')::int", **options)
        (span,) = sdk.get_spans()
        assert (span.attributes["server.port"], span.attributes[RETRY_COUNT]) == (port, 0)
        assert span.attributes[WAIT_TIME] > 0
        assert span.attributes["db.client.connection.pool.name"] == "shop replicas"
        return port

    async def has_read_on_standby():
        return await read_port() == standby.port

    with Postgres() as primary:
        standby = primary.standby()
        async with (
            sdk.instrument(ResilientPool(primary.dsn, name="shop")) as db,
            ReplicaPool(db, standby.dsn) as replicas,
        ):
            sdk.instrument(replicas)
            await wait_until(has_read_on_standby)
            await read_port(after=await replicas.get_consistency_token())
            sdk.exporter.clear()
            async with replicas.transaction(), replicas.acquire():
                pass
    assert [span.name for span in sdk.get_spans()] == ["acquire", "transaction"]
