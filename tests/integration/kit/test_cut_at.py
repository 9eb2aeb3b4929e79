"""`FaultProxy.cut_at`, observed through plain asyncpg and raw sockets."""

import asyncio
import io
import re
import socket

import asyncpg
import pytest
from support import count_backends, wait_until

CONNECTION_ERRORS = (asyncpg.PostgresConnectionError, OSError)
INSERT = "INSERT INTO t VALUES ($1)"


@pytest.mark.parametrize("by", ["reset", "silence"])
@pytest.mark.parametrize(
    ("message", "when", "rows"),
    [
        ("Parse", "before", 0),
        ("Parse", "after", 0),
        ("Parse", "answered", 0),
        ("Bind", "before", 0),
        ("Bind", "answered", 1),
        ("Execute", "before", 0),
        ("Execute", "after", 1),
        ("Execute", "answered", 1),
        ("Sync", "before", 0),
        ("Sync", "after", 1),
        ("CommandComplete", "before", 1),
        ("CommandComplete", "after", 1),
        ("ReadyForQuery", "before", 1),
    ],
)
async def test_cut_at_applies_write_only_if_server_received_it(
    postgres, proxy, connect, message, when, rows, by
):
    conn = await connect(proxy)
    cut = proxy.cut_at(message, containing="INSERT", when=when, by=by)
    await conn.fetch("SELECT 1")
    call = asyncio.create_task(conn.execute(INSERT, 1))
    await wait_until(cut.is_set)
    if by == "silence":
        await wait_until(lambda: postgres.sql("SELECT count(*) FROM t") == str(rows))
        assert not call.done()
        proxy.cut()
    with pytest.raises(CONNECTION_ERRORS):
        await call
    await wait_until(lambda: count_backends(postgres) == 0)
    assert postgres.sql("SELECT count(*) FROM t") == str(rows)


async def test_cut_when_answered_waits_for_statement(postgres, proxy, connect):
    conn = await connect(proxy)
    proxy.cut_at("Query", when="answered")
    with pytest.raises(CONNECTION_ERRORS):
        await conn.execute("INSERT INTO t SELECT 1 FROM pg_sleep(0.2)")
    assert postgres.sql("TABLE t") == "1"


async def test_cut_after_execute_delivers_whole_executemany(postgres, proxy, connect):
    conn = await connect(proxy)
    proxy.cut_at("Execute", when="after")
    with pytest.raises(CONNECTION_ERRORS):
        await conn.executemany(INSERT, [(i,) for i in range(20_000)])
    await wait_until(lambda: count_backends(postgres) == 0)
    assert postgres.sql("SELECT count(*) FROM t") == "20000"


@pytest.mark.parametrize("rate", [None, 1000])
async def test_cut_at_matches_cached_statement_by_sql(postgres, proxy, connect, rate):
    conn = await connect(proxy)
    proxy.throttle(rate)  # Delivers each message in pieces.
    await conn.execute(INSERT, 1)
    proxy.cut_at("Execute", containing="INSERT", skip=1)
    await conn.fetch("SELECT 1")
    await conn.execute(INSERT, 2)
    with pytest.raises(CONNECTION_ERRORS):
        await conn.execute(INSERT, 3)
    assert postgres.sql("TABLE t") == "1\n2"


@pytest.mark.parametrize(("when", "rows"), [("before", 50_000), ("after", 50_001)])
def test_cut_at_data_row_delivers_exactly_earlier_rows(postgres, proxy, when, rows):
    proxy.cut_at("DataRow", containing="generate_series", skip=50_000, when=when)
    query = encode_query("SELECT 'row1' FROM generate_series(1, 100000)")
    assert len(send_until_reset(proxy, query)) == rows


async def test_cut_at_copy_out_data_matches_row_bytes(proxy, connect):
    conn = await connect(proxy)
    cut = proxy.cut_at("CopyOutData", containing=b"777\n")
    with pytest.raises(CONNECTION_ERRORS):
        await conn.copy_from_query("SELECT generate_series(1, 1000)", output=io.BytesIO())
    assert cut.is_set()


async def test_cut_at_notification_matches_only_its_own_bytes(postgres, proxy, connect):
    conn = await connect(proxy)
    payloads = []
    await conn.add_listener("c", lambda *args: payloads.append(args[-1]))
    proxy.cut_at("Notification", containing="LISTEN")
    postgres.sql("NOTIFY c, 'one'; NOTIFY c, 'LISTEN'; NOTIFY c, 'three'")
    await wait_until(lambda: conn.is_closed() and payloads)
    assert payloads == ["one"]


async def test_cut_at_with_times_and_then_refuses_after_each_cut(proxy, connect):
    cut = proxy.cut_at("Query", containing="42", times=2, then="refuse")
    other_conn = await connect(proxy)
    for count in (1, 2):
        conn = await connect(proxy)
        with pytest.raises(CONNECTION_ERRORS):
            await conn.execute("SELECT 42")
        with pytest.raises(CONNECTION_ERRORS):
            await connect(proxy)
        assert cut.count == count
        proxy.heal()
    assert await other_conn.execute("SELECT 42") == "SELECT 1"


STARTUP = b"\0\0\0\x17\0\3\0\0user\0postgres\0\0"


def encode_message(message_type, body=b""):
    return message_type + (len(body) + 4).to_bytes(4) + body


