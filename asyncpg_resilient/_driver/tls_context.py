"""Build a TLS context with asyncpg's own parser."""

import inspect
import ssl
from collections.abc import Mapping
from typing import Any, cast

from asyncpg import connect_utils


def create_tls_context(
    dsn: str | None, arguments: Mapping[str, Any], uses_system_roots: bool
) -> Any:
    """Return the TLS context that asyncpg would build. It reads files, so call it in a thread."""
    parse = cast(Any, connect_utils)._parse_connect_dsn_and_args
    given = {name: arguments.get(name) for name in inspect.signature(parse).parameters}
    if uses_system_roots:
        # asyncpg takes "system" for a file name. It loads no root certificates in this mode.
        given |= {"ssl": "prefer", "direct_tls": False}
    context = parse(**given | {"dsn": dsn, "password": ""})[1].ssl
    if uses_system_roots:
        context.load_default_certs()
        context.verify_mode, context.check_hostname = ssl.CERT_REQUIRED, True
    return context
