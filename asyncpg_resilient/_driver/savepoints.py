"""Keep an async generator's savepoint from discarding its consumer's statements unreported.

While a generator is suspended inside a savepoint, each statement on the session runs inside that
savepoint, whoever sends it.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, cast

import asyncpg

from .._common.concurrency import BroadcastEvent
from .._common.generators import GENERATOR_CLOSE_ITERATIONS, iter_generator_frames

type Execute = Callable[[str], Awaitable[object]]


class Savepoint:
    """The savepoint of an `async with` block that the running code has entered.

    Attributes:
        has_consumer_statements: True if code outside its generator has sent a statement inside it.
        is_orphaned: True if the enclosing transaction or savepoint has ended first.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_consumer_statements = self.is_orphaned = False
        self._frame = frame = next(iter_generator_frames(), None)
        # The reference is cleared when the generator is abandoned, before it is closed.
        self._get_generator = frame and weakref.ref(cast(Any, frame).f_generator)

    def is_generator_inactive(self) -> bool:
        """Return True if the running code is neither its generator's, nor awaited by it."""
        if self._frame is None or self._get_generator is None or self._frame.f_back is not None:
            return False
        generator = self._get_generator()
        return generator is None or not generator.ag_running

    def is_generator_running(self) -> bool:
        """Return True if the block is in a generator, and the running code is that generator's."""
        return self._frame is not None and not self.is_generator_inactive()


class SavepointTracker:
    """The savepoints of the transaction block that is open on one session.

    Attributes:
        stack: The savepoints whose blocks have not exited, outermost first.
        is_transaction_invalid: True if the transaction must not commit, because its contents differ
            from what its statements and blocks have reported.
    """

    def __init__(self) -> None:
        self.stack: list[Savepoint] = []
        self.is_transaction_invalid = False
        self._exiting: set[Savepoint] = set()  # their RELEASE or ROLLBACK TO is running
        self._savepoint_exited = BroadcastEvent()

    def reset(self) -> None:
        """Record that the transaction block has ended."""
        for savepoint in self.stack:
            savepoint.is_orphaned = True
        self.stack.clear()
        self.is_transaction_invalid = False

    def record_statement(self) -> None:
        """Record that the running code sends a statement."""
        for savepoint in self.stack:
            if savepoint.is_orphaned:
                self.is_transaction_invalid |= savepoint.is_generator_running()
            elif savepoint.is_generator_inactive():
                savepoint.has_consumer_statements = True

    async def wait_for_abandoned_generators(self) -> None:
        """Let a generator that its consumer has just left roll back its savepoint."""
        for _ in range(GENERATOR_CLOSE_ITERATIONS):
            inactive = [s for s in self.stack if not s.is_orphaned and s.is_generator_inactive()]
            if not inactive:
                return
            if not self._exiting.isdisjoint(inactive):
                await self._savepoint_exited.wait()
            else:
                await asyncio.sleep(0)

    async def wait_for_exits(self) -> None:
        """Wait until no savepoint is being ended, as by the task that closes a generator."""
        while self._exiting:
            await self._savepoint_exited.wait()

    async def exit_savepoint(
        self,
        savepoint: Savepoint,
        is_commit: bool,
        send_exit: Callable[[], Awaitable[object]],
        execute: Execute,
    ) -> None:
        """End `savepoint` with `send_exit`, unless an enclosing block has already ended it."""
        was_released = False
        try:
            if not savepoint.is_orphaned:
                await self.wait_for_abandoned_generators()
            if savepoint.is_orphaned:
                if is_commit:
                    raise create_orphan_error()
                return
            self._exiting.add(savepoint)
            await self._end_savepoints(self.stack.index(savepoint) + 1, is_commit, execute)
            await send_exit()
            was_released = is_commit
        finally:
            if savepoint in self.stack:
                self.stack.remove(savepoint)
                if not (was_released or savepoint.is_orphaned):
                    is_clean = savepoint in self._exiting and not savepoint.has_consumer_statements
                    self.is_transaction_invalid |= not is_clean
            self._exiting.discard(savepoint)
            self._savepoint_exited.notify_all()

    async def prepare_commit(self, execute: Execute) -> None:
        """Roll back the savepoints of unfinished generators.

        Raises:
            asyncpg.InterfaceError: The transaction must be rolled back.
        """
        await self.wait_for_abandoned_generators()
        await self._end_savepoints(0, True, execute)
        if self.is_transaction_invalid:
            raise asyncpg.InterfaceError(
                "the transaction was rolled back, because a nested transaction() in an async "
                "generator or a task did not finish, and its statements cannot be separated from "
                "the others: finish the generator or the task first"
            )

    async def _end_savepoints(self, start_index: int, is_commit: bool, execute: Execute) -> None:
        """Orphan the savepoints from `start_index`, because the block around them ends."""
        unfinished = [s for s in self.stack[start_index:] if not s.is_orphaned]
        for savepoint in unfinished:
            savepoint.is_orphaned = True
        if not (is_commit and unfinished):
            return
        # A block that is not in a suspended generator is still running, in another task.
        if any(s.has_consumer_statements or not s.is_generator_inactive() for s in unfinished):
            self.is_transaction_invalid = True
        else:
            await execute(f"ROLLBACK TO {unfinished[0].name}")


def create_orphan_error() -> asyncpg.InterfaceError:
    """Return the error for a block that reaches its end after the block around it."""
    return asyncpg.InterfaceError(
        "the block cannot commit, because its enclosing block has already ended"
    )
