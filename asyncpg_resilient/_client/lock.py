"""`hold_lock`: a session-level advisory lock whose loss cancels the block that holds it."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from time import monotonic

import asyncpg

from .._common.backoff import Backoff
from .._common.errors import ConnectionLostError, DatabaseUnavailableError, create_lock_lost_error
from .._common.validation import validate_number
from .._config.options import Connection
from .._config.plan import ConnectPlan
from .._connect.plan_loader import load_plan
from .._connect.stale_backends import NO_LOAD_BALANCE
from .._driver.responses import BatchResponse, InternalBatch
from .._pool.entry import PoolEntry
from .._session.scope import get_current_scope, refuse_while_connecting
from .auxiliary import AuxiliaryClient, get_single_session_options, restrict_to_primary
from .lifecycle import ClientLifecycle

# A blocking pg_advisory_lock would hold a snapshot, and so delay VACUUM, for the whole wait.
LOCK_POLL_BACKOFF = Backoff(initial=0.01, factor=1.5, maximum=0.25)
DEFAULT_PING_INTERVAL = 3.0
# The server ends a session that has been idle for this multiple of the client's detection time.
IDLE_TIMEOUT_MULTIPLIER = 6
_MAX_IDLE_TIMEOUT_MILLISECONDS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class HeldLock:
    """The value of a `hold_lock` block.

    Attributes:
        connection: The session that holds the lock. Nothing commits on it after the lock is lost.
        key: The advisory lock's key.
    """

    connection: Connection
    key: int


def compute_lock_key(name: str | int) -> int:
    """Return the int64 key for `name`. That of a str is the first 8 bytes of its SHA-256."""
    if isinstance(name, str):
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
    if isinstance(name, bool) or not isinstance(name, int):
        raise TypeError(f"key must be a str or an int, not {type(name).__name__}")
    if not -(2**63) <= name < 2**63:
        raise ValueError(f"key must be from -2**63 to 2**63 - 1, not {name}")
    return int(name)


class LockHolder:
    """One call of `hold_lock`, with its own session.

    Args:
        parent: The user's open client.
        name: The key, as the user gave it.
        timeout: The limit of the wait for the lock, in seconds.
    """

    def __init__(self, parent: ClientLifecycle, name: str | int, timeout: float | None) -> None:
        if timeout is not None:
            validate_number("timeout", timeout, 0)
        self._parent = parent
        self._options = parent.context.options
        self._name = name
        self._key = compute_lock_key(name)
        self._timeout = timeout
        self._ping_interval = self._options.health_check_interval or DEFAULT_PING_INTERVAL
        self._body_scope: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[HeldLock]:
        """Acquire the lock, run the block, and close the session."""
        parent, owner = self._parent, (self._key, asyncio.current_task())
        refuse_while_connecting(get_current_scope(parent.context))
        parent.context.check_open()
        if owner in parent.lock_pools:
            raise asyncpg.InterfaceError(
                f"this task already holds the lock {self._name!r}, so it would wait forever"
            )
        client = self._create_client()
        client.start()
        try:
            entry = await self._acquire_with_timeout(client)
            with parent.track_lock(owner, client.pool):
                async with self._cancel_on_loss(client, entry):
                    yield HeldLock(client.pool.get_proxy(entry), self._key)
                    await self._unlock(entry)
        finally:
            await client.shutdown.close(0)

    def _create_client(self) -> AuxiliaryClient:
        options = self._options

        async def load_primary_plan() -> ConnectPlan:
            return restrict_to_primary(await load_plan(options, options.listen_dsn is not None))

        client = AuxiliaryClient(
            self._parent,
            options,
            load_primary_plan,
            **get_single_session_options(),
            name=f"{options.name or 'client'} (lock {self._name!r})",
            health_check_interval=self._ping_interval,
            wait_timeout=0 if self._timeout == 0 else None,
            background=False,
            on_event=None,
        )
        client.synchronize_primary()
        return client

    # Acquiring.

    async def _acquire_with_timeout(self, client: AuxiliaryClient) -> PoolEntry:
        try:
            async with asyncio.timeout(self._timeout or None) as deadline:
                await client.wait_until_opened()
                if entry := await self._acquire(client):
                    return entry
        except TimeoutError:
            if not deadline.expired():
                raise
        except DatabaseUnavailableError:
            if self._timeout != 0:
                raise
        limit = f"timeout={self._timeout:g}"
        if not client.pool.entries:
            raise client.pool.admission.create_timeout_error(limit)
        raise TimeoutError(f"another session held the lock {self._name!r} for all of {limit}")

    async def _acquire(self, client: AuxiliaryClient) -> PoolEntry | None:
        """Return the entry that holds the lock, or None if it is taken and `timeout` is 0."""
        while True:
            try:
                entry = await client.pool.acquire_entry()
            except ConnectionLostError:
                continue
            try:
                await self._prepare_session(entry)
                delays = LOCK_POLL_BACKOFF.waits()
                while not entry.has_failed_over:
                    self._parent.context.check_open()
                    is_locked = await self._call_lock_function(entry, "pg_try_advisory_lock")
                    client.synchronize_primary()
                    if entry.has_failed_over:
                        break
                    if is_locked or self._timeout == 0:
                        return entry if is_locked else None
                    await asyncio.sleep(next(delays))
            except Exception as error:
                if not entry.session.is_disconnect_error(error):
                    raise
            client.pool.release_entry(entry)

    async def _prepare_session(self, entry: PoolEntry) -> None:
        """Make the server release the lock of a client that can no longer reach it."""
        session = entry.session
        # The detection for this session can have failed, if the pooler refused its second login.
        known_sessions = [session, *(other.session for other in self._parent.pool.entries)]
        address = session.target.address
        if any(s.has_shared_backend and s.target.address == address for s in known_sessions):
            raise asyncpg.InterfaceError(
                f"hold_lock cannot work through {address}, a pooler in transaction "
                "mode: pass the server's direct address as listen_dsn"
            )
        detection_time = self._ping_interval + self._options.health_check_timeout
        milliseconds = min(
            round(1000 * IDLE_TIMEOUT_MULTIPLIER * detection_time), _MAX_IDLE_TIMEOUT_MILLISECONDS
        )
        with session.watchdog:
            for name in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
                await session.driver.execute(f"SET {name} = {milliseconds}")

    async def _call_lock_function(self, entry: PoolEntry, function: str) -> bool:
        sql = f"{NO_LOAD_BALANCE} SELECT WHERE pg_catalog.{function}('{self._key}'::int8)"
        with entry.session.watchdog:
            return await entry.session.driver.execute(sql) == "SELECT 1"

    # Holding.

    @contextlib.asynccontextmanager
    async def _cancel_on_loss(
        self, client: AuxiliaryClient, entry: PoolEntry
    ) -> AsyncIterator[None]:
        """A timeout scope cancels the body once, and tells that from other cancellations."""
        session = entry.session
        client.context.tasks.start_service(lambda: self._monitor(client, entry), "lock monitor")
        try:
            async with asyncio.timeout(None) as scope:
                self._body_scope = scope
                yield
        except Exception as error:
            was_cancelled = scope.expired() and isinstance(error.__cause__, asyncio.CancelledError)
            if was_cancelled or session.is_disconnect_error(error):
                raise create_lock_lost_error(self._name, session.transport.error) from error
            raise
        finally:
            self._body_scope = None

    async def _monitor(self, client: AuxiliaryClient, entry: PoolEntry) -> None:
        session, ping_at = entry.session, monotonic() + self._ping_interval
        while not (session.is_lost or entry.has_failed_over or client.context.is_closing):
            if (delay := ping_at - monotonic()) > 0:
                await client.pool.size_changed.wait(delay)
            else:
                ping_at = monotonic() + self._ping_interval
                client.synchronize_primary()
                _send_ping(entry)
        if self._body_scope is not None and not self._body_scope.expired():
            self._body_scope.reschedule(0)
            if not client.context.is_closing:
                session.abort(ConnectionAbortedError("the client is leaving the server"))

    async def _unlock(self, entry: PoolEntry) -> None:
        """Release the lock, which also proves that it was held to the end of the block."""
        session = entry.session
        self._body_scope = None
        session.driver.detach_proxy()
        if session.driver.needs_rollback():
            with session.watchdog:
                await session.rollback_open_transaction()
        if not await self._call_lock_function(entry, "pg_advisory_unlock"):
            cause = asyncpg.InterfaceError("a statement on lock.connection released it")
            raise create_lock_lost_error(self._name, cause)


def _send_ping(entry: PoolEntry) -> None:
    """Send a lone Sync. It takes no snapshot, and the body's next statement can follow it.

    While a statement is running, the stall detector monitors the session.
    """
    session = entry.session
    if entry.transport.is_between_requests():
        batch = InternalBatch([], is_cached=False)
        session.watchdog.arm()
        session.driver.send_batch(BatchResponse(batch, True, lambda _: session.watchdog.disarm()))
