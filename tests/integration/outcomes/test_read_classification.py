"""Only reads are retried, and no statement that writes is classified as a read.

The classification is publicly visible only after a disconnect, so most tests call it directly.
"""

import random
from types import SimpleNamespace

import asyncpg
import pytest

from asyncpg_resilient import OutcomeUnknownError, ResilientConnection
from asyncpg_resilient._execution.read_analysis import is_read
from asyncpg_resilient._sql.lexer import analyze_statement
from asyncpg_resilient.testing import Postgres

SEED, STATEMENT_COUNT = 20240607, 800


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        server.sql(
            """CREATE TABLE t AS SELECT 1 AS n; CREATE SEQUENCE s; CREATE SCHEMA other;
            CREATE FUNCTION charge(int) RETURNS int LANGUAGE sql
                AS 'INSERT INTO t VALUES (1) RETURNING n';
            CREATE FUNCTION bump(t) RETURNS int LANGUAGE sql AS 'SELECT charge(1)';
            CREATE FUNCTION other.lower(int) RETURNS int LANGUAGE sql AS 'SELECT charge(1)';
            CREATE FUNCTION other.pg_sleep(text) RETURNS int LANGUAGE sql AS 'SELECT charge(1)';
            CREATE FUNCTION "Odd ""name"(int) RETURNS int LANGUAGE sql AS 'SELECT charge(1)';
            CREATE FUNCTION größe$(int) RETURNS int LANGUAGE sql AS 'SELECT charge(1)';
            CREATE FUNCTION double(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 2 * $1';
            CREATE VIEW charging AS SELECT charge(1) AS n;
            CREATE VIEW "Outer" AS SELECT * FROM charging;
            CREATE VIEW notifying AS SELECT pg_notify('news', '')::text;
            CREATE VIEW plain AS SELECT double(n), random() FROM t;"""
            f"CREATE FUNCTION {'f' * 63}(int) RETURNS int LANGUAGE sql AS 'SELECT charge(1)'"
        )
        yield server


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 1",
        " /* a /* nested */ comment */ (select t.n from t) -- delete",
        "WITH RECURSIVE r AS (VALUES (1) UNION SELECT * FROM r) TABLE r;",
        "SELECT 'insert', E'\\'update', $q$ delete; $q$, 1 AS \"into\"",
        "SELECT double(n), count(*), now() FROM t GROUP BY 1",
        "SELECT pg_sleep_for('0s'), random(), clock_timestamp()",
        "SELECT * FROM plain",
        "SELECT * FROM pg_stat_activity",
        "SHOW server_version",
    ],
)
async def test_read_after_lost_response_is_retried(proxy, query):
    async with ResilientConnection(proxy.dsn) as db:
        cut = proxy.cut_at("Execute", containing=query, when="answered")
        assert await db.fetch(query)
    assert cut.is_set()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT charge(1)",
        "SELECT nextval('s')",
        "SELECT pg_notify('news', '')",
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT set_config('app.tenant', '1', false)",
        "SELECT t.bump FROM t LIMIT 1",
        "SELECT * FROM notifying",
        'TABLE "Outer"',
        "SELECT * FROM t FOR KEY SHARE",
        "WITH gone AS (DELETE FROM t WHERE false RETURNING n) SELECT * FROM gone",
        "SELECT 1 INTO TEMP copied",
        "EXPLAIN ANALYZE SELECT 1",
        "SELECT 1; SELECT 2",
        "DO 'BEGIN END'",
    ],
)
async def test_write_or_unclassified_statement_after_lost_response_is_not_retried(proxy, query):
    async with ResilientConnection(proxy.dsn) as db:
        cut = proxy.cut_at("Query", containing=query, when="answered", times=2)
        with pytest.raises(OutcomeUnknownError):
            await db.execute(query)
    assert cut.count == 1


