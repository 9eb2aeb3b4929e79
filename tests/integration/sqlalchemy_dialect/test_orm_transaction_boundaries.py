"""`run_transaction` repeats nothing that ran before its first statement or after its COMMIT."""

import asyncpg
import pytest
from orm_support import INSERT_ORDER, build_url, fetch_value
from sqlalchemy import event, exc, text
from support import count_rows

from asyncpg_resilient import OutcomeUnknownError
from asyncpg_resilient.sqlalchemy import run_transaction

RAISE_CONFLICT = text("DO $$ BEGIN RAISE serialization_failure; END $$")


@pytest.mark.parametrize("event_name", ["after_commit", "after_transaction_end"])
async def test_run_transaction_error_in_listener_after_commit_is_not_retried(
    engine, postgres, event_name
):
    def write_audit_record(*_):
        with engine.sync_engine.begin() as conn:
            conn.execute(RAISE_CONFLICT)

    async def place_order(session):
        event.listen(session.sync_session, event_name, write_audit_record, once=True)
        await session.execute(INSERT_ORDER)

    with pytest.raises(asyncpg.InterfaceError, match="has committed") as raised:
        await run_transaction(engine, place_order, max_attempts=2)
    assert isinstance(raised.value.__cause__, exc.DBAPIError)
    assert count_rows(postgres, "orders") == 1


@pytest.mark.parametrize("pipeline", [True, False])
async def test_run_transaction_starting_with_driver_call_applies_it_once(
    create_engine, postgres, pipeline
):
    sessions = []

    async def copy_orders(session):
        sessions.append(session)
        raw_connection = await (await session.connection()).get_raw_connection()
        await raw_connection.driver_connection.copy_records_to_table(
            "orders", records=[("tea",)], columns=["item"]
        )
        if len(sessions) == 1:
            await session.execute(RAISE_CONFLICT)

    await run_transaction(create_engine(connect_args={"pipeline": pipeline}), copy_orders)
    assert (len(sessions), count_rows(postgres, "orders")) == (2, 1)


async def test_run_transaction_with_lost_begin_calls_function_once(create_engine, proxy, postgres):
    engine, sessions = create_engine(connect_args={"pipeline": False}), []

    async def place_order(session):
        sessions.append(session)
        await session.execute(INSERT_ORDER)

    await fetch_value(engine, "SELECT 1")
    cut = proxy.cut_at("Query", containing="BEGIN")
    await run_transaction(engine, place_order)
    assert (cut.count, len(sessions), count_rows(postgres, "orders")) == (1, 1, 1)


async def test_run_transaction_error_in_listener_does_not_replace_unknown_outcome(
    create_engine, proxy, postgres
):
    engine, cuts = create_engine(connect_args={"wait_timeout": 0}), []

    def write_audit_record(*_):
        proxy.heal()
        with create_engine(build_url(postgres.dsn)).sync_engine.begin() as conn:
            conn.execute(RAISE_CONFLICT)

    async def place_order(session):
        await session.execute(INSERT_ORDER)
        if not cuts:
            event.listen(session.sync_session, "after_transaction_end", write_audit_record)
            cuts.append(proxy.cut_at("Query", containing="COMMIT", when="answered", then="refuse"))

    with pytest.raises(OutcomeUnknownError):
        await run_transaction(engine, place_order)
    assert count_rows(postgres, "orders") == 1
