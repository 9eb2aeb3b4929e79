"""Which requests carry the reset behind a pooler in transaction mode, and which are refused."""

import pytest

from asyncpg_resilient._pool.shared_backend import (
    ResetPosition,
    can_fail_after_committing_state,
    decide_reset_position,
    needs_extended_protocol,
)
from asyncpg_resilient._sql.script import split_script

NONE, AFTER_STATEMENT, AFTER_TRANSACTION = ResetPosition


@pytest.mark.parametrize(
    ("sql", "expected_if_idle", "expected_in_transaction"),
    [
        ("SELECT 1", AFTER_STATEMENT, NONE),
        ("SET a.b TO 1; (SELECT 1);", AFTER_STATEMENT, NONE),
        ("COMMIT", AFTER_TRANSACTION, AFTER_TRANSACTION),
        ("BEGIN; SET a.b TO 1; ROLLBACK", AFTER_TRANSACTION, AFTER_TRANSACTION),
        ("ROLLBACK; SELECT 1", AFTER_STATEMENT, AFTER_STATEMENT),
        ("COMMIT; BEGIN; SELECT 1", NONE, NONE),
        ("COMMIT AND CHAIN", NONE, NONE),
        ("COMMIT AND NO CHAIN", AFTER_TRANSACTION, AFTER_TRANSACTION),
        ("PREPARE TRANSACTION 'a'", AFTER_TRANSACTION, AFTER_TRANSACTION),
        ("PREPARE transaction AS SELECT 1", AFTER_STATEMENT, NONE),
        ("COMMIT PREPARED 'a'", AFTER_STATEMENT, NONE),
        ("ROLLBACK TO s", AFTER_STATEMENT, NONE),
        ("CALL p()", AFTER_STATEMENT, NONE),
        ("CREATE OR REPLACE PROCEDURE p() BEGIN ATOMIC SELECT 1; END", AFTER_STATEMENT, NONE),
        ("SELECT begin atomic FROM t; END", AFTER_TRANSACTION, AFTER_TRANSACTION),
        ("SELECT 'unterminated", NONE, NONE),
        ("SELECT 1 /* unterminated '", NONE, NONE),
        ("", NONE, NONE),
    ],
)
def test_reset_follows_only_request_that_ends_outside_transaction(
    sql, expected_if_idle, expected_in_transaction
):
    statements = split_script(sql, has_standard_strings=True)
    assert decide_reset_position(statements, is_in_transaction=False) is expected_if_idle
    assert decide_reset_position(statements, is_in_transaction=True) is expected_in_transaction


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("COMMIT", False),
        ("COPY t FROM STDIN", False),
        ("VACUUM; VACUUM", False),
        ("VACUUM;", True),
        ("ROLLBACK PREPARED 'a'", True),
    ],
)
def test_extended_protocol_is_needed_only_for_single_utility_statement(sql, expected):
    assert needs_extended_protocol(split_script(sql, has_standard_strings=True)) is expected


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("SET ROLE a", True),
        ("SELECT pg_advisory_lock(1)", True),
        ("SELECT set_config('a.b', '1', false)", True),
        ("CREATE TEMP TABLE a ()", True),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", True),
        ("PREPARE p AS SELECT 1", True),
        ("SET LOCAL ROLE a", False),
        ("UPDATE weather SET temp = 1", False),
        ("SELECT pg_advisory_xact_lock(1)", False),
    ],
)
def test_script_is_refused_only_if_it_continues_after_committing_state(statement, expected):
    def is_refused(sql):
        return can_fail_after_committing_state(split_script(sql, True), has_state=False)

    assert is_refused(f"BEGIN; {statement}; COMMIT; SELECT 1") is expected
    assert not is_refused(f"BEGIN; {statement}; COMMIT;")
    assert not is_refused(f"BEGIN; COMMIT; {statement}; SELECT 1")
