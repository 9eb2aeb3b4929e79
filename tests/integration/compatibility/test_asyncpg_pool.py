"""`ResilientPool` is an `asyncpg.Pool`."""

import asyncio
import inspect
import io

import asyncpg
import pytest

from asyncpg_resilient import ResilientPool

PUBLIC_METHODS = {
    name
    for name, value in vars(asyncpg.Pool).items()
    if inspect.isfunction(value) and (not name.startswith("_") or name.startswith("__"))
}


@pytest.fixture
def postgres(server):
    return server


@pytest.mark.parametrize("name", sorted(PUBLIC_METHODS - {"__init__", "__aexit__"}))
def test_public_method_is_overridden_and_accepts_asyncpg_keywords(name):
    method, original = getattr(ResilientPool, name), getattr(asyncpg.Pool, name)
    assert method is not original
    keywords = {
        parameter.name: None
        for parameter in inspect.signature(original).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    inspect.signature(method).bind(**keywords)


async def use_each_method(pool, dsn):
    """Return the result of each public method, by name."""
    results = {}

    async def call(name, *args, **kwargs):
        result = getattr(pool, name)(*args, **kwargs)
        results[name] = result = await result if inspect.isawaitable(result) else result
        return result

    async with await pool:
        await call("execute", "DROP TABLE IF EXISTS items; CREATE TABLE items (value int)")
        await call("executemany", "INSERT INTO items VALUES ($1)", [(1,), (2,)])
        await call("copy_to_table", "items", source=io.BytesIO(b"3\n"))
        await call("copy_records_to_table", "items", records=[(4,)])
        await call("copy_from_table", "items", output=io.BytesIO())
        await call("copy_from_query", "TABLE items", output=io.BytesIO())
        await call("fetchmany", "SELECT $1::int", [(1,), (2,)])
        for name in ("fetch", "fetchrow", "fetchval"):
            await call(name, "TABLE items")
        conn = await call("acquire", timeout=30)
        results["acquire"] = isinstance(conn, asyncpg.Connection)
        for name in ("size", "idle_size", "init_size", "min_size", "max_size"):
            await call(f"get_{name}")
        await call("release", conn)
        await call("set_connect_args", dsn, server_settings={"application_name": "replaced"})
        await call("expire_connections")
        assert await pool.fetchval("SHOW application_name") == "replaced"
        await call("is_closing")
        await call("terminate")
        await call("close")
    return results


async def test_each_public_method_returns_same_result_as_asyncpg(postgres):
    sizes = {"init_size": 2, "min_size": 1, "max_size": 2}
    expected = await use_each_method(asyncpg.create_pool(postgres.dsn, **sizes), postgres.dsn)
    pool = ResilientPool(postgres.dsn, **sizes)
    assert isinstance(pool, asyncpg.Pool)
    assert await use_each_method(pool, postgres.dsn) == expected
    assert expected.keys() == {name for name in PUBLIC_METHODS if not name.startswith("_")}


async def test_await_from_several_tasks_opens_pool_once(postgres):
    pool = ResilientPool(postgres.dsn)

    async def await_pool():
        return (await pool).is_connected

    assert await asyncio.gather(await_pool(), await_pool()) == [True, True]
    assert await pool is pool
    await pool.close()


async def test_entering_pool_twice_raises_interface_error(postgres):
    async with await ResilientPool(postgres.dsn) as pool:
        with pytest.raises(asyncpg.InterfaceError, match="open already"):
            await pool.__aenter__()
        assert pool.is_connected
