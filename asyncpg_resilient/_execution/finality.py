"""Wait until a command without a response can no longer commit, before its error is raised."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import monotonic

from .._common.errors import (
    OutcomeUnknownError,
    WriteTimeoutError,
    create_outcome_unknown_error,
    create_unavailable_error,
)
from .._common.retry import poll_until
from .._connect.stale_backends import SentStatement, wait_for_statement_end
from .._pool.entry import PoolEntry
from .._pool.pool import MAX_SESSION_ATTEMPTS, SessionPool
from .._session.session import Session

# After its timeout, a write gets this long to respond to the cancel request. Then its session is
# aborted, so that its backend can be terminated from another session.
CANCEL_RESPONSE_TIMEOUT = 0.4
# The most that establishing the outcome adds to a call's timeout.
TIMEOUT_GRACE_PERIOD = 1.0


@contextlib.asynccontextmanager
async def borrow_session_if_reachable(pool: SessionPool) -> AsyncIterator[Session]:
    """Acquire a session for the library's own queries, but do not wait through an outage.

    Raises:
        DatabaseUnavailableError: A connection attempt has failed.
    """
    context, supervisor = pool.context, pool.supervisor
    acquiring = context.loop.create_task(pool.acquire_entry(is_retry=True, skip_setup=True))
    acquiring.add_done_callback(lambda _: context.state_changed.notify_all())
    try:
        while not acquiring.done() and supervisor.last_failure is None:
            await context.state_changed.wait()
        if not acquiring.done():
            raise create_unavailable_error("a connection attempt failed", context.last_error)
        yield acquiring.result().session
    finally:
        acquiring.cancel()
        acquiring.add_done_callback(lambda task: _release_result(pool, task))


def _release_result(pool: SessionPool, acquiring: asyncio.Task[PoolEntry]) -> None:
    if not acquiring.cancelled() and acquiring.exception() is None:
        pool.release_entry(acquiring.result(), needs_reset=False)


class UnansweredCommand:
    """A statement or a COMMIT that was sent, and whose caller has stopped waiting for it.

    Create it before the entry is released.
    """

    def __init__(self, pool: SessionPool, entry: PoolEntry, query: str) -> None:
        self.entry = entry
        self._pool = pool
        self._statement = SentStatement.from_session(entry.session, query)
        self._drain_count = entry.drain_count

    def _has_ended(self) -> bool:
        if self.entry.drain_count != self._drain_count:
            return True
        # The block of a connection's `acquire()` can keep the entry.
        transport = self.entry.transport
        return not (self.entry.session.is_lost or transport.is_awaiting_response)

    async def wait_for_end(self, session: Session, timeout: float | None) -> bool:
        """Terminate the lost backend through `session`. Return True once it cannot commit."""
        return self._has_ended() or await wait_for_statement_end(
            session, self.entry.session, self._statement, timeout
        )

    async def wait_until_final(self) -> bool:
        """Return True once the command of a lost session cannot commit, or False if unknown."""
        for _ in range(MAX_SESSION_ATTEMPTS):
            session = None
            try:
                async with borrow_session_if_reachable(self._pool) as session:
                    return await self.wait_for_end(session, self._pool.options.wait_timeout)
            except Exception as error:
                if session is None or not session.is_disconnect_error(error):
                    break
        return False

    async def create_lost_error(
        self, reason: str, cause: BaseException | None
    ) -> OutcomeUnknownError:
        """Return the error for a lost session, once the command is final if that can be known."""
        return create_outcome_unknown_error(reason, cause, is_final=await self.wait_until_final())

    async def create_timeout_error(
        self, reason: str, started_at: float | None = None
    ) -> OutcomeUnknownError:
        """Return the error for a timeout, at most `TIMEOUT_GRACE_PERIOD` after `started_at`."""
        session, is_final = self.entry.session, False

        async def has_response_or_is_lost() -> bool:
            return self._has_ended() or session.is_lost

        elapsed = 0.0 if started_at is None else monotonic() - started_at
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_GRACE_PERIOD - elapsed):
                if not await poll_until(has_response_or_is_lost, CANCEL_RESPONSE_TIMEOUT - elapsed):
                    session.abort(TimeoutError("a write did not respond to its cancel request"))
                is_final = self._has_ended() or await self.wait_until_final()
        return create_outcome_unknown_error(
            reason, None, is_final=is_final, error_class=WriteTimeoutError
        )
