"""Saved benchmark results merge, and become the figures of the documentation."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.harness.case import Case, Comparison
from benchmarks.harness.results import Result, load_results, save_result
from benchmarks.report import pages
from benchmarks.report.tables import format_tables

READS = Case(
    table="Pool",
    name="reads",
    unit="/s",
    subjects={},
    comparisons=[Comparison("ResilientPool", "peer", target=3)],
    summary_label="Reads",
)
LATENCY = replace(READS, name="latency", unit="s")


def create_result(case, values, peer_values=(1,), loop="asyncio"):
    samples = {"ResilientPool": values, "peer": peer_values}
    return Result(
        case, loop, {name: [{"value": v} for v in each] for name, each in samples.items()}
    )


def test_save_result_from_separate_runs_replaces_only_same_case_and_loop(tmp_path):
    path, cases = tmp_path / "suite.jsonl", [READS, LATENCY]
    latency, uvloop = create_result(LATENCY, [1]), create_result(READS, [2], loop="uvloop")
    repeated = create_result(READS, [4])
    for result in (latency, create_result(READS, [3]), uvloop, repeated):
        save_result(path, cases, result)
    assert load_results(path, cases) == [repeated, uvloop, latency]
    assert load_results(path, [LATENCY]) == [latency]


@pytest.mark.parametrize(("case", "expected"), [(READS, "| 2.00x"), (LATENCY, "| **0.50x**")])
def test_format_summary_shows_median_of_round_ratios_without_target(case, expected):
    result = create_result(case, [20, 2, 90], [10, 2, 30])
    summary = pages.format_summary([result])
    assert expected in summary
    assert "missed" not in summary
    assert "3x: **missed**" in format_tables([result])


def test_format_headlines_without_saved_result_names_the_case():
    with pytest.raises(ValueError, match="Pool, loopback: reads"):
        pages.format_headlines([])


@pytest.mark.parametrize("path", ["README.md", "docs/performance.md"])
def test_replace_section_in_documentation_page_is_repeatable(path):
    page = (Path(__file__).parents[2] / path).read_text()
    first = pages.replace_section(page, "benchmarks", "FIRST RUN")
    assert first.startswith(page[:50])
    second = pages.replace_section(first, "benchmarks", "SECOND RUN")
    assert second == first.replace("FIRST RUN", "SECOND RUN") != first
