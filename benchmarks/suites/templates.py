"""The time that a template string adds to a call: to construct it, and to render it."""

from functools import partial
from time import process_time
from timeit import timeit

from asyncpg_resilient._sql.templates import render_template

from ..harness.case import Case
from ..harness.timing import require

CALL_COUNT = 10_000
MAX_ADDED_SECONDS = 3e-6


def render_parameter(price=7):
    return render_template(t"SELECT * FROM items WHERE price = {price}")


def render_each_specifier(table="items", price=7, order_by=t"ORDER BY id"):
    return render_template(t"SELECT * FROM {table:i} WHERE price = {price} {order_by:q}")


async def sample_rendering(render, context):
    require(render()[1] == (7,), "one parameter")
    while True:
        seconds = timeit(render, number=CALL_COUNT, timer=process_time) / CALL_COUNT
        yield {"value": seconds, "added_seconds": seconds}


CASES = [
    Case(
        table="Template strings",
        name=name,
        unit="s",
        subjects={"Resilient": partial(sample_rendering, render)},
        limits={"added_seconds": MAX_ADDED_SECONDS},
    )
    for name, render in [
        ("one parameter", render_parameter),
        ("an identifier, a parameter and a fragment", render_each_specifier),
    ]
]
