"""`open()` waits for an unavailable server, and raises a permanent error immediately."""

import asyncio
import socket
import ssl

import asyncpg
import pytest
import trustme
from support import BACKEND_PID_QUERY, count_backends, create_tls_server, wait_until

from asyncpg_resilient import Backoff, ConnectionState, DatabaseUnavailableError
from asyncpg_resilient.testing import Postgres

FAST_BACKOFF = Backoff(0.01, 1, 0.01)


def test_client_created_without_event_loop_can_reopen_on_another_loop(client_class, postgres):
    db = client_class(postgres.dsn)
    assert db.state is ConnectionState.closed

    async def get_backend_pid():
        async with db:
            return await db.fetchval(BACKEND_PID_QUERY)

    assert asyncio.run(get_backend_pid()) != asyncio.run(get_backend_pid())


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("dsn", b"postgresql://", TypeError),
        ("listen_dsn", 5432, TypeError),
        ("health_check_interval", 0, ValueError),
        ("health_check_interval", "3", TypeError),
        ("health_check_timeout", None, TypeError),
        ("wait_timeout", -1, ValueError),
        ("wait_timeout", float("nan"), ValueError),
        ("timeout", 0, ValueError),
        ("backoff", 5, TypeError),
        ("init", "SET x = 1", TypeError),
        ("on_event", [], TypeError),
        ("pasword", "x", TypeError),
    ],
)
def test_constructor_with_invalid_argument_raises_error_naming_parameter(
    client_class, argument, value, error
):
    with pytest.raises(error, match=argument):
        client_class(**{argument: value})


async def test_open_returns_connected_client(client_class, postgres):
    db = client_class(postgres.dsn)
    with pytest.raises(asyncpg.InterfaceError, match="not open"):
        await db.fetchval("SELECT 1")
    assert await db.open() is db
    assert (db.state, db.is_connected, count_backends(postgres)) == ("connected", True, 1)
    with pytest.raises(asyncpg.InterfaceError, match="open already"):
        await db.open()
    assert await db.fetchval("SELECT 1") == 1
    await db.close()


@pytest.mark.parametrize("method", ["fetchval", "wait_closed", "close"])
async def test_call_from_another_event_loop_raises_interface_error(db, method):
    async def call_method():
        async with asyncio.timeout(5):
            await getattr(db, method)(*["SELECT 1"] * (method == "fetchval"))

    with pytest.raises(asyncpg.InterfaceError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, call_method())
    assert await db.fetchval("SELECT 1") == 1


@pytest.mark.parametrize(
    "dsn_template",
    [
        "postgres://postgres@{host}:{port}/postgres?application_name=shop",
        " postgresql+asyncpg://postgres@{host}:{port}/postgres?application_name=shop\n",
        "host={host} port={port} user=postgres dbname=postgres application_name='shop'",
    ],
)
async def test_open_accepts_url_or_keyword_value_dsn(client_class, postgres, dsn_template):
    async with client_class(dsn_template.format(host=postgres.host, port=postgres.port)) as db:
        assert await db.fetchval("SHOW application_name") == "shop"


async def test_open_with_stopped_server_waits_until_it_starts(client_class, postgres):
    postgres.stop()
    events = []
    db = client_class(postgres.dsn, on_event=events.append)
    open_task = asyncio.create_task(db.open())
    await wait_until(lambda: len(events) >= 3)
    assert (db.state, open_task.done()) == ("connecting", False)
    await asyncio.to_thread(postgres.start)
    await open_task
    assert await db.fetchval("SELECT 1") == 1
    assert db.stats().reconnects == 0
    await db.close()


async def test_open_after_wait_timeout_raises_with_original_cause(client_class, postgres):
    postgres.stop()
    db = client_class(postgres.dsn, wait_timeout=0.3)
    with pytest.raises(
        DatabaseUnavailableError, match=f"{postgres.host}:{postgres.port}"
    ) as caught:
        await db.open()
    assert isinstance(caught.value.__cause__, ConnectionRefusedError)
    assert db.state == "closed"


async def test_open_with_unresponsive_host_raises_error_naming_address(client_class, proxy):
    proxy.black_hole(new=True)
    with pytest.raises(DatabaseUnavailableError, match=r"127\.0\.0\.1:\d+"):
        await client_class(proxy.dsn, wait_timeout=0.3).open()


