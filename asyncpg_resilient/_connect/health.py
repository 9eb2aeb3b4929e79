"""The health check that the pool and the listener share."""

import asyncio

from .._common.concurrency import is_failure
from .._runtime.context import ClientContext
from .._runtime.tasks import TaskCoroutine
from .._session.session import Session
from .stale_backends import StaleBackendTerminator


async def validate_session(
    session: Session, stale_backends: StaleBackendTerminator, exit_timeout: float = 1.0
) -> None:
    """Prove that `session` works: by terminating any stale backends, or else by a ping.

    It waits up to `exit_timeout` seconds for those backends to release their locks.
    """
    with session.watchdog:
        if stale_backends:
            await stale_backends.terminate_backends(session, exit_timeout)
        else:
            await session.ping()


def start_session_task(
    context: ClientContext, session: Session, steps: TaskCoroutine, name: str
) -> None:
    """Run `steps` in a task. An error or a cancellation aborts `session`."""

    async def run_steps() -> None:
        try:
            await steps
        except BaseException as error:
            if not is_failure(error):
                raise
            session.abort(error)

    def abort_if_cancelled(task: asyncio.Task[None]) -> None:
        if task.cancelled():
            steps.close()  # it may not have started
            session.abort(ConnectionAbortedError(f"the task for {name} was cancelled"))

    context.start_task(run_steps(), name).add_done_callback(abort_if_cancelled)
