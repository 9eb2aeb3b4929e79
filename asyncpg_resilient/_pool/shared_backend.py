"""Decide how a request carries the reset, behind a pooler in transaction mode.

Such a pooler gives the backend to another client at the first ReadyForQuery outside a transaction,
so the reset must be part of the request that ends there. A separate request in the same write
would be simpler, but several poolers mishandle pipelining.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise

from .._sql.lexer import SESSION_LOCK_FUNCTIONS
from .._sql.script import Words

_BEGIN_VERBS = frozenset({"begin", "start"})
_COMMIT_VERBS = frozenset({"commit", "end"})
_END_VERBS = _COMMIT_VERBS | {"rollback", "abort"}
# In one Query message with the reset, these behave as they do alone. VACUUM and CALL do not.
_COMPATIBLE_VERBS = frozenset(
    {"select", "with", "values", "table", "insert", "update", "delete", "merge", "copy"}
    | {"set", "reset", "show", "notify"}
    | _END_VERBS
)
_STATE_WORDS = SESSION_LOCK_FUNCTIONS | {"set_config", "pg_temp"}
_TEMPORARY_OBJECT_WORD_PAIRS = frozenset(
    (previous, word)
    for previous in ("create", "replace", "local", "global", "into")
    for word in ("temp", "temporary")
)


class ResetPosition(Enum):
    """What precedes the reset in a request."""

    NONE = auto()  # The request runs nothing, or the transaction stays open.
    AFTER_STATEMENT = auto()  # The reset must first commit the implicit transaction.
    AFTER_TRANSACTION = auto()  # The request ends with COMMIT or ROLLBACK.


def decide_reset_position(statements: Sequence[Words], is_in_transaction: bool) -> ResetPosition:
    """Return the position for a request with `statements`, given the status before it."""
    for words in statements:
        if words[0] in _BEGIN_VERBS:
            is_in_transaction = True
        elif _ends_transaction(words):
            is_in_transaction = words[-2:] == ("and", "chain")
    if is_in_transaction or not statements:
        return ResetPosition.NONE
    is_ended = _ends_transaction(statements[-1])
    return ResetPosition.AFTER_TRANSACTION if is_ended else ResetPosition.AFTER_STATEMENT


def needs_extended_protocol(statements: Sequence[Words]) -> bool:
    """Return True if the reset in the same Query message could change what `statements` do.

    Several statements in one Query run in a transaction block, where VACUUM fails, CALL cannot
    commit and LOCK succeeds. The first statement after a Sync runs outside one.
    """
    if len(statements) != 1:
        return False
    (words,) = statements
    return words[0] not in _COMPATIBLE_VERBS or _is_two_phase_end(words)


def changes_session_state(words: Words) -> bool:
    """Return True if the text of a statement shows state that can outlast its transaction."""
    if words[0] == "set":
        return words[1:2] not in (("local",), ("transaction",), ("constraints",))
    return (
        (words[0] in ("listen", "prepare") and not _ends_transaction(words))
        or (words[0] == "declare" and ("with", "hold") in pairwise(words))
        or not _STATE_WORDS.isdisjoint(words)
        or not _TEMPORARY_OBJECT_WORD_PAIRS.isdisjoint(pairwise(words))
    )


def can_fail_after_committing_state(statements: Sequence[Words], has_state: bool) -> bool:
    """Return True if a script continues after it commits session state. An error skips the reset.

    Args:
        statements: The script.
        has_state: True if the open transaction has already changed the session.
    """
    for words in statements[:-1]:
        has_state = has_state or changes_session_state(words)
        if has_state and _ends_transaction(words) and words[0] not in ("rollback", "abort"):
            return True
    return False


def _ends_transaction(words: Words) -> bool:
    if words[0] in _END_VERBS:
        return "to" not in words and not _is_two_phase_end(words)
    # A prepared statement can have the name `transaction`.
    return words[:2] == ("prepare", "transaction") and "as" not in words


def _is_two_phase_end(words: Words) -> bool:
    return words[0] in _END_VERBS and words[1:2] == ("prepared",)
