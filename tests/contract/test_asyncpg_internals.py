"""The undocumented asyncpg behavior that the `_driver` package relies on.

The tests use plain asyncpg, so a failure means that asyncpg has changed. Each section comment names
the code that depends on the behavior.
"""

import ast
import asyncio
import contextlib
import inspect
import io
import re
import ssl
from datetime import date, datetime
from pathlib import Path

import asyncpg
import pytest
import trustme
from asyncpg import connect_utils
from asyncpg.pool import PoolConnectionProxy
from asyncpg.protocol import Protocol
from support import count_backends, count_sleeping_backends, create_tls_server, wait_until

import asyncpg_resilient
from asyncpg_resilient._driver.staleness import is_encoding_error
from asyncpg_resilient._driver.transport import MonitoredTransport

SYNC = b"S\0\0\0\4"


@pytest.fixture(scope="module")
def postgres():
    with create_tls_server() as server:
        yield server


class CallRecorder:
    """Forwards each call to an event loop or transport, and records it."""

    def __init__(self, target):
        self.target = target
        self.names = set()
        self.calls = []

    def __getattr__(self, name):
        self.names.add(name)
        method = getattr(self.target, name)

        def record_call(*args, **kwargs):
            result = method(*args, **kwargs)
            self.calls.append((name, args, kwargs, result))
            return result

        return record_call

    def get_results(self, name):
        return [result for called_name, _, _, result in self.calls if called_name == name]

    def get_writes(self):
        """Return the bytes of each `write` and `writelines` call."""
        return [
            b"".join(args[0]) if name == "writelines" else bytes(args[0])
            for name, args, _, _ in self.calls
            if name.startswith("write")
        ]


class LoopRecorder(CallRecorder):
    """Replaces the adapter's loop proxy, and wraps the transport in a `CallRecorder`."""

    def __init__(self):
        super().__init__(asyncio.get_running_loop())

    async def create_connection(self, factory, host, port):
        protocol = factory()
        transport, _ = await self.target.create_connection(asyncio.Protocol, host, port)
        transport.set_protocol(protocol)
        self.transport = CallRecorder(transport)
        protocol.connection_made(self.transport)
        return self.transport, protocol


@pytest.fixture
async def connect(postgres):
    connections = []

    async def connect(**options):
        connections.append(await asyncpg.connect(postgres.dsn, **{"ssl": False, **options}))
        return connections[-1]

    yield connect
    for conn in connections:
        conn.terminate()


@pytest.fixture
async def conn(connect):
    return await connect()


def test_each_private_name_that_the_driver_uses_exists_in_asyncpg():
    """A renamed private method would otherwise turn an override into dead code."""
    used_names, own_names = set(), set()
    for path in (Path(asyncpg_resilient.__file__).parent / "_driver").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
                is_definition = is_on_self and isinstance(node.ctx, ast.Store)
                is_on_super = isinstance(node.value, ast.Call)
                if is_on_super or not is_definition:
                    used_names.add((node.attr, is_on_super))
                if is_definition:
                    own_names.add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                own_names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own_names.add(node.id)
    asyncpg_directory = Path(asyncpg.__file__).parent
    source_paths = [*asyncpg_directory.glob("*.py"), *asyncpg_directory.glob("protocol/*.pyx")]
    asyncpg_names = set(re.findall(r"\w+", "".join(path.read_text() for path in source_paths)))
    private_names = {
        name
        for name, is_on_super in used_names
        if re.match("_[a-z]", name) and (is_on_super or name not in own_names)
    }
    assert {"_top_xact", "_get_statement"} <= private_names
    assert private_names - asyncpg_names == set()


# EventLoopProxy


