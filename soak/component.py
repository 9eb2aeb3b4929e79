"""The interface between the runner and one part of the workload."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack

import asyncpg

from .caller import Caller, Operation
from .history import Call, History, Violation


class Component:
    """One part of the workload. The runner calls these methods in order, and each is optional.

    `admin` is a direct connection to the current primary, which no fault affects.
    """

    # The operations that it adds to the random mix, with their relative frequencies.
    weights: Mapping[Operation, float] = frozendict()

    def __init__(self, history: History) -> None:
        self.history = history

    async def install(self, admin: asyncpg.Connection) -> None:
        """Create database objects. Called once, before the clients open."""

    async def start(self, caller: Caller, stack: AsyncExitStack) -> None:
        """Start background work. Called once for each open client. `stack` closes before it."""

    async def describe_lag(self, admin: asyncpg.Connection, first_marker_id: int) -> str:
        """Describe unfinished work. Polled after each fault phase, until it returns "".

        Each id of the round's calls is less than `first_marker_id`.
        """
        return ""

    async def audit(
        self, admin: asyncpg.Connection, committed_calls: list[Call]
    ) -> Iterable[Violation]:
        """Return the round's violations, and delete its rows. Called at the end of each round."""
        return ()
