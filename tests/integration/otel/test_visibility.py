"""Tools that observe asyncpg see each statement of the user once, and none of the library."""

import asyncio

import asyncpg
import pytest
import sentry_sdk
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor
from sentry_sdk.integrations.asyncpg import AsyncPGIntegration
from support import create_single_session_client, wait_until

from asyncpg_resilient import OutcomeUnknownError, durable

HEALTH_CHECK = {"health_check_interval": 0.05, "health_check_timeout": 5}


class Observer:
    """`get_queries` returns what a tool has seen, for a client that is created with `options`."""

    def __init__(self, get_queries, **options):
        self.options = options
        self._get_queries = get_queries

    async def get_queries(self):
        await asyncio.sleep(0)  # asyncpg calls a query logger in the next iteration of the loop
        introspection_markers = ("typeinfo_tree", "current_setting('jit')", "set_config('jit'")
        return [q for q in self._get_queries() if not any(m in q for m in introspection_markers)]


@pytest.fixture
def postgres(server):
    server.sql("DROP SCHEMA IF EXISTS resilient CASCADE")
    server.sql("DROP TABLE IF EXISTS items; CREATE TABLE items (value int)")
    return server


@pytest.fixture
def opentelemetry_observer(sdk):
    AsyncPGInstrumentor().instrument(tracer_provider=sdk.tracer_provider)
    yield Observer(lambda: [span.attributes["db.statement"] for span in sdk.get_spans()])
    AsyncPGInstrumentor().uninstrument()


