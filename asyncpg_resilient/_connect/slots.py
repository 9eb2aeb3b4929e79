"""Share the server's connection slots between the pool and the listener."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from .._common.values import Purpose
from .errors import ConnectAttemptError


class SlotHolder(Protocol):
    """An owner of sessions."""

    async def release_connection_slot(self) -> bool:
        """Close a session, if one can be spared. Return True if one was closed."""


class SlotArbiter:
    """Where slots are short, the first query session comes first, then LISTEN, then pool growth."""

    def __init__(self) -> None:
        self._holders: dict[Purpose, SlotHolder] = {}
        self._growth_allowed = asyncio.Event()
        self._growth_allowed.set()

    def register_holder(self, purpose: Purpose, holder: SlotHolder) -> None:
        """Let the other purpose take a slot from `holder`."""
        self._holders[purpose] = holder

    async def connect_with_priority[T](
        self, purpose: Purpose, connect: Callable[[], Awaitable[T]]
    ) -> T:
        """Call `connect`. If no slot is free, take one from the other holder and call it again."""
        try:
            result = await connect()
        except ConnectAttemptError as failure:
            if purpose == "listen":
                self._set_growth_allowed(not failure.is_slot_shortage)
            other = self._holders["query" if purpose == "listen" else "listen"]
            if not (failure.is_slot_shortage and await other.release_connection_slot()):
                raise
            result = await connect()
        if purpose == "listen":
            self.withdraw_listener()
        return result

    def withdraw_listener(self) -> None:
        """Record that the listener does not need a slot."""
        self._set_growth_allowed(True)

    async def wait_until_growth_allowed(self) -> None:
        """Wait while the listener needs a slot."""
        await self._growth_allowed.wait()

    def _set_growth_allowed(self, is_allowed: bool) -> None:
        if is_allowed:
            self._growth_allowed.set()
        else:
            self._growth_allowed.clear()
