"""`seek` while the response to a consumer's COMMIT is outstanding."""

import pytest
from durable_support import get_results, insert_results, publish_payloads
from support import FAST_HEALTH_CHECK, wait_until

from asyncpg_resilient import ResilientConnection, ResilientPool, durable


@pytest.mark.usefixtures("installed_schema", "long_lease")
async def test_seek_to_start_of_unacknowledged_batch_replays_it_before_next_renewal(
    postgres, proxy
):
    publish_payloads(postgres, "1")
    async with (
        ResilientPool(proxy.dsn, **FAST_HEALTH_CHECK) as db,
        ResilientConnection(postgres.dsn) as operator,
    ):
        cut = proxy.cut_at("Query", containing="COMMIT", when="answered", by="silence")
        subscription = await durable.consume(db, "c", insert_results, name="n")
        await wait_until(lambda: operator.fetchval("SELECT count(*) FROM results"))
        await durable.seek(operator, "c", "n", after=0)
        await wait_until(lambda: len(get_results(postgres)) == 2 and subscription.is_current)
    assert (cut.count, get_results(postgres)) == (1, ["1", "1"])
