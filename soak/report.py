"""The progress and the result of a run, as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .leaks import WARM_UP_ROUNDS
from .runner import Soak

MAX_EXAMPLES = 3  # For each kind of violation.


def format_progress(soak: Soak, elapsed_seconds: float) -> str:
    history = soak.history
    return (
        f"{elapsed_seconds:5.0f} s: {history.fault_counts.total():,} faults, "
        f"{history.outcome_counts.total():,} calls, "
        f"{history.outcome_counts['unknown']:,} unknown, {soak.memory_samples[-1]}"
    )


def format_result(soak: Soak) -> Iterator[str]:
    history = soak.history
    if history.violations:
        yield "\nThe latest faults and log records:"
        yield from (f"  {line}" for line in history.event_log)
    yield ""
    yield f"Faults     {_format_counts(history.fault_counts)}"
    yield f"Calls      {_format_counts(history.outcome_counts)}"
    yield f"Delivered  {_format_counts(history.delivery_counts)}"
    if soak.round_count > WARM_UP_ROUNDS:
        baseline, latest = soak.memory_samples[WARM_UP_ROUNDS - 1], soak.memory_samples[-1]
        yield f"Memory     {baseline} after warm-up, {latest} at the end"
    for kind, count in Counter(violation.kind for violation in history.violations).items():
        yield f"\nVIOLATION: {kind} ({count})"
        details = [violation.detail for violation in history.violations if violation.kind == kind]
        yield from (textwrap.indent(detail, "  ") for detail in details[:MAX_EXAMPLES])
    if history.violations:
        command = f"python -m soak --profile {soak.profile.name} --seed {soak.seed}"
        yield f"\nFAILED. To repeat the fault schedule: {command}"
    else:
        yield "\nPASSED: no violations."


def _format_counts(counts: Counter[Any]) -> str:
    parts = (f"{count:,} {kind}" for kind, count in counts.most_common())
    return f"{counts.total():,}: {', '.join(parts)}"
