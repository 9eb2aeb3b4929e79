"""Translate the URL parameters of other clients: Prisma, SQLAlchemy and Supabase's tools."""

import re
from typing import Any

from asyncpg import ClientConfigurationError

from .dsn import parse_dsn, parse_integer

_IGNORED_PARAMETERS = (
    "async_fallback",
    "client_encoding",
    "max_protocol_version",
    "sslcompression",
    "supa",
    "workaround",
)
# Prisma's limits in seconds, of which 0 means unlimited, and the pool options that they set.
_POOL_TIME_LIMITS = {
    "pool_timeout": ("acquire_timeout", None),
    "max_connection_lifetime": ("max_lifetime", None),
    "max_idle_connection_lifetime": ("max_inactive_connection_lifetime", 0),
}
# SQLAlchemy passes URL parameters to `asyncpg.connect` as keyword arguments.
_INTEGER_ARGUMENTS = {
    "statement_cache_size": "statement_cache_size",
    "prepared_statement_cache_size": "statement_cache_size",
    "max_cached_statement_lifetime": "max_cached_statement_lifetime",
    "max_cacheable_statement_size": "max_cacheable_statement_size",
}


def get_pool_options_from_dsn(dsn: object) -> dict[str, Any]:
    """Return the options of `ResilientPool` that the parameters of `dsn` set.

    The result is empty if `dsn` is a function or is malformed. Opening reports a malformed DSN.
    """
    try:
        return _pop_pool_options(parse_dsn(dsn)) if isinstance(dsn, str) else {}
    except ClientConfigurationError:
        return {}


def translate_client_parameters(options: dict[str, str], arguments: dict[str, Any]) -> None:
    """Replace the parameters in `options` with libpq options and asyncpg keyword `arguments`."""
    _pop_pool_options(options)
    for name in _IGNORED_PARAMETERS:
        options.pop(name, None)
    is_pgbouncer = _pop_boolean(options, "pgbouncer")
    if is_pgbouncer:
        arguments.setdefault("statement_cache_size", 0)
    for name, argument in _INTEGER_ARGUMENTS.items():
        if name in options:
            arguments.setdefault(argument, parse_integer(name, options.pop(name)))
    for name in ("command_timeout", "socket_timeout"):
        if seconds := _pop_seconds(options, name):
            arguments.setdefault("command_timeout", seconds)
    if "timeout" in options:
        options["connect_timeout"] = options.pop("timeout")
    if _pop_boolean(options, "direct_tls"):
        options.setdefault("sslnegotiation", "direct")
    # PgBouncer rejects search_path at login, and the server's default already ends in public.
    if (schema := options.pop("schema", None)) and not (is_pgbouncer and schema == "public"):
        options.setdefault("search_path", '"' + schema.replace('"', '""') + '"')
    _translate_sslaccept(options)


def _pop_pool_options(options: dict[str, str]) -> dict[str, Any]:
    pool_options: dict[str, Any] = {}
    if limit := options.pop("connection_limit", None):
        pool_options["max_size"] = parse_integer("connection_limit", limit, minimum=1)
    for name, (pool_option, unlimited_value) in _POOL_TIME_LIMITS.items():
        if (seconds := _pop_seconds(options, name)) is not None:
            pool_options[pool_option] = seconds or unlimited_value
    return pool_options


def _translate_sslaccept(options: dict[str, str]) -> None:
    if (policy := options.pop("sslaccept", None)) is None:
        return
    if policy not in ("strict", "accept_invalid_certs"):
        raise ClientConfigurationError("sslaccept must be strict or accept_invalid_certs")
    # In a Prisma URL, sslcert is the root certificate. In libpq's it comes with sslkey.
    root_certificate = None if "sslkey" in options else options.pop("sslcert", None)
    if policy == "strict" and options.get("sslmode") != "disable":
        options["sslmode"] = "verify-full"
        options.setdefault("sslrootcert", root_certificate or "system")


def _pop_boolean(options: dict[str, str], name: str) -> bool:
    return options.pop(name, "").lower() in ("true", "1")


def _pop_seconds(options: dict[str, str], name: str) -> float | None:
    if not (text := options.pop(name, None)):
        return None
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", text):
        raise ClientConfigurationError(f"invalid DSN: {name} must be a number of seconds")
    return float(text)
