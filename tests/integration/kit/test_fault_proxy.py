"""The faults of `FaultProxy`, observed through plain asyncpg."""

import asyncio
import os
import socket
import time

import asyncpg
import pytest
import trustme
from support import count_backends, wait_until

from asyncpg_resilient.testing import FaultProxy, Postgres

CONNECTION_ERRORS = (asyncpg.PostgresConnectionError, OSError)


async def assert_no_response(call):
    """Leave `call` running, because an interrupted cancel request makes asyncpg log an error."""
    task = asyncio.ensure_future(call)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    done, _ = await asyncio.wait([task], timeout=0.15)
    assert not done
    return task


def test_proxy_dsn_differs_only_in_address(postgres):
    with FaultProxy(
        f"postgres://a:b%40c@{postgres.host}:{postgres.port}/d?sslmode=disable"
    ) as proxy:
        assert proxy.dsn == f"postgres://a:b%40c@127.0.0.1:{proxy.port}/d?sslmode=disable"


async def test_proxy_relays_50_mb_and_close(postgres, proxy, connect):
    conn = await connect(proxy)
    blob = os.urandom(50_000_000)
    assert await conn.fetchval("SELECT $1::bytea", blob) == blob
    assert (proxy.accepted, proxy.open_connections) == (1, 1)
    conn.terminate()
    await wait_until(lambda: proxy.open_connections == 0 and count_backends(postgres) == 0)


async def test_proxy_relays_fatal_error_before_close(proxy, connect):
    conn = await connect(proxy)
    with pytest.raises(CONNECTION_ERRORS) as caught:
        await conn.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    assert isinstance(caught.value.__cause__, asyncpg.AdminShutdownError)


async def test_cut_resets_both_ends(postgres, proxy, connect):
    conn = await connect(proxy)
    proxy.cut()
    assert proxy.open_connections == 0
    await wait_until(lambda: conn.is_closed() and count_backends(postgres) == 0)
    assert await (await connect(proxy)).fetchval("SELECT 1") == 1


async def test_refuse_resets_connections_until_heal(proxy, connect):
    conn = await connect(proxy)
    proxy.refuse()
    await wait_until(conn.is_closed)
    with pytest.raises(CONNECTION_ERRORS):
        await connect(proxy)
    await wait_until(lambda: proxy.accepted == 2)
    proxy.heal()
    await connect(proxy)


async def test_black_hole_passes_neither_data_nor_close(postgres, proxy, connect):
    closed_by_client, closed_by_server = await connect(proxy), await connect(proxy)
    proxy.black_hole(new=True)
    postgres.sql(f"SELECT pg_terminate_backend({closed_by_server.get_server_pid()}, 10000)")
    closed_by_client.terminate()
    (await assert_no_response(connect(proxy))).cancel()
    proxy.heal()
    await assert_no_response(closed_by_server.execute("INSERT INTO t VALUES (1)"))
    assert not closed_by_server.is_closed()
    assert count_backends(postgres) == 1
    assert await (await connect(proxy)).fetchval("SELECT count(*) FROM t") == 0


@pytest.mark.parametrize("fault", ["black_hole", "server that does not read", "delay"])
def test_buffering_is_bounded(fault):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        FaultProxy(f"postgresql://127.0.0.1:{listener.getsockname()[1]}") as proxy,
    ):
        if fault == "black_hole":
            proxy.black_hole(new=True)
        elif fault == "delay":
            proxy.delay(60)
        with (
            socket.create_connection((proxy.host, proxy.port), timeout=0.5) as client,
            pytest.raises(TimeoutError),
        ):
            for _ in range(64):
                client.sendall(b"x" * 2**20)


async def test_delay_of_large_result_adds_one_round_trip(proxy, connect):
    conn = await connect(proxy)
    proxy.delay(0.25)
    started_at = time.monotonic()
    # A delay for each chunk would take minutes, and exceed the test's timeout.
    await conn.execute("SELECT repeat('x', 1000000) FROM generate_series(1, 150)")
    assert time.monotonic() - started_at >= 0.5


@pytest.mark.parametrize("fault", ["delay", "throttle"])
async def test_heal_releases_queued_data(proxy, connect, fault):
    conn = await connect(proxy)
    proxy.delay(3600) if fault == "delay" else proxy.throttle(100)
    call = asyncio.create_task(conn.execute("SELECT 1 --" + "x" * 100_000))
    await assert_no_response(call)
    proxy.heal()
    assert await call == "SELECT 1"


async def test_throttle_limits_both_directions(proxy, connect):
    conn = await connect(proxy)
    proxy.throttle(1_000_000)
    started_at = time.monotonic()
    assert await conn.fetchval("SELECT $1::bytea", bytes(200_000)) == bytes(200_000)
    assert time.monotonic() - started_at >= 0.4


async def test_forget_idle_freezes_only_idle_connection(proxy, connect):
    idle, busy = await connect(proxy), await connect(proxy)
    proxy.forget_idle(1)
    started_at = time.monotonic()
    while time.monotonic() - started_at < 1.1:
        await busy.execute("SELECT pg_sleep(0.01)")
    await assert_no_response(idle.execute("SELECT 1"))


async def test_retarget_moves_new_connections_only(postgres, private_server, proxy, connect):
    old = await connect(proxy)
    proxy.retarget(private_server.dsn)
    assert await (await connect(proxy)).fetchval("SELECT inet_server_port()") == private_server.port
    assert await old.fetchval("SELECT inet_server_port()") == postgres.port
    private_server.stop()
    with pytest.raises(CONNECTION_ERRORS):
        await connect(proxy)


async def test_proxy_relays_tls_without_matching_rules(connect):
    postgres = Postgres(settings={"ssl": True})
    certificate = trustme.CA().issue_cert("127.0.0.1")
    postgres.write_file("server.crt", certificate.cert_chain_pems[0].bytes())
    postgres.write_file("server.key", certificate.private_key_pem.bytes())
    async with postgres, FaultProxy(postgres.dsn) as proxy:
        cuts = [proxy.cut_at("Execute"), proxy.cut_at("DataRow")]
        conn = await connect(proxy, ssl="require")
        assert await conn.fetchval("SELECT $1::bytea", bytes(10**6)) == bytes(10**6)
        assert not any(cut.is_set() for cut in cuts)
        proxy.cut()
        await wait_until(conn.is_closed)


def test_proxy_invalid_argument_raises_named_error(proxy):
    for invalid_call, pattern in [
        (lambda: FaultProxy("postgresql:///db"), "one TCP host"),
        (lambda: proxy.retarget("postgresql://127.0.0.1:1,127.0.0.1:2"), "one TCP host"),
        (lambda: proxy.cut_at("Commit"), "message must be"),
        (lambda: proxy.cut_at("Sync", by="invalid"), "by must be"),
        (lambda: proxy.cut_at("DataRow", when="answered"), "client's message"),
        (lambda: proxy.cut_at("Sync", times=0), "times"),
        (lambda: proxy.delay(-1), "zero or more"),
        (lambda: proxy.throttle(0), "more than zero"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            invalid_call()
    proxy.close()
    with pytest.raises(RuntimeError, match="closed"):
        proxy.cut()
