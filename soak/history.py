"""The record of a run: each call's reported outcome, each delivery, and each violation."""

import asyncio
import itertools
import math
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal, NamedTuple

from asyncpg_resilient import ConnectionLostError, DatabaseUnavailableError, OutcomeUnknownError

type Outcome = Literal["succeeded", "not applied", "unknown", "interrupted"]
type ErrorTypes = tuple[type[Exception], ...]


class Violation(NamedTuple):
    """A guarantee that did not hold. The report groups violations by `kind`."""

    kind: str
    detail: str


@dataclass
class Call:
    """One call on a client. Its `id` is the value of each row and payload that it writes."""

    id: int
    name: str
    row_count: int = 0  # Rows that it inserts into `entries`.
    channel: str | None = None  # The channel that it notifies.
    is_publisher: bool = False  # It publishes a durable message.
    started_at: float = field(default_factory=monotonic)
    ended_at: float = math.inf
    outcome: Outcome = "interrupted"
    error_text: str = ""
    may_commit: bool = True  # False while the body of its transaction runs.

    @property
    def duration(self) -> float:
        return self.ended_at - self.started_at

    def record_absence(self) -> None:
        """A lookup after the call has found no row, so none may appear later."""
        self.outcome = "not applied"
        self.error_text += "; then a lookup found no row"

    def __str__(self) -> str:
        interval = f"{self.started_at:.3f} to {self.ended_at:.3f}"
        return f"call {self.id} ({self.name}, {interval}, {self.outcome}{self.error_text})"


class Delivery(NamedTuple):
    """A notification, a durable message or a `Gap` that a subscriber received."""

    received_at: float
    call_id: int | None  # None for a Gap.
    message_id: int = 0  # Only for a durable message.


@dataclass
class DeliveryLog:
    """The deliveries to one subscriber in the current round."""

    name: str
    channels: tuple[str, ...] = ()  # Empty for a durable reader.
    allows_duplicates: bool = False
    deliveries: list[Delivery] = field(default_factory=list)

    @property
    def is_durable(self) -> bool:
        return not self.channels

    def record_delivery(self, call_id: int | None, message_id: int = 0) -> None:
        self.deliveries.append(Delivery(monotonic(), call_id, message_id))


class History:
    """The calls and deliveries of the current round, and the totals of all rounds."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.delivery_logs: list[DeliveryLog] = []
        self.violations: list[Violation] = []
        self.fault_counts: Counter[str] = Counter()
        self.outcome_counts: Counter[Outcome] = Counter()
        self.delivery_counts: Counter[str] = Counter()
        self.event_log: deque[str] = deque(maxlen=300)  # The latest faults and log records.
        self._ids = itertools.count(1)

    def log_event(self, text: str) -> None:
        self.event_log.append(f"{monotonic():.3f} {text}")

    def record_violation(self, kind: str, detail: str) -> None:
        self.violations.append(Violation(kind, detail))

    def create_delivery_log(
        self, name: str, *channels: str, allows_duplicates: bool = False
    ) -> DeliveryLog:
        self.delivery_logs.append(log := DeliveryLog(name, channels, allows_duplicates))
        return log

    def create_marker_id(self) -> int:
        """Return an id that belongs to no call and is greater than each earlier id."""
        return next(self._ids)

    @contextmanager
    def record_call(
        self,
        name: str,
        *,
        row_count: int = 0,
        channel: str | None = None,
        is_publisher: bool = False,
        not_applied_errors: ErrorTypes = (),
        indeterminate_errors: ErrorTypes = (),
        min_unknown_duration: float = 0,
    ) -> Iterator[Call]:
        """Record the outcome of the block, and suppress its error.

        `not_applied_errors` mean that nothing was committed, as `ConnectionLostError` and
        `DatabaseUnavailableError` always do. `indeterminate_errors` permit either outcome.
        So does `OutcomeUnknownError`, if the call took at least `min_unknown_duration` seconds.
        Any other error is a violation.
        """
        call = Call(next(self._ids), name, row_count, channel, is_publisher)
        self.calls[call.id] = call
        not_applied_errors += (ConnectionLostError, DatabaseUnavailableError)
        try:
            yield call
            call.outcome = "succeeded"
        except asyncio.CancelledError:
            call.outcome = "interrupted" if call.may_commit else "not applied"
            raise
        except Exception as error:
            call.error_text = f": {type(error).__name__}: {error}"
            call.ended_at = monotonic()
            if isinstance(error, OutcomeUnknownError):
                call.outcome = "unknown"
                if call.duration < min_unknown_duration or not call.may_commit:
                    self.record_violation("avoidable unknown outcome", str(call))
            elif isinstance(error, not_applied_errors):
                call.outcome = "not applied"
            elif isinstance(error, indeterminate_errors) and call.may_commit:
                call.outcome = "interrupted"
            else:
                self.record_violation("unexpected error", f"{call}\n{traceback.format_exc()}")
        finally:
            call.ended_at = monotonic()
            self.outcome_counts[call.outcome] += 1

    def reset_round(self) -> None:
        """Add the round's deliveries to the totals, and discard its calls and deliveries."""
        self.calls.clear()
        for log in self.delivery_logs:
            kind = "durable messages" if log.is_durable else "notifications"
            self.delivery_counts.update(
                "gaps" if delivery.call_id is None else kind for delivery in log.deliveries
            )
            log.deliveries.clear()
