"""The three ways to read a durable channel: `subscribe`, `listen` and `consume`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from .._client.base import ResilientClient
from .._common.values import Gap
from .._config.options import Connection
from ._consumer import BatchDelivery
from ._delivery import MessageDelivery
from ._lag import run_lag_monitor
from ._lease import ReaderLease
from ._reader import Reader, open_reader
from ._stale_batches import StaleBatchTerminator
from ._stream import Stream
from ._subscription import Subscription, start_subscription
from ._validation import validate_reader_name
from ._values import Message


@asynccontextmanager
async def subscribe(
    db: ResilientClient, channel: str, *, after: int | None = None
) -> AsyncIterator[Stream]:
    """Stream a channel's messages, for `async with`.

    Args:
        db: The client.
        channel: The channel's name.
        after: The id of the last message that the caller has handled. 0 selects all messages,
            and None those that commit from now on.

    Yields:
        A stream of `Message`, and of `Gap` where messages were pruned or a failover happened.

    Raises:
        NotInstalledError: `install` has not been called for this database.
        asyncpg.InterfaceError: The call is inside a transaction block of `db`.
    """
    reader = await open_reader(db, channel, after)
    try:
        yield Stream(reader)
    finally:
        await reader.close()


async def listen(
    db: ResilientClient,
    channel: str,
    handler: Callable[[Message], object],
    *,
    name: str | None = None,
    on_gap: Callable[[Gap], object] | None = None,
) -> Subscription:
    """Call a handler for each message, in order and at least once.

    Args:
        db: The client.
        channel: The channel's name.
        handler: Sync or async. If it raises, it is retried with the same message, with backoff.
        name: With a name, delivery resumes from the name's stored position, and one process at a
            time is active. Without one, it starts with the messages that commit from now on.
        on_gap: Sync or async. It is called where messages may be missing, and retried like
            `handler`. By default a warning is logged.

    Returns:
        The running subscription.

    Raises:
        NotInstalledError: `install` has not been called for this database.
        asyncpg.InterfaceError: The call is inside a transaction block of `db`.
    """
    _validate_handlers(handler, on_gap)
    if name is None:
        reader = await open_reader(db, channel, None)
        return start_subscription(MessageDelivery(reader, None, handler, on_gap), None)
    reader, lease = await _open_named_reader(db, channel, name, stores_position=True)
    delivery = MessageDelivery(reader, lease, handler, on_gap)
    return start_subscription(delivery, lease, [partial(run_lag_monitor, reader, name)])


async def consume(
    db: ResilientClient,
    channel: str,
    handler: Callable[[Connection, list[Message]], object],
    *,
    name: str,
    batch_size: int = 100,
    on_gap: Callable[[Gap], object] | None = None,
) -> Subscription:
    """Process a channel's messages in order, with database effects that happen exactly once.

    Each call of `handler(conn, messages)` runs in a transaction that also stores the position.
    The handler is called again if that transaction does not commit, so any effect outside the
    database can be repeated.

    Args:
        db: The client. The handler's calls on it join the transaction.
        channel: The channel's name.
        handler: If it raises, the transaction is rolled back, and the batch's messages are
            delivered one at a time. `Message.attempt` then counts each message's own failures.
        name: Identifies the stored position. A new name starts with the oldest message. Of the
            processes that use one name, one at a time is active.
        batch_size: The maximum number of messages in a call. It never waits to fill a batch.
        on_gap: Sync or async. It is called where messages may be missing, in a transaction like
            `handler`. By default a warning is logged.

    Returns:
        The running subscription.

    Raises:
        NotInstalledError: `install` has not been called for this database.
        asyncpg.InterfaceError: The call is inside a transaction block of `db`.
    """
    _validate_handlers(handler, on_gap)
    if isinstance(batch_size, bool) or not isinstance(batch_size, int):
        raise TypeError(f"batch_size must be an int, not {type(batch_size).__name__}")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    reader, lease = await _open_named_reader(db, channel, name, stores_position=False)
    terminator = StaleBatchTerminator(reader, lease)
    delivery = BatchDelivery(reader, lease, terminator, handler, on_gap, batch_size)
    loops = (partial(run_lag_monitor, reader, name), terminator.run)
    return start_subscription(delivery, lease, loops)


def _validate_handlers(handler: object, on_gap: object) -> None:
    if not callable(handler):
        raise TypeError(f"handler must be a function, not {type(handler).__name__}")
    if not (on_gap is None or callable(on_gap)):
        raise TypeError(f"on_gap must be a function, not {type(on_gap).__name__}")


async def _open_named_reader(
    db: ResilientClient, channel: str, name: str, *, stores_position: bool
) -> tuple[Reader, ReaderLease]:
    validate_reader_name(name)
    reader = await open_reader(db, channel, 0)
    lease = ReaderLease(reader, name, stores_position=stores_position)
    try:
        await lease.try_acquire()
    except BaseException:
        await reader.close()
        raise
    return reader, lease
