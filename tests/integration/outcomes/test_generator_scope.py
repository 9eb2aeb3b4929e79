"""A call joins a transaction only from inside the body of its block."""

import asyncio
import contextlib
from contextvars import ContextVar

import asyncpg
import pytest
from support import get_sorted_values

from asyncpg_resilient import ResilientConnection, ResilientPool

INSERT = "INSERT INTO t VALUES ($1)"


@pytest.fixture
def postgres(server):
    server.sql("DROP TABLE IF EXISTS t; CREATE TABLE t (n int)")
    return server


@pytest.fixture
async def pool(postgres):
    async with ResilientPool(postgres.dsn) as client:
        yield client


@contextlib.asynccontextmanager
async def wrap_transaction(client):
    async with client.transaction() as conn:
        yield conn


@contextlib.asynccontextmanager
async def enter_transaction_on_stack(client):
    async with contextlib.AsyncExitStack() as stack:
        yield await stack.enter_async_context(client.transaction())


OPENERS = {
    "direct": lambda client: client.transaction(),
    "context manager": wrap_transaction,
    "exit stack": enter_transaction_on_stack,
}


async def generate_in_transaction(client, open_block=OPENERS["direct"]):
    async with open_block(client):
        for number in (1, 2):
            await client.execute(INSERT, number)
            yield number


async def relay(generator):
    async with contextlib.aclosing(generator):
        async for item in generator:
            yield item


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("is_relayed", [False, True])
async def test_consumer_write_survives_generator_rollback(postgres, pool, opener, is_relayed):
    generator = generate_in_transaction(pool, OPENERS[opener])
    async with contextlib.aclosing(relay(generator) if is_relayed else generator) as numbers:
        async for number in numbers:
            await pool.execute(INSERT, 10 * number)
            await asyncio.create_task(pool.execute(INSERT, 100 * number))
            if number == 2:
                break
    assert get_sorted_values(postgres, "t") == [10, 20, 100, 200]


@pytest.mark.parametrize("is_started_by_task", [False, True])
async def test_generator_resumed_by_other_task_stays_in_its_transaction(
    postgres, pool, is_started_by_task
):
    async with contextlib.aclosing(generate_in_transaction(pool)) as numbers:
        await (asyncio.ensure_future(anext(numbers)) if is_started_by_task else anext(numbers))
        await asyncio.ensure_future(anext(numbers))
    assert get_sorted_values(postgres, "t") == []


async def test_interleaved_generators_keep_separate_transactions(postgres, pool):
    async with (
        contextlib.aclosing(generate_in_transaction(pool)) as committed,
        contextlib.aclosing(generate_in_transaction(pool)) as rolled_back,
    ):
        async for _ in committed:
            await anext(rolled_back)
    assert get_sorted_values(postgres, "t") == [1, 2]


async def test_generator_resumed_inside_consumer_transaction_uses_its_own(postgres, pool):
    async with contextlib.aclosing(generate_in_transaction(pool)) as numbers:
        await anext(numbers)
        async with pool.transaction():
            await anext(numbers)
            await pool.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == [10]


async def test_generator_resumed_inside_suspend_transaction_uses_its_own(postgres, pool):
    async with contextlib.aclosing(generate_in_transaction(pool)) as numbers:
        await anext(numbers)
        with pool.suspend_transaction():
            await anext(numbers)
    assert get_sorted_values(postgres, "t") == []


async def test_suspend_transaction_inside_generator_block_commits_independently(postgres, pool):
    async def generate():
        async with pool.transaction():
            with pool.suspend_transaction():
                await pool.run_transaction(lambda _: pool.execute(INSERT, 1))
                await pool.execute(INSERT, 2)
            await pool.execute(INSERT, 3)
            yield

    async with contextlib.aclosing(generate()) as items:
        await anext(items)
    assert get_sorted_values(postgres, "t") == [1, 2]


async def test_suspend_transaction_inside_generator_does_not_apply_to_consumer(postgres, pool):
    async def generate():
        with pool.suspend_transaction():
            yield
            await pool.execute(INSERT, 1)

    with pytest.raises(ZeroDivisionError):
        async with pool.transaction():
            async for _ in generate():
                await pool.execute(INSERT, 2)
            raise ZeroDivisionError
    assert get_sorted_values(postgres, "t") == [1]


async def test_consumer_write_inside_outer_transaction_is_not_lost_with_savepoint(postgres, pool):
    """The generator's block is a savepoint on the consumer's own session."""
    async with pool.transaction(), contextlib.aclosing(generate_in_transaction(pool)) as numbers:
        await anext(numbers)
        with pytest.raises(asyncpg.InterfaceError, match="generator"):
            await pool.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == []


async def test_consumer_call_on_connection_raises_interface_error(postgres):
    async with ResilientConnection(postgres.dsn) as db:
        async for _ in generate_in_transaction(db):
            with pytest.raises(asyncpg.InterfaceError, match="generator"):
                await db.execute(INSERT, 10)
    assert get_sorted_values(postgres, "t") == [1, 2]


@pytest.mark.parametrize("opener", OPENERS)
async def test_call_in_body_of_wrapped_block_joins_transaction(postgres, pool, opener):
    with pytest.raises(ZeroDivisionError):
        async with OPENERS[opener](pool):
            await pool.execute(INSERT, 1)
            raise ZeroDivisionError
    assert get_sorted_values(postgres, "t") == []


async def test_suspend_transaction_commits_independently_and_keeps_context(postgres, pool):
    tenant = ContextVar("tenant")
    tenant.set(7)

    async def insert_tenant():
        await pool.execute(INSERT, tenant.get())

    with pytest.raises(ZeroDivisionError):
        async with pool.transaction():
            with pool.suspend_transaction():
                await pool.execute(INSERT, 2)
                task = asyncio.create_task(insert_tenant())
            await task
            await pool.execute(INSERT, 1)
            raise ZeroDivisionError
    assert get_sorted_values(postgres, "t") == [2, 7]
