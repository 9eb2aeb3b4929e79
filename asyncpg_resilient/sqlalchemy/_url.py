"""Convert a SQLAlchemy URL to the keyword arguments of `ResilientPool`."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlencode

from sqlalchemy import URL, exc, util

# The URL parameters that are options of the client or of the dialect, and their parsers.
_OPTION_PARSERS: dict[str, Callable[[str], object]] = {
    "commit_log": util.asbool,
    "health_check_interval": float,
    "health_check_timeout": float,
    "max_waiting": int,
    "pipeline": util.asbool,
    "prepared_statement_cache_size": int,
    "wait_timeout": float,
}


def build_connect_arguments(url: URL) -> dict[str, Any]:
    """Return the arguments for `url`, which `connect_args` and `do_connect` listeners can change.

    The host, port, user, password and database have the names that the stock dialect gives them.
    Parameters that are not in `_OPTION_PARSERS` are passed in `dsn`, for the client to interpret.

    Raises:
        sqlalchemy.exc.ArgumentError: The value of an option is malformed.
    """
    query = dict(url.query)
    # A keyword argument would override the DSN, but `?host=` overrides the URL's host.
    arguments = {
        name: value
        for name, value in url.translate_connect_args(username="user").items()
        if name not in query
    }
    for name in _OPTION_PARSERS.keys() & query.keys():
        try:
            arguments[name] = _OPTION_PARSERS[name](str(query.pop(name)))
        except ValueError as error:
            raise exc.ArgumentError(f"invalid URL parameter {name}: {error}") from None
    if query:
        arguments["dsn"] = "postgresql://?" + urlencode(query, doseq=True, quote_via=quote)
    return arguments
