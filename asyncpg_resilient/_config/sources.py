"""Merge the connection options of the DSN, its service and the environment, as libpq does."""

import os
import re
from typing import Any

from asyncpg import ClientConfigurationError

from .dsn import parse_dsn
from .libpq_files import decode_option, read_service

# asyncpg reads the other PG* variables itself.
ENVIRONMENT_VARIABLES = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "datestyle": "PGDATESTYLE",
    "dbname": "PGDATABASE",
    "geqo": "PGGEQO",
    "gssdelegation": "PGGSSDELEGATION",
    "gssencmode": "PGGSSENCMODE",
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "load_balance_hosts": "PGLOADBALANCEHOSTS",
    "min_protocol_version": "PGMINPROTOCOLVERSION",
    "options": "PGOPTIONS",
    "passfile": "PGPASSFILE",
    "password": "PGPASSWORD",
    "port": "PGPORT",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "requiressl": "PGREQUIRESSL",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslsni": "PGSSLSNI",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "timezone": "PGTZ",
    "user": "PGUSER",
}

# Wrong punctuation moves these into a field that errors and logs would show.
_MISPLACED_SECRET_PATTERN = re.compile(r"://|password\s*=|pwd\s*=|\0", re.IGNORECASE)
_SECRET_OPTIONS = ("password", "sslpassword")


def merge_sources(dsn: str | None, arguments: dict[str, Any]) -> dict[str, str]:
    """Return the options of all sources. `dsn` overrides its service, and that the environment.

    Removes `service` and `servicefile` from `arguments`, the keyword arguments for asyncpg.
    """
    options = _normalize_options(parse_dsn(dsn))
    service, service_path = options.pop("service", None), options.pop("servicefile", None)
    service = arguments.pop("service", None) or service or os.environ.get("PGSERVICE")
    service_path = arguments.pop("servicefile", None) or service_path
    if service:
        options = _normalize_options(read_service(service, service_path)) | options
    environment = {
        name: decode_option(name, os.fsencode(os.environ.get(variable, "")), variable)
        for name, variable in ENVIRONMENT_VARIABLES.items()
        if name not in options
    }
    return _normalize_options(environment) | options


def _normalize_options(source: dict[str, str]) -> dict[str, str]:
    """Return the non-empty options of one source, with aliases replaced by libpq's names."""
    options = {name: value for name, value in source.items() if value}
    if any(
        _MISPLACED_SECRET_PATTERN.search(f"{name} {value}")
        for name, value in options.items()
        if name not in _SECRET_OPTIONS
    ):
        raise ClientConfigurationError(
            "invalid DSN: a value contains a URL, a password or a NUL; give a URL on its own, with "
            "? before its first parameter and & between them, or key=value pairs with spaces "
            "between them and '' for an empty value"
        )
    if database := options.pop("database", None):
        options.setdefault("dbname", database)
    if ssl := options.pop("ssl", "").lower():
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(ssl, ssl))
    if options.pop("requiressl", None) == "1":
        options.setdefault("sslmode", "require")
    return options
