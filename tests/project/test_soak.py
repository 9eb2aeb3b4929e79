"""The soak reports each kind of bug that is injected into a client.

Each bug is a subclass that overrides a public method, or an option that disables a safeguard.
"""

import asyncio
import dataclasses
import re
import socket
import sys
from contextlib import suppress
from time import monotonic

import asyncpg
import pytest

from asyncpg_resilient import ConnectionLostError, OutcomeUnknownError, ResilientPool, durable
from soak import operations, outcomes, pipelines
from soak.__main__ import main
from soak.audit import audit_round
from soak.faults import FaultMix, FaultSpec
from soak.history import Call, Delivery, History
from soak.profiles import COMMIT_LOG_POOL, MIXED, POOL, PROFILES, Profile
from soak.runner import Soak


async def inject_nothing(injector, rng):
    pass


def create_disconnect_fault(message, containing="", **options):
    async def disconnect(injector, rng):
        network = injector.caller.network
        cut = network.primary_proxy.cut_at(message, containing=containing, **options)
        await asyncio.to_thread(cut.wait, 0.5)
        network.heal_proxies()

    return disconnect


def create_profile(*selected_operations, client=POOL, fault=inject_nothing):
    """Return a profile with only the operations and the fault that reveal a bug."""
    workload = dataclasses.replace(
        MIXED.workload, clients=(client,), weights=dict.fromkeys(selected_operations, 1)
    )
    no_faults = FaultMix({inject_nothing: 1}, 1)
    return Profile("test", workload, FaultSpec(no_faults, FaultMix({fault: 1}, 0.1), no_faults))


def create_pool_spec(client_class=ResilientPool, **options):
    return POOL._replace(client_class=client_class, options=POOL.options | options)


async def find_violations(profile, *, max_rounds=100, recovery_timeout=30):
    """Return the kinds of violation in the first round that has any."""
    soak = Soak(profile, seed=1, round_seconds=0.5, recovery_timeout=recovery_timeout)
    deadline = monotonic() + 60
    await soak.run(lambda: soak.round_count < max_rounds and monotonic() < deadline)
    return {violation.kind for violation in soak.history.violations}


class RepeatingPool(ResilientPool):
    """Repeats a statement whose outcome is unknown."""

    async def executemany(self, query, rows):
        rows = list(rows)
        with suppress(OutcomeUnknownError):
            return await super().executemany(query, rows)
        return await super().executemany(query, rows)


class SuppressingPool(ResilientPool):
    """Reports an unknown outcome as a success."""

    async def executemany(self, query, rows):
        with suppress(OutcomeUnknownError):
            await super().executemany(query, rows)


class DenyingPool(ResilientPool):
    """Reports an unknown outcome as not applied."""

    async def executemany(self, query, rows):
        try:
            await super().executemany(query, rows)
        except OutcomeUnknownError as error:
            raise ConnectionLostError("injected") from error


async def test_soak_without_injected_bug_finds_no_violation():
    profile = create_profile(fault=create_disconnect_fault("Query", "COMMIT", when="answered"))
    assert await find_violations(profile, max_rounds=3) == set()


@pytest.mark.parametrize(
    ("client_class", "when", "expected_kind"),
    [
        (RepeatingPool, "answered", "duplicate write"),
        (SuppressingPool, "before", "lost write"),
        (DenyingPool, "answered", "failed but committed"),
    ],
)
async def test_soak_detects_wrong_write_outcome(client_class, when, expected_kind):
    profile = create_profile(
        operations.write_rows,
        client=create_pool_spec(client_class),
        fault=create_disconnect_fault("Execute", "entries", when=when),
    )
    assert await find_violations(profile) == {expected_kind}


