"""The demo and the backoff examples, each run as a subprocess."""

import os
import re
import signal
import subprocess
import sys

import pytest
from example_process import EXAMPLES_DIRECTORY
from support import count_backends

# Runs an example with each timer delay of a second or more divided by 10.
FAST_TIMER_RUNNER = """
import asyncio, runpy, sys
call_later = asyncio.BaseEventLoop.call_later
asyncio.BaseEventLoop.call_later = lambda loop, delay, *args, **kwargs: call_later(
    loop, delay / 10 if delay >= 1 else delay, *args, **kwargs
)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def start_python():
    """Return a function that starts a Python subprocess with stderr redirected to stdout."""
    processes = []

    def start(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "DSN": "", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A suite that runs in the background ignores SIGINT, and the child would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def read_until(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    raise AssertionError(f"the process exited without printing {text!r}:\n{output}")


def parse_event_names(output):
    return re.findall(r"(?m)^ *[\d.]+ s  (\w+)", output)


def parse_summary(output):
    rows = re.findall(r"(?m)^ +(\S.*?)  +(\d+)$", output.partition("\nSummary")[2])
    return {name: int(value) for name, value in rows}


def test_demo_recovers_from_three_faults_and_summary_matches_timeline(start_python):
    demo = start_python(EXAMPLES_DIRECTORY / "demo.py")
    output = demo.stdout.read()
    assert demo.wait() == 0, output

    _, *fault_phases = " ".join(parse_event_names(output)).split("fault")
    assert len(fault_phases) == 3
    for phase in fault_phases:
        # `on_event` and `on_gap` run in separate tasks, in either order.
        assert re.search("lost.*reconnected.*received", phase), output
        assert re.search("lost.*gap.*received", phase), output
    assert re.search("retrying.*restart.*reconnected", fault_phases[1]), output

    totals, count_events = parse_summary(output), parse_event_names(output).count
    assert totals["queries completed"] == count_events("query")
    assert totals["calls that raised"] == count_events("error")
    assert totals["gaps"] == count_events("gap")
    assert totals["received"] == count_events("received") >= 8
    assert totals["missed, with a gap"] == count_events("missed")
    assert totals["missed, without a gap"] == totals["out of order"] == 0
    assert "Traceback" not in output


@pytest.mark.parametrize("dsn_source", ["argument", "variable"])
def test_demo_with_dsn_injects_no_fault_and_runs_until_sigint(start_python, postgres, dsn_source):
    if dsn_source == "argument":
        demo = start_python(EXAMPLES_DIRECTORY / "demo.py", postgres.dsn)
    else:
        demo = start_python(EXAMPLES_DIRECTORY / "demo.py", DSN=postgres.dsn)
    # With fault injection, the first fault would have occurred by now.
    output = read_until(demo, "notification 3")
    assert set(parse_event_names(output)) == {"connected", "query", "received"}
    postgres.terminate_backends()
    output += read_until(demo, " gap ")

    demo.send_signal(signal.SIGINT)
    output += demo.stdout.read()
    assert demo.wait() == 0, output
    assert (parse_summary(output)["faults injected"], parse_summary(output)["gaps"]) == (0, 1)
    assert "Traceback" not in output
    assert count_backends(postgres) == 0


def test_demo_with_unknown_database_prints_one_line_error(start_python, postgres):
    demo = start_python(EXAMPLES_DIRECTORY / "demo.py", f"{postgres.dsn}?dbname=missing")
    output = demo.stdout.read()
    assert demo.wait() == 1
    assert output.endswith('InvalidCatalogNameError: database "missing" does not exist\n')
    assert "Traceback" not in output


def test_backoff_doubling_example_doubles_delay_to_maximum_and_reconnects(
    start_python, postgres, proxy
):
    proxy.refuse()
    example = start_python(
        "-c", FAST_TIMER_RUNNER, EXAMPLES_DIRECTORY / "backoff_doubling.py", proxy.dsn
    )
    output = read_until(example, "attempt 6 failed")
    assert re.findall(r"next attempt in (\d+) s", output) == ["1", "2", "4", "8", "10", "10"]
    proxy.heal()
    read_until(example, "connected")
    assert count_backends(postgres) == 1


@pytest.mark.parametrize("outage_start", ["from the start", "later"])
def test_backoff_give_up_example_exits_after_ten_attempts(start_python, proxy, outage_start):
    if outage_start == "from the start":
        proxy.refuse()
    example = start_python(
        "-c", FAST_TIMER_RUNNER, EXAMPLES_DIRECTORY / "backoff_give_up.py", proxy.dsn
    )
    if outage_start == "later":
        read_until(example, "is open")
        proxy.refuse()
    output = example.stdout.read()
    assert example.wait() == 1
    assert "gave up after 10 attempts" in output.splitlines()[-1]
    assert "Traceback" not in output
    # The 2 extra connections: the initial one, and one from close() to terminate its backend.
    assert proxy.accepted == (12 if outage_start == "later" else 10)
