"""Measures this library and its peers. benchmarks/README.md has examples."""

import argparse
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from .harness.case import BOTH_LOOPS, Comparison
from .harness.conditions import describe_conditions
from .harness.results import Result, get_results_path, save_result
from .harness.runner import Subject, SubjectError, run_case
from .report.tables import format_progress, format_tables
from .suites import list_suites, load_cases

# By default, glibc's choice to keep or release freed memory depends on the process's earlier
# allocations. These thresholds make every worker and every server keep it.
MALLOC_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
BASELINE_SUBJECTS = ("ResilientConnection", "ResilientPool")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", choices=list_suites(), help="default: all suites")
    add(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="select the cases whose label contains TEXT; if repeated, all must match",
    )
    add("--list", action="store_true", help="print the labels of the selected cases, and exit")
    add("--loop", choices=BOTH_LOOPS, help="default: the loops of each case")
    add("--rounds", type=int, metavar="N", help="default: the round count of each case")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--save", action="store_true", help="merge into benchmarks/results/")
    output.add_argument(
        "--baseline", type=Path, metavar="DIRECTORY", help="also measure this other checkout"
    )
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.baseline and not (options.baseline / "asyncpg_resilient").is_dir():
        parser.error(f"--baseline {options.baseline} has no directory named asyncpg_resilient")
    return options


def select_runs(options):
    """Return the (suite, case, loop) triples that `options` select."""
    return [
        (suite, replace(case, round_count=options.rounds or case.round_count), loop)
        for suite in options.suites or list_suites()
        for case in load_cases(suite)
        if all(text.lower() in case.label.lower() for text in options.only)
        for loop in ([options.loop] if options.loop else case.loops)
    ]


def measure_case(suite, case, loop, baseline_path):
    """Run `case`, and return its `Result`. `baseline_path` adds subjects from that checkout."""
    subjects = {name: Subject(name) for name in case.subjects}
    for name in BASELINE_SUBJECTS:
        if baseline_path and name in case.subjects:
            baseline_name = f"baseline {name}"
            subjects[baseline_name] = Subject(name, baseline_path.resolve())
            case = replace(case, comparisons=[*case.comparisons, Comparison(name, baseline_name)])
    return Result(case, loop, run_case(suite, case, subjects, loop))


def log_progress(message):
    print(message, file=sys.stderr, flush=True)


def main():
    options = parse_arguments()
    if not (runs := select_runs(options)):
        sys.exit(f"no case label contains all of {options.only}; --list prints the labels")
    if options.list:
        print("\n".join(f"{suite}  {case.label}  ({loop})" for suite, case, loop in runs))
        return
    os.environ.update(MALLOC_VARIABLES | dict(os.environ))
    conditions = describe_conditions() if options.save else ""
    results, failures, run_started_at = [], [], time.monotonic()
    for number, (suite, case, loop) in enumerate(runs, 1):
        log_progress(f"[{number}/{len(runs)}] {suite}  {case.label}  ({loop})")
        started_at = time.monotonic()
        try:
            result = measure_case(suite, case, loop, options.baseline)
        except SubjectError as error:
            failures.append(f"{case.label} ({loop}): {error}")
            continue
        results.append(result)
        log_progress(f"    {format_progress(result)}  [{time.monotonic() - started_at:.0f} s]")
        if options.save:
            path = get_results_path(suite)
            save_result(path, load_cases(suite), replace(result, conditions=conditions))
    print(f"\n{format_tables(results)}\n", flush=True)
    log_progress(f"Finished in {time.monotonic() - run_started_at:.0f} s.")
    if failures:
        sys.exit("\n".join(failures))


main()
