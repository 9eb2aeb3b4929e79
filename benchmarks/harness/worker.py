"""The process of one subject. It exchanges JSON lines with the runner on stdin and stdout."""

import asyncio
import json
import logging
import os
import sys
import traceback
from dataclasses import dataclass

import uvloop

from ..suites import load_cases

SAMPLE_TIMEOUT = 120


@dataclass(frozen=True)
class WorkerContext:
    """The argument of a subject: its addresses, and access to its `Environment`."""

    dsn: str  # directly to the server
    proxy_dsn: str  # through a FaultProxy
    delayed_dsn: str  # through a relay that adds 1 ms in each direction
    phase: float  # from 0 to 1, spread evenly over the rounds of a concurrent case
    responses: asyncio.StreamReader

    async def call_environment(self, method, *args):
        """Call a method of the case's `Environment`. The event loop keeps running meanwhile."""
        return await self.send_request({"method": method, "args": args})

    async def send_request(self, request):
        """Send `request` to the runner, and return its response."""
        print(json.dumps(request), flush=True)
        if not (response := await self.responses.readline()):
            os._exit(1)  # The runner has exited.
        return json.loads(response)


async def serve_samples(subject, context_fields):
    """Send the runner one sample at a time. The runner's response starts the next round."""
    context = WorkerContext(**context_fields, responses=asyncio.StreamReader())
    protocol = asyncio.StreamReaderProtocol(context.responses)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    samples = subject(context)
    try:
        while True:
            async with asyncio.timeout(SAMPLE_TIMEOUT):
                sample = await anext(samples)
            await context.send_request({"sample": sample})
    except Exception:
        traceback.print_exc()
        os._exit(1)  # Some peers never finish closing after a fault.


def main(suite, label, subject, loop, library_path, context_fields):
    # Nothing has imported asyncpg_resilient yet, so it comes from `library_path`.
    sys.path.insert(0, library_path)
    logging.disable(logging.CRITICAL)
    (case,) = (case for case in load_cases(suite) if case.label == label)
    run = uvloop.run if loop == "uvloop" else asyncio.run
    run(serve_samples(case.subjects[subject], context_fields))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