@pytest.mark.parametrize("route", ["tcp", "tls", "unix"])
async def test_connect_opens_socket_through_given_loop(postgres, connect, route):
    loop = CallRecorder(asyncio.get_running_loop())
    host = str(postgres.socket_dir) if route == "unix" else postgres.host
    conn = await connect(loop=loop, host=host, port=postgres.port, ssl=route == "tls" and "require")
    connect_calls = [
        (name, len(args), set(kwargs))
        for name, args, kwargs, _ in loop.calls
        if "connection" in name or "tls" in name or "sock" in name
    ]
    assert (
        connect_calls
        == {
            "tcp": [("create_connection", 3, set())],
            "tls": [("create_connection", 3, set()), ("start_tls", 3, {"server_hostname"})],
            "unix": [("create_unix_connection", 2, set())],
        }[route]
    )
    assert conn._loop is loop


async def test_connect_with_direct_tls_passes_context_to_create_connection(connect):
    loop = CallRecorder(asyncio.get_running_loop())
    with contextlib.suppress(OSError):  # PostgreSQL before 17 does not support direct TLS.
        await connect(loop=loop, ssl="require", direct_tls=True)
    (options,) = [kwargs for name, _, kwargs, _ in loop.calls if name == "create_connection"]
    assert isinstance(options["ssl"], ssl.SSLContext)


async def test_connect_uses_transport_returned_by_loop(connect):
    loop = LoopRecorder()
    assert (await connect(loop=loop))._transport is loop.transport


# MonitoredTransport.create_future, and is_awaiting_response


@pytest.fixture
async def connection_and_futures(connect):
    """A connection, and a function that returns the futures it creates after connecting."""
    loop = CallRecorder(asyncio.get_running_loop())
    conn = await connect(loop=loop)
    conn._loop = loop.target  # As in the adapter: the protocol keeps its bound `create_future`.
    loop.calls.clear()
    return conn, lambda: loop.get_results("create_future")


async def test_query_creates_one_future_that_is_pending_until_response(
    connection_and_futures, connect
):
    conn, get_futures = connection_and_futures
    holder = await connect()
    await holder.execute("SELECT pg_advisory_lock(1)")
    query = asyncio.create_task(conn.execute("SELECT pg_advisory_xact_lock(1)"))
    await wait_until(get_futures)
    assert [future.done() for future in get_futures()] == [False]
    await holder.close()
    await query
    assert [future.done() for future in get_futures()] == [True]


async def test_cancel_creates_two_futures_that_are_pending_until_response(
    postgres, connection_and_futures
):
    conn, get_futures = connection_and_futures
    query = asyncio.create_task(conn.execute("SELECT pg_sleep(60)"))
    await wait_until(lambda: count_sleeping_backends(postgres))
    query.cancel()
    await asyncio.wait([query])
    assert [future.done() for future in get_futures()] == [True, False, False]
    await wait_until(lambda: all(future.done() for future in get_futures()))
    assert count_sleeping_backends(postgres) == 0


# MonitoredTransport.write and writelines


@pytest.fixture
async def recorded_connection(connect):
    """A connection with a table `t`, and the recorder of its transport."""
    conn = await connect(loop=LoopRecorder())
    await conn.execute("CREATE TEMP TABLE t (x text)")
    conn._transport.calls.clear()
    return conn, conn._transport


async def test_write_starts_at_message_boundary_and_parse_is_separate(recorded_connection):
    conn, recorder = recorded_connection
    await conn.execute("SELECT 1")
    await conn.fetch("SELECT 2")
    await conn.fetch("SELECT 2")
    query, parse, first, cached = recorder.get_writes()
    assert [data[:1] for data in (query, parse, first, cached)] == [b"Q", b"P", b"B", b"B"]
    assert first.endswith(SYNC)
    assert not parse.endswith(SYNC)


async def test_bind_without_statement_cache_starts_a_write(connect):
    conn = await connect(loop=LoopRecorder(), statement_cache_size=0)
    conn._transport.calls.clear()
    assert await conn.fetchval("SELECT $1::int", 1) == 1
    assert [data[:1] for data in conn._transport.get_writes()].count(b"B") == 1


