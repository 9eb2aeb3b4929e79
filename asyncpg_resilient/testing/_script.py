"""Run a script of plain SQL with the result that psql gives, but without starting a process."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .._sql.lexer import iter_token_ranges

_PROTOCOL_VERSION = bytes.fromhex("00030000")
# The data of COPY can follow it in the script, and a BEGIN ATOMIC body contains semicolons.
_PSQL_ONLY_KEYWORDS = frozenset({"copy", "atomic"})
_ERROR_FIELD_LABELS = frozendict({b"D": "DETAIL", b"H": "HINT", b"W": "CONTEXT"})


def split_script(script: str) -> list[str] | None:
    """Return the statements of `script`, or None if only psql can interpret it."""
    statements = []
    statement_start = depth = 0
    for kind, text, start, end in iter_token_ranges(script):
        if kind == "ambiguous" or (kind == "word" and text.lower() in _PSQL_ONLY_KEYWORDS):
            return None
        if kind != "symbol":
            continue
        is_variable = text == ":" and "::" not in script[max(0, start - 1) : end + 1]
        if text == "\\" or is_variable:
            return None
        depth += (text == "(") - (text == ")")
        if text == ";" and depth <= 0:
            statements.append(script[statement_start:end])
            statement_start = end
    if remainder := script[statement_start:].strip():
        statements.append(remainder)
    return statements


def run_statements(socket_path: Path, statements: Sequence[str], **parameters: str) -> str:
    """Run `statements` in a new session with the startup `parameters`, until one fails.

    The session's backend has exited when this function returns or raises.

    Returns:
        A line for each row, with `|` between columns.

    Raises:
        RuntimeError: The login or a statement failed, or the connection was lost.
    """
    startup = "".join(f"{name}\0{value}\0" for name, value in parameters.items())
    try:
        with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as stream:
            sock.connect(str(socket_path))
            sock.sendall(_encode_message(b"", _PROTOCOL_VERSION + f"{startup}\0".encode()))
            rows, error = _read_response(stream)
            for statement in statements:
                if error:
                    break
                sock.sendall(_encode_message(b"Q", f"{statement}\0".encode()))
                new_rows, error = _read_response(stream)
                rows += new_rows
            with suppress(ConnectionError):  # After a FATAL error, it may have exited already.
                sock.sendall(_encode_message(b"X", b""))
                stream.read()  # A backend keeps its socket open until it exits.
    except OSError as os_error:
        raise RuntimeError(f"the connection to {socket_path} failed: {os_error}") from None
    if error:
        raise RuntimeError(error)
    return "\n".join(rows)


def _encode_message(message_type: bytes, body: bytes) -> bytes:
    return message_type + (len(body) + 4).to_bytes(4) + body


def _read_response(stream: BinaryIO) -> tuple[list[str], str]:
    """Read until ReadyForQuery or the end of the stream. Return the rows, and any error text."""
    rows, error = [], ""
    while len(header := stream.read(5)) == 5:
        body = stream.read(int.from_bytes(header[1:]) - 4)
        match header[:1]:
            case b"D":
                rows.append("|".join(_decode_columns(body)))
            case b"E":
                error = _format_error(body)
            case b"R" if any(body):
                return rows, "pg_hba.conf lacks the line: local all,replication all trust"
            case b"Z":
                return rows, error
    return rows, error or "server closed the connection unexpectedly"


def _decode_columns(data_row: bytes) -> Iterator[str]:
    offset = 2  # After the column count.
    while offset < len(data_row):
        size = max(0, int.from_bytes(data_row[offset : offset + 4], signed=True))  # NULL is -1.
        offset += 4 + size
        yield data_row[offset - size : offset].decode()


def _format_error(body: bytes) -> str:
    fields = {field[:1]: field[1:].decode(errors="replace") for field in body.split(b"\0")}
    details = (
        f"\n{label}:  {fields[code]}"
        for code, label in _ERROR_FIELD_LABELS.items()
        if code in fields
    )
    return f"{fields.get(b'V', 'FATAL')}:  {fields.get(b'M', '')}{''.join(details)}"
