"""Topology checks of a listed host that is a proxy, and so can change its server."""

import asyncio

from support import wait_until

from asyncpg_resilient import ResilientPool


async def test_check_of_proxy_that_led_to_primary_finds_later_promotion(postgres, proxy):
    standby = await asyncio.to_thread(postgres.standby)
    dsn = f"postgresql://postgres@127.0.0.1:{postgres.port},127.0.0.1:{proxy.port}/postgres"
    async with ResilientPool(dsn, health_check_interval=0.1) as pool:
        await wait_until(lambda: proxy.accepted and not proxy.open_connections)
        await asyncio.to_thread(standby.promote)
        proxy.retarget(standby.dsn)

        async def uses_promoted_server():
            return await pool.fetchval("SELECT current_setting('port')::int") == standby.port

        await wait_until(uses_promoted_server, 10)