async def test_cursor_fetch_write_starts_with_execute(recorded_connection):
    conn, recorder = recorded_connection
    async with conn.transaction():
        cursor = await conn.cursor("SELECT 1")
        await cursor.fetch(1)
        assert recorder.get_writes()[-1][:1] == b"E"


async def test_executemany_uses_writelines_and_only_last_batch_ends_with_sync(recorded_connection):
    conn, recorder = recorded_connection
    await conn.executemany("INSERT INTO t VALUES ($1)", [("x" * 40_000,)] * 10)
    batches = [args[0] for name, args, _, _ in recorder.calls if name == "writelines"]
    assert len(batches) > 1
    assert all(bytes(batch[0][:1]) == b"B" for batch in batches)
    assert [batch[-1][-5:] == SYNC for batch in batches] == [False] * (len(batches) - 1) + [True]


async def test_copy_in_writes_query_then_copy_data_then_copy_done(recorded_connection):
    conn, recorder = recorded_connection
    await conn.copy_records_to_table("t", records=[("x",)])
    await conn.copy_to_table("t", source=memoryview(b"x\n"))
    writes = [data for data in recorder.get_writes() if data[:1] != b"P"]
    assert [data[:1] for data in writes] == [b"Q", b"d", b"c"] * 2
    assert all(data[5:10] == b"COPY " and b" FROM STDIN " in data for data in writes[::3])


async def test_transport_wrapper_has_each_method_that_asyncpg_uses(recorded_connection):
    conn, recorder = recorded_connection
    await conn.executemany("INSERT INTO t VALUES ($1)", [("x" * 40_000,)] * 10)
    await conn.copy_from_table("t", output=lambda data: asyncio.sleep(0))
    await conn.close()
    assert {"write", "writelines", "pause_reading", "abort"} <= recorder.names
    assert {name for name in recorder.names if not hasattr(MonitoredTransport, name)} == set()


# MonitoredTransport.detach


async def test_connection_lost_fails_running_call_and_closes_connection(postgres, conn):
    transport = conn._transport
    query = asyncio.create_task(conn.execute("SELECT pg_sleep(0.5)"))
    await asyncio.sleep(0)
    transport.set_protocol(asyncio.Protocol())
    conn._protocol.connection_lost(cause := OSError("cut"))
    with pytest.raises(asyncpg.ConnectionDoesNotExistError) as caught:
        await query
    assert caught.value.__cause__ is cause
    assert conn.is_closed()
    transport.abort()
    await wait_until(lambda: count_backends(postgres) == 0)


async def test_blocked_writer_after_connection_lost_needs_resume_writing(recorded_connection):
    conn, recorder = recorded_connection
    protocol = conn._protocol
    protocol.pause_writing()
    copy = asyncio.create_task(conn.copy_to_table("t", source=memoryview(b"x\n")))
    await wait_until(recorder.get_writes)
    recorder.target.set_protocol(asyncio.Protocol())
    protocol.connection_lost(None)
    assert not (await asyncio.wait([copy], timeout=0.05))[0]
    protocol.resume_writing()
    with pytest.raises(asyncpg.ConnectionDoesNotExistError):
        await copy
    recorder.abort()


# connection_class


async def test_executemany_and_fetchmany_call_private_executemany(connect):
    calls = []

    class RecordingConnection(asyncpg.Connection):
        async def _executemany(self, query, *args, **kwargs):
            calls.append(query)
            return await super()._executemany(query, *args, **kwargs)

    conn = await connect(connection_class=RecordingConnection)
    await conn.executemany("SELECT $1::int", [(1,)])
    await conn.fetchmany("SELECT $1::text", [("1",)])
    assert calls == ["SELECT $1::int", "SELECT $1::text"]


async def test_executemany_cancelled_during_send_suppresses_cancellation(recorded_connection):
    """If this fails, `_interruptible` is no longer needed."""
    conn, recorder = recorded_connection
    conn._protocol.pause_writing()
    batch = asyncio.create_task(conn.executemany("SELECT $1::text", [("x" * 40_000,)] * 10))
    await wait_until(lambda: "writelines" in recorder.names)
    conn._protocol.pause_writing()
    batch.cancel()
    assert not (await asyncio.wait([batch], timeout=0.05))[0]
    recorder.abort()
    with pytest.raises(asyncpg.ConnectionDoesNotExistError):
        await batch


