"""Large arguments and results, bulk methods and other calls, from one task."""

import io
from functools import partial
from itertools import cycle

from ..harness.case import Case, Comparison
from ..harness.timing import measure_duration, require
from ..query_clients import CLIENT_FACTORIES, READ_QUERY, SCHEMA

ROW_COUNT = 10_000
COLUMN_COUNT = 1000
ARGUMENT_BYTES = 1_000_000
DISTINCT_STATEMENT_COUNT = 1000  # ten times asyncpg's statement cache
WIDE_COLUMNS = ", ".join(f"n AS c{index}" for index in range(COLUMN_COUNT))
LARGE_SCHEMA = f"""{SCHEMA}
    CREATE UNLOGGED TABLE sink (id int, name text);
    CREATE TABLE wide_rows AS SELECT {WIDE_COLUMNS} FROM generate_series(1, 100) n"""
COPY_STATUS = f"COPY {ROW_COUNT}"


def create_records():
    return [(index, f"item {index}") for index in range(ROW_COUNT)]


# A workload takes a client. It returns a call, and a predicate for that call's result.


def fetch_many_rows(db):
    return partial(db.fetch, "SELECT * FROM items"), lambda rows: len(rows) == ROW_COUNT


def fetch_wide_rows(db):
    return partial(db.fetch, "SELECT * FROM wide_rows"), lambda rows: len(rows[99]) == COLUMN_COUNT


def send_large_argument(db):
    call = partial(db.fetchval, "SELECT octet_length($1::text)", "x" * ARGUMENT_BYTES)
    return call, lambda length: length == ARGUMENT_BYTES


def run_distinct_statements(db):
    item_ids = range(1, DISTINCT_STATEMENT_COUNT + 1)
    queries = cycle([READ_QUERY.replace("$1", str(item_id)) for item_id in item_ids])
    return lambda: db.fetchrow(next(queries)), lambda row: row is not None


def insert_with_executemany(db):
    call = partial(db.executemany, "INSERT INTO sink VALUES ($1, $2)", create_records())
    return call, lambda result: result is None


def copy_records_to_table(db):
    return partial(db.copy_records_to_table, "sink", records=create_records()), COPY_STATUS.__eq__


def copy_from_table(db):
    return lambda: db.copy_from_table("items", output=io.BytesIO()), COPY_STATUS.__eq__


def read_with_timeout(db):
    return partial(db.fetchval, READ_QUERY, 7, timeout=5), lambda item_id: item_id == 7


async def sample_workload(workload, client_factory, context):
    async with client_factory(context.dsn) as db:
        call, is_expected = workload(db)
        require(is_expected(await call()), f"a correct result from {workload.__name__}")
        while True:
            await db.execute("TRUNCATE sink")  # Otherwise it outgrows shared_buffers.
            yield await measure_duration(call)


async def sample_open_and_close(client_factory, context):
    async def read_with_new_client():
        async with client_factory(context.dsn) as db:
            require(await db.fetchval(READ_QUERY, 7) == 7, "the id of item 7")

    while True:
        yield await measure_duration(read_with_new_client)


def build_case(name, sample):
    subjects = "ResilientConnection", "asyncpg"
    return Case(
        table="Large inputs and other calls",
        name=name,
        unit="s",
        subjects={subject: partial(sample, CLIENT_FACTORIES[subject]) for subject in subjects},
        comparisons=[Comparison(*subjects)],
        schema=LARGE_SCHEMA,
        round_count=5,
    )


WORKLOADS = {
    f"fetch {ROW_COUNT:,} rows": fetch_many_rows,
    f"fetch 100 rows of {COLUMN_COUNT:,} columns": fetch_wide_rows,
    "an argument of 1 MB": send_large_argument,
    f"one of {DISTINCT_STATEMENT_COUNT:,} distinct statements": run_distinct_statements,
    f"executemany, {ROW_COUNT:,} rows": insert_with_executemany,
    f"copy_records_to_table, {ROW_COUNT:,} rows": copy_records_to_table,
    f"copy_from_table, {ROW_COUNT:,} rows": copy_from_table,
    "fetchval with a timeout": read_with_timeout,
}
CASES = [
    *(build_case(name, partial(sample_workload, workload)) for name, workload in WORKLOADS.items()),
    build_case("open, read and close", sample_open_and_close),
]
