"""A statement is a read only if it can reach no side effect, by any path through the catalog.

The server is the oracle: each case runs its query, and a sequence shows whether it had an effect.
"""

from types import SimpleNamespace

import asyncpg
import pytest

from asyncpg_resilient._execution.read_analysis import is_read
from asyncpg_resilient._sql.lexer import analyze_statement

# Each case runs twice: `payload` either advances the sequence or only computes, whatever its label.
SCHEMA = """
    CREATE SEQUENCE effects;
    CREATE TABLE items AS SELECT 1 AS n;
    CREATE FUNCTION payload(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RETURN {expression} > 0; END $$;
    CREATE FUNCTION compare(int, text) RETURNS bool LANGUAGE sql AS 'SELECT payload(1)';
"""
PATHS = {
    "call": ("", "SELECT payload(1)"),
    "attribute notation": ("", "SELECT (1).payload"),
    "sql body": ("", "SELECT compare(1, '')"),
    "standard sql body": ("CREATE FUNCTION f() RETURNS bool RETURN payload(1)", "SELECT f()"),
    "atomic body": (
        "CREATE FUNCTION f() RETURNS bool BEGIN ATOMIC SELECT payload(1); END",
        "SELECT f()",
    ),
    "recursive plpgsql body": (
        """CREATE FUNCTION f(i int) RETURNS bool LANGUAGE plpgsql AS $$ DECLARE result bool;
        BEGIN IF i > 0 THEN RETURN f(i - 1); END IF;
        SELECT payload(n) INTO result FROM items; RETURN result; END $$""",
        "SELECT f(2)",
    ),
    "argument default": (
        "CREATE FUNCTION f(a bool DEFAULT payload(1)) RETURNS bool LANGUAGE sql AS 'SELECT a'",
        "SELECT f()",
    ),
    "operator": (
        "CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = text, FUNCTION = compare)",
        "SELECT 1 ### 'a'",
    ),
    "operator behind keyword": (
        "CREATE OPERATOR ~~ (LEFTARG = int, RIGHTARG = text, FUNCTION = compare)",
        "SELECT 1 LIKE 'a'::text",
    ),
    "operator in view": (
        """CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = text, FUNCTION = compare);
        CREATE VIEW v AS SELECT 1 ### ANY (ARRAY['a'])""",
        "TABLE v",
    ),
    "operator class": (
        """CREATE TYPE pair AS (a int);
        CREATE TABLE pairs AS SELECT ROW(i)::pair AS p FROM generate_series(1, 2) i;
        CREATE FUNCTION cmp(pair, pair) RETURNS int LANGUAGE sql AS 'SELECT payload(1)::int';
        CREATE FUNCTION lt(pair, pair) RETURNS bool LANGUAGE sql AS 'SELECT true';
        CREATE OPERATOR #< (LEFTARG = pair, RIGHTARG = pair, FUNCTION = lt);
        CREATE OPERATOR #= (LEFTARG = pair, RIGHTARG = pair, FUNCTION = lt);
        CREATE OPERATOR CLASS pair_ops DEFAULT FOR TYPE pair USING btree
            AS OPERATOR 1 #<, OPERATOR 3 #=, FUNCTION 1 cmp(pair, pair)""",
        "SELECT p FROM pairs ORDER BY p",
    ),
    "explicit cast": (
        """CREATE TYPE flag AS ENUM ('on');
        CREATE FUNCTION to_flag(int) RETURNS flag LANGUAGE sql
            AS $$ SELECT 'on'::flag WHERE payload(1) $$;
        CREATE CAST (int AS flag) WITH FUNCTION to_flag""",
        "SELECT 1::flag",
    ),
    "implicit cast": (
        """CREATE FUNCTION to_bool(date) RETURNS bool LANGUAGE sql AS 'SELECT payload(1)';
        CREATE CAST (date AS bool) WITH FUNCTION to_bool AS IMPLICIT""",
        "SELECT 1 WHERE current_date",
    ),
    "domain": ("CREATE DOMAIN d AS int CHECK (payload(VALUE))", "SELECT 1::d"),
    "domain of argument": (
        """CREATE DOMAIN d AS int CHECK (payload(VALUE)); CREATE DOMAIN e AS d;
        CREATE FUNCTION f(e[]) RETURNS int LANGUAGE sql AS 'SELECT 1'""",
        "SELECT f('{1}')",
    ),
    "domain of attribute": (
        "CREATE DOMAIN d AS int CHECK (payload(VALUE)); CREATE TYPE pair AS (a d)",
        """SELECT json_populate_record(NULL::pair, '{"a": 1}')""",
    ),
    "aggregate": (
        """CREATE FUNCTION step(bool, int) RETURNS bool LANGUAGE sql AS 'SELECT payload($2)';
        CREATE AGGREGATE total(int) (SFUNC = step, STYPE = bool);
        CREATE VIEW v AS SELECT total(n) OVER () FROM items""",
        "TABLE v",
    ),
    "nested views": (
        "CREATE VIEW v AS SELECT payload(n) FROM items; CREATE VIEW w AS TABLE v",
        "TABLE w",
    ),
    "view in function": (
        """CREATE VIEW v AS SELECT payload(n) FROM items;
        CREATE FUNCTION f() RETURNS SETOF v LANGUAGE sql AS 'TABLE v'""",
        "SELECT * FROM f()",
    ),
    "policy": (
        """CREATE ROLE tenant; GRANT ALL ON items, effects TO tenant;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON items USING (payload(n)); SET LOCAL ROLE tenant""",
        "TABLE items",
    ),
    "index of partition": (
        """CREATE TABLE parent (n int) PARTITION BY LIST (n);
        CREATE TABLE child PARTITION OF parent DEFAULT;
        CREATE INDEX ON child (n) WHERE payload(1)""",
        "TABLE parent",
    ),
}


