"""A session that polls one server, periodically and on request."""

import logging
from collections.abc import Awaitable, Callable
from time import monotonic

import asyncpg

from .._client.auxiliary import AuxiliaryClient, PlanLoader, get_single_session_options
from .._client.lifecycle import ClientLifecycle
from .._common.concurrency import BroadcastEvent
from .._common.errors import format_error
from .._config.options import Options
from .._pool.entry import PoolEntry
from .._session.session import Session


class ServerMonitor:
    """Calls `poll` on a session of its own, so it never waits behind the user's calls.

    Concurrent requests share one poll. The session runs neither `init` nor `setup`.

    Args:
        parent: The primary client.
        options: The options to start from.
        load_plan: Returns the hosts for each connection attempt.
        poll: Receives the session's entry, and a time before the start of the poll.
        interval: The longest time between two polls, in seconds.
        polled: Notified after each poll.

    Attributes:
        session: The session of the last poll.
        polled_at: The start time of the last poll that the server responded to.
        error: The error of that poll, if the server rejected it.
    """

    def __init__(
        self,
        parent: ClientLifecycle,
        options: Options,
        load_plan: PlanLoader,
        poll: Callable[[PoolEntry, float], Awaitable[None]],
        interval: float,
        polled: BroadcastEvent,
    ) -> None:
        self.client = AuxiliaryClient(
            parent,
            options,
            load_plan,
            **get_single_session_options(),
            name=f"{options.name} monitor",
            health_check_interval=None,  # the polls are the health checks
            wait_timeout=None,
            init=None,
            setup=None,
            on_event=lambda _: self.request_poll(),
        )
        self.session: Session | None = None
        self.polled_at = 0.0
        self.error: Exception | None = None
        self._poll = poll
        self._interval = interval
        self._polled = polled
        self._is_requested = False
        self._wakeup = BroadcastEvent()

    def start(self) -> None:
        """Start to connect and to poll."""
        self.client.start()
        self.client.context.tasks.start_service(self._run, "replica monitor")

    @property
    def is_up(self) -> bool:
        """True if the last poll succeeded, and its session still works."""
        session = self.session
        return session is not None and session.transport.error is None and self.error is None

    @property
    def is_down(self) -> bool:
        """True if no poll can succeed soon. Before the first attempt has ended, it is False."""
        client = self.client
        return client.pool.supervisor.is_unavailable or client.context.is_closing

    def request_poll(self) -> None:
        """Have a poll start after this call."""
        self._is_requested = True
        self._wakeup.notify_all()

    async def _run(self) -> None:
        while not self.client.context.is_closing:
            self._is_requested = False
            try:
                await self._run_poll()
            except asyncpg.PostgresConnectionError, asyncpg.InterfaceError:
                self._is_requested = True  # the session was lost, or the client is closing
            finally:
                self._polled.notify_all()
            if not self._is_requested:
                await self._wakeup.wait(self._interval)

    async def _run_poll(self) -> None:
        pool = self.client.pool
        entry = await pool.acquire_entry()
        session, started_at = entry.session, monotonic()
        try:
            with session.watchdog:
                await self._poll(entry, started_at)
        except Exception as error:
            if session.is_lost:
                raise asyncpg.ConnectionDoesNotExistError(format_error(error)) from error
            if self.error is None:
                message = "cannot read the WAL position, so reads run elsewhere (%s)"
                self.client.context.log(logging.WARNING, message, format_error(error))
            self.error = error
        else:
            self.error = None
        finally:
            pool.release_entry(entry)
        self.session, self.polled_at = session, started_at
