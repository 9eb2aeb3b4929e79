"""The description of a benchmark case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

BOTH_LOOPS = ("asyncio", "uvloop")


class Comparison(NamedTuple):
    """A ratio to report. A ratio above 1 means that `subject` is better than `peer`."""

    subject: str
    peer: str
    target: float | None = None  # the minimum acceptable ratio


class Scheduling(Enum):
    """How the subjects of a case share servers and time."""

    SHARED_SERVER = auto()  # Rounds alternate on one server.
    SEPARATE_SERVERS = auto()  # Rounds alternate, and each subject has a server.
    CONCURRENT = auto()  # All rounds run at once, on a server each. For cases that mostly wait.


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of a result table.

    Attributes:
        table: The title of the table.
        name: The title of the row, which is unique within `table`.
        unit: "/s" (more is better), or "s" or "B" (less is better).
        subjects: An async generator function for each measured client. It runs in its own
            process and receives a `WorkerContext`. Its first `yield` ends the warm-up and is
            discarded. It then yields one sample for each round: a number in `unit`, or a dict
            with that number as "value" and further metrics. A metric is a count, unless its key
            ends in "_seconds", "_bytes", "_per_second" or "_percent". The names of this library's
            subjects start with "Resilient".
        comparisons: The ratios to report.
        target: The worst acceptable median value of the first subject, in `unit`.
        limits: Upper limits, by metric, for the worst sample of this library's subjects.
        schema: A psql script that runs on each new server.
        server_settings: PostgreSQL settings that override `environment.SERVER_SETTINGS`.
        environment_class: A subclass of `Environment`, for a case that needs more servers.
        loops: The event loops to measure on.
        round_count: The number of samples of each subject.
        scheduling: How the subjects share servers and time.
        summary_label: If set, the case has a row with this title in docs/performance.md.
    """

    table: str
    name: str
    unit: str
    subjects: Mapping[str, Callable]
    comparisons: Sequence[Comparison] = ()
    target: float | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    schema: str = ""
    server_settings: Mapping[str, object] = field(default_factory=dict)
    environment_class: type | None = None
    loops: Sequence[str] = ("asyncio",)
    round_count: int = 11
    scheduling: Scheduling = Scheduling.SHARED_SERVER
    summary_label: str | None = None

    @property
    def label(self):
        """The identifier of the case in the results, and the text that `--only` searches."""
        return f"{self.table}: {self.name}"
