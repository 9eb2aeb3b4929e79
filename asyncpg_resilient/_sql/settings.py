"""Build the SET statement that restores a value from `current_setting`."""

import re

from .lexer import fold_case
from .quoting import quote_identifier, quote_literal

# SET takes each item of these lists as a separate literal.
_IDENTIFIER_LIST_SETTINGS = frozenset(
    {"search_path", "temp_tablespaces", "session_preload_libraries", "local_preload_libraries"}
)
_LIST_ITEM_PATTERN = re.compile(r'"((?:[^"]|"")*)"|([^,\s]+)')
_NON_ASCII_PATTERN = re.compile(r"[^\0-\x7f]")


def build_set_statement(name: str, value: str, server_encoding: str) -> str:
    """Return the statement. Its value is ASCII, because a caller can change the client encoding."""
    items = [value]
    if name in _IDENTIFIER_LIST_SETTINGS:
        matches = _LIST_ITEM_PATTERN.findall(value)
        items = [quoted.replace('""', '"') or fold_case(word) for quoted, word in matches] or [""]

    def escape_character(match: re.Match[str]) -> str:
        if server_encoding == "SQL_ASCII":  # It has no conversion from Unicode.
            return "".join(f"\\x{byte:02x}" for byte in match[0].encode())
        return f"\\U{ord(match[0]):08x}"

    literals = _NON_ASCII_PATTERN.sub(escape_character, ", ".join(map(quote_literal, items)))
    return f"SET {quote_identifier(name)} = {literals}"
