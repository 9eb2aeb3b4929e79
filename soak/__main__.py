"""Run the soak test. The variables LOOP=uvloop and PG_BIN select the event loop and the server."""

import argparse
import asyncio
import os
import random
import sys
from time import monotonic

import uvloop

from . import report
from .profiles import PROFILES
from .runner import Soak


def parse_positive_int(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--profile", choices=PROFILES, default="mixed", help="default: mixed")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument(
        "--seconds", type=parse_positive_int, default=60, help="duration of the run; default: 60"
    )
    limit.add_argument("--faults", type=parse_positive_int, help="number of faults to inject")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    soak = Soak(PROFILES[arguments.profile], arguments.seed)
    started_at: float | None = None
    reported_round_count = 0

    def should_continue() -> bool:
        nonlocal started_at, reported_round_count
        started_at = started_at or monotonic()  # Starting the servers does not count.
        if reported_round_count < soak.round_count:
            reported_round_count = soak.round_count
            print(report.format_progress(soak, monotonic() - started_at), flush=True)
        if arguments.faults:
            return bool(soak.history.fault_counts.total() < arguments.faults)
        return bool(monotonic() - started_at < arguments.seconds)

    loop_module = uvloop if os.environ.get("LOOP") == "uvloop" else asyncio
    print(
        f"Profile {arguments.profile}, seed {arguments.seed}, on {loop_module.__name__}", flush=True
    )
    try:
        loop_module.run(soak.run(should_continue))
    except KeyboardInterrupt:
        print("Interrupted.")
        return 130
    print(*report.format_result(soak), sep="\n")
    return 1 if soak.history.violations else 0


if __name__ == "__main__":
    sys.exit(main())