async def test_open_with_zero_wait_timeout_makes_one_complete_attempt(client_class, proxy):
    proxy.delay(0.02)
    async with client_class(proxy.dsn, wait_timeout=0) as db:
        assert db.is_connected
    proxy.refuse()
    with pytest.raises(DatabaseUnavailableError):
        await client_class(proxy.dsn, wait_timeout=0, backoff=Backoff(0)).open()
    assert proxy.accepted == 2


async def raise_key_error(conn):
    raise KeyError("a bug")


async def execute_invalid_sql(conn):
    await conn.execute("SELEC 1")


async def begin_transaction(conn):
    await conn.execute("BEGIN")


PERMANENT_ERRORS = {
    "database": ({"database": "missing"}, asyncpg.InvalidCatalogNameError, "missing"),
    "user": ({"user": "nobody"}, asyncpg.InvalidAuthorizationSpecificationError, "nobody"),
    "setting": ({"server_settings": {"wrk_mem": "1"}}, asyncpg.UndefinedObjectError, "wrk_mem"),
    "value": ({"server_settings": {"work_mem": "x"}}, asyncpg.InvalidParameterValueError, "work_m"),
    "no TLS": ({"ssl": "require"}, ConnectionError, "SSL"),
    "asyncpg argument": ({"command_timeout": -1}, ValueError, "command_timeout"),
    "bug in init": ({"init": raise_key_error}, KeyError, "a bug"),
    "SQL in init": ({"init": execute_invalid_sql}, asyncpg.PostgresSyntaxError, "SELEC"),
    "BEGIN in init": ({"init": begin_transaction}, asyncpg.InterfaceError, "transaction open"),
}


@pytest.mark.parametrize("case_name", PERMANENT_ERRORS)
async def test_open_with_permanent_error_raises_it_after_one_attempt(
    client_class, postgres, proxy, case_name
):
    arguments, error, expected_message = PERMANENT_ERRORS[case_name]
    db = client_class(proxy.dsn, wait_timeout=None, **arguments)
    with pytest.raises(error, match=expected_message):
        await db.open()
    assert db.state == "closed"
    assert proxy.accepted <= 2  # asyncpg retries a rejected login once without TLS.
    await wait_until(lambda: count_backends(postgres) == 0)


@pytest.mark.parametrize("backoff", [Backoff(), Backoff(max_attempts=1)], ids=["default", "once"])
async def test_open_with_wrong_password_raises_invalid_password_error(client_class, backoff):
    with Postgres(password="right") as postgres, pytest.raises(asyncpg.InvalidPasswordError):
        await client_class(
            postgres.dsn, password="wrong", wait_timeout=None, backoff=backoff
        ).open()


async def test_open_with_untrusted_certificate_raises_verification_error(client_class):
    postgres = create_tls_server()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trustme.CA().configure_trust(context)
    with postgres, pytest.raises(ssl.SSLCertVerificationError):
        await client_class(postgres.dsn, ssl=context, wait_timeout=None).open()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("dsn_template", "expected_message"),
    [
        ("mysql://{host}:{port}/shop", "mysql"),
        ("{host}:{port}/shop", "invalid DSN"),
        ("postgresql://{host}:{port}/shop?channel_binding=require", "channel_binding"),
    ],
)
async def test_open_with_invalid_dsn_raises_configuration_error_naming_cause(
    client_class, postgres, dsn_template, expected_message, background
):
    db = client_class(
        dsn_template.format(host=postgres.host, port=postgres.port), background=background
    )
    with pytest.raises(asyncpg.ClientConfigurationError, match=expected_message):
        await db.open()
    assert db.state == "closed"


async def test_background_open_returns_immediately_and_calls_wait(client_class, proxy):
    proxy.refuse()
    async with client_class(proxy.dsn, background=True) as db:
        assert (db.state, db.is_connected) == ("connecting", False)
        call = asyncio.create_task(db.fetchval("SELECT 1"))
        await wait_until(lambda: proxy.accepted >= 3)
        proxy.heal()
        await db.wait_connected()
        assert await call == 1


