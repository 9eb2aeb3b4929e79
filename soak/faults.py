"""The faults, and the injectors that run concurrently so that faults overlap."""

import asyncio
import time
from asyncio import sleep, to_thread
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from .caller import Caller
from .cluster import ClientNetwork, Cluster
from .history import History
from .workload import Workload

type Fault = Callable[[FaultInjector, Random], Awaitable[None]]

MAX_PROGRESS_WAIT = 3

# Pairs of the `message` and `containing` arguments of `cut_at`.
CLIENT_MESSAGES = [
    *[("Query", "COMMIT")] * 4,
    *[("Query", text) for text in ("BEGIN", "ROLLBACK", "LISTEN", "SAVEPOINT", "SET ", "")],
    *[("Execute", text) for text in ("INSERT", "insert_entry(", "NOT EXISTS", "notify")],
    *[("Execute", text) for text in ("resilient.", "")],
    *[(message, "") for message in ("Parse", "Bind", "Sync", "CopyData", "CopyDone")],
]
SERVER_MESSAGES = [
    (message, "")
    for message in ("DataRow", "CommandComplete", "ReadyForQuery", "Notification", "CopyOutData")
]
PIPELINE_CLIENT_MESSAGES = ["Parse", "Bind", "Execute", "Sync", "Query"]
PIPELINE_SERVER_MESSAGES = ["DataRow", "CommandComplete", "ReadyForQuery"]
RARE_MESSAGES = ("Parse", "Query")


class FaultMix(NamedTuple):
    """The relative frequencies of an injector's faults, and the mean seconds between two.

    An interval is extended until `min_success_count` calls have succeeded, but by at most
    `MAX_PROGRESS_WAIT` seconds. On a slow machine, faults would otherwise meet few running calls.
    """

    weights: Mapping[Fault, float]
    mean_interval: float
    min_success_count: int = 0


class FaultSpec(NamedTuple):
    """The server has one injector. Each client has one for its network, and one for its tasks."""

    server: FaultMix
    network: FaultMix
    process: FaultMix


@dataclass
class FaultInjector:
    """Injects one fault at a time."""

    cluster: Cluster
    workload: Workload
    history: History
    caller: Caller  # The target of network faults and cancellations.
    rng: Random
    mix: FaultMix

    async def run(self, stop_event: asyncio.Event) -> None:
        """Inject faults until `stop_event` is set. The last one completes, so the server is up."""
        weights = self.mix.weights
        while not stop_event.is_set():
            (fault,) = self.rng.choices(list(weights), list(weights.values()))
            interval = self.rng.expovariate(1 / self.mix.mean_interval)
            # With a separate generator, the course of a fault cannot change the schedule.
            fault_rng = Random(self.rng.random())
            await self._wait_for_next_fault(interval, stop_event)
            if not stop_event.is_set():
                await fault(self, fault_rng)

    async def _wait_for_next_fault(self, interval: float, stop_event: asyncio.Event) -> None:
        counts = self.history.outcome_counts
        target_count = counts["succeeded"] + self.mix.min_success_count
        with suppress(TimeoutError):
            await asyncio.wait_for(stop_event.wait(), interval)
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_PROGRESS_WAIT):
                while counts["succeeded"] < target_count and not stop_event.is_set():
                    await sleep(0.01)

    def record_fault(self, kind: str, detail: object = "") -> None:
        self.history.fault_counts[kind] += 1
        self.history.log_event(f"FAULT {kind} {detail}")


async def terminate_backends(injector: FaultInjector, rng: Random) -> None:
    client_names = "|".join(caller.name for caller in injector.workload.callers)
    rows = await to_thread(
        injector.cluster.primary.sql,
        "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity"
        f" WHERE application_name ~ '^({client_names})'"
        f" ORDER BY md5(pid::text) LIMIT {rng.choice((1, 2, 100))}",
    )
    if rows:
        injector.record_fault("backend termination", rows.split())


async def restart_server(injector: FaultInjector, rng: Random) -> None:
    server = injector.cluster.primary
    async with _interrupt_commit(injector, rng):
        is_smart = rng.random() < 0.3
        injector.record_fault("restart", "smart" if is_smart else "fast")
        if is_smart:
            await to_thread(server.stop, "smart", wait=False)
            await sleep(rng.uniform(0, 0.3))
        await to_thread(server.restart)


async def crash_server(injector: FaultInjector, rng: Random) -> None:
    async with _interrupt_commit(injector, rng):
        injector.record_fault("crash")
        await to_thread(injector.cluster.primary.crash)
        await to_thread(injector.cluster.primary.start)


async def promote_standby(injector: FaultInjector, rng: Random) -> None:
    cluster = injector.cluster
    standby = await to_thread(cluster.add_standby)
    primary_state = rng.choice(("crashed", "crashed twice", "stopped", "running"))
    async with _interrupt_commit(injector, rng):
        injector.record_fault("promotion", f"with the former primary {primary_state}")
        if primary_state == "crashed twice":  # The restarted server can reuse a transaction id.
            await to_thread(cluster.primary.crash)
            await to_thread(cluster.primary.start)
            await to_thread(cluster.wait_for_standby)
        if primary_state.startswith("crashed"):
            await to_thread(cluster.primary.crash)
        elif primary_state == "stopped":
            await to_thread(cluster.primary.stop)
        former_primary = await to_thread(cluster.promote_standby, standby)
    await sleep(rng.uniform(0, 1) if primary_state == "running" else 0)
    await to_thread(cluster.remove_server, former_primary)


