"""Reading a durable channel as an async iterator."""

from time import monotonic
from typing import Self

from .._common.values import Gap
from ._reader import Reader
from ._values import Message


class Stream:
    """An async iterator of `Message` and `Gap`, which `subscribe` provides.

    It ends when its block or its client closes, and raises `DatabaseUnavailableError` if the
    client stops reconnecting. A cancelled `anext` loses no item.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def is_current(self) -> bool:
        """Whether LISTEN is active and every known message has been taken."""
        return self._reader.cursor.is_current

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message | Gap:
        reader, cursor = self._reader, self._reader.cursor
        if monotonic() > reader.time_slice_end:
            await reader.yield_to_event_loop()
        while not cursor.is_stopped:
            if (item := cursor.peek()) is not None:
                cursor.advance(item)
                return item
            await cursor.changed.wait()
        if reader.context.failure is not None:
            raise reader.context.create_closed_error()
        raise StopAsyncIteration
