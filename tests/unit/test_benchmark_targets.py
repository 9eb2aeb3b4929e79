"""A case's absolute target is compared with the median of its first subject."""

import pytest

from benchmarks.harness.case import Case
from benchmarks.harness.results import Result
from benchmarks.report.tables import format_target_cell


@pytest.mark.parametrize(
    ("unit", "target", "expected"),
    [
        ("/s", 2, "median 2/s: met"),
        ("/s", 3, "median 3/s: **missed**"),
        ("s", 2, "median 2 s: met"),
        ("s", 1, "median 1 s: **missed**"),
    ],
)
def test_format_target_cell_with_absolute_target_judges_median(unit, target, expected):
    samples = {
        "ResilientPool": [{"value": value} for value in (1, 2, 9)],
        "ResilientPool, loaded": [{"value": 50}],
    }
    case = Case(table="t", name="n", unit=unit, subjects=dict.fromkeys(samples), target=target)
    assert format_target_cell(Result(case, "asyncio", samples)) == expected
