"""Checks of the hosts that the client does not use, and host names with several addresses."""

import asyncio
import socket

import pytest
from support import count_backends, wait_until

from asyncpg_resilient import Gap, ResilientConnection, ResilientPool
from asyncpg_resilient.testing import FaultProxy

PORT = "SELECT inet_server_port()"
FAST_CHECKS = {"health_check_interval": 0.1}


def build_dsn(*servers):
    addresses = (server.dsn.partition("@")[2].partition("/")[0] for server in servers)
    return f"postgresql://postgres@{','.join(addresses)}/postgres"


async def wait_until_connected_to(db, server):
    async def is_connected_to_server():
        return await db.fetchval(PORT) == server.port

    await wait_until(is_connected_to_server)


@pytest.fixture
def standby(postgres):
    return postgres.standby()


@pytest.fixture
def dns_records(monkeypatch):
    """A list of the IP addresses to which the name db.test resolves."""
    addresses, getaddrinfo = [], socket.getaddrinfo

    def resolve_name(host, *args, **kwargs):
        hosts = addresses if host == "db.test" else [host]
        return [entry for address in hosts for entry in getaddrinfo(address, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    return addresses


@pytest.fixture
async def forward_port():
    """Return a function that forwards a loopback address and port to a server."""
    listeners = []

    async def copy_stream(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def start_forwarding(host, port, server):
        async def relay_connection(reader, writer):
            server_reader, server_writer = await asyncio.open_connection(server.host, server.port)
            streams = copy_stream(reader, server_writer), copy_stream(server_reader, writer)
            await asyncio.gather(*streams, return_exceptions=True)

        listeners.append(await asyncio.start_server(relay_connection, host, port))

    yield start_forwarding
    for listener in listeners:
        listener.close()
        await listener.wait_closed()


async def test_promotion_moves_client_from_old_primary_that_stays_writable(
    client_class, postgres, standby
):
    async with (
        client_class(build_dsn(postgres, standby), **FAST_CHECKS) as db,
        db.subscribe("orders") as stream,
    ):
        standby.promote()
        assert isinstance(await anext(stream), Gap)
        assert await db.fetchval(PORT) == standby.port
        standby.sql("NOTIFY orders, 'moved'")
        assert (await anext(stream)).payload == "moved"
        assert postgres.sql("SELECT pg_is_in_recovery()") == "f"


async def test_unresponsive_host_does_not_delay_check_of_others(postgres, proxy, standby):
    proxy.black_hole(new=True)
    dsn = build_dsn(postgres, proxy, standby)
    async with ResilientConnection(dsn, timeout=600, **FAST_CHECKS) as db:
        await wait_until(lambda: proxy.accepted)
        standby.promote()
        await wait_until_connected_to(db, standby)


async def test_check_of_healthy_standby_does_not_disturb_client(postgres, standby):
    with FaultProxy(standby.dsn) as standby_proxy:
        async with ResilientPool(build_dsn(postgres, standby_proxy), **FAST_CHECKS) as pool:
            pid = await pool.fetchval("SELECT pg_backend_pid()")
            await wait_until(lambda: standby_proxy.accepted > 3)
            assert count_backends(postgres, f"pid = {pid}") == 1
            assert pool.stats().reconnects == 0


async def test_prefer_standby_returns_to_standby_after_open_transaction(
    client_class, postgres, standby
):
    standby.stop()
    with FaultProxy(standby.dsn) as standby_proxy:
        dsn = build_dsn(standby_proxy, postgres) + "?target_session_attrs=prefer-standby"
        events = []
        async with client_class(dsn, on_event=events.append, **FAST_CHECKS) as db:
            async with db.transaction():
                standby.start()
                login_count = standby_proxy.accepted
                await wait_until(lambda: standby_proxy.accepted > login_count)
                # The check is complete when it has disconnected, or when a pool has moved.
                await wait_until(lambda: not standby_proxy.open_connections or db.stats().size > 1)
                assert await db.fetchval(PORT) == postgres.port
            await wait_until_connected_to(db, standby)
            await wait_until(lambda: count_backends(postgres) == 0)
            assert db.stats().reconnects == 0
        assert [event.kind for event in events] == ["connected", "closed"]


async def test_open_with_unresponsive_first_address_uses_second(
    client_class, postgres, dns_records
):
    dns_records += ["127.0.0.2", "127.0.0.1"]
    address = ("127.0.0.2", postgres.port)
    # With a full accept queue, the kernel drops further SYN packets.
    with socket.create_server(address, backlog=0), socket.create_connection(address):
        dsn = f"host=db.test port={postgres.port} user=postgres"
        async with client_class(dsn, timeout=600, wait_timeout=20) as db:
            assert await db.fetchval(PORT) == postgres.port


async def test_addresses_of_one_name_are_selected_and_checked_as_hosts(
    postgres, standby, dns_records, forward_port
):
    await forward_port("127.0.0.2", postgres.port, standby)
    dns_records += ["127.0.0.2", "127.0.0.1"]
    dsn = f"host=db.test port={postgres.port} user=postgres"
    async with ResilientPool(dsn, **FAST_CHECKS) as pool:
        assert await pool.fetchval(PORT) == postgres.port
        standby.promote()
        await wait_until_connected_to(pool, standby)


async def test_open_with_former_primary_listed_first_writes_to_promoted_standby(
    client_class, postgres, standby
):
    standby.promote()
    async with client_class(build_dsn(postgres, standby), health_check_interval=3600) as db:
        await db.execute("CREATE TABLE orders ()")
    query = "SELECT count(*) FROM pg_class WHERE relname = 'orders'"
    assert (postgres.sql(query), standby.sql(query)) == ("0", "1")
