"""Expand a host name into one target for each of its IP addresses."""

import asyncio
import ipaddress
import socket
from dataclasses import replace

from .._config.plan import HostTarget


async def resolve_target(target: HostTarget) -> list[HostTarget]:
    """Return one target for each IP address of the host name, or `target` if it has no name.

    Raises:
        OSError: The name does not resolve.
    """
    host = target.arguments.get("host")
    if target.is_custom or target.hostaddr or not host or not _is_host_name(host):
        return [target]
    entries = await asyncio.to_thread(
        socket.getaddrinfo, host, target.arguments["port"], type=socket.SOCK_STREAM
    )
    hostaddrs = dict.fromkeys(str(socket_address[0]) for *_, socket_address in entries)
    return [replace(target, hostaddr=hostaddr) for hostaddr in hostaddrs]


def _is_host_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return not host.startswith("/")
    return False
