"""Tokenize SQL text, and derive the facts that need no catalog. Time is linear in the length."""

import functools
import re
import string
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

type TokenKind = Literal["word", "quoted_identifier", "literal", "symbol", "ambiguous"]

MAX_CACHED_LENGTH = 16_384

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_TOKEN_PATTERN = re.compile(
    rf"""
      --[^\n\r]*+
    | (?P<comment>/\*)
    | (?P<dollar_quote>\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$)
    | (?P<literal>
          [eE]'(?:[^'\\]++|\\.|'')*+'
        | '(?:[^'\\]++|\\(?!'))*+'
        | \$[0-9]++
        | [0-9]++\.?[0-9]*+(?:[eE][+-]?[0-9]++)?
      )
    | "(?P<quoted_identifier>(?:[^"]++|"")*+)"
    # Whether \' ends a string depends on standard_conforming_strings. U&"" has escapes in a name.
    | (?P<ambiguous>[eE]?'|"|[uU]&")
    | (?P<word>[{_LETTER}][{_LETTER}0-9$]*+)
    | (?P<symbol>[^ \t\n\r\f\v])
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_DELIMITER_PATTERN = re.compile(r"/\*|\*/")
_SET_OR_LISTEN_PREFIX_PATTERN = re.compile(r"[\s;]*+(?:set\b|listen\b|--|/\*)", re.IGNORECASE)
_ASCII_LOWERCASE_TABLE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_OPERATOR_CHARACTERS = frozenset("+-*/<>=~!@#%^&|`?")
_QUERY_VERBS = frozenset({"select", "with", "values", "table"})
_DML_VERBS = frozenset({"insert", "update", "delete", "merge"})
_DEFINITION_VERBS = frozenset({"create", "alter", "drop", "grant", "revoke", "comment", "prepare"})
SESSION_LOCK_FUNCTIONS = frozenset(
    f"pg_{prefix}advisory_lock{suffix}" for prefix in ("", "try_") for suffix in ("", "_shared")
)
_SESSION_UNLOCK_FUNCTIONS = frozenset(
    f"pg_advisory_unlock{suffix}" for suffix in ("", "_shared", "_all")
)


class StatementInfo(NamedTuple):
    """What the text of a query string shows. All fields are empty if the text is ambiguous."""

    verbs: tuple[str, ...] = ()  # the first word of each statement
    is_select_like: bool = False  # one query, or SHOW, with no keyword that writes or locks rows
    names: frozenset[str] = frozenset()  # every identifier and keyword
    calls: frozenset[str] = frozenset()  # the names that may be function calls: `f(` and `t.f`
    operator_characters: frozenset[str] = frozenset()
    has_write_keyword: bool = False  # DML or a row lock, at any nesting level; INTO does not count

    @property
    def is_atomic(self) -> bool:
        """True if an error response means that no part of the text was committed."""
        return len(self.verbs) == 1 and self.verbs[0] not in ("call", "do")

    @property
    def takes_snapshot(self) -> bool:
        """True for one query or DML statement. `SET TRANSACTION` cannot follow such a statement."""
        return len(self.verbs) == 1 and self.verbs[0] in _QUERY_VERBS | _DML_VERBS


def iter_tokens(sql: str) -> Iterator[tuple[TokenKind, str]]:
    """Yield the kind and the text of each token, without comments and whitespace.

    A parameter such as `$1` is a "literal", and a dollar-quoted literal has empty text. An
    operator is one "symbol" for each character. "ambiguous" is an unterminated quote or comment,
    or text whose meaning depends on a server setting: the tokens after it are unreliable.
    """
    return ((kind, text) for kind, text, _, _ in iter_token_ranges(sql))


def iter_token_ranges(sql: str, position: int = 0) -> Iterator[tuple[TokenKind, str, int, int]]:
    """Like `iter_tokens`, with the start and the end index of each token from `position` on."""
    while match := _TOKEN_PATTERN.search(sql, position):
        position, kind = match.end(), match.lastgroup
        if kind == "comment":
            depth = 1
            while depth and (delimiter := _COMMENT_DELIMITER_PATTERN.search(sql, position)):
                position = delimiter.end()
                depth += 1 if delimiter[0] == "/*" else -1
            if depth:
                yield "ambiguous", "", match.start(), len(sql)
                return
        elif kind == "dollar_quote":
            end = sql.find(match[0], position)
            if end < 0:
                yield "ambiguous", "", match.start(), len(sql)
                return
            position = end + len(match[0])
            yield "literal", "", match.start(), position
        elif kind is not None:
            yield cast("TokenKind", kind), match[kind], match.start(), position


def fold_case(word: str) -> str:
    """Return an unquoted word as PostgreSQL stores it: only ASCII letters become lowercase."""
    return word.translate(_ASCII_LOWERCASE_TABLE)


def _build_statement_info(sql: str) -> StatementInfo:
    verbs: list[str] = []
    names: set[str] = set()
    calls: set[str] = set()
    symbols: set[str] = set()
    has_write_keyword = has_into = False
    is_statement_start = True
    previous_kind = previous_text = ""
    for kind, text, _, _ in iter_token_ranges(sql):
        if kind == "ambiguous":
            return StatementInfo()
        if kind == "word":
            text = fold_case(text)
            is_share_lock = text == "share" and previous_text in ("for", "key")
            has_write_keyword |= text in _DML_VERBS or is_share_lock
            has_into |= text == "into"
            if is_statement_start:
                verbs.append(text)
                is_statement_start = False
        if kind in ("word", "quoted_identifier"):
            text = text.replace('""', '"')
            names.add(text)
            if previous_text == ".":
                calls.add(text)
        elif kind == "symbol":
            symbols.add(text)
            if text == "(" and previous_kind in ("word", "quoted_identifier"):
                calls.add(previous_text)
            is_statement_start |= text == ";"
        previous_kind, previous_text = kind, text
    is_query = len(verbs) == 1 and (verbs[0] in _QUERY_VERBS or verbs[0] == "show")
    return StatementInfo(
        verbs=tuple(verbs),
        is_select_like=is_query and not has_write_keyword and not has_into,
        names=frozenset(names),
        calls=frozenset(calls),
        operator_characters=_OPERATOR_CHARACTERS & symbols,
        has_write_keyword=has_write_keyword,
    )


_get_cached_statement_info = functools.lru_cache(maxsize=1024)(_build_statement_info)


def analyze_statement(sql: str) -> StatementInfo:
    """Return what the text of a query string shows. Results for short texts are cached."""
    if len(sql) <= MAX_CACHED_LENGTH:
        return _get_cached_statement_info(sql)
    return _build_statement_info(sql)


def only_sets_session_state(sql: str) -> bool:
    """Return True if the text consists of SET and LISTEN statements only."""
    if not _SET_OR_LISTEN_PREFIX_PATTERN.match(sql):
        return False
    verbs = analyze_statement(sql).verbs
    return bool(verbs) and {"set", "listen"}.issuperset(verbs)


def takes_session_advisory_lock(sql: str) -> bool:
    """Return True if the text acquires a session-level advisory lock and releases none."""
    if "advisory_lock" not in sql.lower():
        return False
    info = analyze_statement(sql)
    # END closes the BEGIN ATOMIC body of a function definition.
    is_executed = not (_DEFINITION_VERBS | {"end"}).issuperset(info.verbs)
    acquires_lock = not info.calls.isdisjoint(SESSION_LOCK_FUNCTIONS)
    return is_executed and acquires_lock and info.calls.isdisjoint(_SESSION_UNLOCK_FUNCTIONS)
