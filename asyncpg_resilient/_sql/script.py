"""Split SQL text into statements, at the same positions as the server."""

import functools
import re
from collections.abc import Iterator

from .lexer import MAX_CACHED_LENGTH, fold_case, iter_token_ranges

# The words of one statement, in lower case, without its literals and quoted identifiers.
type Words = tuple[str, ...]

_STANDARD_STRING_END_PATTERN = re.compile(r"(?:[^']++|'')*+'")
_ESCAPE_STRING_END_PATTERN = re.compile(r"(?:[^'\\]++|\\.|'')*+'", re.DOTALL)
_IDENTIFIER_END_PATTERN = re.compile(r'(?:[^"]++|"")*+"')
_ROUTINE_PREFIXES = frozenset(
    ("create", *modifier, kind)
    for modifier in ((), ("or", "replace"))
    for kind in ("function", "procedure")
)


def split_script(sql: str, has_standard_strings: bool) -> tuple[Words, ...]:
    """Return the words of each statement. Results for short texts are cached.

    Args:
        sql: The text. If a quote or comment is unterminated, the result is empty.
        has_standard_strings: The server's `standard_conforming_strings`.
    """
    split = _get_cached_statements if len(sql) <= MAX_CACHED_LENGTH else _build_statements
    return split(sql, has_standard_strings)


def _build_statements(sql: str, has_standard_strings: bool) -> tuple[Words, ...]:
    statements: list[Words] = []
    words: list[str] = []
    previous, depth, is_in_body = ";", 0, False
    for kind, text in _iter_resolved_tokens(sql, has_standard_strings):
        if kind == "ambiguous":
            return ()
        token = fold_case(text) if kind in ("word", "symbol") else ""
        if kind == "word":
            words.append(token)
        # A semicolon ends nothing in the action list of a rule, or in BEGIN ATOMIC ... END.
        depth += (token == "(") - (token == ")")
        if is_in_body:
            is_in_body = (previous, token) != (";", "end")
        elif not depth and (previous, token) == ("begin", "atomic"):
            if not _ROUTINE_PREFIXES.isdisjoint((tuple(words[:2]), tuple(words[:4]))):
                is_in_body, token = True, ";"
        elif not depth and token == ";" and words:
            statements.append(tuple(words))
            words.clear()
        previous = token
    return (*statements, tuple(words)) if words else tuple(statements)


_get_cached_statements = functools.lru_cache(maxsize=1024)(_build_statements)


def _iter_resolved_tokens(sql: str, has_standard_strings: bool) -> Iterator[tuple[str, str]]:
    """Like `iter_tokens`, but only an unterminated quote or comment is "ambiguous"."""
    position, is_after_escape_string = 0, False
    while True:
        for kind, text, _, end in iter_token_ranges(sql, position):
            if kind == "ambiguous":
                position = end
                break
            # A literal that continues an E'' literal on the next line has escapes too.
            is_after_escape_string = kind == "literal" and (
                is_after_escape_string or text[:1] in ("e", "E")
            )
            yield kind, text
        else:
            return
        if text.endswith('"'):
            pattern = _IDENTIFIER_END_PATTERN
        elif text == "'" and has_standard_strings and not is_after_escape_string:
            pattern = _STANDARD_STRING_END_PATTERN
        else:
            pattern = _ESCAPE_STRING_END_PATTERN
        if (match := pattern.match(sql, position)) is None:
            yield "ambiguous", text
            return
        position = match.end()
        yield "literal", ""
