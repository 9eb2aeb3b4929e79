"""Find out whether a COMMIT whose response was lost has taken effect."""

import asyncio
from time import monotonic

from .._common.errors import OutcomeUnknownError, create_outcome_unknown_error
from .._common.retry import poll_until
from .._pool.entry import PendingWork
from .._pool.pool import SessionPool
from .commit_status import CommitMarker, CommitStatus, CommitVerifier

_LOST_COMMIT_REASON = "the connection was lost during COMMIT"


class CommitResolver:
    """Queries the verifier on a primary until it has a proof, for up to `wait_timeout`."""

    def __init__(self, pool: SessionPool, verifier: CommitVerifier) -> None:
        self.pool = pool
        self.verifier = verifier

    async def was_committed(self, marker: CommitMarker) -> bool:
        """Return True if the transaction of `marker` committed, and False if it never will.

        Raises:
            OutcomeUnknownError: There is no proof.
        """
        if marker.has_nothing_to_commit:
            return True
        timeout, started_at = self.pool.options.wait_timeout, monotonic()
        status = CommitStatus.PENDING

        async def has_final_status() -> bool:
            nonlocal status
            # A query can block while a synchronous standby is away.
            remaining = timeout and max(timeout - (monotonic() - started_at), 1.0)
            status = await self._query_status(marker, remaining or None)
            return status in (CommitStatus.COMMITTED, CommitStatus.NOT_COMMITTED)

        if not await poll_until(has_final_status, timeout):
            reason = f"no primary reported its status within wait_timeout={timeout:g}"
            raise _create_error(reason, self.pool.context.last_error)
        return status is CommitStatus.COMMITTED

    async def _query_status(self, marker: CommitMarker, timeout: float | None) -> CommitStatus:
        entry = None
        try:
            entry = await self.pool.acquire_entry(is_retry=True, skip_setup=True)
            async with asyncio.timeout(timeout):
                status = await self.verifier.query_status(entry.session, marker)
            if status is CommitStatus.WRONG_SERVER:
                entry.pending.add(PendingWork.CHECK_ROLE)
            return status
        except OutcomeUnknownError:
            raise
        except Exception as error:
            if entry is None or not entry.session.is_disconnect_error(error):
                raise _create_error("its status could not be queried", error) from error
            return CommitStatus.PENDING
        finally:
            if entry is not None:
                self.pool.release_entry(entry, needs_reset=False)

    async def run_maintenance(self, interval: float) -> None:
        """Have the verifier prune its evidence: now, and then every `interval` seconds."""
        while True:
            self.pool.schedule_job(self.verifier.run_maintenance)
            await asyncio.sleep(interval)


def _create_error(reason: str, cause: BaseException | None) -> OutcomeUnknownError:
    return create_outcome_unknown_error(
        f"{_LOST_COMMIT_REASON}, and {reason}", cause, is_final=False
    )
