"""Check the hosts that the client does not use, for a promotion or a standby that has returned."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from time import monotonic
from typing import NamedTuple

from .._common.errors import format_error
from .._config.plan import HostTarget
from .._runtime.context import ClientContext
from .._runtime.tasks import TaskCoroutine
from .._session.identity import ServerIdentity
from .connector import Connector
from .errors import ConnectAttemptError
from .host_selection import CONNECTION_ATTEMPT_DELAY
from .resolver import resolve_target
from .topology import TopologyTracker

type _Endpoint = tuple[str, str | None]
type _CheckFunction = Callable[[HostTarget], TaskCoroutine]


class _Check(NamedTuple):
    task: asyncio.Task[None]
    started_at: float


class TopologyMonitor:
    """Logs in to each other host periodically, while the client's queries run on a primary.

    A former primary passes every ping, so only another host can reveal a promotion. Each login
    reports its server to the topology tracker, which compares the timelines.
    """

    def __init__(
        self,
        context: ClientContext,
        connector: Connector,
        topology: TopologyTracker,
        is_active: Callable[[], bool],
    ) -> None:
        self._context = context
        self._connector = connector
        self._topology = topology
        self._is_active = is_active
        self._checks: dict[_Endpoint, _Check] = {}
        # The server that each endpoint led to. Several often lead to one, as those of localhost do.
        self._servers: dict[_Endpoint, ServerIdentity] = {}

    async def run(self, interval: float) -> None:
        """Start the checks every `interval` seconds. An unresponsive host delays only its own."""
        while True:
            await asyncio.sleep(interval)
            if self._should_check():
                for target in self._connector.targets:
                    if not self._leads_to_query_server(target):
                        self._start_check(target, self._check_host)

    async def verify_first_primary(self, opening_duration: float) -> None:
        """Check the other hosts before the first write: the first may be a former primary."""
        if self._context.options.health_check_interval is not None and self._should_check():
            timeout = max(opening_duration, CONNECTION_ATTEMPT_DELAY)
            await self.find_promotion(timeout, skips_query_server=True)

    async def find_promotion(self, timeout: float, *, skips_query_server: bool = False) -> None:
        """Check each host now, and return as soon as the primary changes.

        No check is awaited for more than `timeout` seconds from its start, so an unresponsive host
        does not delay each call.
        """
        primary, resolved = self._topology.primary, []
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                resolved = await asyncio.gather(*map(self._resolve, self._connector.targets))
        if self._context.is_closing:
            return
        checks = [
            self._start_check(target, self._check_endpoint)
            for target in chain(*resolved)
            if not (skips_query_server and self._leads_to_query_server(target))
        ]
        while self._topology.primary is primary:
            checks = [check for check in checks if not check.task.done()]
            deadline = max((check.started_at + timeout for check in checks), default=0)
            if (remaining := deadline - monotonic()) <= 0:
                return
            tasks = [check.task for check in checks]
            await asyncio.wait(tasks, timeout=remaining, return_when=asyncio.FIRST_COMPLETED)

    def _should_check(self) -> bool:
        server = self._topology.query_server
        return server is not None and not server.is_standby and self._is_active()

    def _leads_to_query_server(self, target: HostTarget) -> bool:
        """Another listed host never counts: a proxy there can switch to another server."""
        current, current_server = self._topology.query_target, self._topology.query_server
        if current is None or current_server is None or target.address != current.address:
            return False
        server = self._servers.get(target.endpoint)
        is_same_server = server is not None and server.is_same(current_server)
        return is_same_server or target.endpoint == current.endpoint

    def _start_check(self, target: HostTarget, run_check: _CheckFunction) -> _Check:
        """Return the running check of `target`, which is started if there is none."""
        endpoint = target.endpoint
        if endpoint not in self._checks:
            task = self._context.start_task(run_check(target), "topology check")
            self._checks[endpoint] = _Check(task, monotonic())
            task.add_done_callback(lambda _: self._checks.pop(endpoint))
        return self._checks[endpoint]

    async def _resolve(self, target: HostTarget) -> list[HostTarget]:
        try:
            return await resolve_target(target)
        except (OSError, UnicodeError) as error:
            self._log_failure(target, error)
            return []

    async def _check_host(self, target: HostTarget) -> None:
        for resolved_target in await self._resolve(target):
            if resolved_target is target:
                await self._check_endpoint(target)
            elif not self._leads_to_query_server(resolved_target):
                self._start_check(resolved_target, self._check_endpoint)

    async def _check_endpoint(self, target: HostTarget) -> None:
        try:
            session = await self._connector.open_probe_session(target)
        except ConnectAttemptError as failure:
            self._log_failure(target, failure.error)
            return
        try:
            self._servers[target.endpoint] = session.server
            prefers_standby = self._topology.target_session_attrs == "prefer-standby"
            if prefers_standby and session.server.is_standby and self._should_check():
                self._topology.move_to_preferred_host(session)
        finally:
            await session.close(0)

    def _log_failure(self, target: HostTarget, error: BaseException) -> None:
        self._context.log(
            logging.DEBUG,
            "the topology check of %s failed (%s)",
            target.address,
            format_error(error),
        )
