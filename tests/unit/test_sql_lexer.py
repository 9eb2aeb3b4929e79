"""The facts that the lexer derives from SQL text."""

import sys

import pytest

from asyncpg_resilient._execution.read_analysis import (
    is_provably_read_without_catalog,
    is_read_only_body,
)
from asyncpg_resilient._sql.lexer import (
    MAX_CACHED_LENGTH,
    analyze_statement,
    iter_tokens,
    only_sets_session_state,
    takes_session_advisory_lock,
)


def test_iter_tokens_skips_comments_and_reports_kinds():
    assert list(iter_tokens("""a /* b /* c */ */ "D" -- e\n'f' $1 $g$ h $g$ +""")) == [
        ("word", "a"),
        ("quoted_identifier", "D"),
        ("literal", "'f'"),
        ("literal", "$1"),
        ("literal", ""),
        ("symbol", "+"),
    ]


@pytest.mark.parametrize("sql", ["SELECT $$ x", "SELECT /* x", "SELECT 'x", r"SELECT 'C:\'"])
def test_analyze_statement_with_ambiguous_text_reports_nothing(sql):
    assert "ambiguous" in dict(iter_tokens(sql))
    info = analyze_statement(sql)
    assert not (info.verbs or info.is_select_like or info.is_atomic or info.takes_snapshot)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("(SELECT 1);", True),
        ("with w as (table t) delete from t", True),
        ("INSERT INTO t VALUES (1)", True),
        ("SHOW port", False),
        ("SET LOCAL work_mem = 100", False),
        ("LOCK t", False),
        ("SAVEPOINT s; INSERT INTO t VALUES (1)", False),
    ],
)
def test_takes_snapshot_is_true_for_single_query_or_dml(sql, expected):
    assert analyze_statement(sql).takes_snapshot is expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SET a = 1", True),
        ("; /* c */ listen x; Set b TO ';'", True),
        ("SET a = 1; SELECT 1", False),
        ("-- SET a = 1", False),
        ("settle", False),
    ],
)
def test_only_sets_session_state_is_true_for_set_and_listen(sql, expected):
    assert only_sets_session_state(sql) is expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT pg_advisory_lock(1)", True),
        ("select pg_catalog.PG_TRY_ADVISORY_LOCK_SHARED ($1, 2)", True),
        ("CREATE TABLE t (); SELECT pg_advisory_lock(1)", True),
        ("SELECT pg_advisory_xact_lock(1)", False),
        ("SELECT 'pg_advisory_lock(1)' -- pg_advisory_lock(1)", False),
        ("SELECT pg_advisory_lock(1); DROP TABLE t; SELECT pg_advisory_unlock(1)", False),
        ("REVOKE EXECUTE ON FUNCTION pg_advisory_lock(bigint) FROM PUBLIC", False),
        ("CREATE FUNCTION f() RETURNS void BEGIN ATOMIC SELECT pg_advisory_lock(1); END", False),
    ],
)
def test_takes_session_advisory_lock_is_true_if_lock_outlasts_text(sql, expected):
    assert takes_session_advisory_lock(sql) is expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT 1, 'a'", True),
        ("SHOW server_version", True),
        ("SELECT 1 ### 2", False),
        ("SELECT $1::checked", False),
        ("SELECT now()", False),
        ("TABLE orders", False),
    ],
)
def test_read_without_catalog_is_provable_only_if_text_names_nothing(sql, expected):
    assert is_provably_read_without_catalog(analyze_statement(sql)) is expected


@pytest.mark.parametrize(
    ("language", "body", "expected"),
    [
        ("sql", "SELECT 1; WITH w AS (SELECT 2) TABLE w", True),
        ("sql", "NOTIFY news; SELECT 1", False),
        ("sql", "SELECT 1 INTO copied; SELECT 1", False),
        ("plpgsql", "DECLARE start int; BEGIN SELECT t.comment INTO start FROM t; END", True),
        ("plpgsql", "BEGIN PERFORM 1; SELECT 1 INTO n; RAISE NOTICE 'drop'; END", True),
        ("plpgsql", "BEGIN PERFORM 1 INTO copied; END", False),
        ("plpgsql", "BEGIN IF a THEN NOTIFY news; END IF; END", False),
        ("plpgsql", "BEGIN NULL; EXCEPTION WHEN others THEN SET a.b = 1; END", False),
        ("plpgsql", "BEGIN <<outer>> LOOP CALL p(); END LOOP; END", False),
        ("plpgsql", "BEGIN FOR r IN EXPLAIN ANALYZE TABLE t LOOP END LOOP; END", False),
        ("plpgsql", "BEGIN RETURN QUERY EXECUTE 'SELECT 1'; END", False),
        ("plpgsql", "BEGIN SELECT n INTO n FROM t FOR SHARE; END", False),
        ("plpgsql", r"BEGIN RETURN '\'; END", False),
        ("plpython3u", "return 1", False),
    ],
)
def test_is_read_only_body_rejects_writing_and_dynamic_commands(language, body, expected):
    assert is_read_only_body(language, body) is expected


def count_analysis_steps(query):
    """Return the number of profiler events (calls and returns) during the analysis of `query`."""
    step_count = 0

    def count_event(frame, event, argument):
        nonlocal step_count
        step_count += 1

    sys.setprofile(count_event)
    try:
        analyze_statement(query)
        only_sets_session_state(query)
    finally:
        sys.setprofile(None)
    return step_count


REPEATED_TOKENS = [
    "a,",
    "f(",
    "'',",
    "/*",
    "/**/",
    "--\n",
    "$a",
    "$a$",
    "$1",
    "e'\\",
    '"',
    "\\'",
    "1e",
    ";",
]


@pytest.mark.parametrize("fragment", REPEATED_TOKENS)
def test_analyze_statement_step_count_is_linear_in_query_length(fragment):
    size = MAX_CACHED_LENGTH + 16  # A cached analysis would take no steps.
    small_step_count, large_step_count = (
        count_analysis_steps("/**/SELECT " + fragment * (n // len(fragment)))
        for n in (size, 4 * size)
    )
    assert large_step_count <= 4.1 * small_step_count


@pytest.mark.parametrize(
    ("prefix", "fragment", "suffix", "is_select"),
    [
        ("SELECT '", "x''", "'", True),
        ("SELECT E'", "\\\\", "'", True),
        ("SELECT E'", "\\'", "", False),
        ("SELECT '", "\\x", "", False),
        ('SELECT "', '""', "", False),
        ("SELECT $tag$", "$ta", "$tag$", True),
        ("SELECT $", "a", "", True),
        ("SELECT 1", "1", "e", True),
        ("", " ", "SELECT", True),
        ("SELECT --", "-", "\nINTO t", False),
        ("SELECT /*", "*", "", False),
    ],
)
def test_analyze_statement_with_2_mb_token_returns_classification(
    prefix, fragment, suffix, is_select
):
    """The profiler cannot observe regex backtracking, which would exceed the test timeout here."""
    query = prefix + fragment * (2_000_000 // len(fragment)) + suffix
    assert analyze_statement(query).is_select_like is is_select
    assert not only_sets_session_state(query)
