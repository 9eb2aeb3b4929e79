"""Run an example as a subprocess, and read its output."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
EXAMPLE_TIMEOUT = 60


class ExampleProcess:
    """The subprocess of an example. `output` accumulates its stdout and stderr."""

    def __init__(self, name, *args):
        self._command = [sys.executable, "-u", EXAMPLES_DIRECTORY / name, *args]
        self._search_offset = 0
        self._output_received = asyncio.Event()
        self.output = ""

    async def __aenter__(self):
        self.process = await asyncio.create_subprocess_exec(
            *map(str, self._command),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader_task = asyncio.create_task(self._read_output())
        return self

    async def __aexit__(self, *exc_info):
        if not self._reader_task.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        await self._reader_task
        await self.process.wait()
        print(self.output)  # pytest shows it if the test fails.

    async def _read_output(self):
        async for line in self.process.stdout:
            self.output += line.decode()
            self._output_received.set()
        self._output_received.set()

    async def wait_for_output(self, pattern):
        """Wait for a match of `pattern` after the previous match, and return it."""
        async with asyncio.timeout(EXAMPLE_TIMEOUT):
            while not (match := re.compile(pattern).search(self.output, self._search_offset)):
                assert not self._reader_task.done(), (
                    f"the process exited without printing {pattern!r}"
                )
                self._output_received.clear()
                await self._output_received.wait()
        self._search_offset = match.end()
        return match

    async def wait_for_url(self):
        return (await self.wait_for_output(r"(?i)running on (http://[\d.:]+)"))[1]

    async def stop(self):
        """Send SIGTERM, and return the exit status after the process and its children exit."""
        self.process.terminate()
        async with asyncio.timeout(30):  # Less than aiohttp's shutdown timeout for an open stream.
            await asyncio.shield(self._reader_task)
            return await self.process.wait()
