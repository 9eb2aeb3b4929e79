"""Quote and validate text that becomes part of an SQL statement."""

MAX_NAME_BYTES = 63
MAX_PAYLOAD_BYTES = 7999


def quote_identifier(name: str) -> str:
    """Return `name` as a case-sensitive SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_literal(text: str) -> str:
    """Return `text` as a string literal that is independent of `standard_conforming_strings`."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def validate_text(description: str, text: str, max_bytes: int | None = None) -> None:
    """Raise TypeError or ValueError if PostgreSQL would reject or truncate `text`."""
    if not isinstance(text, str):
        raise TypeError(f"the {description} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise ValueError(f"the {description} cannot contain a NUL character")
    byte_count = len(text.encode())
    if max_bytes is not None and byte_count > max_bytes:
        raise ValueError(
            f"the {description} is {byte_count} bytes of UTF-8; PostgreSQL's limit is {max_bytes}"
        )


def validate_channel(channel: str) -> None:
    """Raise TypeError or ValueError unless `channel` is a valid name for LISTEN and NOTIFY."""
    validate_text("channel name", channel, MAX_NAME_BYTES)
    if not channel:
        raise ValueError(f"the channel name is empty; it must be 1 to {MAX_NAME_BYTES} bytes")