async def test_timeout_calls_cancel_current_command_with_positional_arguments(connect):
    calls = []

    class RecordingConnection(asyncpg.Connection):
        def _cancel_current_command(self, *waiters):
            super()._cancel_current_command(*waiters)
            calls.append([type(request) for request in self._cancellations])

    conn = await connect(connection_class=RecordingConnection)
    with pytest.raises(TimeoutError):
        await conn.execute("SELECT pg_sleep(60)", timeout=0.2)
    assert calls == [[asyncio.Task]]


async def test_copy_from_query_and_table_call_copy_out_with_positional_arguments(connect):
    statements = []

    class RecordingConnection(asyncpg.Connection):
        async def _copy_out(self, *args):
            statements.append(args[0])
            return await super()._copy_out(*args)

    conn = await connect(connection_class=RecordingConnection)
    await conn.copy_from_query("SELECT 1", output=io.BytesIO())
    await conn.copy_from_table("pg_am", output=io.BytesIO())
    assert len(statements) == 2


async def test_notification_without_listener_calls_process_notification(connect):
    notifications = []

    class NotificationConnection(asyncpg.Connection):
        def _process_notification(self, pid, channel, payload):
            notifications.append((pid, channel, payload))

    conn = await connect(connection_class=NotificationConnection)
    await conn.execute("LISTEN orders; NOTIFY orders, '42'")
    assert notifications == [(conn.get_server_pid(), "orders", "42")]


# tls_context


@pytest.mark.parametrize(
    ("mode", "expected_verification"),
    [("prefer", (ssl.CERT_NONE, False)), ("verify-full", (ssl.CERT_REQUIRED, True))],
)
def test_dsn_parser_builds_tls_context(tmp_path, mode, expected_verification):
    trustme.CA().cert_pem.write_to_path(root := tmp_path / "root.crt")
    parse = connect_utils._parse_connect_dsn_and_args
    names = inspect.signature(parse).parameters
    assert names.keys() <= inspect.signature(asyncpg.connect).parameters.keys()
    dsn = f"postgresql://app@127.0.0.1/shop?sslrootcert={root}"
    arguments = dict.fromkeys(names) | {
        "dsn": dsn,
        "password": "",
        "ssl": mode,
        "direct_tls": False,
    }
    context = parse(**arguments)[1].ssl
    assert (context.verify_mode, context.check_hostname) == expected_verification
    assert len(context.get_ca_certs()) == (mode == "verify-full")


# AsyncpgAdapter


async def test_protocol_is_in_transaction_detects_explicit_begin(conn):
    in_transaction = conn._protocol.is_in_transaction
    await conn.execute("BEGIN")
    assert in_transaction()
    assert conn._top_xact is None
    conn.terminate()
    assert in_transaction()  # The bound method outlives the connection.


async def test_transaction_after_clearing_top_xact_sends_begin(conn):
    await conn.transaction().start()
    await conn.execute("COMMIT")
    assert conn._top_xact is not None
    conn._top_xact = None
    async with conn.transaction():
        assert conn.is_in_transaction()


async def count_prepared_statements(conn):
    return await conn.fetchval(
        "SELECT count(*) FROM pg_prepared_statements WHERE statement = 'SELECT 42'"
    )


async def test_statement_cache_can_be_toggled_on_open_connection(connect):
    conn = await connect(statement_cache_size=7)
    assert conn._config.statement_cache_size == 7
    for enabled in (False, True):
        conn._stmt_cache_enabled = enabled
        await conn.fetch("SELECT 42")
        assert await count_prepared_statements(conn) == enabled


