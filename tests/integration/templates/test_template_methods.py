"""Each method that takes SQL text takes a template, on the client and on a block's connection."""

import io
from contextlib import nullcontext

import pytest

TABLE, TEXT = 'my "items"', "it's $1"
SELECT = t"SELECT name FROM {TABLE:i} WHERE name = {TEXT} {t'LIMIT {1:l}':q}"
INSERT_ROWS = t"INSERT INTO {TABLE:i} VALUES ($1 || {TEXT:l}) RETURNING name"


@pytest.fixture
def postgres(server):
    server.sql(
        '''DROP TABLE IF EXISTS "my ""items"""; CREATE TABLE "my ""items""" (name text);
        INSERT INTO "my ""items""" VALUES ('it''s $1')'''
    )
    return server


@pytest.fixture(params=["client", "acquire", "transaction"])
def open_target(request, db):
    """A function that returns a context manager for the client, or for a block's connection."""
    return (lambda: nullcontext(db)) if request.param == "client" else getattr(db, request.param)


async def test_query_methods_with_template_bind_its_values(open_target):
    async with open_target() as target:
        assert await target.execute(SELECT) == "SELECT 1"
        assert [tuple(row) for row in await target.fetch(SELECT)] == [(TEXT,)]
        assert tuple(await target.fetchrow(SELECT, timeout=20)) == (TEXT,)
        assert await target.fetchval(query=SELECT) == TEXT
        await target.copy_from_query(SELECT, output=(output := io.BytesIO()))
        assert output.getvalue().decode() == f"{TEXT}\n"


async def test_batch_methods_with_template_take_values_from_rows(open_target):
    async with open_target() as target:
        await target.executemany(INSERT_ROWS, [("a",), ("b",)])
        assert [row[0] for row in await target.fetchmany(INSERT_ROWS, [("c",)])] == [f"c{TEXT}"]
        assert await target.fetchval(t"SELECT count(*) FROM {TABLE:i}") == 4


async def test_invalid_template_call_raises_before_sending(open_target):
    async with open_target() as target:
        for method in (target.execute, target.fetch, target.fetchrow, target.fetchval):
            with pytest.raises(TypeError, match="no positional arguments"):
                await method(t"SELECT $1", 1)
            with pytest.raises(ValueError, match="open quote"):
                await method(t"DELETE FROM {TABLE:i} WHERE name <> '{TEXT}'")
        for method in (target.executemany, target.fetchmany):
            with pytest.raises(TypeError, match="cannot bind"):
                await method(SELECT, [()])
        assert await target.fetchval(SELECT) == TEXT  # A server error would abort a transaction.


async def test_connection_only_methods_take_template(db):
    async def read_rows(conn):
        statement = await conn.prepare(INSERT_ROWS)
        assert await statement.fetchval("a") == f"a{TEXT}"
        assert (await (await conn.cursor(SELECT)).fetchrow())[0] == TEXT
        return [row[0] async for row in conn.cursor(SELECT)]

    assert await db.run_transaction(read_rows) == [TEXT]


async def test_template_read_lost_is_retried(db, proxy):
    cut = proxy.cut_at("Execute", containing="LIMIT 1", when="answered")
    assert await db.fetchval(SELECT) == TEXT
    assert cut.is_set()
