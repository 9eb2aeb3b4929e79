"""The task that runs a handler, and the user's handle of it."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from .._notifications.subscription import PAUSE_AFTER_CANCELLATION, wait_for_handler
from .._runtime.context import ClientState
from ._delivery import Delivery
from ._lease import ReaderLease
from ._service import Service, ServiceLoop


class DeliveryTask:
    """Runs a delivery in a handler task, which owns the reader, the lease and `service_loops`.

    If the application cancels the task, it restarts after a pause. Closing ends the pause, so that
    the position is stored and the lease is released.
    """

    _task: asyncio.Task[None]  # Set by `start`.

    def __init__(
        self,
        delivery: Delivery,
        lease: ReaderLease | None,
        service_loops: Sequence[ServiceLoop] = (),
    ) -> None:
        self.delivery = delivery
        self._lease = lease
        self._reader = delivery.reader
        self._context = delivery.reader.context
        self._services = [
            Service(self._context, loop, f"service of {delivery.description}")
            for loop in service_loops
        ]
        self._restart_timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Start the delivery and the services."""
        for service in self._services:
            service.start()
        self._start_task()

    async def stop(self) -> None:
        """Stop the delivery, and wait for the task unless that could deadlock."""
        self._reader.cursor.stop()
        self._end_pause()
        await wait_for_handler(self._context, self._task)

    def _start_task(self) -> None:
        name = f"handler of {self.delivery.description}"
        self._task = self._context.start_handler_task(self._run(), name)
        self._task.add_done_callback(self._restart_if_cancelled)

    async def _run(self) -> None:
        async with self._lease.maintain() if self._lease else nullcontext():
            await self.delivery.run()
        service_tasks = [task for service in self._services for task in service.stop()]
        await self._reader.close()
        await asyncio.gather(*service_tasks, return_exceptions=True)

    def _restart_if_cancelled(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() or self._context.state >= ClientState.CLOSING:
            return
        if self._reader.cursor.is_stopped:
            self._start_task()
            return
        loop = self._context.loop
        self._restart_timer = loop.call_later(PAUSE_AFTER_CANCELLATION, self._end_pause)
        self._context.closing_callbacks.add(self._end_pause)

    def _end_pause(self) -> None:
        if self._restart_timer is not None:
            self._restart_timer.cancel()
            self._restart_timer = None
            self._context.closing_callbacks.discard(self._end_pause)
            self._start_task()


class Subscription:
    """A handler on a durable channel, which `listen` and `consume` return.

    It runs until `close()` is called or its client closes.
    """

    def __init__(self, task: DeliveryTask) -> None:
        self._task = task
        self._delivery = task.delivery

    @property
    def channel(self) -> str:
        """The channel's name."""
        return self._delivery.reader.fetcher.channel

    @property
    def is_active(self) -> bool:
        """Whether this handler receives the messages: it is open, and holds any lease it needs."""
        return self._delivery.is_active

    @property
    def is_current(self) -> bool:
        """Whether it is active, LISTEN is active, and every known message is handled."""
        return self.is_active and self._delivery.reader.cursor.is_current

    async def close(self) -> None:
        """Stop delivery, wait for the running handler, store the position and release the lease.

        Called from the handler, it returns immediately, and the rest follows after the handler.
        """
        await self._task.stop()


def start_subscription(
    delivery: Delivery, lease: ReaderLease | None, service_loops: Sequence[ServiceLoop] = ()
) -> Subscription:
    """Start a `DeliveryTask`, and return its handle."""
    task = DeliveryTask(delivery, lease, service_loops)
    task.start()
    return Subscription(task)