async def test_fetch_after_dropping_statement_cache_sends_parse(recorded_connection):
    conn, recorder = recorded_connection
    for _ in range(2):
        await conn.fetch("SELECT 42")
        conn._drop_local_statement_cache()
    assert sum(data[:1] == b"P" for data in recorder.get_writes()) == 2


async def test_fetch_after_clearing_type_cache_decodes_altered_type(conn):
    await conn.execute("CREATE TYPE pg_temp.pair AS (a int)")
    assert dict(await conn.fetchval("SELECT ROW(1)::pg_temp.pair")) == {"a": 1}
    await conn.execute("ALTER TYPE pg_temp.pair ADD ATTRIBUTE b int")
    conn._protocol.get_settings().clear_type_cache()
    assert dict(await conn.fetchval("SELECT ROW(1, 2)::pg_temp.pair")) == {"a": 1, "b": 2}


async def test_private_execute_can_bypass_custom_codec_and_record_class(connect):
    class Row(asyncpg.Record):
        pass

    conn = await connect(record_class=Row)
    await conn.set_type_codec("int4", schema="pg_catalog", encoder=str, decoder=lambda _: "custom")
    assert await conn.fetchval("SELECT 1") == "custom"
    options = {"ignore_custom_codec": True, "record_class": asyncpg.Record}
    rows = await conn._execute("SELECT generate_series(1, $1)", (2,), 0, None, **options)
    assert [(type(row), row[0]) for row in rows] == [(asyncpg.Record, 1), (asyncpg.Record, 2)]


async def test_check_open_on_closed_connection_raises_interface_error(conn):
    conn._check_open()
    conn.terminate()
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        conn._check_open()


async def test_cleared_listeners_are_not_called(conn):
    notifications = []
    await conn.add_listener("orders", lambda *args: notifications.append("old"))
    conn.add_log_listener(lambda *args: notifications.append("log"))
    await conn.execute("UNLISTEN *")
    conn._listeners.clear()
    conn._log_listeners.clear()
    await conn.add_listener("orders", lambda *args: notifications.append("new"))
    await conn.execute("DO $$ BEGIN RAISE NOTICE 'hello'; NOTIFY orders; END $$")
    assert await wait_until(lambda: notifications) == ["new"]


async def test_private_cancel_function_cancels_running_query(postgres, conn):
    query = asyncio.create_task(conn.execute("SELECT pg_sleep(60) AS external"))
    await wait_until(
        lambda: count_backends(postgres, "wait_event = 'PgSleep' AND query LIKE '%external'")
    )
    await connect_utils._cancel(
        loop=conn._loop,
        addr=conn._addr,
        params=conn._params,
        backend_pid=conn._protocol.backend_pid,
        backend_secret=conn._protocol.backend_secret,
    )
    with pytest.raises(asyncpg.QueryCanceledError):
        await query


async def test_cleanup_cancels_statement_cache_timers_and_is_idempotent(connect):
    loop = CallRecorder(asyncio.get_running_loop())
    conn = await connect(loop=loop)
    await conn.fetch("SELECT 42")
    (timer,) = loop.get_results("call_later")
    conn._cleanup()
    conn._cleanup()
    assert timer.cancelled()


# ConnectionProxy


async def test_pool_proxy_after_detach_raises_interface_error(conn):
    proxy = PoolConnectionProxy(holder := object(), conn)
    assert proxy._holder is holder
    assert isinstance(proxy, asyncpg.Connection)
    statement = await proxy.prepare("SELECT 1")
    assert await statement.fetchval() == 1
    proxy._detach()
    conn._on_release()
    for stale_call in (lambda: proxy.fetchval("SELECT 1"), lambda: statement.fetchval()):
        with pytest.raises(asyncpg.InterfaceError, match="released back to the pool"):
            await stale_call()
    assert await PoolConnectionProxy(holder, conn).fetchval("SELECT 1") == 1


