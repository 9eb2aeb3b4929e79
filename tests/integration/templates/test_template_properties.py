"""Seeded property tests: the server reads each value as a value and each identifier as one."""

import datetime
import enum
import math
import random
import uuid
from decimal import Decimal
from string.templatelib import Template

import asyncpg
import pytest

from asyncpg_resilient._sql.templates import render_template

EXAMPLE_COUNT = 400
FRAGMENTS = [
    *"'\"\\;$-/*%{}()., \n\r\t\x01\x7faEé漢😀ʼ",  # noqa: RUF001
    *("''", '""', "\\'", "--", "/*", "*/", "$$", "$a$", "$1", "E'", 'U&"', "\\0041", "'; SELECT '"),
]
SEPARATORS = ["", "", " ", "\n", "/* ' */", '-- "\n', "/* /* $$ */ */"]


class Priority(enum.IntEnum):
    LOW = -1


@pytest.fixture(params=["on", "off"])
async def conn(request, server):
    settings = {"standard_conforming_strings": request.param, "IntervalStyle": "sql_standard"}
    connection = await asyncpg.connect(server.dsn, server_settings=settings)
    yield connection
    await connection.close()


def generate_text(rng, min_length):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(min_length, 5)))


def nest_randomly(rng, template):
    """Wrap `template` in up to three levels of `:q`, with comments or no space around it."""
    for _ in range(rng.randint(0, 3)):
        before, after = (Template(rng.choice(SEPARATORS)) for _ in range(2))
        template = t"{before + template + after:q}"
    return template


def generate_column(rng):
    """Return a select-list item, with the column name and the value that it must produce."""
    name = generate_text(rng, 1)
    if rng.random() < 0.7:
        value = expected = generate_text(rng, 0)
        operator, cast = t"", t"::text"
    else:
        value = rng.choice([-(2**63) + 1, -1, 0, rng.randint(-(2**40), 2**40)])
        operator, cast, expected = t"0-", t"::int8", -value
    operand = nest_randomly(rng, rng.choice([t"{value}", t"{value:l}"]))
    alias = nest_randomly(rng, t"{name:i}")
    return nest_randomly(rng, t"{operator + operand + cast:q}AS" + alias), name, expected


@pytest.mark.parametrize("seed", [1, 2])
async def test_fetch_random_template_returns_each_value_under_its_identifier(conn, seed):
    rng = random.Random(seed)
    for _ in range(EXAMPLE_COUNT):
        columns = [generate_column(rng) for _ in range(rng.randint(1, 4))]
        query = t"SELECT "
        for column, _, _ in columns:
            query += t"{column:q},"
        sql, parameters = render_template(query + t"true AS last")
        [row] = await conn.fetch(sql, *parameters)
        expected = [(name, value) for _, name, value in columns]
        assert list(row.items()) == [*expected, ("last", True)], sql


async def test_fetch_literal_of_each_type_returns_equal_value(conn):
    zone = datetime.timezone(datetime.timedelta(hours=-3, minutes=-30))
    values = [
        *(None, True, False, -(2**63), 10**30, Priority.LOW, -1.5, math.inf, -math.inf),
        *(Decimal("-1.10"), Decimal("1E+30"), Decimal("Infinity"), b"\0\\'\xff", uuid.uuid4()),
        datetime.date(33, 2, 1),
        datetime.datetime(2024, 2, 1, 3, 4, 5, 6),
        datetime.datetime(2024, 2, 1, tzinfo=zone),
        datetime.time(1, 2, 3, 4),
        datetime.time(1, 2, tzinfo=zone),
        datetime.timedelta(microseconds=-1),
        datetime.timedelta(days=400, seconds=86399, microseconds=5),
        ["a'", None, "\\", "{,}"],
        [[1, -2], [3, 4]],
    ]
    for value in values:
        assert await conn.fetchval(render_template(t"SELECT {value:l}")[0]) == value
    assert math.isnan(await conn.fetchval(render_template(t"SELECT {math.nan:l}")[0]))
    assert await conn.fetchval(render_template(t"SELECT {-32768:l}::int2")[0]) == -32768
    assert await conn.fetchval(render_template(t"SELECT 1 = ANY({[]:l})")[0]) is False
