"""The combinations of clients, operations and faults that `--profile` selects."""

from typing import NamedTuple

from asyncpg_resilient import Backoff, ResilientConnection, ResilientPool

from . import faults
from .consumers import Consumers
from .faults import FaultMix, FaultSpec
from .operations import GeneralOperations
from .outcomes import OutcomeOperations, commit_row
from .pipelines import Pipelines, run_burst
from .schema_changes import SchemaChanges, deallocate_statements, replace_view
from .subscribers import Subscribers
from .workload import ClientSpec, WorkloadSpec


class Profile(NamedTuple):
    """A workload, and the faults that it runs under."""

    name: str
    workload: WorkloadSpec
    faults: FaultSpec


# Short intervals fit many outages into a minute, and let some outages exceed `wait_timeout`.
CLIENT_OPTIONS = frozendict(
    health_check_interval=0.1,
    health_check_timeout=0.25,
    wait_timeout=1,
    timeout=1,
    backoff=Backoff(maximum=0.2),
)
POOL_OPTIONS = CLIENT_OPTIONS | {"max_size": 4}
# These clients wait through each outage, so that they can settle each lost COMMIT.
COMMIT_LOG_OPTIONS = POOL_OPTIONS | {"commit_log": True, "wait_timeout": 60}

CONNECTION = ClientSpec("connection", ResilientConnection, CLIENT_OPTIONS)
POOL = ClientSpec("pool", ResilientPool, POOL_OPTIONS)
COMMIT_LOG_POOL = ClientSpec("commit log pool", ResilientPool, COMMIT_LOG_OPTIONS)
PGBOUNCER_POOL = ClientSpec("pgbouncer pool", ResilientPool, COMMIT_LOG_OPTIONS, has_pooler=True)

MIXED = Profile(
    "mixed",
    WorkloadSpec(
        clients=(CONNECTION, POOL, COMMIT_LOG_POOL, PGBOUNCER_POOL),
        component_classes=(
            GeneralOperations,
            OutcomeOperations,
            SchemaChanges,
            Pipelines,
            Subscribers,
            Consumers,
        ),
        tasks_per_client=4,
    ),
    FaultSpec(
        server=FaultMix(
            {
                faults.terminate_backends: 8,
                faults.restart_server: 3,
                faults.crash_server: 3,
                faults.promote_standby: 3,
            },
            mean_interval=0.9,
            min_success_count=200,
        ),
        network=FaultMix(
            {
                faults.disconnect_at_message: 14,
                faults.reset_connections: 2,
                faults.refuse_connections: 1,
                faults.black_hole_connections: 2,
                faults.add_latency: 1,
            },
            mean_interval=0.3,
            min_success_count=40,
        ),
        process=FaultMix(
            {faults.cancel_operation: 6, faults.block_event_loop: 1},
            mean_interval=1.2,
            min_success_count=80,
        ),
    ),
)

# Only faults with a quick recovery, so that there can be many of them.
PIPELINE_OPTIONS = CLIENT_OPTIONS | {
    "backoff": Backoff(initial=0.005, maximum=0.02),
    # Most of a recovery's time would go into planning the query that classifies lost statements.
    "server_settings": {"plan_cache_mode": "force_generic_plan"},
}
PIPELINE = Profile(
    "pipeline",
    WorkloadSpec(
        clients=(
            ClientSpec("connection", ResilientConnection, PIPELINE_OPTIONS),
            ClientSpec("pool", ResilientPool, PIPELINE_OPTIONS | {"max_size": 2}),
        ),
        component_classes=(GeneralOperations, SchemaChanges, Pipelines),
        tasks_per_client=3,
        weights={run_burst: 10, replace_view: 1, deallocate_statements: 0.3},
    ),
    FaultSpec(
        server=FaultMix({faults.terminate_backends: 1}, mean_interval=1),
        network=FaultMix(
            {faults.disconnect_in_pipeline: 50, faults.add_latency: 1}, mean_interval=0.03
        ),
        process=FaultMix({faults.cancel_operation: 1}, mean_interval=1),
    ),
)

COMMIT = Profile(
    "commit",
    WorkloadSpec(
        clients=MIXED.workload.clients,
        component_classes=(GeneralOperations, OutcomeOperations),
        tasks_per_client=3,
        weights=OutcomeOperations.weights | {commit_row: 20},
    ),
    MIXED.faults._replace(
        network=FaultMix(
            {faults.disconnect_at_commit: 4, faults.reset_connections: 1},
            mean_interval=0.2,
            min_success_count=20,
        )
    ),
)

PROFILES = {profile.name: profile for profile in (MIXED, PIPELINE, COMMIT)}
