"""The documented behavior of hosted services, imitated on loopback."""

import asyncio
import itertools
import re
import time

import asyncpg
import pytest
from provider_proxy import ProviderProxy
from support import FAST_HEALTH_CHECK, wait_until

from asyncpg_resilient import Backoff, ResilientPool


@pytest.fixture
def postgres(server):
    return server


@pytest.fixture
async def provider(postgres):
    async with ProviderProxy(postgres) as provider_proxy:
        yield provider_proxy


@pytest.mark.parametrize(
    "message",
    [
        "Couldn't connect to compute node",
        "Control plane request failed",
        "Max client connections reached",
    ],
)
async def test_open_retries_internal_error_of_provider(client_class, provider, message):
    provider.login_errors = itertools.repeat(("XX000", message), 2)
    async with client_class(provider.dsn, backoff=Backoff(maximum=0.05)) as db:
        assert await db.fetchval("SELECT 1") == 1
    assert provider.login_count >= 3


@pytest.mark.parametrize(
    "error",
    [
        ("XX000", "Tenant or user not found"),
        ("XX000", "Circuit breaker open: Too many authentication errors"),
        ("28P01", "password authentication failed for user 'app'"),
    ],
)
async def test_open_with_rejected_credentials_fails_after_one_login(client_class, provider, error):
    provider.login_errors = itertools.repeat(error)
    with pytest.raises(asyncpg.PostgresError, match=error[1]):
        await client_class(provider.dsn).open()
    assert provider.login_count == 1


async def test_rejected_logins_of_all_tasks_share_one_doubling_delay(provider):
    base_delay = 0.02
    backoff = Backoff(base_delay, maximum=base_delay, jitter=0)
    async with ResilientPool(provider.dsn, min_size=4, backoff=backoff) as pool:
        await pool.listen("orders", print)
        await wait_until(lambda: pool.get_size() == 4)
        provider.login_errors = itertools.repeat(("28P01", "password authentication failed"))
        provider.login_count, started_at = 0, time.monotonic()
        provider.disconnect_clients()
        await wait_until(lambda: provider.login_count >= 8)
        assert time.monotonic() - started_at >= 2**6 * base_delay
        provider.login_errors = iter(())
        assert await pool.fetchval("SELECT 1") == 1


async def test_pool_growth_with_outdated_password_starts_few_logins(provider):
    async with ResilientPool(provider.dsn, max_size=20, backoff=Backoff(maximum=60)) as pool:
        await asyncio.sleep(1.1)  # The last successful login is no longer recent.
        provider.login_errors = itertools.repeat(("28P01", "password authentication failed"))
        provider.login_count = 0
        await asyncio.gather(*(pool.execute("SELECT pg_sleep(0.01)") for _ in range(20)))
        await wait_until(lambda: pool.stats().last_error)
        assert 1 <= provider.login_count <= 3


async def test_idle_pool_with_min_size_0_lets_database_suspend(provider):
    events = []
    async with ResilientPool(
        provider.dsn, min_size=0, on_event=events.append, **FAST_HEALTH_CHECK
    ) as pool:
        async with pool.acquire() as conn:
            await conn.execute("SELECT 1")
        traffic = provider.login_count, len(provider.client_data)
        await asyncio.sleep(3 * FAST_HEALTH_CHECK["health_check_interval"])
        provider.disconnect_clients()
        await wait_until(lambda: pool.get_size() == 0)
        await asyncio.sleep(FAST_HEALTH_CHECK["health_check_interval"])
        assert (provider.login_count, len(provider.client_data)) == traffic
        assert await pool.fetchval("SELECT 1") == 1
    assert "lost" not in [event.kind for event in events]


async def test_idle_session_with_min_size_0_is_validated_before_write(proxy):
    async with ResilientPool(proxy.dsn, min_size=0, max_size=1, **FAST_HEALTH_CHECK) as pool:
        await pool.execute("SELECT 1")
        await asyncio.sleep(2 * FAST_HEALTH_CHECK["health_check_interval"])
        proxy.black_hole()
        assert await pool.execute("SELECT 1", idempotent=False) == "SELECT 1"


async def test_client_without_reset_sends_nothing_that_pins_rds_proxy(client_class, provider):
    options = {"reset": lambda conn: asyncio.sleep(0)} if client_class is ResilientPool else {}
    async with client_class(provider.dsn, **options) as db:
        await db.run_transaction(lambda conn: conn.fetchval("SELECT $1::int", 1))
    assert not re.search(rb"(?i)set_config|\b(SET|DISCARD)\b", provider.client_data)


@pytest.mark.parametrize("function", ["connect", "dsn"])
async def test_attempt_timeout_does_not_cancel_task_awaited_by_user_function(postgres, function):
    """The Cloud SQL and AlloyDB connectors await one certificate refresh task in each call."""
    call_count = 0
    refresh_task = asyncio.create_task(wait_until(lambda: call_count > 1))

    async def wait_for_refresh(result):
        nonlocal call_count
        call_count += 1
        await refresh_task
        return result

    async def connect(instance_name, **kwargs):
        return await asyncpg.connect(await wait_for_refresh(postgres.dsn), **kwargs)

    options = {
        "connect": {"dsn": "instance", "connect": connect},
        "dsn": {"dsn": lambda: wait_for_refresh(postgres.dsn)},
    }[function]
    async with ResilientPool(**options, timeout=0.5) as pool:
        assert await pool.fetchval("SELECT 1") == 1
    assert not refresh_task.cancelled()


async def test_close_cancels_connect_function_that_hangs():
    is_started, is_cancelled = asyncio.Event(), asyncio.Event()

    async def connect(instance_name, **kwargs):
        is_started.set()
        try:
            await asyncio.Event().wait()
        finally:
            is_cancelled.set()

    async with ResilientPool("instance", connect=connect, background=True):
        await is_started.wait()
    assert is_cancelled.is_set()
