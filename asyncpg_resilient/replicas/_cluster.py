"""The clients behind an open `ReplicaPool`: finding its hosts, opening and closing."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from .._client.auxiliary import AuxiliaryClient, restrict_to_primary
from .._client.lifecycle import ClientLifecycle
from .._common.concurrency import BroadcastEvent
from .._common.errors import format_error
from .._config.options import Options
from .._config.plan import ConnectPlan, HostTarget
from .._connect.plan_loader import load_plan
from .._connect.resolver import resolve_target
from ._host import ReplicaHost
from ._primary import PrimaryTracker

# The lag is measured this many times within `max_lag`, between the following limits in seconds.
CHECKS_PER_MAX_LAG = 5
MIN_CHECK_INTERVAL, DEFAULT_CHECK_INTERVAL = 0.05, 3.0

type _Endpoint = tuple[str, str | None]


class ReplicaCluster:
    """Owns a client for each host, and one for the reads that run on the primary.

    Args:
        primary: The primary client.
        get_primary_options: Returns the current options for sessions on the primary.
        get_standby_options: Returns the current options for sessions on the standbys.
        max_lag: The lag in seconds beyond which a standby is skipped. None has no limit.

    Attributes:
        hosts: The current hosts. The tuple is replaced when they change.
        measured: Notified after each measurement of a host.
    """

    def __init__(
        self,
        primary: ClientLifecycle,
        get_primary_options: Callable[[], Options],
        get_standby_options: Callable[[], Options],
        max_lag: float | None,
    ) -> None:
        self.primary = primary
        self.options = options = get_primary_options()
        self.hosts: tuple[ReplicaHost, ...] = ()
        self.measured = BroadcastEvent()
        self._get_primary_options = get_primary_options
        self._get_standby_options = get_standby_options
        self._max_lag = math.inf if max_lag is None else max_lag
        self._interval = min(
            options.health_check_interval or DEFAULT_CHECK_INTERVAL,
            max(self._max_lag / CHECKS_PER_MAX_LAG, MIN_CHECK_INTERVAL),
        )
        self._hosts_by_endpoint: dict[_Endpoint, ReplicaHost] = {}
        self._removed_clients: list[AuxiliaryClient] = []
        self._standby_plan: ConnectPlan | None = None
        primary_options = self._derive_options(options, "primary")
        self.fallback = AuxiliaryClient(
            primary,
            primary_options,
            self._load_primary_plan,
            init_size=0,
            min_size=0,
            meters=options.meters,
        )
        self.tracker = PrimaryTracker(
            primary, primary_options, self._load_primary_plan, self._interval, max_lag or 0
        )

    def _derive_options(self, options: Options, label: str) -> Options:
        """A client that gave up, or that waited longer than a check interval, would miss a host."""
        maximum = min(options.backoff.maximum, self._interval)
        backoff = dataclasses.replace(options.backoff, maximum=maximum, max_attempts=None)
        name = f"{options.name} ({label})"
        return dataclasses.replace(options, name=name, backoff=backoff, background=True)

    async def open(self) -> None:
        """Start the clients. Unless `background` is set, wait briefly for the first measurements.

        Raises:
            Exception: The DSN is invalid, or each host has an error that waiting cannot fix.
        """
        monitor = self.tracker.monitor
        for client in (self.fallback, monitor.client):
            client.synchronize_primary()
        self.fallback.start()
        monitor.start()
        if not self.options.background:
            await self.tracker.sample_after(0, self.options.health_check_timeout, waits=False)
            async with asyncio.timeout(self.options.timeout):
                await self._update_hosts()
            await self._wait_for_hosts()
        monitor.client.context.tasks.start_service(self._run_discovery, "replica discovery")

    async def _wait_for_hosts(self) -> None:
        def is_settled(host: ReplicaHost) -> bool:
            monitor, supervisor = host.monitor, host.client.pool.supervisor
            has_attempted = supervisor.has_connected or supervisor.last_failure is not None
            return monitor.is_down or (monitor.session is not None and has_attempted)

        deadline = monotonic() + self.options.health_check_timeout
        while not all(map(is_settled, self.hosts)) and monotonic() < deadline:
            await self.measured.wait(MIN_CHECK_INTERVAL / 10)
        self.fallback.context.check_open()
        failures = [host.monitor.client.pool.supervisor.last_failure for host in self.hosts]
        if failures and all(failure and failure.is_permanent for failure in failures):
            assert failures[0] is not None
            raise failures[0].error

    async def close(self, timeout: float | None) -> None:
        """Close each client. Running calls get `timeout` seconds."""
        monitors = [self.tracker.monitor.client, *(host.monitor.client for host in self.hosts)]
        clients = [*self.get_query_clients(), *self._removed_clients]
        for monitor in monitors:
            monitor.shutdown.begin(0)
        for client in clients:
            client.shutdown.begin(timeout)
        async with contextlib.AsyncExitStack() as stack:
            for client in (*monitors, *clients):
                stack.push_async_callback(client.shutdown.close, 0)
            for client in clients:
                await client.shutdown.close(timeout)

    def get_query_clients(self) -> list[AuxiliaryClient]:
        """Return the clients that run the user's calls."""
        return [self.fallback, *(host.client for host in self.hosts)]

    # The hosts.

    async def _load_primary_plan(self) -> ConnectPlan:
        return restrict_to_primary(await load_plan(self._get_primary_options(), False))

    async def _load_standby_plan(self) -> ConnectPlan:
        self._standby_plan = await load_plan(self._get_standby_options(), False)
        return self._standby_plan

    async def _load_host_plan(self, address: str, hostaddr: str | None) -> ConnectPlan:
        plan = await self._load_standby_plan()
        for target in plan.targets:
            if target.address == address:
                targets = [dataclasses.replace(target, hostaddr=hostaddr)]
                return dataclasses.replace(plan, targets=targets, target_session_attrs="any")
        raise ConnectionError(f"the DSN no longer lists {address}")

    async def _run_discovery(self) -> None:
        context = self.tracker.monitor.client.context
        while True:
            try:
                async with asyncio.timeout(self.options.timeout):
                    await self._update_hosts()
            except Exception as error:
                message = "cannot determine the hosts of the standbys (%s)"
                context.log(logging.WARNING, message, format_error(error))
            await asyncio.sleep(self.options.health_check_interval or DEFAULT_CHECK_INTERVAL)

    async def _update_hosts(self) -> None:
        """Add a host for each new IP address. A DSN function is called again only for a login."""
        plan = self._standby_plan or await self._load_standby_plan()
        resolved = await asyncio.gather(*map(_resolve_if_possible, plan.targets))
        if self.tracker.monitor.client.context.is_closing or self.primary.context.is_closing:
            return
        endpoints = dict.fromkeys(target.endpoint for targets in resolved for target in targets)
        addresses = {target.address for target in plan.targets}
        hosts = self._hosts_by_endpoint
        self._removed_clients = [c for c in self._removed_clients if not c.shutdown.is_complete]
        for endpoint in hosts.keys() - endpoints.keys():
            # A name can resolve to a different subset of its servers each time.
            if endpoint[0] not in addresses or not hosts[endpoint].monitor.is_up:
                host = hosts.pop(endpoint)
                host.monitor.client.shutdown.begin(0)
                host.client.shutdown.begin(None)
                self._removed_clients += [host.monitor.client, host.client]
        for endpoint in endpoints:
            if endpoint not in hosts:
                hosts[endpoint] = self._create_host(*endpoint)
                hosts[endpoint].start()
        self.hosts = tuple(hosts.values())

    def _create_host(self, address: str, hostaddr: str | None) -> ReplicaHost:
        label = address if hostaddr is None or hostaddr in address else f"{address} at {hostaddr}"
        return ReplicaHost(
            self.primary,
            self._derive_options(self._get_standby_options(), label),
            partial(self._load_host_plan, address, hostaddr),
            label,
            self.tracker.history,
            self._max_lag,
            self._interval,
            self.measured,
        )


async def _resolve_if_possible(target: HostTarget) -> list[HostTarget]:
    try:
        return await resolve_target(target)
    except OSError, UnicodeError:
        return [target]  # a host that is down, and whose connection attempts report the error
