"""Choose the server for each read, and move the read if that server fails."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic

import asyncpg

from .._client.auxiliary import AuxiliaryClient
from .._client.shutdown import DRAIN_POLL_INTERVAL
from .._common.errors import (
    ConnectionLostError,
    DatabaseUnavailableError,
    OutcomeUnknownError,
    TooManyRequestsError,
)
from .._config.options import Connection
from .._driver.adapter import get_transport
from .._driver.transport import MonitoredTransport
from .._session.scope import get_current_scope
from ._cluster import ReplicaCluster
from ._host import Measurement, ReplicaHost
from ._position import WalPosition, create_position

CATCH_UP_TIMEOUT = 0.1  # the seconds for which a read waits for a standby
# After this many seconds of waiting, a read pauses between polls for a fraction of the time so far.
CONTINUOUS_POLLING_TIME, POLL_DELAY_FRACTION = 0.002, 0.25
MAX_UNVERIFIED_SESSIONS = 20  # the sessions that one read may get and give back

_STANDBY_ERRORS = (
    DatabaseUnavailableError,
    ConnectionLostError,
    OutcomeUnknownError,
    asyncpg.SerializationError,
    asyncpg.DeadlockDetectedError,
)


class UnverifiedSessionError(Exception):
    """A read got a session whose position is not known to suffice. Nothing was sent."""

    def __init__(self, transport: MonitoredTransport) -> None:
        self.transport = transport


class Read:
    """One call on a `ReplicaPool`, across its attempts.

    Attributes:
        token: The position of `after`, if it was given.
        host: The host of the current attempt. None on the primary, and inside a transaction.
        required: The position that a standby must have.
        was_sent: True once an attempt has passed `verify_session`.
    """

    __slots__ = ("_measurement", "called_at", "host", "required", "token", "was_sent")

    def __init__(self, token: WalPosition | None) -> None:
        self.token = token
        self.called_at = monotonic()
        self.host: ReplicaHost | None = None
        self.required: WalPosition
        self.was_sent = False
        self._measurement: Measurement  # of the selected host, so it satisfies `required`

    def select_host(self, hosts: tuple[ReplicaHost, ...]) -> ReplicaHost | None:
        """Return the least busy host that has `required`, and of those the least recently used."""
        best = None
        for host in hosts:
            is_better = best is None or (
                (host.calls_in_flight, host.selected_at) < (best.calls_in_flight, best.selected_at)
            )
            measurement = host.get_measurement() if is_better else None
            if measurement is not None and measurement.satisfies(self.required, self.called_at):
                best, self._measurement = host, measurement
        return best

    def verify_session(self, conn: Connection) -> None:
        """Raise unless `conn` can serve the read. Call it before `conn` takes a snapshot."""
        if (host := self.host) is not None:
            transport = get_transport(conn)
            measurement = host.session_measurements.get(transport)
            if measurement is not self._measurement and (
                measurement is None or not measurement.satisfies(self.required, self.called_at)
            ):
                raise UnverifiedSessionError(transport)
            host.call_count += 1
            host.selected_at = monotonic()  # Not earlier: an unverified read returns to this host.
        self.was_sent = True


class Router:
    """Sends each read to the least busy standby that has its position, or else to the primary.

    Attributes:
        primary_call_count: The number of reads that were sent to the primary.
        is_closing: True once `close` has been called.
    """

    def __init__(self, cluster: ReplicaCluster) -> None:
        self.primary_call_count = 0
        self.is_closing = False
        self.cluster = cluster
        self._read_count = 0
        self._tracker = cluster.tracker
        self._may_have_transactions = False

    def enable_transactions(self) -> None:
        """Make each later read look for an enclosing transaction."""
        self._may_have_transactions = True

    async def route[T](
        self,
        read: Read,
        attempt: Callable[[AuxiliaryClient], Awaitable[T]],
        can_repeat: Callable[[Exception], bool],
    ) -> T:
        """Return the result of `attempt`, which must pass its connection to `verify_session`.

        Args:
            read: The call.
            attempt: Runs the call on a client.
            can_repeat: Returns True if the call may run again after it was sent, and failed.
        """
        if self._may_have_transactions and (client := self._find_transaction_client(read)):
            return await attempt(client)
        if self.is_closing:
            raise asyncpg.InterfaceError("the replica pool is closed")
        self._read_count += 1
        try:
            return await self._run_attempts(read, attempt, can_repeat)
        finally:
            self._read_count -= 1

    async def close(self, timeout: float | None) -> None:
        """Refuse new reads, give the running ones `timeout` seconds, and close the cluster."""
        self.is_closing = True
        deadline = math.inf if timeout is None else monotonic() + timeout
        try:
            while self._read_count and monotonic() < deadline:
                await asyncio.sleep(DRAIN_POLL_INTERVAL)
        except BaseException:
            deadline = 0
            raise
        finally:
            await self.cluster.close(None if deadline == math.inf else deadline - monotonic())

    async def _run_attempts[T](
        self,
        read: Read,
        attempt: Callable[[AuxiliaryClient], Awaitable[T]],
        can_repeat: Callable[[Exception], bool],
    ) -> T:
        cluster = self.cluster
        acknowledged_at = cluster.primary.get_last_response_time()
        required = self._tracker.get_written_position(acknowledged_at)
        if required is None or read.token is not None:
            required = await self._find_required_position(read, acknowledged_at)
        hosts, unverified_count = cluster.hosts, 0
        while required is not None and unverified_count < MAX_UNVERIFIED_SESSIONS:
            read.required = required
            host = read.host = read.select_host(hosts) or await self._wait_for_host(hosts, read)
            if host is None:
                break
            host.calls_in_flight += 1
            try:
                try:
                    return await attempt(host.client)
                except UnverifiedSessionError as error:
                    unverified_count += 1
                    await self._measure_session(host, error.transport)
            except _STANDBY_ERRORS as error:
                # An overloaded standby must not move its load to the primary.
                is_overload = isinstance(error, TimeoutError | TooManyRequestsError)
                if is_overload or (read.was_sent and not can_repeat(error)):
                    raise
                hosts = tuple(other for other in hosts if other is not host)
            finally:
                host.calls_in_flight -= 1
                read.host = None
        self.primary_call_count += 1
        cluster.fallback.synchronize_primary()
        return await attempt(cluster.fallback)

    def _find_transaction_client(self, read: Read) -> AuxiliaryClient | None:
        for client in self.cluster.get_query_clients():
            if get_current_scope(client.context) is not None:
                if read.token is not None:
                    raise asyncpg.InterfaceError(
                        "after= cannot be used inside a transaction, which has already chosen its "
                        "server: pass it to transaction() or run_transaction()"
                    )
                return client
        return None

    async def _find_required_position(
        self, read: Read, acknowledged_at: float
    ) -> WalPosition | None:
        """Return the position that a standby must have, or None if the read needs the primary."""
        tracker, token = self._tracker, read.token
        self.cluster.fallback.context.check_open()
        timeout = self.cluster.options.health_check_timeout
        if token is not None and self._is_from_later_timeline(token):
            await self.cluster.primary.topology_monitor.find_promotion(timeout)
        if not any(host.get_measurement() for host in self.cluster.hosts):
            return None
        is_token_new = token is not None and not self._is_known_position(token)
        sample_time = read.called_at if is_token_new else acknowledged_at
        if not await tracker.sample_after(sample_time, timeout, waits=False):
            return None
        written = tracker.get_written_position(acknowledged_at)
        if token is None or written is None:
            return written
        is_usable = token.is_comparable(written) and self._is_known_position(token)
        return max(token, written) if is_usable else None

    def _is_from_later_timeline(self, token: WalPosition) -> bool:
        """Return True if `token` implies a promotion that the primary client has not noticed."""
        server = self.cluster.primary.topology.primary
        if server is None or server.system_identifier is None or server.timeline is None:
            return False
        start = create_position(server.system_identifier, server.timeline, 0)
        return token.cluster == start.cluster and token.timeline > start.timeline

    def _is_known_position(self, position: WalPosition) -> bool:
        measurements = (host.get_measurement() for host in self.cluster.hosts)
        known = (self._tracker.latest_position, *(m.position for m in measurements if m))
        return any(other is not None and other.has_reached(position) for other in known)

    async def _wait_for_host(
        self, hosts: tuple[ReplicaHost, ...], read: Read
    ) -> ReplicaHost | None:
        """Poll the standbys until one has `read.required`, for at most `CATCH_UP_TIMEOUT`."""
        self.cluster.fallback.context.check_open()
        started_at = monotonic()
        # The host that is polled first tends to respond first.
        ordered_hosts = sorted(hosts, key=lambda host: host.selected_at)
        while candidates := [host for host in ordered_hosts if host.request_measurement()]:
            if (remaining := started_at + CATCH_UP_TIMEOUT - monotonic()) <= 0:
                for candidate in candidates:
                    candidate.record_missed_position(read.required)
                self._tracker.request_flush(read.required)
                break
            await self.cluster.measured.wait(remaining)
            host = read.select_host(hosts)
            if host is None and (elapsed := monotonic() - started_at) > CONTINUOUS_POLLING_TIME:
                await asyncio.sleep(POLL_DELAY_FRACTION * min(elapsed, CATCH_UP_TIMEOUT))
                host = read.select_host(hosts)
            if host is not None:
                return host
        return None

    async def _measure_session(self, host: ReplicaHost, transport: MonitoredTransport) -> None:
        """Measure the server of a session that is new, or that a load balancer sent elsewhere."""
        monitor, requested_at = host.monitor, monotonic()
        if not host.is_monitored(transport):
            await host.measure_next_session()
            return
        while monitor.polled_at <= requested_at and monitor.is_up:
            monitor.request_poll()
            await self.cluster.measured.wait(CATCH_UP_TIMEOUT)