async def test_soak_detects_result_of_another_caller():
    class MisroutingPool(ResilientPool):
        async def fetchval(self, query, *args):
            self.latest_args = args
            await asyncio.sleep(0.01)
            return await super().fetchval(query, *self.latest_args)

    profile = create_profile(pipelines.echo_id, client=create_pool_spec(MisroutingPool))
    assert await find_violations(profile) == {"wrong result"}


async def test_soak_detects_unknown_outcome_despite_commit_log():
    class CommitLogIgnoringPool(ResilientPool):
        def __init__(self, dsn, *, commit_log, **options):
            super().__init__(dsn, **options)

    profile = create_profile(
        operations.commit_transaction,
        client=COMMIT_LOG_POOL._replace(client_class=CommitLogIgnoringPool),
        fault=create_disconnect_fault("Query", "COMMIT", when="answered"),
    )
    assert await find_violations(profile) == {"avoidable unknown outcome"}


async def test_soak_detects_commit_after_unknown_outcome():
    class LateCommittingPool(ResilientPool):
        """Commits each write after the lookup that follows its error."""

        pending_ids = frozenset()

        async def execute(self, query, call_id, timeout=None):
            self.pending_ids |= {call_id}
            raise OutcomeUnknownError("injected")

        async def fetchval(self, query, *args):
            row_count = await super().fetchval(query, *args)
            if self.pending_ids.intersection(args):
                await super().execute(operations.INSERT, *args)
            return row_count

    profile = create_profile(outcomes.commit_slowly, client=create_pool_spec(LateCommittingPool))
    assert await find_violations(profile) == {"failed but committed"}


async def test_soak_detects_missing_gap():
    class GaplessPool(ResilientPool):
        async def listen(self, channel, handler, *, on_gap=None, **options):
            return await super().listen(channel, handler, on_gap=lambda gap: None, **options)

    profile = create_profile(
        operations.send_notification,
        client=create_pool_spec(GaplessPool),
        fault=create_disconnect_fault("Notification"),
    )
    assert await find_violations(profile) == {"unreported notification loss"}


async def test_soak_detects_skipped_durable_message(monkeypatch):
    listen = durable.listen

    async def listen_to_even_ids(db, channel, handler, **options):
        def handle_message(message):
            if message.id % 2 == 0:
                handler(message)

        return await listen(db, channel, handle_message, **options)

    monkeypatch.setattr(durable, "listen", listen_to_even_ids)
    assert await find_violations(create_profile(operations.publish_message)) == {"lost message"}


async def test_soak_detects_session_state_leak():
    async def set_owner(conn):
        await conn.execute("SET soak.owner = 'another caller'")

    client = create_pool_spec(setup=set_owner)
    profile = create_profile(operations.check_session_state, client=client)
    assert await find_violations(profile) == {"session state leak"}


async def test_soak_detects_call_that_hangs_on_frozen_connection():
    profile = create_profile(
        operations.write_row,
        client=create_pool_spec(health_check_interval=None),
        fault=create_disconnect_fault("Execute", "entries", by="silence"),
    )
    assert "hang" in await find_violations(profile, recovery_timeout=2)


async def test_soak_detects_backend_leak():
    leaked_connections = []

    async def leak_backend(injector, rng):
        if not leaked_connections:
            settings = {"application_name": "pool queries"}
            dsn = injector.cluster.primary.dsn
            leaked_connections.append(await asyncpg.connect(dsn, server_settings=settings))

    profile = create_profile(operations.read_value, fault=leak_backend)
    assert "backend leak" in await find_violations(profile, recovery_timeout=2)
    leaked_connections[0].terminate()


async def test_soak_detects_task_leak():
    leaked_tasks = []

    class TaskLeakingPool(ResilientPool):
        async def wait_connected(self):
            leaked_tasks.append(asyncio.create_task(asyncio.Event().wait()))
            await super().wait_connected()

    profile = create_profile(operations.read_value, client=create_pool_spec(TaskLeakingPool))
    assert await find_violations(profile, max_rounds=1, recovery_timeout=3) == {"task leak"}
    leaked_tasks[0].cancel()


