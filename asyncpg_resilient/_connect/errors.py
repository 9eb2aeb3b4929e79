"""Classify a failed connection attempt, and compute the delay before the next one."""

import re
import ssl
from collections.abc import Iterator

import asyncpg

from .._common.backoff import Backoff

_TRANSIENT_ERRORS = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InternalServerError,  # Neon and Supavisor report their own failures as XX000.
    asyncpg.TargetServerAttributeNotMatched,
)
# Poolers use one SQLSTATE for all their errors, and asyncpg gives a TLS rejection none.
# These patterns match other programs' messages.
_REJECTED_LOGIN_PATTERN = re.compile(
    "authentication (failed|errors|failures)|auth failed|login rejected|no such user"
    r"|user \S* ?not found|wrong password",
    re.IGNORECASE,
)
_PERMANENT_ERROR_PATTERN = re.compile(
    "no such database|unsupported startup|rejected SSL upgrade|SSL (connection is )?required"
    "|certificate required|unknown ca|endpoint ID is not specified|connection is insecure",
    re.IGNORECASE,
)
_SLOT_SHORTAGE_PATTERN = re.compile(
    "no more connections allowed|max client connections reached|max clients reached"
    "|too many clients",
    re.IGNORECASE,
)


class ConnectAttemptError(Exception):
    """A connection attempt produced no session.

    Attributes:
        error: The reason, which is reported to the user.
        address: The host that `error` refers to, or None if no host was tried.
        is_permanent: True if only a change of configuration can fix `error`.
        is_slot_shortage: True if the server or the pooler had no free connection slot.
        is_login_rejected: True if the credentials were rejected.
        min_delay: The seconds until the login throttle allows the next attempt.
    """

    def __init__(
        self,
        error: BaseException,
        address: str | None,
        is_permanent: bool,
        min_delay: float = 0.0,
    ) -> None:
        self.error = error
        self.address = address
        self.is_permanent = is_permanent
        self.min_delay = min_delay
        # The summary of several hosts has the most significant error as its cause.
        cause = (error.__cause__ or error) if type(error) is ConnectionError else error
        self.is_slot_shortage = is_slot_shortage(cause)
        self.is_login_rejected = is_login_rejected(cause)


def is_permanent_error(error: BaseException) -> bool:
    """Return True if a login that raised `error` will fail until the configuration changes."""
    return (
        not isinstance(error, _TRANSIENT_ERRORS)
        or isinstance(error, ssl.SSLCertVerificationError)
        or is_login_rejected(error)
        or _PERMANENT_ERROR_PATTERN.search(str(error)) is not None
    )


def is_login_rejected(error: BaseException) -> bool:
    """Return True if `error` means that the server or the pooler rejected the credentials."""
    return (
        isinstance(error, asyncpg.InvalidAuthorizationSpecificationError)
        or _REJECTED_LOGIN_PATTERN.search(str(error)) is not None
    )


def is_slot_shortage(error: BaseException) -> bool:
    """Return True if `error` means that the server or the pooler has no free connection slot."""
    return (
        isinstance(error, asyncpg.TooManyConnectionsError)
        or _SLOT_SHORTAGE_PATTERN.search(str(error)) is not None
    )


def get_retry_delay(
    failure: ConnectAttemptError, backoff: Backoff, delays: Iterator[float]
) -> float:
    """Return the seconds to wait after `failure`.

    Args:
        failure: The error of the last attempt.
        backoff: The client's backoff settings.
        delays: The caller's series of delays, from `backoff`.
    """
    if failure.is_login_rejected or failure.is_slot_shortage:
        return max(backoff.longest(), failure.min_delay)
    return next(delays)