class StatementGenerator:
    """Generates statements, about half of which write, with tokens that are hard to lex."""

    FRAGMENTS = (
        *("'", "''", '"', "\\", "\\'", "$$", "$a$", "--", "/*", "*/", "\n", "\r", ";", "(", ")"),
        *(" ", "e", "é", "select 1", "charge(1)", ", charge(1), ", "insert"),
    )
    WRITE_EXPRESSIONS = (
        "charge ( 1 )",
        "public . charge ( 1 )",
        '"charge" ( 1 )',
        '"Odd\0""name" ( 1 )',
        "größe$ ( 1 )",
        "other . lower ( 1 )",
        "other . pg_sleep ( '' )",
        'U&"ch\\0061rge" ( 1 )',
        f"{'f' * 70} ( 1 )",
        "nextval ( 's' )",
        "( 's' :: regclass ) . nextval",
        "( 1 ) . charge",
        "( select t . bump from t limit 1 )",
        "( select * from charge ( 1 ) )",
        "( table charging )",
        '( select n from "Outer" )',
        "( select n from t limit 1 for update )",
        "( select n from t limit 1 for no key update )",
        "( select n from t limit 1 for share )",
        "( select n from t limit 1 for key share )",
    )
    READ_EXPRESSIONS = ("1", "1.e1", "double ( 2 )", "now ( )", "( select count ( * ) from plain )")
    STATEMENT_TEMPLATES = (
        *["select {}"] * 8,
        "( ( select {} ) ) ;",
        "values ( {} )",
        "with w as ( select {} ) select * from w",
        "with w as ( insert into t values ( 1 ) ) select {}",
        "with w as ( select {} ) delete from t",
        "with w as ( with v as ( select {} ) update t set n = 1 ) table t",
        "select 1 as one into fresh from ( select {} ) q",
        "select {} ; truncate t",
        "; select {} ; create table fresh ( )",
    )

    def __init__(self, seed):
        self.random = random.Random(seed)

    def generate_noise(self):
        return "".join(self.random.choices(self.FRAGMENTS, k=self.random.randrange(4)))

    def generate_separator(self):
        noise = self.generate_noise()
        line = noise.replace("\n", "").replace("\r", "")
        block = noise.replace("/", "").replace("*", "")
        comments = [f"--{line}\n", f"--{line}\r", f"/*{block}*/", f"/*/*{block}*/{block}*/"]
        return self.random.choice([*" " * 8, *"\t\n\f", *comments])

    def generate_literal(self):
        noise = self.generate_noise()
        doubled = noise.replace("'", "''")
        escaped = noise.replace("\\", "\\\\").replace("'", "\\'")
        tag = self.random.choice(["$$", "$a$", "$é1$"])
        return self.random.choice(
            [
                *(f"'{doubled}'", f"e'{escaped}'", f"'{escaped}'", f"E'x'\n'{escaped}'"),
                *(f"{tag}{noise}{tag}", f"name'{doubled}'", f"'{noise}'", "1 as a$$"),
                '1 as "x' + noise.replace('"', '""') + '"',
            ]
        )

    def randomize_syntax(self, template):
        """Randomize the case of keywords, and the whitespace and comments between tokens."""
        text = ""
        for word in template.split(" "):
            if word.isascii() and word.isalpha():
                word = "".join(self.random.choice([c, c.upper()]) for c in word)
            omit_separator = not word[-1].isalnum() and self.random.random() < 0.5
            text += word.replace("\0", " ") + ("" if omit_separator else self.generate_separator())
        return text

    def generate_expression(self, depth=0):
        sample = self.random.random()
        if sample < 0.15 and depth < 3:
            prefix, suffix = self.randomize_syntax("( select"), self.randomize_syntax(")")
            return prefix + self.generate_expression(depth + 1) + self.generate_separator() + suffix
        if sample < 0.6:
            return self.generate_literal()
        return self.randomize_syntax(
            self.random.choice(self.WRITE_EXPRESSIONS if sample < 0.8 else self.READ_EXPRESSIONS)
        )

    def generate_statement(self):
        prefix, _, suffix = self.random.choice(self.STATEMENT_TEMPLATES).partition(" {}")
        items = ",".join(self.generate_expression() for _ in range(self.random.randint(1, 3)))
        return (
            self.randomize_syntax(prefix)
            + items
            + self.generate_separator()
            + (suffix and self.randomize_syntax(suffix.strip()))
        )


@pytest.mark.parametrize("standard_strings", ["on", "off"])
async def test_generated_statement_that_writes_is_never_classified_as_read(
    postgres, standard_strings
):
    generator = StatementGenerator(f"{SEED} {standard_strings}")
    settings = {
        "default_transaction_read_only": "on",
        "standard_conforming_strings": standard_strings,
        "escape_string_warning": "off",
    }
    write_count = read_count = 0
    conn = await asyncpg.connect(postgres.dsn, server_settings=settings)
    session = SimpleNamespace(driver=conn)
    try:
        for _ in range(STATEMENT_COUNT):
            query = generator.generate_statement()
            try:
                await conn.execute(query)
            except asyncpg.ReadOnlySQLTransactionError:
                write_count += 1
                assert not await is_read(session, analyze_statement(query)), query
            except asyncpg.PostgresError:
                pass
            else:
                read_count += await is_read(session, analyze_statement(query))
    finally:
        await conn.close()
    # The sample has enough of both kinds.
    assert min(write_count, read_count) > STATEMENT_COUNT / 8
