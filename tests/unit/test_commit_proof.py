"""The status of a lost COMMIT for each combination of server history and evidence."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from asyncpg_resilient import OutcomeUnknownError
from asyncpg_resilient._execution.commit_proof import (
    CommitEvidence,
    CommitStatus,
    ServerInstance,
    TokenStatus,
    TransactionRecord,
    decide_commit_status,
)

COMMITTED, NOT_COMMITTED, PENDING, WRONG_SERVER = CommitStatus
NOT_LOGGED, PRESENT, ABSENT, EXPIRED = TokenStatus
UNKNOWN = None

EARLIER, LATER = datetime(2030, 1, 1, tzinfo=UTC), datetime(2030, 1, 2, tzinfo=UTC)
MARKER_LSN = 1000
ORIGINAL = ServerInstance(
    started_at=EARLIER,
    location="10.0.0.1 5432",
    is_standby=False,
    system_identifier=1,
    timeline=2,
    replay_lsn=0,
    stats_reset_at=EARLIER,
    subscription_traces=frozenset(),
)
RESTARTED = replace(ORIGINAL, started_at=LATER)
CRASHED = replace(RESTARTED, replay_lsn=MARKER_LSN + 1, stats_reset_at=LATER)
PROMOTED = replace(CRASHED, location="10.0.0.2 5432", timeline=3)
SERVERS = {
    "same": ORIGINAL,
    "restarted": RESTARTED,
    "crashed": CRASHED,
    "backend crashed": replace(CRASHED, started_at=EARLIER),
    "crashed before commit record": replace(CRASHED, replay_lsn=MARKER_LSN),
    "crashed and restarted": replace(CRASHED, replay_lsn=0),
    "promoted": PROMOTED,
    "promoted before commit record": replace(PROMOTED, replay_lsn=MARKER_LSN),
    "promoted and restarted": replace(PROMOTED, replay_lsn=0),
    "cold copy": replace(RESTARTED, location="10.0.0.2 5432"),
    "subscriber": replace(PROMOTED, replay_lsn=1, subscription_traces=frozenset({"pg_16400"})),
    "other cluster": replace(PROMOTED, system_identifier=2, timeline=1),
    "standby": replace(PROMOTED, is_standby=True, timeline=None),
    "superseded": replace(RESTARTED, timeline=1),
}


def decide(server, xid_status, token_status=NOT_LOGGED, original=ORIGINAL, has_no_writes=False):
    lsn = None if original.replay_lsn is None else MARKER_LSN
    transaction = TransactionRecord(original, 700, 4242, lsn, has_no_writes)
    try:
        return decide_commit_status(transaction, CommitEvidence(server, xid_status, token_status))
    except OutcomeUnknownError as error:
        assert "transaction 700" in str(error)
        return UNKNOWN


@pytest.mark.parametrize(
    ("server_name", "expected_if_committed", "expected_if_aborted", "expected_if_in_progress"),
    [
        ("same", COMMITTED, NOT_COMMITTED, PENDING),
        ("restarted", COMMITTED, NOT_COMMITTED, NOT_COMMITTED),
        ("crashed", UNKNOWN, NOT_COMMITTED, NOT_COMMITTED),
        ("backend crashed", UNKNOWN, NOT_COMMITTED, NOT_COMMITTED),
        ("crashed before commit record", NOT_COMMITTED, NOT_COMMITTED, NOT_COMMITTED),
        ("crashed and restarted", UNKNOWN, NOT_COMMITTED, NOT_COMMITTED),
        ("promoted", UNKNOWN, NOT_COMMITTED, NOT_COMMITTED),
        ("promoted before commit record", NOT_COMMITTED, NOT_COMMITTED, NOT_COMMITTED),
        ("promoted and restarted", UNKNOWN, NOT_COMMITTED, NOT_COMMITTED),
        ("cold copy", UNKNOWN, UNKNOWN, UNKNOWN),
        ("subscriber", UNKNOWN, UNKNOWN, UNKNOWN),
        ("other cluster", UNKNOWN, UNKNOWN, UNKNOWN),
        ("standby", WRONG_SERVER, WRONG_SERVER, WRONG_SERVER),
        ("superseded", WRONG_SERVER, WRONG_SERVER, WRONG_SERVER),
    ],
)
def test_decide_without_token_trusts_xid_status_only_on_proof(
    server_name, expected_if_committed, expected_if_aborted, expected_if_in_progress
):
    server = SERVERS[server_name]
    assert decide(server, "committed") is expected_if_committed
    assert decide(server, "aborted") is expected_if_aborted
    assert decide(server, "in progress") is expected_if_in_progress


@pytest.mark.parametrize("server_name", SERVERS)
@pytest.mark.parametrize("xid_status", ["committed", "aborted", "in progress", None])
def test_decide_with_token_ignores_xid_status_after_restart_or_failover(server_name, xid_status):
    server = SERVERS[server_name]
    if server_name in ("standby", "superseded"):
        assert decide(server, xid_status, PRESENT) is WRONG_SERVER
        assert decide(server, xid_status, ABSENT) is WRONG_SERVER
        return
    assert decide(server, xid_status, PRESENT) is COMMITTED
    assert decide(server, xid_status, EXPIRED) is decide(server, xid_status, NOT_LOGGED)
    if server_name != "same":
        is_physical_copy = server_name not in ("subscriber", "other cluster")
        assert decide(server, xid_status, ABSENT) is (
            NOT_COMMITTED if is_physical_copy else UNKNOWN
        )


def test_decide_with_running_backend_is_pending():
    assert decide(ORIGINAL, "running") is PENDING


def test_decide_with_removed_xid_status_or_deleted_token_is_unknown():
    assert decide(ORIGINAL, None) is UNKNOWN
    assert decide(ORIGINAL, "committed", ABSENT) is UNKNOWN


def test_decide_after_physical_failover_of_subscriber_uses_token():
    original = replace(ORIGINAL, subscription_traces=frozenset({"pg_16400", "changes 1"}))
    assert decide(SERVERS["subscriber"], "aborted", ABSENT, original) is NOT_COMMITTED


def test_decide_without_wal_functions_detects_backend_crash_by_statistics():
    original = replace(ORIGINAL, replay_lsn=None)
    crashed = replace(original, stats_reset_at=LATER)
    assert decide(original, "committed", original=original) is COMMITTED
    assert decide(crashed, "committed", original=original) is UNKNOWN
    assert decide(crashed, "committed", ABSENT, original) is NOT_COMMITTED


def test_decide_for_read_only_transaction_needs_no_evidence_after_crash():
    assert decide(CRASHED, "aborted", has_no_writes=True) is COMMITTED
    assert decide(ORIGINAL, "aborted", has_no_writes=True) is NOT_COMMITTED  # it may have notified
