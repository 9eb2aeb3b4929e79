"""The errors that state the outcome of a call."""

import asyncpg

NOT_APPLIED_TEXT = "Nothing was applied; it is safe to try again."


class ResilientError(Exception):
    """The base class of this library's errors."""


class DatabaseUnavailableError(ResilientError, asyncpg.PostgresConnectionError):
    """No session was available in time. The call was not applied."""


class PoolTimeoutError(DatabaseUnavailableError, TimeoutError):
    """A timeout expired before anything was sent. The call was not applied."""


class TooManyRequestsError(DatabaseUnavailableError):
    """`max_waiting` callers were already waiting for a session. The call was not applied."""


class ConnectionLostError(ResilientError, asyncpg.PostgresConnectionError):
    """The session was lost, and the call could not be retried. It was not applied."""


class OutcomeUnknownError(ResilientError):
    """A write may or may not have been committed.

    It is not an `asyncpg.PostgresConnectionError`, so a loop that retries those duplicates nothing.
    """


class WriteTimeoutError(OutcomeUnknownError, TimeoutError):
    """A timeout expired after a write or a COMMIT was sent. It may have been committed."""


class LockLostError(ResilientError):
    """The lock of a `hold_lock` block was lost. Another process may hold it now."""


def format_error(error: BaseException | None) -> str:
    """Return `error` on one line, for a log or for the message of another error."""
    if error is None:
        return "no reason given"
    return " ".join(f"{type(error).__name__}: {error}".removesuffix(": ").split())


def _create_error[E: Exception](
    error_class: type[E], description: str, cause: BaseException | None, outcome: str
) -> E:
    cause_text = "" if cause is None else f" ({format_error(cause)})"
    error = error_class(f"{description}{cause_text}. {outcome}")
    error.__cause__ = cause
    return error


def create_unavailable_error(
    reason: str,
    cause: BaseException | None,
    error_class: type[DatabaseUnavailableError] = DatabaseUnavailableError,
) -> DatabaseUnavailableError:
    """Return the error for a call that got no session."""
    description = f"the database is unavailable: {reason}"
    return _create_error(error_class, description, cause, NOT_APPLIED_TEXT)


def create_connection_lost_error(when: str, cause: BaseException | None) -> ConnectionLostError:
    """Return the error for a call that lost its session and is proven to have had no effect."""
    description = f"the connection was lost {when}"
    return _create_error(ConnectionLostError, description, cause, NOT_APPLIED_TEXT)


def create_outcome_unknown_error(
    reason: str,
    cause: BaseException | None,
    *,
    is_final: bool = True,
    error_class: type[OutcomeUnknownError] = OutcomeUnknownError,
) -> OutcomeUnknownError:
    """Return the error for a write without proof. If `is_final`, it can no longer commit."""
    outcome = (
        "It may have been committed: look in the database before you repeat it."
        if is_final
        else "It may have been committed, and may still commit, so a lookup that finds nothing is "
        "no proof: repeat it only if a unique key prevents a duplicate."
    )
    return _create_error(error_class, f"the outcome is unknown: {reason}", cause, outcome)


def create_lock_lost_error(name: str | int, cause: BaseException | None) -> LockLostError:
    """Return the error for a `hold_lock` block whose session was lost."""
    outcome = (
        "A write on lock.connection that was in flight may have been committed, "
        "but not after another process took the lock."
    )
    return _create_error(LockLostError, f"the lock {name!r} was lost", cause, outcome)


def create_fork_error() -> asyncpg.InterfaceError:
    """Return the error for a client that a forked process has inherited."""
    return asyncpg.InterfaceError(
        "the client was opened before this process was forked, and its connections belong to the "
        "parent: open a client in each process, after the fork"
    )
