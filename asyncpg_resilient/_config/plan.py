"""Build the plan of a connection attempt: the arguments for asyncpg, one set for each host."""

import getpass
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from asyncpg import ClientConfigurationError

from .client_parameters import translate_client_parameters
from .dsn import MAX_INTEGER, parse_integer
from .hosts import KEEPALIVE, Host, SocketOptions, pop_hosts, pop_socket_options
from .libpq_files import find_password
from .sources import merge_sources
from .tls import resolve_tls_options

__all__ = [
    "KEEPALIVE",
    "ConnectPlan",
    "HostTarget",
    "build_connect_plan",
    "build_custom_connect_plan",
]

_TARGET_SESSION_ATTRS = ("any", "read-write", "read-only", "primary", "standby", "prefer-standby")


@dataclass(frozen=True)
class HostTarget:
    """One host, and the arguments for a login there.

    Attributes:
        address: The host and port, as logs and events show them.
        dsn: The first argument of `asyncpg.connect`.
        arguments: Its keyword arguments.
        hostaddr: The IP address to connect to, in place of the host name.
        socket_options: The arguments for `setsockopt`.
        given_settings: Text that contains the name of each server setting that the user gave.
        key_log_path: The file that receives the TLS session keys (`sslkeylogfile`).
        user: The role name, if an option gives it.
        is_custom: True if the user's `connect` function chooses the host.
    """

    address: str
    dsn: str | None = field(repr=False)
    arguments: Mapping[str, Any] = field(repr=False)
    hostaddr: str | None = None
    socket_options: SocketOptions = ()
    given_settings: str = field(default="", repr=False)
    key_log_path: str | None = None
    user: str = ""
    is_custom: bool = False

    @property
    def endpoint(self) -> tuple[str, str | None]:
        """A key that also distinguishes the IP addresses of one host name."""
        return self.address, self.hostaddr


@dataclass(frozen=True)
class ConnectPlan:
    """The hosts of one connection attempt, and the rules for selecting one.

    Attributes:
        targets: The hosts, in the order in which they are tried.
        target_session_attrs: As in libpq. None accepts any server, and prefers a writable one.
        timeout: The DSN's `connect_timeout`, in seconds.
        requires_tls: True if the options forbid an unencrypted connection.
        uses_system_roots: True for `sslrootcert=system`.
        is_load_balanced: True for `load_balance_hosts=random`.
    """

    targets: list[HostTarget]
    target_session_attrs: str | None = None
    timeout: float | None = None
    requires_tls: bool = False
    uses_system_roots: bool = False
    is_load_balanced: bool = False


def build_connect_plan(dsn: str | None, connect_kwargs: Mapping[str, Any]) -> ConnectPlan:
    """Combine `dsn` with asyncpg's keyword arguments, which take precedence.

    Raises:
        asyncpg.ClientConfigurationError: An option is malformed or unsupported.
    """
    arguments = dict(connect_kwargs)
    options = merge_sources(dsn, arguments)
    translate_client_parameters(options, arguments)
    requires_tls = resolve_tls_options(options, arguments)
    hosts, socket_options = pop_hosts(options, arguments), pop_socket_options(options)
    if is_load_balanced := _pop_load_balancing(options):
        random.shuffle(hosts)
    if application_name := options.pop("fallback_application_name", ""):
        options.setdefault("application_name", application_name)
    timeout = parse_integer("connect_timeout", options.pop("connect_timeout", "0"), -MAX_INTEGER)
    session_attrs = _pop_session_attrs(options, arguments, len(hosts))
    key_log_path = options.pop("sslkeylogfile", None)

    url = _build_url(options)
    given_settings = [*options, options.get("options", ""), str(arguments.get("server_settings"))]
    targets = [
        HostTarget(
            host.format_address(),
            url,
            _build_host_arguments(host, options, arguments),
            host.hostaddr or None,
            socket_options,
            " ".join(given_settings),
            key_log_path,
            arguments.get("user") or options.get("user", ""),
        )
        for host in hosts
    ]
    return ConnectPlan(
        targets,
        session_attrs,
        timeout if timeout > 0 else None,
        requires_tls,
        options.get("sslrootcert") == "system",
        is_load_balanced,
    )


def build_custom_connect_plan(dsn: str | None, connect_kwargs: Mapping[str, Any]) -> ConnectPlan:
    """Return the plan for a user's `connect` function, which interprets `dsn` itself."""
    given_settings = str(connect_kwargs.get("server_settings"))
    target = HostTarget("server", dsn, connect_kwargs, None, pop_socket_options({}), given_settings)
    return ConnectPlan([replace(target, is_custom=True)])


def _pop_load_balancing(options: dict[str, str]) -> bool:
    if (mode := options.pop("load_balance_hosts", "disable")) not in ("disable", "random"):
        raise ClientConfigurationError("load_balance_hosts must be disable or random")
    return mode == "random"


def _pop_session_attrs(
    options: dict[str, str], arguments: dict[str, Any], host_count: int
) -> str | None:
    attrs = options.pop("target_session_attrs", "read-write" if host_count > 1 else None)
    attrs = arguments.pop("target_session_attrs", None) or attrs
    if attrs is not None and attrs not in _TARGET_SESSION_ATTRS:
        raise ClientConfigurationError(
            f"target_session_attrs must be one of {', '.join(_TARGET_SESSION_ATTRS)}"
        )
    return attrs


def _build_url(options: Mapping[str, str]) -> str:
    """Percent-encode only ASCII, so that the surrogate escapes in a path reach asyncpg intact."""

    def quote_ascii(text: str) -> str:
        return re.sub(r"(?!\w)[\0-\x7f]", lambda match: f"%{ord(match[0]):02X}", text)

    parameters = (f"{quote_ascii(name)}={quote_ascii(value)}" for name, value in options.items())
    return "postgresql://?" + "&".join(parameters)


def _build_host_arguments(
    host: Host, options: Mapping[str, str], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    overrides = {"host": host.name or None, "port": host.port, "target_session_attrs": "any"}
    if arguments.get("password") is None and "password" not in options:
        user = arguments.get("user") or options.get("user") or getpass.getuser()
        database = arguments.get("database") or options.get("dbname") or user
        is_local = not host.name or host.name.startswith("/")
        # Even an empty password keeps asyncpg from reading the file, which it does differently.
        overrides["password"] = find_password(
            arguments.get("passfile") or options.get("passfile"),
            [host.name, "localhost"] if is_local else [host.name],
            host.port,
            database,
            user,
        )
    return {**arguments, **overrides}
