"""Parse the text of a DSN, a URL or libpq's key=value pairs, into connection options.

No error in this package repeats a value from the DSN: a typo can put the password in any field.
"""

import re
from urllib.parse import unquote

from asyncpg import ClientConfigurationError

MAX_INTEGER = 2**31 - 1
HOST_AND_PORT_PATTERN = re.compile(r"(?:\[([^\]]*)\]|([^:\[\]]*))(?::([0-9]*))?")

_URL_PATTERN = re.compile(r"([A-Za-z][\w+.:-]*)://(.*)", re.DOTALL)
_PAIR_PATTERN = re.compile(r"([\w.]+)\s*=\s*(?:'((?:[^'\\]|\\.)*+)'|(?!')((?:[^\s\\]|\\.)*+))\s*")
_PREFIXES_ALLOWING_AT_SIGN = (
    "user",
    "password",
    "passfile",
    "host",
    "application_name",
    "options",
    "ssl",
)
_ENCODING_HINT = "percent-encode any of @ / ? in the user name, password or database name"


def parse_dsn(dsn: str | None) -> dict[str, str]:
    """Return the options in `dsn`, under libpq's names.

    Raises:
        asyncpg.ClientConfigurationError: `dsn` is malformed.
    """
    if not isinstance(dsn, str | None):
        raise TypeError(f"the DSN must be a str, not {type(dsn).__name__}")
    text = (dsn or "").strip()
    if quoted := re.fullmatch(r"""(['"])(.+)\1""", text):  # Copied from a shell or an env file.
        text = quoted[2].strip()
    url = _URL_PATTERN.fullmatch(text)
    return _parse_url(url[1], url[2]) if url else _parse_pairs(text)


def parse_integer(name: str, text: str, minimum: int = 0, maximum: int = MAX_INTEGER) -> int:
    """Convert `text`, the value of the option `name`, to an integer in the given range."""
    if not (re.fullmatch(r"\s*[-+]?[0-9]{1,10}\s*", text) and minimum <= int(text) <= maximum):
        raise ClientConfigurationError(
            f"invalid DSN: {name} must be a whole number from {minimum} to {maximum}"
        )
    return int(text)


def _parse_url(scheme: str, remainder: str) -> dict[str, str]:
    if scheme.lower().partition("+")[0] not in ("postgresql", "postgres"):
        name = scheme.partition(":")[0]
        raise ClientConfigurationError(
            f"invalid DSN: unknown scheme {name!r}; use postgresql:// or key=value pairs"
        )
    # As in libpq, the credentials end at an @ before the first slash, so they can contain ? and #.
    credentials = ""
    if not remainder.startswith("?"):
        credentials = remainder.partition("/")[0].rpartition("@")[0]
    location, _, query = remainder.removeprefix(credentials + "@").partition("?")
    hosts, _, database = location.partition("/")
    matches = [HOST_AND_PORT_PATTERN.fullmatch(host) for host in hosts.split(",")]
    if not all(matches) or "@" in database or re.search(r"\?\w+=", credentials):
        raise ClientConfigurationError(f"invalid DSN: bad host or port; {_ENCODING_HINT}")
    user, _, password = credentials.partition(":")
    fields = {
        "user": user,
        "password": password,
        "dbname": database,
        "host": ",".join(match[1] or match[2] or "" for match in matches if match),
        "port": ",".join(match[3] or "" for match in matches if match),
    }
    options = {name: unquote(value) for name, value in fields.items() if value.strip(",")}
    return options | _parse_query(query)


def _parse_query(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for parameter in filter(None, query.split("&")):
        name, separator, value = parameter.partition("=")
        # In other parameters, an @ is probably the end of a password that contains / and ?.
        has_misplaced_at_sign = "@" in value and not name.startswith(_PREFIXES_ALLOWING_AT_SIGN)
        if not separator or "@" in name or has_misplaced_at_sign:
            raise ClientConfigurationError(
                f"invalid DSN: a parameter is not key=value; {_ENCODING_HINT}"
            )
        # libpq keeps a plus sign, but SQLAlchemy encodes the spaces in `options` as plus signs.
        if name == "options" and " " not in unquote(value):
            value = value.replace("+", " ")
        if name in ("host", "port") and name in options:  # SQLAlchemy's syntax for several hosts.
            options[name] += "," + unquote(value)
        else:
            options[unquote(name)] = unquote(value)
    return options


def _parse_pairs(text: str) -> dict[str, str]:
    options, offset = {}, 0
    while offset < len(text):
        match = _PAIR_PATTERN.match(text, offset)
        if match is None:
            raise ClientConfigurationError(
                f"invalid DSN at character {offset + 1}: expected postgresql://... or "
                "key=value pairs, with single quotes around a value that has spaces"
            )
        options[match[1]] = re.sub(r"\\(.)", r"\1", match[2] or match[3] or "")
        offset = match.end()
    return options
