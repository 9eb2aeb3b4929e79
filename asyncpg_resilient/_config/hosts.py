"""Extract the list of hosts and the socket options from the connection options."""

import re
import socket
from typing import Any, NamedTuple

from asyncpg import ClientConfigurationError

from .dsn import HOST_AND_PORT_PATTERN, MAX_INTEGER, parse_integer

# Idle seconds, seconds between probes, and probe count: a dead peer is detected in 30 s.
KEEPALIVE = {"idle": 15, "interval": 5, "count": 3}

_HOST_NAME_PATTERN = re.compile(r"/.*|[\w.-]*|[0-9A-Fa-f.]*(?::[0-9A-Fa-f.]*){2,}(?:%[\w.-]+)?")

type SocketOptions = tuple[tuple[int, int, int], ...]


class Host(NamedTuple):
    """One entry of the host list. An empty `name` selects asyncpg's default."""

    name: str
    port: int
    hostaddr: str

    def format_address(self) -> str:
        """Return host:port, for logs and events."""
        host = self.hostaddr or self.name or "localhost"
        is_ipv6 = ":" in host and not host.startswith("/")
        return f"[{host}]:{self.port}" if is_ipv6 else f"{host}:{self.port}"


def pop_hosts(options: dict[str, str], arguments: dict[str, Any]) -> list[Host]:
    """Remove host, port and hostaddr from `options` and `arguments`, and return the hosts."""

    def pop_list(name: str) -> list[str]:
        option_value = options.pop(name, "")
        value = arguments.pop(name, None) or option_value
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items]

    columns = names, _, hostaddrs = pop_list("host"), pop_list("port"), pop_list("hostaddr")
    host_count = max(len(names), len(hostaddrs))
    if any(len(column) not in (1, host_count) for column in columns):
        raise ClientConfigurationError("invalid DSN: host, hostaddr and port differ in number")
    return [
        _parse_host(*(column[index % len(column)] for column in columns))
        for index in range(host_count)
    ]


def pop_socket_options(options: dict[str, str]) -> SocketOptions:
    """Remove libpq's TCP options from `options`, and return the arguments for `setsockopt`."""

    def pop_integer(name: str, default: int, maximum: int = 32767) -> int:  # Linux's limits.
        return parse_integer(name, options.pop(name, str(default)), maximum=maximum)

    keepalive = (socket.SOL_SOCKET, socket.SO_KEEPALIVE, pop_integer("keepalives", 1))
    idle_seconds = pop_integer("keepalives_idle", KEEPALIVE["idle"])
    tcp_options = {
        "TCP_KEEPIDLE": idle_seconds,
        "TCP_KEEPALIVE": idle_seconds,  # The name on macOS.
        "TCP_KEEPINTVL": pop_integer("keepalives_interval", KEEPALIVE["interval"]),
        "TCP_KEEPCNT": pop_integer("keepalives_count", KEEPALIVE["count"], 127),
        # Off by default, because Linux also applies it to a live peer with a full receive window.
        "TCP_USER_TIMEOUT": pop_integer("tcp_user_timeout", 0, MAX_INTEGER),
    }
    return keepalive, *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in tcp_options.items()
        if value > 0 and hasattr(socket, name)
    )


def _parse_host(name: str, port: str, hostaddr: str) -> Host:
    # SQLAlchemy and asyncpg allow ?host=name:port.
    if not name.startswith("/") and (match := HOST_AND_PORT_PATTERN.fullmatch(name)):
        name, port = match[1] or match[2] or "", match[3] or port
    if not (_HOST_NAME_PATTERN.fullmatch(name) and _HOST_NAME_PATTERN.fullmatch(hostaddr)):
        raise ClientConfigurationError(
            "invalid DSN: a host must be a name, an IP address or a socket's directory"
        )
    if hostaddr and (not name or name.startswith("/")):  # hostaddr always selects TCP.
        name = hostaddr
    return Host(name, parse_integer("port", port or "5432", 1, 65535), hostaddr)
