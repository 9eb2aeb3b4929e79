"""A lost statement is no proven read if an object that it used no longer exists."""

import asyncpg
import pytest
from support import count_rows

from asyncpg_resilient import OutcomeUnknownError, ResilientConnection


@pytest.mark.parametrize("query", ["SELECT pg_temp.claim_job()", "SELECT * FROM next_job"])
async def test_lost_write_through_temporary_object_is_unknown(postgres, proxy, query):
    postgres.sql("CREATE TABLE claims (id int)")
    async with ResilientConnection(proxy.dsn) as db:
        await db.execute("""CREATE FUNCTION pg_temp.claim_job() RETURNS int LANGUAGE sql
                AS 'INSERT INTO claims VALUES (1) RETURNING id';
            CREATE TEMP VIEW next_job AS SELECT pg_temp.claim_job()""")
        proxy.cut_at("Execute", containing=query, when="answered")
        with pytest.raises(OutcomeUnknownError) as caught:
            await db.fetch(query)
    assert isinstance(caught.value.__cause__, asyncpg.PostgresError)
    assert count_rows(postgres, "claims") == 1
