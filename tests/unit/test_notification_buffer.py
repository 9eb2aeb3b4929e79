"""Buffers, the channel registry and the dispatcher, without a server."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from asyncpg_resilient import Gap, Notification
from asyncpg_resilient._notifications.buffer import NotificationBuffer
from asyncpg_resilient._notifications.channels import MAX_CHANGES_PER_QUERY, ChannelRegistry
from asyncpg_resilient._notifications.dispatcher import Dispatcher
from asyncpg_resilient._notifications.memory import MemoryBudget
from asyncpg_resilient._notifications.scheduler import DeliveryScheduler


def create_components(max_total_bytes=10**9):
    scheduler = DeliveryScheduler(asyncio.get_running_loop())
    registry, budget = ChannelRegistry(lambda: None), MemoryBudget(max_total_bytes)

    def add_buffer(channels, max_bytes=10**9):
        buffer = NotificationBuffer(frozenset(channels), max_bytes, budget, scheduler, lambda: None)
        registry.add(buffer)
        return buffer

    return SimpleNamespace(
        registry=registry,
        budget=budget,
        dispatch=Dispatcher(registry, budget, scheduler).dispatch,
        add_buffer=add_buffer,
    )


def apply_changes(registry):
    """Confirm all pending changes. Return the number of LISTEN commands in each query."""
    listen_counts = []
    while registry.has_changes:
        channels = registry.take_changes().to_listen
        registry.record_listening(channels)
        listen_counts.append(len(channels))
    return listen_counts


def read_items(buffer, max_count):
    items = []
    while len(items) < max_count and (entry := buffer.take()) is not None:
        items.append(entry if isinstance(entry, Gap) else next(entry))
    return items


@pytest.mark.parametrize("seed", range(30))
async def test_dispatch_random_reads_and_overflows_account_for_every_notification(seed):
    rng, parts, sent = random.Random(seed), create_components(max_total_bytes=60_000), []
    received = {
        parts.add_buffer(channels, rng.choice([500, 5000, 40_000, 10**9])): []
        for channels in ("a", "a", "b", "ab", "abc", "c")
    }
    apply_changes(parts.registry)
    for _ in range(200):
        channels = rng.choice(["a", "b", "abc"])
        for _ in range(count := rng.choice([1, 1, 1, 3, 40])):
            sent.append(Notification(rng.choice(channels), str(len(sent))))
        parts.dispatch(sent[-count:], 0.0)
        assert not parts.budget.is_exceeded
        buffer = rng.choice(list(received))
        received[buffer] += read_items(buffer, rng.choice([1, 5, 1000]))
    for buffer, items in received.items():
        expected = [each for each in sent if each.channel in buffer.channels]
        index = 0
        for item in items + read_items(buffer, len(sent)):
            assert isinstance(item, Gap) or item == expected[index]
            index += item.dropped if isinstance(item, Gap) else 1
        assert index == len(expected)
        assert buffer.is_current
    assert parts.budget.used_bytes == 0


async def test_disconnect_gap_blocks_buffer_until_all_its_channels_are_active():
    parts = create_components()
    buffer = parts.add_buffer("ab")
    apply_changes(parts.registry)
    assert buffer.take() is None
    parts.registry.record_disconnect(0.0)
    parts.registry.record_listening(["a"])
    parts.dispatch([notification := Notification("a", "early")], 0.0)
    assert buffer.take() is None
    parts.registry.record_listening(["b"])
    gap, *rest = read_items(buffer, 5)
    assert (gap.reason, rest) == ("reconnect", [notification])


async def test_remove_during_listen_query_schedules_unlisten():
    parts = create_components()
    buffer = parts.add_buffer("a")
    changes = parts.registry.take_changes()
    parts.registry.remove(buffer)
    parts.registry.record_listening(changes.to_listen)
    assert parts.registry.take_changes() == ([], ["a"])


async def test_take_changes_with_many_active_channels_returns_smaller_queries():
    parts = create_components()
    parts.add_buffer(map(str, range(60_000)))
    listen_counts = apply_changes(parts.registry)
    assert sum(listen_counts) == 60_000
    assert listen_counts[0] == MAX_CHANGES_PER_QUERY
    assert listen_counts[-2] < MAX_CHANGES_PER_QUERY / 5
