"""Detect statements that end a transaction inside its block, whichever method sent them."""

import re
from enum import IntEnum

from .._sql.lexer import analyze_statement
from .framing import BIND, CLOSE, HEADER_SIZE, PARSE, QUERY
from .responses import CallerResponse

# The text only selects the statements to observe. The server's command tags decide.
_CONTROL_PATTERN = re.compile(
    rb"(?:^|[;\r\n/])[ \t\f\v]*+(?:commit|end|rollback|abort|prepare|savepoint)\b", re.IGNORECASE
)
_WRITE_PATTERN = re.compile(rb"\s*+(?:insert|update|delete|merge)\b", re.IGNORECASE)
_COMMIT_TAGS = frozenset({b"COMMIT", b"PREPARE TRANSACTION"})
_BEGIN_TAGS = frozenset({b"BEGIN", b"START TRANSACTION"})
_COMMIT_VERBS = frozenset({"commit", "end", "prepare"})


class StatementKind(IntEnum):
    """What the text of a statement suggests."""

    OTHER = 0
    WRITE = 1  # starts with INSERT, UPDATE, DELETE or MERGE, so it takes the snapshot
    CONTROL = 2  # may end the transaction or create a savepoint


def classify_text(sql: bytes) -> StatementKind:
    """Return the kind of a text. Every text that can end a transaction is CONTROL."""
    if _CONTROL_PATTERN.search(sql):
        return StatementKind.CONTROL
    return StatementKind.WRITE if _WRITE_PATTERN.match(sql) else StatementKind.OTHER


def has_transaction_ended(sql: bytes, tags: list[bytes], is_idle: bool) -> bool:
    """Return True if `sql` ended the transaction, going by its command tags and final status."""
    if is_idle or not _COMMIT_TAGS.isdisjoint(tags):
        return True
    # ROLLBACK TO SAVEPOINT has the same tag, and leaves the transaction open.
    starts_another = not _BEGIN_TAGS.isdisjoint(tags) or re.search(rb"(?i)\bchain\b", sql)
    return b"ROLLBACK" in tags and bool(starts_another)


class TransactionMonitor:
    """Follows the requests of asyncpg's connection while a transaction block is open.

    Attributes:
        has_seen_control: True if the block has sent a CONTROL statement.
    """

    def __init__(self) -> None:
        self.has_seen_control = False
        self._prepared: dict[bytes, tuple[StatementKind, bytes]] = {}
        self._sql = b""  # the last CONTROL statement
        self._response: CallerResponse | None = None  # its response
        self._has_ended = False

    def reset(self) -> None:
        """Forget the previous block."""
        self.has_seen_control = self._has_ended = False
        self._sql, self._response = b"", None

    def classify_request(self, data: bytes) -> StatementKind:
        """Return the kind of the statement that `data` runs. Track Parse and Close messages."""
        message_type, kind, sql = data[0], StatementKind.OTHER, b""
        if message_type == QUERY:
            kind = classify_text(sql := data[HEADER_SIZE:-1])
        elif message_type == BIND:
            start = data.index(0, HEADER_SIZE) + 1
            kind, sql = self._prepared.get(data[start : data.index(0, start)], (kind, sql))
        elif message_type == PARSE:
            name, text, _ = data[HEADER_SIZE:].split(b"\0", 2)
            self._prepared[name] = (classify_text(text), text)
        elif message_type == CLOSE:
            if data[HEADER_SIZE] == ord("S"):
                self._prepared.pop(data[HEADER_SIZE + 1 : data.index(0, HEADER_SIZE)], None)
        elif self.has_seen_control:  # a cursor may have been bound to a CONTROL statement
            kind, sql = StatementKind.CONTROL, self._sql
        if kind is StatementKind.CONTROL:
            self._has_ended = self.has_ended
            self.has_seen_control, self._sql = True, sql
        return kind

    def get_statement_text(self, data: bytes) -> bytes:
        """Return the SQL that a Query or a Bind message runs, or nothing if it is unknown."""
        if data[0] == QUERY:
            return data[HEADER_SIZE:-1]
        start = data.index(0, HEADER_SIZE) + 1
        prepared = self._prepared.get(data[start : data.index(0, start)])
        return b"" if prepared is None else prepared[1]

    def observe_response(self, response: CallerResponse) -> None:
        """Take the response to the last CONTROL statement."""
        self._response = response

    @property
    def is_observing(self) -> bool:
        """True if the response to a CONTROL statement is incomplete."""
        return self._response is not None and not self._response.is_complete

    @property
    def has_ended(self) -> bool:
        """True if the server has reported that a statement ended the block's transaction."""
        response = self._response
        return self._has_ended or (
            response is not None
            and has_transaction_ended(self._sql, response.tags, response.is_idle)
        )

    @property
    def unanswered_commit(self) -> str | None:
        """The statement without a complete response that may commit, if there is one."""
        if not self.is_observing:
            return None
        sql = self._sql.decode(errors="replace")
        verbs = analyze_statement(sql).verbs
        # In a script, statements after a ROLLBACK commit on their own.
        is_script_with_rollback = len(verbs) > 1 and not {"rollback", "abort"}.isdisjoint(verbs)
        may_commit = not verbs or is_script_with_rollback or not _COMMIT_VERBS.isdisjoint(verbs)
        return sql if may_commit else None
