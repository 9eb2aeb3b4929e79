"""Classify a statement by what it can leave behind in its transaction or its session."""

import functools
import re
from enum import Enum, auto

from .._sql.lexer import MAX_CACHED_LENGTH, analyze_statement, fold_case, iter_tokens


class Effect(Enum):
    """The longest-lasting effect that the text of a statement shows."""

    READ = auto()  # no row lock, write or session state
    TRANSACTION_STATE = auto()  # writes or locks, which end with the transaction
    SESSION_STATE = auto()  # possibly a setting, a temporary table or a session-level lock


_DML_VERBS = frozenset({"insert", "update", "delete", "merge", "select", "with", "values", "table"})
_TRANSACTION_VERBS = frozenset({"savepoint", "release", "rollback", "commit", "lock"})
_LOCAL_SET_PATTERN = re.compile(r"\s*set\s+(?:local|transaction|constraints)\b", re.IGNORECASE)
# The keywords that can precede a parenthesis, and common functions that only compute a value.
_STATELESS_CALLS = frozenset(
    """
    all and any array as between by case cast conflict cube else except exists extract filter from
    group having ilike in intersect join lateral like limit materialized not offset on or over
    returning rollup row select set sets some then union using values varying when where
    abs array_agg avg bool_and bool_or coalesce concat count current_schema current_setting
    date_trunc dense_rank gen_random_uuid generate_series greatest json_agg json_build_object
    jsonb_agg jsonb_build_object least length lower max min nextval now nullif pg_backend_pid rank
    round row_number string_agg substring sum to_char trim unnest upper version
    """.split()  # noqa: SIM905
)
# After these tokens, `name(` is a table with a column list or a type with a modifier.
_NON_CALL_PREFIXES = frozenset({"into", "as", ":"})


def classify_statement(sql: str) -> Effect:
    """Return the effect of the single statement `sql`. An unknown function may have any effect."""
    return _classify_cached(sql) if len(sql) <= MAX_CACHED_LENGTH else _classify(sql)


def _classify(sql: str) -> Effect:
    if _LOCAL_SET_PATTERN.match(sql):
        return Effect.TRANSACTION_STATE
    info = analyze_statement(sql)
    if _has_unknown_call(sql):
        return Effect.SESSION_STATE
    if info.is_select_like:
        return Effect.READ
    is_transactional = not (_DML_VERBS | _TRANSACTION_VERBS).isdisjoint(info.verbs)
    if is_transactional and info.names.isdisjoint(("temp", "temporary", "pg_temp")):
        return Effect.TRANSACTION_STATE
    return Effect.SESSION_STATE


_classify_cached = functools.lru_cache(maxsize=1024)(_classify)


def _has_unknown_call(sql: str) -> bool:
    prefix = previous = ""  # `prefix` is the token before the latest, possibly qualified, name
    is_after_name = False
    for kind, text in iter_tokens(sql):
        is_call = is_after_name and text == "(" and prefix not in _NON_CALL_PREFIXES
        if is_call and previous not in _STATELESS_CALLS:
            return True
        is_after_name = kind in ("word", "quoted_identifier")
        if is_after_name and previous != ".":
            prefix = previous
        previous = fold_case(text) if kind == "word" else text
    return False
