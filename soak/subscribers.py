"""The subscribers, which run as long as their client and record each delivery."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import asyncpg

from asyncpg_resilient import Gap, Notification, ResilientError, durable

from .caller import Caller
from .component import Component
from .history import DeliveryLog, History
from .operations import DURABLE_CHANNEL, NOTIFY_CHANNELS

type Item = Notification | durable.Message | Gap


class Subscribers(Component):
    """Handlers, streams and durable readers on each client."""

    def __init__(self, history: History) -> None:
        super().__init__(history)
        # All clients compete for the lease of this reader.
        self._named_reader_log = history.create_delivery_log(
            "the named durable reader", allows_duplicates=True
        )

    async def install(self, admin: asyncpg.Connection) -> None:
        await durable.install(admin, retention=timedelta(minutes=2))

    async def start(self, caller: Caller, stack: AsyncExitStack) -> None:
        await self._start_notification_subscribers(caller, stack)
        await self._start_durable_readers(caller, stack)

    async def describe_lag(self, admin: asyncpg.Connection, first_marker_id: int) -> str:
        """Send markers until each subscriber has received one, and so all that preceded it."""
        lagging_logs = [
            log
            for log in self.history.delivery_logs
            if not any((delivery.call_id or 0) >= first_marker_id for delivery in log.deliveries)
        ]
        for channel in {None if log.is_durable else log.channels[0] for log in lagging_logs}:
            payload = str(self.history.create_marker_id())
            if channel is None:
                await durable.publish(admin, DURABLE_CHANNEL, payload)
            else:
                await admin.execute("SELECT pg_notify($1, $2)", channel, payload)
        return "\n".join(f"{log.name} has received no marker" for log in lagging_logs)

    async def _start_notification_subscribers(self, caller: Caller, stack: AsyncExitStack) -> None:
        db, create_log = caller.db, self.history.create_delivery_log
        for channel in (NOTIFY_CHANNELS[0], caller.name):
            record = _create_recorder(create_log(f"{caller.name}: handler of {channel!r}", channel))
            await db.listen(channel, record, on_gap=record)

        slow_log = create_log(f"{caller.name}: slow handler, small buffer", NOTIFY_CHANNELS[1])

        async def handle_slowly(item: Item) -> None:
            _create_recorder(slow_log)(item)
            with suppress(ResilientError):
                await db.fetchval("SELECT 1")
            await asyncio.sleep(0.1)

        await db.listen(
            NOTIFY_CHANNELS[1], handle_slowly, on_gap=handle_slowly, max_buffer_bytes=1500
        )
        stream = await stack.enter_async_context(db.subscribe(*NOTIFY_CHANNELS))
        _start_stream_reader(stream, create_log(f"{caller.name}: stream", *NOTIFY_CHANNELS), stack)

    async def _start_durable_readers(self, caller: Caller, stack: AsyncExitStack) -> None:
        db, create_log = caller.db, self.history.create_delivery_log
        stream = await stack.enter_async_context(durable.subscribe(db, DURABLE_CHANNEL))
        _start_stream_reader(stream, create_log(f"{caller.name}: durable stream"), stack)

        record = _create_recorder(create_log(f"{caller.name}: failing durable handler"))

        def fail_some_first_attempts(message: durable.Message) -> None:
            if message.attempt == 1 and int(message.payload) % 50 == 0:
                raise RuntimeError("handler error injected by the soak test")
            record(message)

        await durable.listen(db, DURABLE_CHANNEL, fail_some_first_attempts, on_gap=record)
        record_named = _create_recorder(self._named_reader_log)
        await durable.listen(db, DURABLE_CHANNEL, record_named, name="shared", on_gap=record_named)


def _create_recorder(log: DeliveryLog) -> Callable[[Item], None]:
    def record_item(item: Item) -> None:
        if isinstance(item, Gap):
            log.record_delivery(None)
        else:
            message_id = item.id if isinstance(item, durable.Message) else 0
            log.record_delivery(int(item.payload), message_id)

    return record_item


def _start_stream_reader(
    stream: AsyncIterator[Item], log: DeliveryLog, stack: AsyncExitStack
) -> None:
    record_item = _create_recorder(log)

    async def read_stream() -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.05):  # Exercises the cancellation of `anext`.
                    record_item(await anext(stream))

    task = asyncio.create_task(read_stream(), name=log.name)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
