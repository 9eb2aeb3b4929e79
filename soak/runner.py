"""A run is a series of rounds. Each has a fault phase, a recovery, and an audit."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from time import monotonic
from typing import Any

import asyncpg

from . import faults, leaks
from .audit import audit_round, get_committed_calls
from .caller import Caller
from .cluster import Cluster
from .history import History
from .profiles import Profile
from .workload import Workload

_DELETE_AND_COUNT_ENTRIES = """WITH deleted AS (DELETE FROM entries RETURNING call_id)
    SELECT call_id, count(*) FROM deleted GROUP BY call_id"""


class Soak:
    """One run. `recovery_timeout` limits, in seconds, each wait after the faults have stopped."""

    def __init__(
        self,
        profile: Profile,
        seed: int,
        *,
        round_seconds: float = 10,
        recovery_timeout: float = 30,
    ) -> None:
        self.profile = profile
        self.seed = seed
        self.history = History()
        self.memory_samples: list[leaks.MemorySample] = []  # One for each completed round.
        self._round_seconds = round_seconds
        self._recovery_timeout = recovery_timeout

    @property
    def round_count(self) -> int:
        return len(self.memory_samples)

    async def run(self, should_continue: Callable[[], bool]) -> None:
        """Run rounds until one has a violation, or `should_continue()` returns False."""
        history = self.history
        with _capture_logs(history), await asyncio.to_thread(Cluster) as self._cluster:
            self._workload = Workload(self.profile.workload, self._cluster, history, self.seed)
            injectors = faults.create_injectors(
                self.profile.faults, self._cluster, self._workload, history, self.seed
            )
            initial_tasks, initial_socket_count = asyncio.all_tasks(), leaks.count_sockets()
            async with AsyncExitStack() as stack:
                async with self._connect_admin() as admin:
                    for component in self._workload.components:
                        await component.install(admin)
                await self._workload.open_clients(stack)
                while not history.violations and should_continue():
                    await self._run_fault_phase(injectors, should_continue)
                    await self._check_round()
                await self._close_clients(stack)
            if not history.violations:
                await self._wait_for_invariant(
                    "task leak", lambda: leaks.describe_tasks(asyncio.all_tasks() - initial_tasks)
                )
                self._cluster.reset_connections()
                await self._wait_for_invariant(
                    "socket leak", leaks.describe_socket_leak, initial_socket_count
                )

    @asynccontextmanager
    async def _connect_admin(self) -> AsyncIterator[asyncpg.Connection]:
        admin = await asyncpg.connect(self._cluster.primary.dsn)
        try:
            yield admin
        finally:
            await admin.close()

    async def _run_fault_phase(
        self, injectors: list[faults.FaultInjector], should_continue: Callable[[], bool]
    ) -> None:
        workload, stop_event = self._workload, asyncio.Event()
        deadline = monotonic() + self._round_seconds
        async with asyncio.TaskGroup() as group:
            injector_tasks = [group.create_task(injector.run(stop_event)) for injector in injectors]
            worker_tasks = [
                group.create_task(workload.run_operations(caller))
                for caller in workload.callers * self.profile.workload.tasks_per_client
            ]
            while monotonic() < deadline and should_continue():
                await asyncio.sleep(0.1)
            stop_event.set()
            await asyncio.gather(*injector_tasks)
            for task in worker_tasks:
                task.cancel()
        self.history.log_event("end of the fault phase")

    async def _check_round(self) -> None:
        history, workload = self.history, self._workload
        if not await self._wait_for_invariant("hang", leaks.describe_tasks, workload.running_tasks):
            return
        async with self._connect_admin() as admin:
            await self._wait_for_recovery(admin)
            row_counts = dict(map(tuple, await admin.fetch(_DELETE_AND_COUNT_ENTRIES)))
            history.violations += audit_round(history, row_counts)
            committed_calls = get_committed_calls(history, row_counts)
            for component in workload.components:
                history.violations += await component.audit(admin, committed_calls)
        history.reset_round()
        self._cluster.reset_connections()
        self.memory_samples.append(leaks.measure_memory())
        if description := leaks.describe_memory_leak(self.memory_samples):
            history.record_violation("memory leak", description)

    async def _wait_for_recovery(self, admin: asyncpg.Connection) -> None:
        first_marker_id = self.history.create_marker_id()
        for component in self._workload.components:
            await self._wait_for_invariant("hang", component.describe_lag, admin, first_marker_id)
        for caller in self._workload.callers:
            await self._wait_for_invariant("hang", _describe_outage, caller)
            await self._wait_for_invariant(
                "backend leak", leaks.describe_backend_leak, caller, admin
            )
            await self._wait_for_invariant("socket leak", leaks.describe_connection_leak, caller)

    async def _wait_for_invariant(
        self, violation_kind: str, check: Callable[..., str | Awaitable[str]], *args: object
    ) -> bool:
        """Poll until `check(*args)` returns "". On timeout, record its text and return False."""
        deadline = monotonic() + self._recovery_timeout
        while True:
            for network in self._cluster.networks:
                network.heal_proxies()  # A `cut_at` rule that was still armed may have fired.
            result = check(*args)
            description = await result if inspect.isawaitable(result) else result
            if not description:
                return True
            if monotonic() > deadline:
                self.history.record_violation(violation_kind, description)
                return False
            await asyncio.sleep(0.05)

    async def _close_clients(self, stack: AsyncExitStack) -> None:
        for task in self._workload.running_tasks:
            task.cancel()
        close_task = asyncio.create_task(stack.pop_all().aclose(), name="close the clients")
        if await self._wait_for_invariant("hang", leaks.describe_tasks, [close_task]):
            await close_task


def _describe_outage(caller: Caller) -> str:
    if caller.db.is_connected:
        return ""
    return f"the {caller.name} has not reconnected: {caller.db.stats()}"


@contextmanager
def _capture_logs(history: History) -> Iterator[None]:
    """Copy the library's log to the event log, and record each unhandled error as a violation."""

    class HistoryHandler(logging.Handler):
        """Appends log records to `history`."""

        def emit(self, record: logging.LogRecord) -> None:
            history.log_event(record.getMessage())
            if record.levelno >= logging.CRITICAL:
                history.record_violation("unhandled error", self.format(record))

    def record_loop_error(loop: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        lines = traceback.format_exception(error) if error else [repr(context)]
        history.record_violation("unhandled error", f"{context['message']}\n{''.join(lines)}")

    loop, logger = asyncio.get_running_loop(), logging.getLogger("asyncpg_resilient")
    previous_level, previous_exception_handler = logger.level, loop.get_exception_handler()
    logger.addHandler(log_handler := HistoryHandler())
    logger.setLevel(logging.INFO)
    loop.set_exception_handler(record_loop_error)
    try:
        yield
    finally:
        loop.set_exception_handler(previous_exception_handler)
        logger.setLevel(previous_level)
        logger.removeHandler(log_handler)
