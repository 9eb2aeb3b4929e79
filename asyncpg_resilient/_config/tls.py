"""Validate the security options, and translate them for asyncpg."""

import os
from typing import Any

from asyncpg import ClientConfigurationError

from .sources import ENVIRONMENT_VARIABLES

_MODES_REQUIRING_TLS = ("require", "verify-ca", "verify-full")
_SSL_MODES = ("disable", "allow", "prefer", *_MODES_REQUIRING_TLS)
_CONTEXT_OPTIONS = ("sslrootcert", "sslcert", "sslcrl", "ssl_min_protocol_version")

_VERIFY_HINT = (
    "authenticate the server with sslmode=verify-full and sslrootcert (a file, or system)"
)
_LOGIN_HINT = "log in with a password or a client certificate"
# The options that asyncpg lacks: the values that require nothing, and a hint for any other value.
_UNSUPPORTED_OPTIONS = {
    "channel_binding": (("disable", "prefer"), _VERIFY_HINT),
    "gssdelegation": (("0",), "give the server its own credentials for other services"),
    "gssencmode": (("disable", "prefer"), "use sslmode=verify-full to encrypt the connection"),
    "min_protocol_version": (("3.0",), "allow protocol version 3.0"),
    "oauth_client_id": ((), _LOGIN_HINT),
    "oauth_client_secret": ((), _LOGIN_HINT),
    "oauth_issuer": ((), _LOGIN_HINT),
    "oauth_scope": ((), _LOGIN_HINT),
    "require_auth": ((), _VERIFY_HINT),
    "requirepeer": ((), "restrict who can write to the socket's directory"),
    "scram_client_key": ((), _LOGIN_HINT),
    "scram_server_key": ((), _LOGIN_HINT),
    "sslcertmode": (("allow",), "give or omit sslcert"),
    "sslcrldir": ((), "give the revocation list as one file in sslcrl"),
    "sslidentity": ((), "give the certificate and its key as PEM files in sslcert and sslkey"),
    "sslsni": (("1",), "connect by IP address to send no host name"),
}


def resolve_tls_options(options: dict[str, str], arguments: dict[str, Any]) -> bool:
    """Rewrite `options` and `arguments` for asyncpg. Return True if they require TLS.

    Raises:
        asyncpg.ClientConfigurationError: asyncpg would give less protection than was requested.
    """
    _reject_unsupported_options(options)
    if arguments.get("ssl") is True and any(name in options for name in _CONTEXT_OPTIONS):
        # With ssl=True, asyncpg would ignore these options.
        arguments["ssl"] = options["sslmode"] = "verify-full"
        options.setdefault("sslrootcert", "system")
    if options.get("sslrootcert") == "system":
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise ClientConfigurationError("sslrootcert=system needs sslmode=verify-full")
        if "sslcrl" in options:
            raise ClientConfigurationError(
                "asyncpg does not support the security option sslcrl with the system's "
                "certificates: give the authority's certificate as a file in sslrootcert"
            )
    mode = arguments.get("ssl")
    mode = options.get("sslmode") if mode is None else mode
    if mode in (None, "allow", "prefer") and not os.path.exists(options.get("sslcert", ".")):
        # In these modes asyncpg raises an OSError without a file name, like a network error.
        raise ClientConfigurationError("cannot load sslcert: there is no such file")
    if not isinstance(mode, str):
        return mode is True
    if (mode := mode.replace("_", "-")) not in _SSL_MODES:
        raise ClientConfigurationError(f"sslmode must be one of {', '.join(_SSL_MODES)}")
    return mode in _MODES_REQUIRING_TLS


def _reject_unsupported_options(options: dict[str, str]) -> None:
    for name, (allowed_values, hint) in _UNSUPPORTED_OPTIONS.items():
        if name in options and options.pop(name) not in allowed_values:
            variable = ENVIRONMENT_VARIABLES.get(name)
            label = f"{name} (or {variable})" if variable else name
            raise ClientConfigurationError(
                f"asyncpg does not support the security option {label}: remove it, and {hint}"
            )
