"""The network becomes unresponsive while a query, listen or probe session is being set up."""

from support import FAST_HEALTH_CHECK, count_backends, wait_until


async def test_session_unresponsive_during_init_releases_its_locks(client_class, postgres, proxy):
    postgres.sql("CREATE TABLE workers AS SELECT 0 AS logins")

    async def init(conn):
        async with conn.transaction():
            await conn.execute("UPDATE workers SET logins = logins + 1")

    cut = proxy.cut_at("Query", containing="UPDATE workers", when="answered", by="silence")
    async with client_class(
        proxy.dsn, init=init, timeout=1, wait_timeout=10, **FAST_HEALTH_CHECK
    ) as db:
        assert cut.is_set()
        assert await db.fetchval("SELECT logins FROM workers") >= 1
        assert count_backends(postgres, "state = 'idle in transaction'") == 0


async def test_session_unresponsive_during_first_listen_is_terminated(
    client_class, postgres, proxy
):
    async with client_class(proxy.dsn, timeout=1, **FAST_HEALTH_CHECK) as db:
        cut = proxy.cut_at("Query", containing='LISTEN "jobs"', when="answered", by="silence")
        subscription = await db.listen("jobs", print, on_gap=lambda gap: None)
        await wait_until(lambda: subscription.is_current)
        assert cut.is_set()
        await wait_until(lambda: count_backends(postgres) == 2, timeout=10)


async def test_probe_unresponsive_during_connect_ends_at_connect_timeout(client_class, proxy):
    async with client_class(proxy.dsn, timeout=0.5, **FAST_HEALTH_CHECK) as db:
        proxy.cut_at("Execute", containing="SELECT 42", by="silence")
        cut = proxy.cut_at("Parse", containing="pg_postmaster_start_time", by="silence")
        assert await db.fetchval("SELECT 42", timeout=9) == 42
        assert cut.is_set()
