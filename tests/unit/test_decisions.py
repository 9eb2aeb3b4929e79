"""The state machines, and the pure functions that decide about retries and stale statements."""

import itertools
from datetime import date, datetime
from decimal import Decimal

import asyncpg
import pytest

from asyncpg_resilient import ConnectionLostError, OutcomeUnknownError, PoolTimeoutError
from asyncpg_resilient._connect.supervisor import SUPERVISOR_TRANSITIONS, SupervisorState
from asyncpg_resilient._driver.multiplexer import NotPipelinedError
from asyncpg_resilient._driver.staleness import are_values_exact, get_value_checks
from asyncpg_resilient._execution.profiles import StatementProfile
from asyncpg_resilient._execution.retry import Failure, classify_failure
from asyncpg_resilient._execution.transaction_runner import RetryAction, decide_transaction_retry
from asyncpg_resilient._pool.entry import (
    ENTRY_TRANSITIONS,
    EntryState,
    PendingWork,
    decide_next_state,
)

PENDING_SETS = [
    set(subset) for size in range(6) for subset in itertools.combinations(PendingWork, size)
]


def find_reachable_states(transitions, start):
    states = {start}
    while new_states := {target for state in states for target in transitions[state]} - states:
        states |= new_states
    return states


def test_each_entry_state_is_reachable_and_leads_to_closed():
    assert find_reachable_states(ENTRY_TRANSITIONS, EntryState.CONNECTING) == set(EntryState)
    for state in EntryState:
        assert EntryState.CLOSED in find_reachable_states(ENTRY_TRANSITIONS, state)
    assert ENTRY_TRANSITIONS[EntryState.CLOSING] == {EntryState.CLOSED}


def test_each_supervisor_state_except_failed_leads_back_to_available():
    for state in set(SupervisorState) - {SupervisorState.FAILED}:
        assert find_reachable_states(SUPERVISOR_TRANSITIONS, state) == set(SupervisorState)
    assert not SUPERVISOR_TRANSITIONS[SupervisorState.FAILED]


def test_decide_next_state_makes_only_a_clean_entry_available():
    for pending, is_evicted, can_reset in itertools.product(PENDING_SETS, *[(False, True)] * 2):
        state = decide_next_state(pending, is_evicted, can_reset)
        assert (state is EntryState.IDLE) == (not pending and not is_evicted)
        assert state in ENTRY_TRANSITIONS[EntryState.IN_USE]
        if PendingWork.ROLLBACK in pending:
            assert state is EntryState.MAINTENANCE


@pytest.mark.parametrize(
    ("pending", "is_evicted", "can_reset", "expected"),
    [
        ({PendingWork.RESET}, False, True, EntryState.RESETTING),
        ({PendingWork.RESET}, False, False, EntryState.MAINTENANCE),
        ({PendingWork.RESET, PendingWork.VALIDATE}, True, True, EntryState.CLOSING),
        ({PendingWork.CHECK_ROLE}, True, True, EntryState.MAINTENANCE),
    ],
)
def test_decide_next_state(pending, is_evicted, can_reset, expected):
    assert decide_next_state(pending, is_evicted, can_reset) is expected


@pytest.mark.parametrize(
    ("error", "is_disconnect", "was_sent", "is_standby", "expected"),
    [
        (asyncpg.InterfaceError(""), True, False, False, Failure.NOT_RUN),
        (asyncpg.InterfaceError(""), True, True, False, Failure.LOST),
        (NotPipelinedError(), False, True, False, Failure.NOT_RUN),
        (TimeoutError(), False, True, False, Failure.TIMEOUT),
        (PoolTimeoutError(""), False, True, False, Failure.FINAL),
        (asyncpg.SerializationError(""), False, True, True, Failure.RECOVERY_CONFLICT),
        (asyncpg.SerializationError(""), False, True, False, Failure.FINAL),
    ],
)
def test_classify_failure(error, is_disconnect, was_sent, is_standby, expected):
    assert classify_failure(error, is_disconnect, was_sent, is_standby) is expected


@pytest.mark.parametrize(
    ("error_class", "facts", "expected"),
    [
        (asyncpg.DeadlockDetectedError, set(), RetryAction.RETRY_AFTER_DELAY),
        (ConnectionLostError, {"is_session_lost"}, RetryAction.RETRY),
        (ConnectionLostError, set(), RetryAction.RAISE),
        (OutcomeUnknownError, {"is_session_lost", "has_failed_over"}, RetryAction.RAISE),
        (asyncpg.ReadOnlySQLTransactionError, {"has_failed_over"}, RetryAction.RETRY),
        (
            asyncpg.ReadOnlySQLTransactionError,
            {"has_failed_over", "is_read_only"},
            RetryAction.RAISE,
        ),
        (asyncpg.ReadOnlySQLTransactionError, set(), RetryAction.RAISE),
        (asyncpg.DatatypeMismatchError, {"is_stale_statement"}, RetryAction.RETRY_WITHOUT_CACHES),
        (asyncpg.DatatypeMismatchError, set(), RetryAction.RAISE),
    ],
)
def test_decide_transaction_retry(error_class, facts, expected):
    names = ("is_stale_statement", "is_session_lost", "has_failed_over", "is_read_only")
    arguments = {name: name in facts for name in names}
    assert decide_transaction_retry(error_class(""), **arguments) is expected


@pytest.mark.parametrize(
    ("oid", "value", "expected"),
    [
        (23, 1, True),
        (23, None, True),
        (23, 1.5, False),
        (1007, [[1, None], [2, 3]], True),
        (1007, [1, Decimal("1.5")], False),
        (700, 1.0, False),
        (1082, date(2027, 1, 2), True),
        (1082, datetime(2027, 1, 2, 3), False),
        (25, "text", True),
        (20000, "label", True),
        (20000, 1.5, False),
    ],
)
def test_are_values_exact_is_false_where_a_wider_type_stores_more(oid, value, expected):
    assert are_values_exact(get_value_checks([oid]), [value]) is expected


def test_slow_call_extends_a_pause_but_does_not_start_one():
    profile = StatementProfile("SELECT 1", is_fast=False)
    profile.record_duration(0.001, now=100)
    profile.record_duration(0.1, now=100.5)
    assert (profile.is_fast, profile.paused_until) == (True, 0)
    profile.paused_until = 103
    profile.record_duration(0.1, now=102)
    assert (profile.is_fast, profile.paused_until) == (False, 104.5)
