"""The `loop` argument of `asyncpg.connect`, which inserts a `MonitoredTransport`."""

import asyncio
from collections.abc import Callable
from typing import Any

from .._config.plan import HostTarget
from .transport import MonitoredTransport

type _ProtocolFactory = Callable[[], asyncio.Protocol]


class EventLoopProxy:
    """Delegates to the running event loop, and monitors each socket that asyncpg opens.

    Args:
        target: The host to connect to.
        read_buffer: Shared by all sockets of a client. Each read is copied out of it at once.

    Attributes:
        transport: The transport of the last socket that was opened.
    """

    def __init__(self, target: HostTarget, read_buffer: memoryview) -> None:
        self.target = target
        self.transport: MonitoredTransport | None = None
        self._loop = asyncio.get_running_loop()
        self._read_buffer = read_buffer

    def __getattr__(self, name: str) -> Any:
        is_monitored = name == "create_future" and self.transport is not None
        return getattr(self.transport if is_monitored else self._loop, name)

    async def create_connection(
        self, factory: _ProtocolFactory, host: str, port: int, **tls_options: Any
    ) -> tuple[MonitoredTransport, asyncio.Protocol]:
        # With sslmode=prefer, asyncpg would repeat a wrong password without TLS. Each rejection
        # counts towards a provider's lockout.
        if self.transport is not None and (error := self.transport.get_password_error()):
            raise error
        transport, protocol = self._create_transport(factory)
        if tls_options.get("ssl"):
            tls_options.setdefault("server_hostname", host)
            self._enable_key_log(tls_options["ssl"])
        address = self.target.hostaddr or host
        await self._loop.create_connection(lambda: transport, address, port, **tls_options)
        if transport.error is None:
            transport.set_socket_options()
        return transport, protocol

    async def create_unix_connection(
        self, factory: _ProtocolFactory, path: str
    ) -> tuple[MonitoredTransport, asyncio.Protocol]:
        transport, protocol = self._create_transport(factory)
        await self._loop.create_unix_connection(lambda: transport, path)
        return transport, protocol

    async def start_tls(
        self, transport: MonitoredTransport, _: object, ssl_context: Any, **tls_options: Any
    ) -> MonitoredTransport | None:
        self._enable_key_log(ssl_context)
        return transport if await transport.start_tls(ssl_context, **tls_options) else None

    def _enable_key_log(self, ssl_context: Any) -> None:
        if self.target.key_log_path is not None:
            ssl_context.keylog_filename = self.target.key_log_path

    def _create_transport(
        self, factory: _ProtocolFactory
    ) -> tuple[MonitoredTransport, asyncio.Protocol]:
        transport = self.transport = MonitoredTransport(self.target, self._read_buffer)
        protocol = factory()
        transport.set_protocol(protocol)
        return transport, protocol


def create_same_peer_loop(transport: MonitoredTransport) -> EventLoopProxy:
    """Return a proxy that connects to the peer of `transport`, even if DNS has changed since."""
    return EventLoopProxy(transport.target, transport.read_buffer)
