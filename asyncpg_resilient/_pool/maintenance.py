"""The steps that prepare an entry for its next caller."""

import logging
from collections.abc import Awaitable, Callable

from .._common.errors import format_error
from .._connect.health import validate_session
from .._connect.stale_backends import StaleBackendTerminator
from .._runtime.context import ClientContext
from .._session.session import Session
from .entry import PendingWork, PoolEntry

# A background query of the library, which runs on any session between two callers.
type Job = Callable[[Session], Awaitable[None]]


async def run_maintenance(
    context: ClientContext,
    entry: PoolEntry,
    stale_backends: StaleBackendTerminator,
    take_jobs: Callable[[], list[Job]],
) -> bool:
    """Do the pending work of `entry`. Return True if the server's role was queried.

    It runs in a task of the client, where no caller's cancellation can interrupt a cleanup.
    """
    session = entry.session

    def take_work(work: PendingWork, is_needed_before_closing: bool = False) -> bool:
        # The flag is cleared before its step, so that a loss during the step can set it again.
        is_pending = work in entry.pending
        entry.pending.discard(work)
        return is_pending and (is_needed_before_closing or entry.eviction_reason is None)

    with session.watchdog:
        if take_work(PendingWork.ROLLBACK, is_needed_before_closing=True):
            await session.rollback_open_transaction()
            entry.drain_count += 1
        if take_work(PendingWork.RESET) and entry.reset is not None:
            await entry.reset.run()
        if checks_role := take_work(PendingWork.CHECK_ROLE, is_needed_before_closing=True):
            await session.identify()
    if take_work(PendingWork.VALIDATE):
        await validate_session(session, stale_backends)
    if take_work(PendingWork.RUN_JOBS):
        for job in take_jobs():
            await _run_job(context, session, job)
    return checks_role


async def _run_job(context: ClientContext, session: Session, job: Job) -> None:
    try:
        await job(session)
    except Exception as error:
        if session.is_lost:
            raise
        context.log(logging.WARNING, "a background query failed (%s)", format_error(error))
        with session.watchdog:
            await session.rollback_open_transaction()
