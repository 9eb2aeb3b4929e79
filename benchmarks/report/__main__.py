"""Regenerates the documentation's figures from benchmarks/results/."""

import sys

from ..harness.results import get_results_path, load_results
from ..harness.runner import REPOSITORY_ROOT
from ..suites import list_suites, load_cases
from . import pages
from .chart import draw_chart

# Other suites follow these in alphabetical order.
LEADING_SUITES = ("queries", "web", "notifications", "faults")


def load_all_results():
    """Return the saved results of all suites, and print the cases that have none."""
    results = []
    for suite in dict.fromkeys([*LEADING_SUITES, *list_suites()]):
        cases = load_cases(suite)
        results += load_results(get_results_path(suite), cases)
        saved_runs = {(result.case.label, result.loop) for result in results}
        for case in cases:
            for loop in case.loops:
                if (case.label, loop) not in saved_runs:
                    print(f"no saved result: {suite}  {case.label}  ({loop})", file=sys.stderr)
    return results


def main():
    results = load_all_results()
    summary_results = pages.select_summary_results(results)
    readme, performance = REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "docs/performance.md"
    contents = {REPOSITORY_ROOT / "benchmarks/RESULTS.md": pages.format_results_page(results)}
    for path, format_section in (
        (readme, pages.format_headlines),
        (performance, pages.format_summary),
    ):
        try:
            section = format_section(summary_results)
            contents[path] = pages.replace_section(path.read_text(), "benchmarks", section)
        except ValueError as error:
            sys.exit(f"cannot generate {path.name}: {error}")
    draw_chart(summary_results, performance.with_suffix(".svg"))
    for path, content in contents.items():
        path.write_text(content)


main()
