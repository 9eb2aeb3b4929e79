"""The clients under test, and the tasks that call them."""

import asyncio
import functools
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import anyio

from asyncpg_resilient import ResilientClient, ResilientConnection

from .caller import Caller, Operation
from .cluster import Cluster
from .component import Component
from .history import History

THINK_TIME = 0.05  # Mean seconds between two operations of one task.


class ClientSpec(NamedTuple):
    """How to create one client. `options` are arguments of its constructor."""

    name: str
    client_class: type[ResilientClient]
    options: Mapping[str, Any]
    has_pooler: bool = False


@dataclass(frozen=True)
class WorkloadSpec:
    """What a workload consists of. `weights` replaces the components' own, unless it is empty."""

    clients: tuple[ClientSpec, ...]
    component_classes: tuple[type[Component], ...]
    tasks_per_client: int
    weights: Mapping[Operation, float] = frozendict()


class Workload:
    """Owns the clients, and starts random operations on them."""

    def __init__(self, spec: WorkloadSpec, cluster: Cluster, history: History, seed: int) -> None:
        self.running_tasks: dict[asyncio.Task[None], anyio.CancelScope] = {}
        self.components = [component_class(history) for component_class in spec.component_classes]
        self.weights = spec.weights or {**component.weights for component in self.components}
        self.callers = [_create_caller(client, cluster, history, seed) for client in spec.clients]

    async def open_clients(self, stack: AsyncExitStack) -> None:
        for caller in self.callers:
            await stack.enter_async_context(caller.db)
            await caller.db.wait_connected()
            for component in self.components:
                await component.start(caller, stack)

    def start_operation(self, caller: Caller) -> asyncio.Task[None]:
        (operation,) = caller.rng.choices(list(self.weights), list(self.weights.values()))
        cancel_scope = anyio.CancelScope()

        async def run_operation() -> None:
            with cancel_scope:
                await operation(caller)

        task = asyncio.create_task(run_operation(), name=f"{caller.name}: {operation.__name__}")
        self.running_tasks[task] = cancel_scope
        task.add_done_callback(self.running_tasks.pop)
        return task

    async def run_operations(self, caller: Caller) -> None:
        """Run operations until cancelled. Cancellation does not affect the running operation."""
        while True:
            await asyncio.sleep(caller.rng.expovariate(1 / THINK_TIME))
            await asyncio.wait([self.start_operation(caller)])


def _create_caller(spec: ClientSpec, cluster: Cluster, history: History, seed: int) -> Caller:
    network, options = cluster.create_network(has_pooler=spec.has_pooler), dict(spec.options)
    dsn: Any = network.multi_host_dsn
    if spec.has_pooler:
        dsn, options["listen_dsn"] = network.primary_proxy.dsn, network.multi_host_dsn
    elif spec.client_class is ResilientConnection:
        dsn = lambda: network.primary_proxy.dsn  # noqa: E731
    create_client = functools.partial(spec.client_class, dsn, **options)

    async def initialize_session(conn: Any) -> None:
        await conn.execute(f"SET soak.init = 'done'; SET application_name = '{spec.name} queries'")

    db = create_client(
        name=spec.name,
        init=None if spec.has_pooler else initialize_session,
        server_settings={"application_name": spec.name, **options.get("server_settings", {})},
        background=True,
    )
    rng = Random(f"{seed} {spec.name}")
    return Caller(spec.name, db, spec.options, network, history, rng, create_client)
