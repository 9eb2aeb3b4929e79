"""The dialect's classification of statements."""

import pytest

from asyncpg_resilient.sqlalchemy._statement_effects import Effect, classify_statement

STATEMENTS = {
    Effect.READ: [
        "SELECT orders.id FROM orders WHERE orders.id IN ($1::INTEGER, $2::NUMERIC(5, 2))",
        "select pg_catalog.version()",
        "SELECT count(*), CAST(a AS VARCHAR(5)), 'set_config(' FROM (SELECT 1 AS a) AS t(a)",
        "SHOW search_path",
    ],
    Effect.TRANSACTION_STATE: [
        'INSERT INTO shop."Orders" (item) VALUES ($1) ON CONFLICT (item) DO NOTHING',
        "SELECT * FROM orders FOR UPDATE",
        "SET LOCAL work_mem = '1MB'",
        "SAVEPOINT a",
        "ROLLBACK TO SAVEPOINT a",
        "rollback work to a",
    ],
    Effect.SESSION_STATE: [
        "SET work_mem = '1MB'",
        "SELECT set_config('a.b', 'c', false)",
        "SELECT app.set_tenant(1)",
        'SELECT "count"(1), "f" (1)',
        "UPDATE orders SET item = pg_try_advisory_lock(1)",
        "SELECT 1 INTO TEMP scratch",
        "PREPARE a AS SELECT 1",
        "SELECT 'unterminated",
    ],
}


@pytest.mark.parametrize(
    ("sql", "effect"), [(sql, effect) for effect, texts in STATEMENTS.items() for sql in texts]
)
def test_classify_statement_returns_longest_lasting_effect(sql, effect):
    assert classify_statement(sql) is effect
