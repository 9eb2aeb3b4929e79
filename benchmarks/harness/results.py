"""The samples of a case, their statistics, and the files in which they are saved."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from .case import Case


@dataclass(frozen=True)
class Result:
    """The samples of one case on one event loop, by subject, in the order of the rounds."""

    case: Case
    loop: str
    samples: dict[str, list[dict[str, float]]]
    conditions: str = ""  # the date, the machine and the versions

    def get_values(self, subject, metric="value"):
        """Return the `metric` of each of the samples of `subject`."""
        return [sample[metric] for sample in self.samples[subject]]

    def compute_median(self, subject, metric="value"):
        """Return the median of the `metric` of `subject` over the rounds."""
        return statistics.median(self.get_values(subject, metric))

    def get_comparisons(self):
        """Return the case's comparisons of which both subjects were measured."""
        return [
            comparison
            for comparison in self.case.comparisons
            if comparison.subject in self.samples and comparison.peer in self.samples
        ]

    def compute_ratios(self, comparison):
        """Return the ratio of each round, sorted. Above 1, the subject is better than the peer."""
        pairs = zip(
            self.get_values(comparison.subject), self.get_values(comparison.peer), strict=True
        )
        is_rate = self.case.unit == "/s"
        return sorted(value / peer if is_rate else peer / value for value, peer in pairs)


def get_results_path(suite):
    """Return the file that stores the results of `suite`, one line of JSON each."""
    return Path(__file__).parents[1] / "results" / f"{suite}.jsonl"


def load_results(path, cases):
    """Return the results in the file `path`, in the order of `cases`. Omit those of other cases."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = sorted(map(json.loads, lines), key=lambda record: record["loop"])
    return [
        Result(case, record["loop"], record["samples"], record["conditions"])
        for case in cases
        for record in records
        if record["label"] == case.label
    ]


def save_result(path, cases, result):
    """Merge `result` into the file `path`. It replaces the result of the same case and loop."""
    merged = {(each.case.label, each.loop): each for each in (*load_results(path, cases), result)}
    records = (
        {"label": label, "loop": loop, "conditions": each.conditions, "samples": each.samples}
        for (label, loop), each in merged.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