async def test_soak_detects_socket_leak():
    leaked_sockets = []

    class SocketLeakingPool(ResilientPool):
        async def wait_connected(self):
            leaked_sockets.append(socket.socket())
            await super().wait_connected()

    profile = create_profile(operations.read_value, client=create_pool_spec(SocketLeakingPool))
    assert await find_violations(profile, max_rounds=1, recovery_timeout=3) == {"socket leak"}
    leaked_sockets[0].close()


async def test_soak_detects_connection_that_is_closed_only_with_its_client():
    class ConnectionLeakingPool(ResilientPool):
        def __init__(self, dsn, **options):
            super().__init__(dsn, **options)
            host, port = re.search(r"@([\d.]+):(\d+)", dsn).groups()
            self.leaked_socket = socket.create_connection((host, int(port)))

        async def __aexit__(self, *exc_info):
            self.leaked_socket.close()
            await super().__aexit__(*exc_info)

    profile = create_profile(operations.read_value, client=create_pool_spec(ConnectionLeakingPool))
    assert await find_violations(profile, max_rounds=1, recovery_timeout=3) == {"socket leak"}


async def test_soak_detects_memory_leak():
    leaked_objects = []

    class MemoryLeakingPool(ResilientPool):
        async def fetchval(self, *args, **options):
            leaked_objects.extend(object() for _ in range(5000))
            return await super().fetchval(*args, **options)

    profile = create_profile(operations.read_value, client=create_pool_spec(MemoryLeakingPool))
    assert await find_violations(profile) == {"memory leak"}


GAP = None


@pytest.mark.parametrize(
    ("received_ids", "row_counts", "expected_kinds"),
    [
        ([1, 2, 3], {}, []),
        ([1, GAP, 3], {}, []),
        ([1, 3, GAP], {}, ["unreported notification loss"]),
        ([2, 1, 3], {}, ["out of order"]),
        ([1, 2, 2, 3], {}, ["duplicate delivery"]),
        ([1, 2, 3, 4], {4: 2}, []),
        ([1, 2, 3, 4], {4: 1}, ["partial write"]),
        ([1, 2, 3], {4: 2}, ["unreported notification loss"]),
    ],
)
def test_audit_of_three_notifications_and_unknown_commit(received_ids, row_counts, expected_kinds):
    history = History()
    for call_id in (1, 2, 3):
        history.calls[call_id] = Call(
            call_id, "notify", 0, "c", False, call_id, call_id + 0.5, "succeeded"
        )
    history.calls[4] = Call(4, "transaction", 2, "c", False, 4, 4.5, "unknown")
    log = history.create_delivery_log("subscriber", "c")
    log.deliveries += [Delivery(10, call_id) for call_id in received_ids]
    assert [violation.kind for violation in audit_round(history, row_counts)] == expected_kinds


def test_audit_rejects_gap_that_precedes_the_missed_notification():
    history = History()
    history.calls[1] = Call(1, "notify", 0, "c", False, 5, 5.5, "succeeded")
    history.create_delivery_log("subscriber", "c").deliveries.append(Delivery(4, GAP))
    assert [kind for kind, _ in audit_round(history, {})] == ["unreported notification loss"]


def test_command_with_violation_fails_and_names_call_and_seed(monkeypatch, capsys):
    profile = create_profile(
        operations.write_rows,
        client=create_pool_spec(RepeatingPool),
        fault=create_disconnect_fault("Execute", "entries", when="answered"),
    )
    monkeypatch.setitem(PROFILES, "test", profile)
    monkeypatch.setattr(sys, "argv", ["soak", "--profile", "test", "--seed", "7", "--faults", "10"])
    assert main() == 1
    report = capsys.readouterr().out
    assert "VIOLATION: duplicate write" in report
    assert "pool: executemany" in report
    assert "python -m soak --profile test --seed 7" in report
