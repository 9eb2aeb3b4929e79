"""The public value types of `ReplicaPool`."""

from dataclasses import dataclass
from typing import Literal

from .._common.values import Stats

type Role = Literal["primary", "standby"]


@dataclass(frozen=True, slots=True)
class HostStats:
    """A snapshot of one host. Each IP address of a host name is a host.

    Attributes:
        address: The host and port.
        role: "primary" or "standby". None while the host is down.
        lag: The seconds by which a standby is behind. None if it does not follow the primary.
        is_available: True if reads can go to the host.
        calls_in_flight: The number of calls and blocks that are running there.
        call_count: The number of calls and blocks that were sent there.
        pool: The state of the host's sessions.
    """

    address: str
    role: Role | None
    lag: float | None
    is_available: bool
    calls_in_flight: int
    call_count: int
    pool: Stats


@dataclass(frozen=True, slots=True)
class ReplicaStats:
    """A snapshot of a `ReplicaPool`. The counters start at its opening.

    Attributes:
        hosts: One item for each host.
        primary_call_count: The number of calls and blocks that were sent to the primary.
    """

    hosts: tuple[HostStats, ...] = ()
    primary_call_count: int = 0
