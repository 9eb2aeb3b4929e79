"""The argument of each operation: a client, with its network and its random generator."""

import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from random import Random
from typing import Any

from asyncpg_resilient import ResilientClient, ResilientPool

from .cluster import ClientNetwork
from .history import Call, History

type Operation = Callable[[Caller], Awaitable[None]]


@dataclass
class Caller:
    """One client under test, which stays open for the whole run."""

    name: str
    db: ResilientClient
    options: Mapping[str, Any]
    network: ClientNetwork
    history: History
    rng: Random
    create_client: Callable[[], ResilientClient]  # Returns a new client with the options of `db`.

    @property
    def is_pool(self) -> bool:
        return isinstance(self.db, ResilientPool)

    def record_call(self, name: str, **options: Any) -> AbstractContextManager[Call]:
        """Record the outcome of a block. `options` are those of `History.record_call`."""
        return self.history.record_call(f"{self.name}: {name}", **options)

    def record_read(self, name: str) -> AbstractContextManager[Call]:
        """Record a read. It may be unknown only if no server was available to classify it."""
        return self.record_call(name, min_unknown_duration=self.options["wait_timeout"])

    def record_transaction(self, name: str, **options: Any) -> AbstractContextManager[Call]:
        """Record a transaction. With `commit_log`, its outcome must never be unknown."""
        duration = math.inf if self.options.get("commit_log") else 0
        return self.record_call(name, min_unknown_duration=duration, **options)

    def check_result(self, call: Call, actual: object, expected: object) -> None:
        if actual != expected:
            detail = f"{call}: expected {expected!r:.200}, got {actual!r:.200}"
            self.history.record_violation("wrong result", detail)

    def choose_duration(self) -> float:
        """Return a statement's duration in seconds. The longest one starts the stall detection."""
        return self.rng.choices((0, 0.02, 0.3), (85, 14, 1))[0]