@asynccontextmanager
async def _interrupt_commit(injector: FaultInjector, rng: Random) -> AsyncIterator[None]:
    """In most cases, disconnect a client at COMMIT and refuse it until the block has ended.

    Independent faults would seldom leave a COMMIT unresolved across a restart or a promotion.
    """
    network = rng.choice(injector.cluster.networks)
    if rng.random() < 0.6:
        when = rng.choice(("before", "after", "answered"))
        await _arm_cut(injector, network, "Query", containing="COMMIT", when=when, then="refuse")
    yield
    network.heal_proxies()


async def reset_connections(injector: FaultInjector, rng: Random) -> None:
    injector.record_fault("connection reset", injector.caller.name)
    injector.caller.network.primary_proxy.cut()


async def refuse_connections(injector: FaultInjector, rng: Random) -> None:
    injector.record_fault("connection refusal", injector.caller.name)
    injector.caller.network.primary_proxy.refuse()
    await _heal_after_delay(injector, rng)


async def black_hole_connections(injector: FaultInjector, rng: Random) -> None:
    if injector.caller.network.has_pooler:  # See `_choose_cut_method`.
        return
    includes_new = rng.random() < 0.3
    injector.record_fault("black hole", f"{injector.caller.name}, new={includes_new}")
    injector.caller.network.primary_proxy.black_hole(new=includes_new)
    await _heal_after_delay(injector, rng)


async def add_latency(injector: FaultInjector, rng: Random) -> None:
    injector.record_fault("latency", injector.caller.name)
    injector.caller.network.primary_proxy.delay(rng.uniform(0.001, 0.03))
    await _heal_after_delay(injector, rng)


async def disconnect_at_message(injector: FaultInjector, rng: Random) -> None:
    message, text = target = rng.choice(CLIENT_MESSAGES + SERVER_MESSAGES)
    timings = ("before", "after", "answered") if target in CLIENT_MESSAGES else ("before", "after")
    options: dict[str, Any] = {
        "when": rng.choice(timings),
        "by": _choose_cut_method(injector, rng, silence_probability=0.25),
        "then": rng.choices((None, "refuse", "black_hole"), (16, 3, 1))[0],
    }
    await _arm_cut(injector, injector.caller.network, message, containing=text, **options)
    if options["then"]:
        await _heal_after_delay(injector, rng)
    else:
        injector.caller.network.heal_proxies()  # An earlier rule may have fired late.


async def disconnect_at_commit(injector: FaultInjector, rng: Random) -> None:
    when = rng.choice(("before", "after", "answered"))
    by = _choose_cut_method(injector, rng, silence_probability=0.1)
    await _arm_cut(
        injector, injector.caller.network, "Query", containing="COMMIT", when=when, by=by
    )


async def disconnect_in_pipeline(injector: FaultInjector, rng: Random) -> None:
    """Disconnect at any message of the extended protocol, at a random depth of a pipeline."""
    messages = PIPELINE_CLIENT_MESSAGES + PIPELINE_SERVER_MESSAGES
    (message,) = rng.choices(messages, [1 if name in RARE_MESSAGES else 4 for name in messages])
    timings = ["before", "after"] + ["answered"] * (message in PIPELINE_CLIENT_MESSAGES)
    await _arm_cut(
        injector,
        injector.caller.network,
        message,
        # Without the text of the bursts' statements, most cuts would interrupt a recovery.
        containing="$1::int8" if message != "Query" and rng.random() < 0.8 else "",
        when=rng.choice(timings),
        by=_choose_cut_method(injector, rng, silence_probability=0.02),
        skip=rng.randrange(3 if message in RARE_MESSAGES else 50),
    )


def _choose_cut_method(injector: FaultInjector, rng: Random, silence_probability: float) -> str:
    """Behind a pooler, a client cannot distinguish one frozen socket from a slow statement."""
    is_silent = rng.random() < silence_probability and not injector.caller.network.has_pooler
    return "silence" if is_silent else "reset"


async def _arm_cut(
    injector: FaultInjector, network: ClientNetwork, message: str, **options: Any
) -> None:
    """Call `cut_at`, and count the fault if it fires within 0.7 s. Otherwise it stays armed."""
    proxy = network.primary_proxy
    if await to_thread(proxy.cut_at(message, **options).wait, 0.7):
        injector.record_fault("disconnect at a message", f"{message} {options} on {proxy}")


async def _heal_after_delay(injector: FaultInjector, rng: Random) -> None:
    await sleep(min(rng.expovariate(5), 1.5))
    injector.caller.network.heal_proxies()


async def cancel_operation(injector: FaultInjector, rng: Random) -> None:
    """Cancel a running or a new operation: once, twice, or at each await as anyio does."""
    running_tasks = injector.workload.running_tasks
    if running_tasks and rng.random() < 0.5:
        task = rng.choice(list(running_tasks))
    else:
        task = injector.workload.start_operation(injector.caller)
        await sleep(rng.expovariate(500))
    if not task.done():
        method = rng.choice(("once", "twice", "anyio"))
        injector.record_fault("cancellation", f"{task.get_name()}, {method}")
        (running_tasks[task] if method == "anyio" else task).cancel()
        if method == "twice":
            await sleep(rng.choice((0, 0.001)))
            task.cancel()


async def block_event_loop(injector: FaultInjector, rng: Random) -> None:
    duration = min(rng.expovariate(5), 1.5)
    injector.record_fault("event loop stall", f"{duration:.2f} s")
    time.sleep(duration)


def create_injectors(
    spec: FaultSpec, cluster: Cluster, workload: Workload, history: History, seed: int
) -> list[FaultInjector]:
    targets = [(workload.callers[0], spec.server)]
    for caller in workload.callers:
        targets += [(caller, spec.network), (caller, spec.process)]
    return [
        FaultInjector(cluster, workload, history, caller, Random(f"{seed} injector {index}"), mix)
        for index, (caller, mix) in enumerate(targets)
    ]