async def test_connection_reaches_its_proxy_and_its_pool_only_through_overridden_methods(connect):
    calls = []

    class Connection(asyncpg.Connection):
        def _unwrap(self):
            return "proxy"

        def _drop_global_statement_cache(self):
            calls.append("statements")

        def _drop_global_type_cache(self):
            calls.append("types")

    conn = await connect(connection_class=Connection)
    await conn.reload_schema_state()
    conn.add_log_listener(lambda source, _: calls.append(source))
    await conn.execute("DO $$ BEGIN RAISE NOTICE 'text'; END $$")
    assert calls == ["types", "statements", "proxy"]


# SchemaRepairMixin


async def test_fetch_passes_through_execute_and_do_execute_with_a_cache_key(connect):
    calls = []

    class Connection(asyncpg.Connection):
        def _execute(self, query, args, *rest, **options):
            calls.append(("_execute", query, args))
            return super()._execute(query, args, *rest, **options)

        def _do_execute(self, query, executor, timeout, **options):
            calls.append(("_do_execute", sorted(options), self._stmt_exclusive_section._acquired))
            return super()._do_execute(query, executor, timeout, **options)

    conn = await connect(connection_class=Connection)
    assert await conn.fetchval("SELECT $1::int", 1) == 1
    assert calls == [
        ("_execute", "SELECT $1::int", (1,)),
        ("_do_execute", ["ignore_custom_codec", "record_class"], 1),
    ]
    statement = conn._stmt_cache.get(("SELECT $1::int", asyncpg.Record, False))
    assert [parameter.oid for parameter in statement._get_parameters()] == [23]


async def test_encoding_error_is_a_data_error_without_severity(conn):
    with pytest.raises(asyncpg.DataError) as raised:
        await conn.fetchval("SELECT $1::int", 2**40)
    assert is_encoding_error(raised.value)
    with pytest.raises(asyncpg.DataError) as raised:
        await conn.execute("DO $$ BEGIN RAISE SQLSTATE '22000'; END $$")
    assert not is_encoding_error(raised.value)


@pytest.mark.parametrize(
    ("type_name", "value", "stored_value"),
    [
        ("int", 1.5, 1),
        ("real", 16777217, 16777216),
        ("date", datetime(2027, 1, 2, 3), date(2027, 1, 2)),
    ],
)
async def test_encoder_rounds_without_an_error(conn, type_name, value, stored_value):
    assert await conn.fetchval(f"SELECT $1::{type_name}", value) == stored_value


# Multiplexer


async def test_second_protocol_runs_a_statement_that_the_connection_prepared(conn):
    class StandIn:
        def __init__(self):
            self._config, self.writes, self.cancel_waiters = conn._config, [], None

        def write(self, data):
            self.writes.append(bytes(data))

        def get_extra_info(self, name):
            return None

        def _cancel_current_command(self, *waiters):
            self.cancel_waiters = waiters

    loop, stand_in = asyncio.get_running_loop(), StandIn()
    statement = await conn._get_statement("SELECT $1::int", None)
    protocol = Protocol(conn._addr, loop.create_future(), conn._params, asyncpg.Record, loop)
    protocol.set_connection(stand_in)
    protocol.connection_made(stand_in)
    protocol.data_received(b"R\0\0\0\x08\0\0\0\0Z\0\0\0\5I")

    def start_call():
        call = protocol.bind_execute(statement, (7,), "", 0, False, None)
        return asyncio.create_task(call, eager_start=True)

    call_task = start_call()
    assert len(stand_in.writes) == 2  # the startup message, and the whole request
    assert stand_in.writes[1].startswith(b"B") and stand_in.writes[1].endswith(SYNC)
    protocol.data_received(b"2\0\0\0\4D\0\0\0\x0e\0\1\0\0\0\4\0\0\0\7Z\0\0\0\5I")
    assert [tuple(row) for row in await call_task] == [(7,)]
    call_task = start_call()
    call_task.cancel()
    await asyncio.wait([call_task])
    assert (len(stand_in.writes), len(stand_in.cancel_waiters)) == (3, 2)
