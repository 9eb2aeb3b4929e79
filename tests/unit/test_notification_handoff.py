"""A lone notification that bypasses a buffer's queue keeps its order and its accounting."""

import asyncio

import pytest

from asyncpg_resilient import Notification
from asyncpg_resilient._notifications.buffer import NotificationBuffer
from asyncpg_resilient._notifications.memory import Batch, MemoryBudget
from asyncpg_resilient._notifications.scheduler import DeliveryScheduler

FIRST, SECOND = Notification("a", "1"), Notification("a", "2")


@pytest.fixture
async def buffer():
    """A buffer that holds `FIRST` as a handoff."""
    scheduler = DeliveryScheduler(asyncio.get_running_loop())
    buffer = NotificationBuffer(frozenset("a"), 10**6, MemoryBudget(10**6), scheduler, lambda: None)
    assert buffer.take() is None
    assert buffer.try_hand_off(FIRST, 0.0)
    return buffer


async def test_take_handoff_with_empty_queue_accepts_next_only_after_handling(buffer):
    assert buffer.has_items
    assert buffer.take_handoff() == FIRST
    assert not buffer.try_hand_off(SECOND, 0.0)
    assert buffer.try_accept_next_handoff()
    assert buffer.try_hand_off(SECOND, 0.0)
    assert list(buffer.take()) == [SECOND]


async def test_take_handoff_with_queued_batch_refuses_next_handoff(buffer):
    buffer.put(Batch([SECOND], 0.0))
    assert buffer.take_handoff() == FIRST
    assert not buffer.try_accept_next_handoff()
    assert not buffer.try_hand_off(FIRST, 0.0)
    assert list(buffer.take()) == [SECOND]


async def test_overflow_with_pending_handoff_counts_it_as_dropped(buffer):
    buffer.overflow()
    assert buffer.take_handoff() is None
    gap = buffer.take()
    assert (gap.reason, gap.dropped) == ("overflow", 1)


async def test_clear_with_pending_handoff_discards_it(buffer):
    assert buffer.clear() == 1
    assert (buffer.take_handoff(), buffer.take()) == (None, None)
