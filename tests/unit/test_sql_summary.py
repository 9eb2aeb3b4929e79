"""The text and the summary of a query, as spans record them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncpg_resilient._sql.summary import MAX_SUMMARY_LENGTH, MAX_TEXT_LENGTH, describe_query
from asyncpg_resilient._sql.templates import render_template


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT a1 FROM t WHERE b = $1::int", "SELECT a1 FROM t WHERE b = $1::int"),
        ("SELECT 'a''b', E'c\\'d', $$e$$, $f$ $$g $f$", "SELECT ?, ?, ?, ?"),
        ("SELECT 1, 2.5e-3, .5, 0xFF, 1_000, X'AB', U&'a'", "SELECT ?, ?, .?, ?, ?, X?, U&?"),
        ("SELECT TRUE, a IS NOT false, NULL", "SELECT ?, a IS NOT false, NULL"),
        ("/* a /* b */ */ SELECT\n\t-- c\n a/**/b", "SELECT a b"),
        ('SELECT "it\'s" FROM "a""b"', 'SELECT "it\'s" FROM "a""b"'),
        ("SELECT 'a\\' , 'secret'", "SELECT ?"),
        ("SELECT 'unterminated secret", "SELECT ?"),
        ("SELECT $a$ unterminated secret", "SELECT ?"),
        ("SELECT /* unterminated secret", "SELECT ?"),
        ("", ""),
    ],
)
def test_describe_query_redacts_literals_and_comments(sql, expected):
    assert describe_query(sql).text == expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select 1", "SELECT"),
        ('SELECT * FROM shop."Orders" o JOIN items USING (id)', 'SELECT shop."Orders" items'),
        ("INSERT INTO orders (id) SELECT id FROM carts", "INSERT orders SELECT carts"),
        ("INSERT INTO a VALUES (1) ON CONFLICT (id) DO UPDATE SET b = 2", "INSERT a"),
        ("UPDATE ONLY a SET b = c IS DISTINCT FROM d", "UPDATE a"),
        ("WITH d AS (DELETE FROM a RETURNING *) SELECT * FROM d", "DELETE a SELECT d"),
        ("SELECT extract(day FROM b) FROM (SELECT * FROM a) s", "SELECT SELECT a"),
        ("SELECT * FROM jobs FOR NO KEY UPDATE SKIP LOCKED", "SELECT jobs"),
        ("CREATE TABLE IF NOT EXISTS a (b int REFERENCES c ON DELETE CASCADE)", "CREATE a"),
        ("TRUNCATE TABLE a; CALL refresh(1)", "TRUNCATE a CALL refresh"),
        ('COPY "a" FROM STDIN', 'COPY "a"'),
        ("SELECT 'FROM secret'", "SELECT"),
        (").;", ""),
    ],
)
def test_describe_query_summarizes_operations_and_tables(sql, expected):
    assert describe_query(sql).summary == expected


def test_describe_query_with_long_text_limits_both_lengths():
    text, summary = describe_query("SELECT * FROM orders;" * 100_000)
    assert len(text) == MAX_TEXT_LENGTH
    assert MAX_SUMMARY_LENGTH - 10 < len(summary) <= MAX_SUMMARY_LENGTH
    assert set(summary.split()) == {"SELECT", "orders"}


@given(st.text("'\"\\$-/*;a1 \n") | st.integers(0) | st.booleans() | st.floats(0.1, 1e300))
def test_describe_query_is_independent_of_template_literal(value):
    sql, _ = render_template(t"SELECT {value:l} FROM orders")
    assert describe_query(sql) == ("SELECT ? FROM orders", "SELECT orders")
