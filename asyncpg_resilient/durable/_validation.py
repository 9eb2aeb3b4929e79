"""Checks of the arguments that several public functions share."""

import asyncpg

from .._client.base import ResilientClient
from .._session.scope import get_current_scope
from .._sql.quoting import validate_text

MAX_READER_NAME_BYTES = 255


def validate_reader_name(name: str) -> None:
    """Raise TypeError or ValueError unless `name` can be stored as a reader's name."""
    validate_text("reader name", name)
    if not 0 < (size := len(name.encode())) <= MAX_READER_NAME_BYTES:
        raise ValueError(f"name must be 1 to {MAX_READER_NAME_BYTES} bytes of UTF-8, not {size}")


def validate_message_id(after: int) -> None:
    """Raise TypeError or ValueError unless `after` is in the range of message ids, or 0."""
    if isinstance(after, bool) or not isinstance(after, int):
        raise TypeError(f"after must be a message id, an int, not {type(after).__name__}")
    if not 0 <= after < 2**63:
        raise ValueError(f"after must be a message id or 0, not {after}")


def validate_client(db: ResilientClient) -> None:
    """Raise TypeError for a plain asyncpg connection, which only some functions accept."""
    if not isinstance(db, ResilientClient):
        raise TypeError(
            f"db must be a ResilientConnection or ResilientPool, not {type(db).__name__}"
        )


def is_in_transaction(db: ResilientClient) -> bool:
    """Return True if the caller's calls on `db` join a transaction block."""
    scope = get_current_scope(db._context)
    return scope is not None and scope.is_transaction


def require_no_transaction(db: ResilientClient, operation: str) -> None:
    """Raise `asyncpg.InterfaceError` inside a transaction block of `db`."""
    if is_in_transaction(db):
        raise asyncpg.InterfaceError(
            f"{operation} commits its own transactions, so it cannot run inside one: "
            "move the call out of the block"
        )
