"""Run SQLAlchemy's dialect suite on the stock asyncpg dialect and on ours, and compare them.

Exits with status 1 if a test that passes on the stock dialect does not pass on ours. Command-line
arguments are passed to pytest.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from asyncpg_resilient.testing import Postgres

SUITE_DIRECTORY = Path(__file__).parent / "suite"
DRIVERS = ("asyncpg", "asyncpg_resilient")
# The reason for each test that may have different outcomes, by test id.
KNOWN_DIFFERENCES = {}


def run_suite(driver, pytest_arguments):
    """Return the outcome and the failure text of each test, by test id."""
    with (
        Postgres(settings={"max_prepared_transactions": 10}) as postgres,
        tempfile.TemporaryDirectory() as directory,
    ):
        postgres.sql("CREATE SCHEMA test_schema; CREATE SCHEMA test_schema_2")
        url = postgres.dsn.replace("postgresql:", f"postgresql+{driver}:")
        report_path = Path(directory, "report.xml")
        options = f"--dburi={url}", f"--junitxml={report_path}", "--tb=short"
        process = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *pytest_arguments],
            cwd=SUITE_DIRECTORY,
            capture_output=True,
            text=True,
        )
        if process.returncode not in (0, 1) or not report_path.exists():
            sys.exit(f"pytest did not finish on {driver}:\n{process.stdout}{process.stderr}")
        return dict(map(parse_test_case, ElementTree.parse(report_path).iter("testcase")))


def parse_test_case(element):
    # SQLAlchemy appends the driver and the server version to the name of the class.
    class_name = element.get("classname").rpartition(".")[2].partition("_postgresql+")[0]
    test_id = f"{class_name}::{element.get('name')}"
    for outcome in ("error", "failure", "skipped"):
        if (child := element.find(outcome)) is not None:
            return test_id, (outcome, child.text)
    return test_id, ("passed", "")


def main():
    with ThreadPoolExecutor() as executor:
        results = list(executor.map(partial(run_suite, pytest_arguments=sys.argv[1:]), DRIVERS))
    stock_results, our_results = results
    regression_count = 0
    for test_id, (stock_outcome, _) in stock_results.items():
        our_outcome, failure_text = our_results.get(test_id, ("missing", ""))
        if our_outcome != stock_outcome or our_outcome in ("error", "failure"):
            print(f"{test_id}: {stock_outcome} on the stock dialect, {our_outcome} on ours")
        if our_outcome != stock_outcome == "passed":
            print(KNOWN_DIFFERENCES.get(test_id, failure_text))
            regression_count += test_id not in KNOWN_DIFFERENCES
    for driver, outcomes in zip(DRIVERS, results, strict=True):
        print(driver, dict(Counter(outcome for outcome, _ in outcomes.values())))
    if not any(outcome == "passed" for outcome, _ in stock_results.values()):
        sys.exit("no test passed on the stock dialect")
    if regression_count:
        sys.exit(f"{regression_count} tests pass only on the stock dialect")


if __name__ == "__main__":
    main()
