"""Backoff delays between connection attempts, and the `max_attempts` limit."""

import asyncio
from itertools import islice

import asyncpg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import count_backends, wait_until

from asyncpg_resilient import Backoff, DatabaseUnavailableError, OutcomeUnknownError, ResilientPool


def get_backoff_delays(backoff, count):
    return list(islice(backoff.waits(), count))


def get_retry_delays(events):
    return [event.delay for event in events if event.kind == "retrying"]


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (Backoff(1, 2, 10, jitter=0), [1, 2, 4, 8, 10, 10]),
        (Backoff(5, 1, jitter=0, max_attempts=10), [5] * 6),
        (Backoff(5, 2, 1, jitter=0), [5] * 6),
    ],
)
def test_backoff_delays_grow_up_to_maximum(backoff, expected):
    assert get_backoff_delays(backoff, 6) == expected


def test_backoff_delays_after_many_attempts_do_not_overflow():
    assert get_backoff_delays(Backoff(1, 1e9, 60, jitter=0), 5000)[-1] == 60


@given(st.floats(0.001, 10), st.floats(1, 5), st.floats(0, 100), st.floats(0, 1))
def test_backoff_jitter_shortens_delay_by_at_most_jitter_fraction(initial, factor, maximum, jitter):
    nominal_delays, jittered_delays = (
        get_backoff_delays(Backoff(initial, factor, maximum, j), 20) for j in (0, jitter)
    )
    for nominal_delay, delay in zip(nominal_delays, jittered_delays, strict=True):
        assert nominal_delay * (1 - jitter) <= delay <= nominal_delay


def test_backoff_jitter_differs_between_sequences():
    assert get_backoff_delays(Backoff(), 5) != get_backoff_delays(Backoff(), 5)


def test_default_backoff_delay_is_at_most_20_ms_plus_tenth_of_outage_capped_at_one_second():
    outage = 0
    for delay in get_backoff_delays(Backoff(jitter=0), 100):
        assert delay <= min(0.02 + outage / 10, 1) + 1e-9
        outage += delay


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("initial", -1, ValueError),
        ("initial", "1", TypeError),
        ("factor", 0.5, ValueError),
        ("maximum", float("nan"), ValueError),
        ("jitter", 20, ValueError),
        ("max_attempts", 0, ValueError),
        ("max_attempts", 2.5, ValueError),
    ],
)
def test_backoff_with_invalid_argument_raises_error_naming_parameter(name, value, error):
    with pytest.raises(error, match=name):
        Backoff(**{name: value})


async def test_reconnect_first_attempt_has_no_delay(client_class, proxy):
    async with client_class(proxy.dsn, backoff=Backoff(3600)) as db:
        for _ in range(3):
            await db.fetchval("SELECT 1")
            proxy.cut()
            await wait_until(lambda: proxy.open_connections == 1 and db.is_connected)


async def test_reconnect_of_used_pool_after_losing_unused_session_has_no_delay(
    postgres,
):
    async with ResilientPool(postgres.dsn, min_size=2, max_size=2, backoff=Backoff(3600)) as db:
        postgres.terminate_backends()
        await wait_until(lambda: db.stats().reconnects == 1 and db.stats().idle == 2)
        used_pid = await db.fetchval("SELECT pg_backend_pid()")
        postgres.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            f"WHERE backend_type = 'client backend' AND pid NOT IN ({used_pid}, pg_backend_pid())"
        )
        await wait_until(lambda: db.stats().reconnects == 2, timeout=5)


async def test_reconnect_in_new_outage_restarts_backoff_sequence(client_class, proxy):
    events, loop = [], asyncio.get_running_loop()
    backoff = Backoff(0.01, 2, 0.05, jitter=0)
    async with client_class(proxy.dsn, backoff=backoff, on_event=events.append) as db:
        for _ in range(2):
            await db.fetchval("SELECT 1")
            events.clear()
            start_time = loop.time()
            proxy.refuse()
            await wait_until(lambda: len(get_retry_delays(events)) >= 6)
            assert get_retry_delays(events)[:6] == [0.01, 0.02, 0.04, 0.05, 0.05, 0.05]
            assert loop.time() - start_time >= 0.16  # The first five delays have elapsed.
            proxy.heal()
            await db.wait_connected()


@pytest.mark.parametrize("role_option", ["NOLOGIN", "CONNECTION LIMIT 0"])
async def test_reconnect_after_rejected_login_or_connection_limit_uses_maximum_delay(
    client_class, postgres, role_option
):
    postgres.sql("CREATE ROLE app LOGIN")
    events = []
    backoff = Backoff(0.01, 2, 3600, jitter=0)
    async with client_class(postgres.dsn, user="app", backoff=backoff, on_event=events.append):
        postgres.sql(f"ALTER ROLE app {role_option}")
        postgres.terminate_backends()
        assert await wait_until(lambda: get_retry_delays(events)) == [3600]


