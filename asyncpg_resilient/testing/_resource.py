"""`with` and `async with` for a class whose methods block."""

import asyncio
from abc import ABC, abstractmethod
from typing import Self


class ManagedResource(ABC):
    """A context manager, synchronous and asynchronous, that calls `start` and `close`."""

    def start(self) -> None:  # noqa: B027
        """Prepare for use. Entering a `with` block calls this."""

    @abstractmethod
    def close(self) -> None:
        """Release all resources. Leaving a `with` block calls this. It is idempotent."""

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(self.start)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # Closing takes milliseconds, and without an await no cancellation can skip it.
        self.close()
