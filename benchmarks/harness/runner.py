"""Runs one case: a new server, a new process for each subject, and alternating rounds."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .case import Scheduling
from .environment import Environment

REPOSITORY_ROOT = Path(__file__).parents[2]
CONCURRENT_START_INTERVAL = 0.3


class SubjectError(Exception):
    """A worker process exited before it sent its sample."""


class Subject(NamedTuple):
    """An entry of `Case.subjects`, and the checkout of the library that it runs on."""

    key: str
    library_path: Path = REPOSITORY_ROOT


class Worker:
    """The runner's handle on the process of one subject."""

    def __init__(self, name, process, environment):
        self.name = name
        self._process = process
        self._environment = environment

    def run_round(self):
        """Start a round, and return its sample as a dict."""
        self._send_response(None)
        sample = self.wait_for_sample()
        return sample if isinstance(sample, dict) else {"value": sample}

    def wait_for_sample(self):
        """Serve the worker's calls on the environment until it sends a sample."""
        for line in self._process.stdout:
            request = json.loads(line)
            if "sample" in request:
                return request["sample"]
            self._send_response(getattr(self._environment, request["method"])(*request["args"]))
        raise SubjectError(f"the process of {self.name} exited with status {self._process.wait()}")

    def _send_response(self, response):
        print(json.dumps(response), file=self._process.stdin, flush=True)


def run_case(suite, case, subjects, loop):
    """Measure `subjects`, a dict of `Subject` by name. Return their samples by name."""
    is_concurrent = case.scheduling is Scheduling.CONCURRENT
    copy_count = case.round_count if is_concurrent else 1
    # The workers are killed first, which unblocks the threads that wait for them.
    with ThreadPoolExecutor(copy_count * len(subjects)) as executor, ExitStack() as exit_stack:
        workers, environment = [], None
        for copy_index in range(copy_count):
            for name, subject in subjects.items():
                if environment is None or case.scheduling is not Scheduling.SHARED_SERVER:
                    environment = (case.environment_class or Environment)(exit_stack, case)
                process = _start_worker_process(
                    exit_stack,
                    suite=suite,
                    label=case.label,
                    subject=subject.key,
                    loop=loop,
                    library_path=os.fspath(subject.library_path),
                    context_fields={**environment.get_dsns(), "phase": copy_index / copy_count},
                )
                workers.append(Worker(name, process, environment))
        list(executor.map(Worker.wait_for_sample, workers))  # the warm-up
        samples = {name: [] for name in subjects}
        for name, sample in (
            _run_concurrent_rounds(workers, executor)
            if is_concurrent
            else _run_alternating_rounds(workers, case.round_count)
        ):
            samples[name].append(sample)
        return samples


def _start_worker_process(exit_stack, **arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.harness.worker", json.dumps(arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=REPOSITORY_ROOT,
    )
    exit_stack.enter_context(process)
    exit_stack.callback(process.kill)
    return process


def _run_alternating_rounds(workers, round_count):
    for round_index in range(round_count):
        for worker in reversed(workers) if round_index % 2 else workers:
            yield worker.name, worker.run_round()


def _run_concurrent_rounds(workers, executor):
    futures = []
    for worker in workers:
        futures.append(executor.submit(worker.run_round))
        time.sleep(CONCURRENT_START_INTERVAL)
    for worker, future in zip(workers, futures, strict=True):
        yield worker.name, future.result()
