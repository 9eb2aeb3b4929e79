"""A token from a later timeline than that of the client's primary."""

import asyncio

import pytest
from replica_support import (
    INSERT_QUERY,
    LOOKUP_QUERY,
    PORT_QUERY,
    build_dsn,
    run_blocking,
    start_cluster,
)

from asyncpg_resilient import ResilientPool
from asyncpg_resilient.replicas import ReplicaPool


@pytest.mark.parametrize("is_behind_proxy", [False, True])
async def test_token_from_promoted_server_is_not_read_on_former_primary(
    postgres, proxy, is_behind_proxy
):
    (standby,) = (await run_blocking(start_cluster, postgres, 1)).standbys
    dsn = proxy.dsn if is_behind_proxy else build_dsn(postgres, standby)
    async with (
        ResilientPool(dsn, health_check_interval=None) as primary,
        ReplicaPool(primary) as replicas,
    ):
        await replicas.fetchval(PORT_QUERY)
        await run_blocking(standby.promote)
        proxy.retarget(standby.dsn)
        async with ResilientPool(standby.dsn) as writer, ReplicaPool(writer) as other:
            await writer.execute(INSERT_QUERY, 1)
            token = await other.get_consistency_token()
        assert tuple(await replicas.fetchrow(LOOKUP_QUERY, 1, after=token)) == (standby.port, True)


async def test_token_from_unknown_timeline_waits_once_for_unresponsive_host(postgres, proxy):
    options = {"health_check_interval": None, "health_check_timeout": 0.5}
    async with (
        ResilientPool(build_dsn(postgres, proxy), **options) as primary,
        ReplicaPool(primary, postgres.dsn) as replicas,
    ):
        cluster, _, lsn = (await replicas.get_consistency_token()).split("-")
        proxy.black_hole(new=True)
        async with asyncio.timeout(14):  # A wait for each read would take 15 s.
            for _ in range(30):
                port = await replicas.fetchval(PORT_QUERY, after=f"{cluster}-9-{lsn}")
                assert port == postgres.port
