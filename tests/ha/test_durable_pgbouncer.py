"""Durable channels behind PgBouncer in transaction mode."""

import asyncio

import asyncpg
import pytest
from durable_support import (
    RESULTS_TABLE_SQL,
    create_series,
    get_results,
    insert_results,
    publish_series,
)
from support import wait_until

from asyncpg_resilient import durable


@pytest.fixture
def pooler(postgres, start_pgbouncer):
    return start_pgbouncer(postgres, "transaction", default_pool_size=2, server_round_robin=1)


async def test_listen_across_pooler_restart_has_one_active_reader_and_loses_nothing(
    client_class, postgres, pooler
):
    first, second, streamed = [], [], []
    options = {"listen_dsn": postgres.dsn, "statement_cache_size": 0}
    async with (
        client_class(pooler.dsn, **options) as first_db,
        client_class(pooler.dsn, **options) as second_db,
    ):
        await asyncio.gather(durable.install(first_db), durable.install(second_db))
        active = await durable.listen(first_db, "c", first.append, name="n")
        await durable.listen(second_db, "c", second.append, name="n")
        async with durable.subscribe(second_db, "c") as stream:
            for n in range(20):
                await durable.publish(second_db, "c", str(n))
            pooler.stop()
            postgres.sql("SELECT resilient.publish('c', '20')")
            pooler.start()
            await wait_until(lambda: len(first) == 21)
            await active.close()
            postgres.sql("SELECT resilient.publish('c', '21')")
            streamed = [await anext(stream) for _ in range(22)]
        await wait_until(lambda: second)
    assert [message.payload for message in streamed] == [str(n) for n in range(22)]
    assert (first, second) == (streamed[:21], streamed[21:])


async def test_listen_without_listen_dsn_raises_error_that_names_it(client_class, pooler):
    async with client_class(pooler.dsn, statement_cache_size=0) as db:
        await durable.install(db)
        with pytest.raises(asyncpg.InterfaceError, match="listen_dsn"):
            await durable.listen(db, "c", print, name="n")


async def test_consume_across_pooler_restart_stores_each_message_once(
    client_class, postgres, pooler
):
    postgres.sql(f"{durable.SCHEMA} {RESULTS_TABLE_SQL}")
    options = {"listen_dsn": postgres.dsn, "statement_cache_size": 0}
    async with client_class(pooler.dsn, **options) as db:
        await publish_series(db, 1000)
        await durable.consume(db, "c", insert_results, name="n", batch_size=5)
        await wait_until(lambda: get_results(postgres))
        pooler.restart()

        async def has_last_result():
            # In a thread: the consumer needs many iterations of the event loop for each batch.
            return "1000" in await asyncio.to_thread(get_results, postgres)

        await wait_until(has_last_result)
    assert get_results(postgres) == create_series(1000)
