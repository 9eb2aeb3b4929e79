"""Derive the options of a `ReplicaPool` from those of its primary client."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._client.pool import ResilientPool
from .._config.options import Dsn, Meter, Options

_INHERITED_OPTIONS = (
    "health_check_interval",
    "health_check_timeout",
    "backoff",
    "wait_timeout",
    "acquire_timeout",
    "max_waiting",
    "background",
    "pipeline",
    "init",
)
_INHERITED_POOL_OPTIONS = (
    "min_size",
    "max_size",
    "max_queries",
    "max_lifetime",
    "max_inactive_connection_lifetime",
    "connect",
    "setup",
    "reset",
)
_UNSUPPORTED_OPTIONS = frozenset(
    {"commit_log", "init_size", "listen_dsn", "max_total_buffer_bytes", "target_session_attrs"}
)


def build_options(
    primary: Options,
    dsn: Dsn,
    overrides: Mapping[str, Any],
    meters: list[Meter],
    *,
    is_for_primary: bool,
) -> Options:
    """Return the options for read-only sessions on the standbys, or on the primary.

    `overrides` apply to both, except for `host` and `port`. All results share `meters`.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: An option is out of range.
    """
    if unsupported := overrides.keys() & _UNSUPPORTED_OPTIONS:
        raise TypeError(f"ReplicaPool does not take the argument {min(unsupported)!r}")
    names = _INHERITED_OPTIONS + _INHERITED_POOL_OPTIONS * primary.is_pool
    arguments = {name: getattr(primary, name) for name in names} | primary.connect_kwargs
    arguments["name"] = "replicas" if primary.name is None else f"{primary.name} replicas"
    if isinstance(max_size := overrides.get("max_size"), int) and primary.is_pool:
        arguments["min_size"] = max(min(primary.min_size, max_size), 0)
    if is_for_primary:
        dsn, overrides = None, _remove_host_arguments(overrides)
    elif dsn is not None:
        arguments = _remove_host_arguments(arguments)
    pool = ResilientPool(primary.dsn if dsn is None else dsn, **{**arguments, **overrides})
    return dataclasses.replace(pool._options, is_read_only=True, meters=meters)


def _remove_host_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("host", "port")}