async def test_reconnect_with_short_lived_session_does_not_reset_backoff(client_class, proxy):
    events = []

    def cut_each_connection(event):
        events.append(event)
        if event.kind == "connected":
            proxy.cut()

    backoff = Backoff(1, 2, 10, jitter=0)
    async with client_class(
        proxy.dsn, backoff=backoff, background=True, on_event=cut_each_connection
    ):
        await wait_until(lambda: len(get_retry_delays(events)) == 2)
    assert get_retry_delays(events) == [1, 2]
    assert sum(event.kind == "lost" for event in events) == 3


async def test_reconnect_with_many_callers_and_listener_makes_no_extra_attempts(
    client_class, proxy
):
    events = []
    async with client_class(proxy.dsn, backoff=Backoff(3600), on_event=events.append) as db:
        await db.listen("orders", print)
        proxy.refuse()
        await wait_until(lambda: any(e.kind == "retrying" and e.purpose == "query" for e in events))
        accepted_count = proxy.accepted
        calls = [db.fetchval("SELECT 1", timeout=0.2) for _ in range(100)]
        results = await asyncio.gather(*calls, db.listen("more", print), return_exceptions=True)
        assert all(isinstance(result, TimeoutError) for result in results[:100])
        assert proxy.accepted == accepted_count


async def test_reconnect_after_max_attempts_closes_client_and_fails_all_waiters(
    client_class, proxy
):
    events = []
    backoff = Backoff(0.1, 1, jitter=0, max_attempts=3)
    async with (
        client_class(proxy.dsn, backoff=backoff, wait_timeout=None, on_event=events.append) as db,
        db.subscribe("orders") as stream,
    ):
        proxy.refuse()
        await wait_until(lambda: get_retry_delays(events))
        pending_calls = [
            db.fetchval("SELECT 1"),
            anext(stream),
            db.wait_connected(),
            db.wait_closed(),
        ]
        errors = await asyncio.gather(*pending_calls, return_exceptions=True)
        subsequent_calls = [db.execute("SELECT 1"), db.listen("orders", print), db.wait_closed()]
        errors += await asyncio.gather(*subsequent_calls, return_exceptions=True)
        for error in errors:
            assert isinstance(error, DatabaseUnavailableError)
            assert "gave up after 3 attempts" in str(error)
            assert error.__cause__ is not None
        assert db.state == "closed"
        assert not asyncio.current_task().cancelling()

    query_events = [(event.kind, event.attempt) for event in events if event.purpose == "query"]
    assert query_events[2:] == [("retrying", 1), ("retrying", 2), ("gave_up", 3), ("closed", 0)]


async def test_max_attempts_counts_only_consecutive_failures(client_class, proxy):
    def heal_before_last_attempt(event):
        if event.kind == "retrying" and event.attempt == 2:
            proxy.heal()

    async with client_class(
        proxy.dsn, backoff=Backoff(max_attempts=3), on_event=heal_before_last_attempt
    ) as db:
        for outage in range(1, 4):
            proxy.refuse()
            await wait_until(lambda outage=outage: db.stats().reconnects == outage)
            assert await db.fetchval("SELECT 1") == 1


async def test_open_after_max_attempts_raises_and_client_can_reopen(client_class, postgres, proxy):
    proxy.refuse()
    db = client_class(proxy.dsn, backoff=Backoff(max_attempts=3), wait_timeout=None)
    with pytest.raises(DatabaseUnavailableError, match="3 attempts"):
        await db.open()
    assert proxy.accepted == 3
    proxy.heal()
    async with db:
        assert count_backends(postgres) == 1
    await db.wait_closed()
    with pytest.raises(asyncpg.InterfaceError, match="closed"):
        await db.fetchval("SELECT 1")


async def test_lost_write_after_max_attempts_raises_outcome_unknown(client_class, postgres, proxy):
    postgres.sql("CREATE TABLE t (n int)")
    async with client_class(proxy.dsn, backoff=Backoff(max_attempts=2)) as db:
        proxy.cut_at("Query", containing="INSERT", when="answered", then="refuse")
        with pytest.raises(OutcomeUnknownError):
            await db.execute("INSERT INTO t VALUES (1)", idempotent=True)
    assert postgres.sql("SELECT count(*) FROM t") == "1"
