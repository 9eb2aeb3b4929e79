"""Describe SQL text for telemetry, without the values in it."""

import functools
from typing import NamedTuple

from .lexer import MAX_CACHED_LENGTH, iter_token_ranges

MAX_TEXT_LENGTH = 4096
MAX_SUMMARY_LENGTH = 255

_OPERATIONS = frozenset({"select", "insert", "update", "delete", "merge"})
# After these words an operation keyword belongs to a clause: FOR UPDATE, ON DELETE, DO UPDATE.
_CLAUSE_PREFIXES = frozenset({"for", "key", "on", "do", "then"})
_TABLE_PREFIXES = frozenset({"from", "join", "into", "update", "table", "truncate", "call", "copy"})
_TABLE_MODIFIERS = frozenset({"only", "lateral", "if", "not", "exists", "table"})


class QueryDescription(NamedTuple):
    """The parts of a query that telemetry may record.

    Attributes:
        text: The text without comments, and with `?` for each literal.
        summary: The operations and their tables, such as "INSERT orders SELECT carts".
    """

    text: str
    summary: str


def describe_query(sql: str) -> QueryDescription:
    """Return the description of `sql`. Results for short texts are cached."""
    if len(sql) <= MAX_CACHED_LENGTH:
        return _get_cached_description(sql)
    return _build_description(sql)


def _build_description(sql: str) -> QueryDescription:
    text = redact_literals(sql)
    return QueryDescription(text, summarize_query(text))


_get_cached_description = functools.lru_cache(maxsize=1024)(_build_description)


def redact_literals(sql: str) -> str:
    """Return `sql` with `?` for each literal, and one space for each comment or run of whitespace.

    The result ends at `MAX_TEXT_LENGTH` characters, or at a quote whose end is not certain.
    """
    text, previous_end, previous_token = "", 0, ""
    for kind, _, start, end in iter_token_ranges(sql):
        token = sql[start:end]
        is_adjacent = start == previous_end
        is_boolean = token.lower() in ("true", "false") and previous_token not in ("is", "not")
        is_literal = kind == "literal" and not (token[0] == "$" and token[1].isdigit())
        # The lexer splits 0xFF and 1_000 after their first digits, and 'a''b' in the middle.
        continues_number = kind == "word" and previous_token[:1].isdigit()
        continues_string = is_literal and previous_token.endswith("'")
        if not (is_adjacent and (continues_number or continues_string)):
            separator = "" if is_adjacent or not text else " "
            text += separator + ("?" if is_literal or is_boolean or kind == "ambiguous" else token)
        if kind == "ambiguous" or len(text) >= MAX_TEXT_LENGTH:
            break
        previous_end, previous_token = end, token.lower()
    return text[:MAX_TEXT_LENGTH]


def summarize_query(sql: str) -> str:
    """Return the operations of `sql`, each with its tables, in at most `MAX_SUMMARY_LENGTH`."""
    parts: list[str] = []
    # For each open parenthesis, True if it contains a query. `extract(day FROM x)` does not.
    is_query = [True]
    previous_word, is_table_expected, is_in_table_name = ";", False, False
    for kind, _, start, end in iter_token_ranges(sql):
        token = sql[start:end]
        word, is_name = token.lower(), kind in ("word", "quoted_identifier")
        is_operation = word in _OPERATIONS and previous_word not in _CLAUSE_PREFIXES
        is_first_word = kind == "word" and previous_word == ";" and word != "with"
        if is_in_table_name and (token == "." or (is_name and previous_word == ".")):
            parts[-1] += token
        elif is_table_expected and word in _TABLE_MODIFIERS:
            continue
        else:
            is_in_table_name = is_table_expected and is_name and not is_operation
            if is_in_table_name:
                parts.append(token)
            elif is_operation or is_first_word:
                parts.append(token.upper())
                is_query[-1] = True
            elif token == "(":
                is_query.append(False)
            elif token == ")" and len(is_query) > 1:
                is_query.pop()
            is_table_expected = (
                is_query[-1]
                and word in _TABLE_PREFIXES
                and previous_word not in ("distinct", *_CLAUSE_PREFIXES)
                and not (word == "from" and parts[-2:-1] == ["COPY"])
            )
        previous_word = word
    summary = " ".join(parts)
    if len(summary) > MAX_SUMMARY_LENGTH:
        summary = summary[: MAX_SUMMARY_LENGTH + 1].rpartition(" ")[0]
    return summary