def encode_query(sql):
    return encode_message(b"Q", sql.encode() + b"\0")


def encode_execute(sql):
    """Return Parse, Bind and Execute for the unnamed statement and portal."""
    parse = encode_message(b"P", b"\0" + sql.encode() + b"\0\0\0")
    return parse + encode_message(b"B", bytes(8)) + encode_message(b"E", bytes(5))


def encode_command(sql):
    return encode_execute(sql) + encode_message(b"S")


def build_insert(number):
    """The delay shows a cut that does not wait for the response."""
    return f"INSERT INTO t SELECT {number} FROM pg_sleep(0.02) RETURNING 'row{number}'"


def send_until_reset(proxy, data):
    """Send `data` in one write, and return the numbers of the rows that were received."""
    received = bytearray()
    with socket.create_connection((proxy.host, proxy.port), timeout=30) as client:
        client.sendall(STARTUP + data)
        with pytest.raises(ConnectionResetError):
            while chunk := client.recv(1000):
                received += chunk
    return [int(number) for number in re.findall(rb"row(\d)", received)]


async def fetch_committed_numbers(postgres):
    await wait_until(lambda: count_backends(postgres) == 0)
    return [int(number) for number in postgres.sql("SELECT i FROM t ORDER BY i").split()]


@pytest.mark.parametrize("delay", [0, 0.01])
@pytest.mark.parametrize(
    ("message", "when", "expected_numbers"),
    [
        ("Parse", "before", [1]),
        ("Bind", "after", [1]),
        ("Execute", "before", [1]),
        ("Execute", "after", [1, 2]),
        ("Execute", "answered", [1, 2]),
        ("Sync", "before", [1]),
        ("Sync", "answered", [1, 2]),
        ("Query", "before", [1]),
        ("Query", "after", [1, 2]),
        ("Query", "answered", [1, 2]),
    ],
)
async def test_cut_in_pipeline_answers_earlier_command_and_withholds_later_one(
    postgres, proxy, message, when, expected_numbers, delay
):
    encode = encode_query if message == "Query" else encode_command
    proxy.delay(delay)
    proxy.cut_at(message, containing="row2", when=when)
    assert send_until_reset(proxy, b"".join(encode(build_insert(n)) for n in (1, 2, 3))) == [1]
    assert await fetch_committed_numbers(postgres) == expected_numbers


@pytest.mark.parametrize(
    ("message", "when", "expected_numbers"),
    [
        ("DataRow", "before", [1]),
        ("DataRow", "after", [1, 2]),
        ("CommandComplete", "before", [1, 2]),
        ("ReadyForQuery", "before", [1, 2, 3]),
    ],
)
def test_cut_at_response_matches_own_statement_among_several_before_one_sync(
    proxy, message, when, expected_numbers
):
    statements = b"".join(encode_execute(f"SELECT 'row{n}' /* id {n} */") for n in (1, 2, 3))
    proxy.cut_at(message, containing="id 2", when=when)
    data = statements + encode_message(b"S") + encode_command("SELECT 'row4'")
    assert send_until_reset(proxy, data) == expected_numbers


def test_cut_at_response_after_error_ignores_skipped_statements(proxy):
    failing_command = encode_execute("SELECT 1 / 0") + encode_command("SELECT 'row1' /* target */")
    proxy.cut_at("DataRow", containing="target")
    data = failing_command + encode_command("SELECT 'row2'") + encode_query("SELECT 3 /* target */")
    assert send_until_reset(proxy, data) == [2]


async def test_cut_when_answered_after_pipelined_begin_leaves_write_uncommitted(postgres, proxy):
    proxy.cut_at("Execute", containing="row1", when="answered")
    data = encode_query("BEGIN") + encode_command(build_insert(1)) + encode_query("COMMIT")
    assert send_until_reset(proxy, data) == []
    assert await fetch_committed_numbers(postgres) == []


@pytest.mark.parametrize("awaits_copy_in_response", [False, True])
@pytest.mark.parametrize(
    ("message", "when", "expected_numbers"),
    [
        ("Query", "answered", []),
        ("CopyData", "after", []),
        ("CopyData", "answered", [1]),
        ("CopyDone", "before", []),
        ("CopyDone", "answered", [1]),
    ],
)
async def test_cut_during_copy_in_applies_rows_only_after_copy_done(
    postgres, proxy, message, when, expected_numbers, awaits_copy_in_response
):
    proxy.cut_at(message, containing="COPY", when=when)
    request = STARTUP + encode_query("COPY t FROM STDIN")
    data = encode_message(b"d", b"1\n") + encode_message(b"c") + encode_query(build_insert(2))
    copy_in_response, received = encode_message(b"G", b"\0\0\1\0\0"), b""
    with (
        socket.create_connection((proxy.host, proxy.port), timeout=30) as client,
        pytest.raises(ConnectionResetError),
    ):
        client.sendall(request if awaits_copy_in_response else request + data)
        while chunk := client.recv(1000):
            received += chunk
            if awaits_copy_in_response and received.endswith(copy_in_response):
                client.sendall(data)
    assert await fetch_committed_numbers(postgres) == expected_numbers


async def test_cut_when_answered_fires_at_parse_error(proxy, connect):
    conn = await connect(proxy)
    proxy.cut_at("Parse", containing="missing_table", when="answered")
    with pytest.raises(CONNECTION_ERRORS):
        await conn.fetch("TABLE missing_table")