@pytest.fixture
async def conn(server):
    """A connection in a transaction that is rolled back."""
    connection = await asyncpg.connect(server.dsn)
    await connection.execute("BEGIN")
    yield connection
    await connection.execute("ROLLBACK")
    await connection.close()


async def classify(conn, query):
    return await is_read(SimpleNamespace(driver=conn), analyze_statement(query))


@pytest.mark.parametrize("has_effect", [True, False])
@pytest.mark.parametrize("path", PATHS)
async def test_is_read_follows_path_to_function(conn, path, has_effect):
    definitions, query = PATHS[path]
    expression = "nextval('public.effects')" if has_effect else "abs($1)"
    await conn.execute(SCHEMA.format(expression=expression) + definitions)
    await conn.execute("SELECT setval('effects', 1)")
    assert await classify(conn, query) is not has_effect
    assert await conn.fetchval("SELECT last_value FROM effects") == 1
    await conn.execute(query)
    assert (await conn.fetchval("SELECT last_value FROM effects") > 1) is has_effect


@pytest.mark.parametrize(
    ("definitions", "query"),
    [
        ("CREATE VIEW v AS TABLE items FOR UPDATE", "TABLE v"),
        ("CREATE FUNCTION f() RETURNS void BEGIN ATOMIC DELETE FROM items; END", "SELECT f()"),
        ("CREATE OPERATOR ### (LEFTARG = text, RIGHTARG = text, FUNCTION = pg_notify)",
         "SELECT 'a' ### 'b'"),
        ("CREATE FUNCTION f(regclass) RETURNS int8 IMMUTABLE LANGUAGE internal AS 'nextval_oid'",
         "SELECT f('s')"),
        ("CREATE EXTENSION dblink; ALTER FUNCTION dblink_exec(text, text) IMMUTABLE;"
         "CREATE VIEW v AS SELECT dblink_exec('', '')", "TABLE v"),
        ("CREATE EXTENSION dblink; ALTER FUNCTION dblink_exec(text, text) STABLE;"
         "CREATE OPERATOR ### (LEFTARG = text, RIGHTARG = text, FUNCTION = dblink_exec)",
         "SELECT 'a' ### 'b'"),
        ("CREATE EXTENSION postgres_fdw; CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw;"
         "CREATE FOREIGN TABLE remote () INHERITS (items) SERVER s", "TABLE items"),
        ("", "SELECT table_to_xml('items', true, true, '')"),
    ],
)  # fmt: skip
async def test_is_read_with_write_or_opaque_code_is_false(conn, definitions, query):
    await conn.execute(f"CREATE TABLE items (n int); {definitions}")
    assert not await classify(conn, query)


async def test_is_read_with_extensions_and_unrelated_writers_is_true(conn):
    await conn.execute(
        SCHEMA.format(expression="nextval('public.effects')")
        + """CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = text, FUNCTION = compare);
        CREATE DOMAIN d AS int CHECK (payload(VALUE));
        CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION pg_trgm;
        CREATE EXTENSION btree_gist; CREATE EXTENSION bloom; CREATE EXTENSION dblink;
        CREATE TYPE span AS RANGE (SUBTYPE = float8); CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE users (id serial PRIMARY KEY, email citext, tags hstore, s span, m mood);
        CREATE INDEX ON users USING gin (lower(email) gin_trgm_ops);
        CREATE RULE audit AS ON DELETE TO users DO ALSO NOTIFY audit;
        CREATE MATERIALIZED VIEW cached AS SELECT payload(1)"""
    )
    query = """SELECT tags -> 'a', similarity(email, 'b'), max(email), span(1, 2) FROM users, cached
        WHERE email LIKE 'c%' AND id IN (1, 2) GROUP BY id ORDER BY email"""
    await conn.execute(query)
    assert await classify(conn, query)


async def test_is_read_with_exclusively_locked_tables_does_not_wait(server, conn):
    server.sql(
        """CREATE TABLE locked (n int CHECK (abs(n) > 0)); CREATE INDEX ON locked (abs(n));
        ALTER TABLE locked ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON locked USING (n > 0);
        CREATE FUNCTION count_locked() RETURNS int8 RETURN (SELECT count(*) FROM locked);
        CREATE VIEW locked_view AS SELECT n, count_locked() FROM locked"""
    )
    await conn.execute("LOCK locked, locked_view")
    other = await asyncpg.connect(server.dsn, server_settings={"lock_timeout": "1s"})
    try:
        assert await classify(other, "TABLE locked_view")
    finally:
        await other.close()