@pytest.fixture
def sentry_observer(monkeypatch):
    spans = []

    class MemoryTransport(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "span":
                    spans.extend(item.payload.json["items"])

    def get_queries():
        sentry_sdk.flush()
        spans.sort(key=lambda span: span["start_timestamp"])
        return [span["name"] for span in spans if "db.query.text" in span["attributes"]]

    # Sentry patches asyncpg once for each process, and has no function that reverts it.
    monkeypatch.setattr(sentry_sdk.integrations, "_processed_integrations", set())
    for owner, names in (
        (asyncpg.Connection, ("execute", "_execute", "_executemany", "prepare")),
        (asyncpg.cursor.BaseCursor, ("_bind_exec", "_exec")),
        (asyncpg.connect_utils, ("_connect_addr",)),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=MemoryTransport,
        traces_sample_rate=1,
        default_integrations=False,
        integrations=[AsyncPGIntegration()],
    )
    yield Observer(get_queries)
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def query_logger_observer():
    queries = []

    async def connect(*args, **kwargs):
        conn = await original_connect(*args, **kwargs)
        conn.add_query_logger(lambda record: queries.append(record.query))
        return conn

    # `init` would miss the statements before it, and the sessions that it does not run on.
    original_connect = asyncpg.connect
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(asyncpg, "connect", connect)
        yield Observer(lambda: queries)


@pytest.fixture
def connection_class_observer():
    queries = []

    def create_override(name):
        async def record_query(self, query, *args, **kwargs):
            queries.append(query)
            return await getattr(asyncpg.Connection, name)(self, query, *args, **kwargs)

        return record_query

    names = ("execute", "executemany", "fetch", "fetchmany", "fetchrow", "fetchval", "prepare")
    overrides = {name: create_override(name) for name in names}
    connection_class = type("RecordingConnection", (asyncpg.Connection,), overrides)
    return Observer(lambda: queries, connection_class=connection_class)


@pytest.fixture(params=["opentelemetry", "sentry", "query_logger", "connection_class"])
def observer(request):
    return request.getfixturevalue(f"{request.param}_observer")


async def wait_for_health_checks(db):
    """Wait until each session has been written to three times."""
    initial_counts = {entry: entry.transport.write_count for entry in db._pool.entries}
    await wait_until(
        lambda: all(entry.transport.write_count >= n + 3 for entry, n in initial_counts.items())
    )


async def do_nothing(*args):
    pass


async def run_library_statements(db, proxy):
    """Cause each kind of the library's statements, without a statement of the user."""
    await wait_for_health_checks(db)
    async with db.subscribe("orders") as stream:
        reconnect_count = db.stats().reconnects
        proxy.cut()
        await anext(stream)
        await wait_until(lambda: db.stats().reconnects > reconnect_count and db.is_connected)
    async with db.acquire():
        pass
    async with db.hold_lock("report"):
        pass
    await db.run_transaction(do_nothing)
    async with db.transaction(isolation="serializable"):
        pass
    with pytest.raises(ZeroDivisionError):
        async with db.transaction():
            raise ZeroDivisionError
    await wait_for_health_checks(db)


@pytest.mark.parametrize("commit_log", [False, True])
async def test_library_statements_are_invisible(observer, client_class, proxy, commit_log):
    options = HEALTH_CHECK | observer.options
    async with client_class(proxy.dsn, commit_log=commit_log, **options) as db:
        await run_library_statements(db, proxy)
    assert await observer.get_queries() == []


async def test_recovery_statements_are_invisible(observer, client_class, proxy):
    read, write = "SELECT 'first attempt' FROM items", "INSERT INTO items VALUES (1)"
    async with client_class(proxy.dsn, **observer.options) as db:
        proxy.cut_at("Query", containing="COMMIT", when="answered")
        await db.run_transaction(lambda conn: conn.execute(write))
        proxy.cut_at("DataRow", containing="first attempt")
        await db.fetch(read)
        proxy.cut_at("CommandComplete", containing="INSERT")
        with pytest.raises(OutcomeUnknownError):
            await db.execute(write)
    # asyncpg removes the query loggers of a lost connection before it logs the failed attempt.
    assert await observer.get_queries() in ([write, read, read, write], [write, read])


async def test_idle_durable_reader_is_invisible(observer, client_class, postgres):
    async with client_class(postgres.dsn, **HEALTH_CHECK, **observer.options) as db:
        await durable.install(db)
        await durable.publish(db, "orders", "1")
        initial_queries, received = await observer.get_queries(), asyncio.Event()
        reader = await durable.listen(db, "orders", lambda _: received.set(), name="indexer")
        await received.wait()
        await wait_for_health_checks(db)
        await reader.close()
    assert await observer.get_queries() == initial_queries


async def test_instrumented_client_creates_no_span_for_library_statements(sdk, client_class, proxy):
    async with sdk.instrument(client_class(proxy.dsn, **HEALTH_CHECK)) as db:
        await durable.install(db)
        sdk.exporter.clear()
        await durable.listen(db, "orders", do_nothing, name="mailer")
        await run_library_statements(db, proxy)
    span_names = [span.name for span in sdk.get_spans()]
    assert span_names == ["acquire", "run_transaction", "transaction", "transaction"]


async def test_user_statements_are_visible_once(observer, client_class, postgres):
    async with client_class(postgres.dsn, **observer.options) as db:
        await db.execute("SELECT 0")
        await db.execute("SELECT $1::int", 1)
        await db.executemany("SELECT $1::int, 2", [(1,), (2,)])
        await db.fetch("SELECT 3")
        await db.fetchrow("SELECT 4")
        await db.fetchval(t"SELECT {'5'}")
        await db.run_transaction(lambda conn: conn.fetchval("SELECT 6"))
        async with db.transaction() as conn:
            await db.fetch("SELECT 7")
            await conn.execute("SELECT 8")
    assert await observer.get_queries() == [
        "SELECT 0",
        "SELECT $1::int",
        "SELECT $1::int, 2",
        "SELECT 3",
        "SELECT 4",
        "SELECT $1",
        "SELECT 6",
        "SELECT 7",
        "SELECT 8",
    ]


async def test_pipelined_statements_are_visible_once(observer, client_class, postgres):
    query, batch_size, call_count = "SELECT $1::int", 50, 0

    async def is_batch_pipelined(db):
        nonlocal call_count
        call_count += batch_size
        (entry,) = db._pool.entries
        write_count = entry.transport.write_count
        await asyncio.gather(*(db.fetchval(query, index) for index in range(batch_size)))
        is_pipelined = entry.transport.write_count - write_count < batch_size / 2
        return is_pipelined or "connection_class" in observer.options  # it disables pipelining

    async with create_single_session_client(client_class, postgres.dsn, **observer.options) as db:
        await wait_until(lambda: is_batch_pipelined(db))
    assert await observer.get_queries() == [query] * call_count


async def test_asyncpg_spans_are_children_of_call_spans(opentelemetry_observer, sdk, db):
    await sdk.instrument(db).fetch("SELECT * FROM items")
    await db.run_transaction(lambda conn: conn.execute("DELETE FROM items"))
    for attempt, call in (("SELECT", "SELECT items"), ("DELETE", "run_transaction")):
        assert sdk.get_span(attempt).parent.span_id == sdk.get_span(call).context.span_id