async def test_background_open_with_permanent_error_logs_once_and_retries(
    client_class, postgres, caplog
):
    events = []
    arguments = {"background": True, "backoff": FAST_BACKOFF, "on_event": events.append}
    async with client_class(postgres.dsn, database="later", **arguments) as db:
        await wait_until(lambda: len(events) >= 3)
        assert isinstance(db.stats().last_error, asyncpg.InvalidCatalogNameError)
        assert [record.levelname for record in caplog.records] == ["ERROR"]
        postgres.sql("CREATE DATABASE later")
        assert await db.fetchval("SELECT current_database()") == "later"


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_dsn_function_is_called_before_each_attempt(client_class, proxy, kind):
    dsn_calls = []

    def get_dsn():
        dsn_calls.append(True)
        if len(dsn_calls) == 3:
            proxy.heal()
        return f"{proxy.dsn}?application_name=attempt{len(dsn_calls)}"

    async def get_dsn_async():
        return get_dsn()

    proxy.refuse()
    async with client_class(get_dsn if kind == "sync" else get_dsn_async) as db:
        assert await db.fetchval("SHOW application_name") == "attempt3"


async def test_dsn_function_with_network_error_is_retried(client_class, postgres):
    failures = [socket.gaierror("no such name yet"), ConnectionRefusedError(), TimeoutError()]

    def get_dsn():
        if failures:
            raise failures.pop()
        return postgres.dsn

    async with client_class(get_dsn) as db:
        assert db.is_connected and not failures


async def test_dsn_function_with_key_error_fails_open(client_class):
    with pytest.raises(KeyError, match="DATABASE_URL"):
        await client_class(lambda: {}["DATABASE_URL"], wait_timeout=None).open()


@pytest.mark.parametrize("blocked_phase", ["dsn", "network", "init"])
async def test_connect_timeout_applies_to_each_phase_of_attempt(
    client_class, postgres, proxy, blocked_phase
):
    events = []

    async def block_first_attempt(phase):
        if phase == blocked_phase and not events:
            await asyncio.Event().wait()

    async def dsn():
        await block_first_attempt("dsn")
        return proxy.dsn

    def on_event(event):
        events.append(event)
        proxy.heal()

    if blocked_phase == "network":
        proxy.black_hole(new=True)
    async with client_class(
        dsn, init=lambda _: block_first_attempt("init"), timeout=0.5, on_event=on_event
    ):
        assert events[0].kind == "retrying"
        assert isinstance(events[0].error, TimeoutError)
        await wait_until(lambda: count_backends(postgres) == 1)


async def test_open_with_disconnect_during_init_is_retried(client_class, proxy):
    async def init(conn):
        await conn.execute("SET statement_timeout = 1234")

    cut = proxy.cut_at("Query", containing="1234", when="after", times=2)
    async with client_class(proxy.dsn, init=init) as db:
        assert await db.fetchval("SHOW statement_timeout") == "1234ms"
    assert cut.count == 2


CLIENT_CALLS = {
    "query": lambda db: db.fetchval("SELECT 1"),
    "task": lambda db: asyncio.gather(db.fetchval("SELECT 1")),
    "transaction": lambda db: db.transaction().__aenter__(),
    "listen": lambda db: db.listen("orders", print),
    "wait_connected": lambda db: db.wait_connected(),
}


@pytest.mark.parametrize("call_name", CLIENT_CALLS)
@pytest.mark.parametrize("phase", ["dsn", "init"])
async def test_client_call_from_own_dsn_or_init_function_raises_interface_error(
    client_class, proxy, phase, call_name
):
    async def call_client(*conn):
        await CLIENT_CALLS[call_name](db)

    db = client_class(**{"dsn": proxy.dsn, "wait_timeout": None, phase: call_client})
    with pytest.raises(asyncpg.InterfaceError, match="inside its own"):
        await db.open()


async def test_init_can_use_another_client(client_class, db, postgres):
    results = []

    async def init(conn):
        results.append(await db.fetchval("SELECT 1"))

    async with client_class(postgres.dsn, init=init):
        assert results == [1]


@pytest.mark.parametrize("interruption", ["cancel", "close"])
async def test_open_interrupted_by_cancel_or_close_leaks_no_backend(
    client_class, postgres, interruption
):
    init_started = asyncio.Event()

    async def init(conn):
        init_started.set()
        await asyncio.Event().wait()

    db = client_class(postgres.dsn, init=init, timeout=60)
    open_task = asyncio.create_task(db.open())
    await init_started.wait()
    if interruption == "cancel":
        open_task.cancel()
    else:
        await db.close()
    with pytest.raises(
        asyncio.CancelledError if interruption == "cancel" else asyncpg.InterfaceError
    ):
        await open_task
    assert db.state == "closed"
    await wait_until(lambda: count_backends(postgres) == 0)
