"""A PostgreSQL connection and pool that outlive restarts, failovers and unresponsive networks."""

from ._client.base import ResilientClient
from ._client.connection import ResilientConnection
from ._client.lock import HeldLock
from ._client.pool import ResilientPool
from ._common.backoff import Backoff
from ._common.errors import (
    ConnectionLostError,
    DatabaseUnavailableError,
    LockLostError,
    OutcomeUnknownError,
    PoolTimeoutError,
    ResilientError,
    TooManyRequestsError,
    WriteTimeoutError,
)
from ._common.values import ConnectionEvent, ConnectionState, Gap, Notification, Stats
from ._execution.commit_log import COMMIT_LOG_SCHEMA
from ._notifications.stream import Stream
from ._notifications.subscription import Subscription

__all__ = [
    "COMMIT_LOG_SCHEMA",
    "Backoff",
    "ConnectionEvent",
    "ConnectionLostError",
    "ConnectionState",
    "DatabaseUnavailableError",
    "Gap",
    "HeldLock",
    "LockLostError",
    "Notification",
    "OutcomeUnknownError",
    "PoolTimeoutError",
    "ResilientClient",
    "ResilientConnection",
    "ResilientError",
    "ResilientPool",
    "Stats",
    "Stream",
    "Subscription",
    "TooManyRequestsError",
    "WriteTimeoutError",
]

# Tracebacks, reprs and pickles then show the public module path.
for _name in __all__:
    if isinstance(_value := globals()[_name], type) and issubclass(_value, BaseException):
        _value.__module__ = __name__
