"""Reads on standbys that see the writes of the primary client."""

from ._pool import ReplicaPool
from ._values import HostStats, ReplicaStats

__all__ = ["HostStats", "ReplicaPool", "ReplicaStats"]
