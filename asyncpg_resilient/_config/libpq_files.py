"""Read libpq's service file and password file.

Like libpq, these functions compare bytes, so the locale and the encoding of unrelated lines have
no effect.
"""

import os
import re
import stat
import sys
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from asyncpg import ClientConfigurationError

_PATH_OPTIONS = ("host", "passfile", "sslcert", "sslcrl", "sslkey", "sslkeylogfile", "sslrootcert")
# Host, port, database, user and password. A backslash escapes the next byte.
_PASSWORD_LINE_PATTERN = re.compile(rb"((?:[^:\\]|\\.)*+):" * 4 + rb"((?:[^:\\]|\\.?)*+)")


def decode_option(name: str, value: bytes, source: str) -> str:
    """Decode the value of the option `name`, which was read from `source`.

    A path uses the file system's encoding. asyncpg sends any other value as UTF-8.
    """
    if name in _PATH_OPTIONS:
        return os.fsdecode(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        pass  # That error holds the value, so it must not become the context of the next one.
    raise ClientConfigurationError(f"the value of {name} in {source} is not valid UTF-8")


def read_service(service: str, path: str | None) -> dict[str, str]:
    """Return the options of `service`, from the user's service file or else the system's.

    Raises:
        asyncpg.ClientConfigurationError: The service is missing, or its section is malformed.
    """
    explicit_path = path or os.environ.get("PGSERVICEFILE")
    paths = [explicit_path or _get_user_file_path(".pg_service.conf", ".pg_service.conf")]
    if system_directory := os.environ.get("PGSYSCONFDIR"):
        paths.append(os.path.join(system_directory, "pg_service.conf"))
    for candidate in paths:
        if candidate != explicit_path and not os.path.exists(candidate):
            continue
        try:
            content = Path(candidate).read_bytes()
        except OSError as error:
            raise ClientConfigurationError(
                f"cannot read the service {service!r} from {candidate}: {error.strerror}"
            ) from None
        if (options := _parse_service(content, service, candidate)) is not None:
            return options
    raise ClientConfigurationError(
        f"the service {service!r} is not defined in {' or '.join(map(str, paths))}"
    )


def find_password(
    path: str | None, hosts: Collection[str], port: int, database: str, user: str
) -> str:
    """Return the password of the first line that matches one of `hosts`, or an empty string."""
    path = path or _get_user_file_path(".pgpass", "pgpass.conf")
    expected_values = (hosts, [str(port)], [database], [user])
    for *fields, password in _read_password_lines(path):
        if all(
            field == b"*" or _unescape(field).decode(errors="surrogateescape") in values
            for field, values in zip(fields, expected_values, strict=True)
        ):
            return decode_option("password", _unescape(password), path)
    return ""


def _get_user_file_path(posix_name: str, windows_name: str) -> str:
    if sys.platform == "win32":
        return os.path.join(os.environ.get("APPDATA", ""), "postgresql", windows_name)
    return os.path.expanduser(f"~/{posix_name}")


def _parse_service(content: bytes, service: str, path: str) -> dict[str, str] | None:
    """Return the options in the first section named `service`, or None if there is none."""
    header = f"[{service}]".encode(errors="surrogateescape")
    options: dict[str, str] | None = None
    for line_number, line in enumerate(map(bytes.strip, content.splitlines()), start=1):
        if options is None:
            options = {} if line.startswith(header) else None
        elif line.startswith(b"["):
            break
        elif line and not line.startswith((b"#", b";")):
            # libpq rejects spaces around the equals sign, but asyncpg allows them.
            match = re.fullmatch(rb"([\w.]+)(?:=|\s+=\s*)(.*)", line, re.DOTALL)
            if match is None or match[1] == b"service":
                raise ClientConfigurationError(
                    f"cannot read the service {service!r} from {path}: line {line_number} must "
                    "be key=value, with a key other than service"
                )
            name = match[1].decode()
            if name not in options:
                options[name] = decode_option(name, match[2], path)
    return options


def _read_password_lines(path: str) -> Iterator[tuple[bytes, ...]]:
    """Yield the five escaped fields of each line. A missing or unreadable file has no lines."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode) or (sys.platform != "win32" and mode & 0o077):
            message = f"password file {path} is ignored: it must be a regular file with mode 0600"
            warnings.warn(message, stacklevel=1)
            return
        content = Path(path).read_bytes()
    except OSError:
        return
    for line in content.splitlines():
        if not line.startswith(b"#") and (match := _PASSWORD_LINE_PATTERN.match(line)):
            yield match.groups()


def _unescape(field: bytes) -> bytes:
    return re.sub(rb"\\(.)", rb"\1", field)
