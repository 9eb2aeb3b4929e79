"""Decide the status of a COMMIT whose response was lost. No function here does I/O.

The status of the transaction ID alone is no proof. After a crash or a failover the ID can be
assigned again, and a logical subscriber has the rows under IDs of its own.
"""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from .._common.errors import OutcomeUnknownError, create_outcome_unknown_error


class CommitStatus(Enum):
    """The result of one status query."""

    COMMITTED = auto()
    NOT_COMMITTED = auto()
    PENDING = auto()  # query again
    WRONG_SERVER = auto()  # a standby or a superseded primary: check the role, and query again


class TokenStatus(Enum):
    """What the commit log says about a transaction's token."""

    NOT_LOGGED = auto()  # the transaction inserted no token
    PRESENT = auto()
    ABSENT = auto()
    EXPIRED = auto()  # absent, but old enough to have been pruned


@dataclass(frozen=True, slots=True)
class ServerInstance:
    """A server between two starts or crashes. A field is None if the server withholds it."""

    started_at: datetime
    location: str
    is_standby: bool
    system_identifier: int | None = None
    timeline: int | None = None
    replay_lsn: int | None = None  # where recovery ended; 0 after a start without recovery
    stats_reset_at: datetime | None = None  # crash recovery resets the statistics
    # Traces of present and past logical subscriptions. A physical copy adds none.
    subscription_traces: frozenset[str] | None = None

    def is_same_instance(self, other: ServerInstance) -> bool:
        """Return True on proof of no restart or crash. A backend crash keeps `started_at`."""
        if (self.started_at, self.system_identifier) != (other.started_at, other.system_identifier):
            return False
        if self.replay_lsn is not None:
            return self.replay_lsn == other.replay_lsn
        return self.stats_reset_at is not None and self.stats_reset_at == other.stats_reset_at

    def is_clean_restart_of(self, other: ServerInstance) -> bool:
        """Return True if only clean shutdowns separate this instance from the earlier `other`."""
        return (
            self.replay_lsn == 0
            and self.stats_reset_at is not None
            and self.started_at > other.started_at
            and (self.location, self.timeline, self.stats_reset_at)
            == (other.location, other.timeline, other.stats_reset_at)
        )


@dataclass(frozen=True, slots=True)
class TransactionRecord:
    """What a transaction reported before its COMMIT was sent."""

    server: ServerInstance
    xid: int
    backend_pid: int
    lsn: int | None  # the commit record, if any, starts at or after this WAL position
    has_no_writes: bool = False  # it is read-only, and had written nothing before that


@dataclass(frozen=True, slots=True)
class CommitEvidence:
    """What a server reports about the transaction after the loss."""

    server: ServerInstance
    xid_status: str | None  # "running" while the backend has the ID, else as pg_xact_status
    token_status: TokenStatus = TokenStatus.NOT_LOGGED


def decide_commit_status(transaction: TransactionRecord, evidence: CommitEvidence) -> CommitStatus:
    """Return the status that `evidence` proves.

    Raises:
        OutcomeUnknownError: No later query of this server can produce a proof.
    """
    original, current = transaction.server, evidence.server
    is_same_cluster = current.system_identifier == original.system_identifier
    is_superseded = is_same_cluster and 0 < (current.timeline or 0) < (original.timeline or 0)
    if current.is_standby or is_superseded:
        return CommitStatus.WRONG_SERVER  # it would deny a commit that it has not received
    if evidence.token_status is TokenStatus.PRESENT:
        return CommitStatus.COMMITTED
    if evidence.xid_status == "running":
        return CommitStatus.PENDING
    if current.is_same_instance(original):
        return _decide_on_same_instance(transaction, evidence)
    if transaction.has_no_writes:
        return CommitStatus.COMMITTED  # COMMIT and ROLLBACK leave this server in the same state
    if not is_same_cluster:
        raise _create_unknown_error(
            transaction, "the server is now another cluster", is_final=False
        )
    traces = current.subscription_traces
    if traces is None or not traces <= (original.subscription_traces or frozenset()):
        raise _create_unknown_error(
            transaction, "the server may be a logical subscriber", is_final=False
        )
    if evidence.token_status is TokenStatus.ABSENT:
        return CommitStatus.NOT_COMMITTED
    return _decide_after_restart_or_failover(transaction, evidence)


def _decide_on_same_instance(
    transaction: TransactionRecord, evidence: CommitEvidence
) -> CommitStatus:
    if evidence.xid_status == "in progress":
        return CommitStatus.PENDING
    if evidence.xid_status == "aborted":
        return CommitStatus.NOT_COMMITTED
    if evidence.xid_status == "committed" and evidence.token_status is not TokenStatus.ABSENT:
        return CommitStatus.COMMITTED
    raise _create_unknown_error(transaction, "the server's record of it has been removed")


def _decide_after_restart_or_failover(
    transaction: TransactionRecord, evidence: CommitEvidence
) -> CommitStatus:
    original, current = transaction.server, evidence.server
    # A copy that started elsewhere, with no recovery, has not taken over from the original.
    is_successor = (
        current.location == original.location
        or current.timeline != original.timeline
        or bool(current.replay_lsn)
    )
    if current.system_identifier is not None and is_successor:
        # The ID of a committed transaction is never assigned again, so it cannot have these.
        if evidence.xid_status in ("aborted", "in progress"):
            return CommitStatus.NOT_COMMITTED
        if 0 < (current.replay_lsn or 0) <= (transaction.lsn or 0):
            return CommitStatus.NOT_COMMITTED  # the recovered WAL ends before the commit record
        if evidence.xid_status == "committed" and current.is_clean_restart_of(original):
            return CommitStatus.COMMITTED
    if evidence.token_status is TokenStatus.EXPIRED:
        raise _create_unknown_error(transaction, "the commit log does not reach back to it")
    raise _create_unknown_error(
        transaction,
        f"a crash or failover (timeline {original.timeline}, now {current.timeline}) has left no "
        "evidence; commit_log=True keeps it",
    )


def _create_unknown_error(
    transaction: TransactionRecord, reason: str, is_final: bool = True
) -> OutcomeUnknownError:
    return create_outcome_unknown_error(
        "the connection was lost during COMMIT, and the status of transaction "
        f"{transaction.xid} cannot be verified: {reason}",
        None,
        is_final=is_final,
    )
