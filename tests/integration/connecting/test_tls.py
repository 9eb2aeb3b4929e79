"""TLS with SCRAM on every kind of session, through faults and changes of password."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
import threading
import traceback

import asyncpg
import pytest
import trustme
from support import FAST_HEALTH_CHECK, count_backends, wait_until

from asyncpg_resilient import Backoff, Gap, OutcomeUnknownError, ResilientConnection
from asyncpg_resilient.testing import Postgres

SECRET = "hunter2"
AUTHORITY, UNTRUSTED_AUTHORITY = trustme.CA(), trustme.CA()
HBA = """local all,replication all trust
hostssl all certified 127.0.0.1/32 cert
hostssl all all 127.0.0.1/32 scram-sha-256
"""
SLEEPING = "wait_event = 'PgSleep'"


@pytest.fixture(scope="module")
def server():
    """A server that accepts only TLS, so each working session is encrypted."""
    settings = {"ssl": True, "ssl_ca_file": "ca.crt", "log_connections": True}
    server = Postgres(settings=settings, password=SECRET)
    certificate = AUTHORITY.issue_cert("127.0.0.1")
    server.write_file("server.crt", certificate.cert_chain_pems[0].bytes())
    server.write_file("server.key", certificate.private_key_pem.bytes())
    server.write_file("ca.crt", AUTHORITY.cert_pem.bytes())
    server.write_file("pg_hba.conf", HBA)
    with server:
        server.sql("CREATE USER certified")
        yield server


@pytest.fixture
def postgres(server):
    yield server
    server.start()
    server.terminate_backends()
    server.sql(f"ALTER USER postgres PASSWORD '{SECRET}'")


@pytest.fixture(autouse=True)
def ca_path(server, monkeypatch, tmp_path):
    """The path of the CA certificate. The system's store contains only an unrelated CA."""
    for name in list(os.environ):
        if name.startswith("PG") and name != "PG_BIN":
            monkeypatch.delenv(name)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "trusted.crt")
    UNTRUSTED_AUTHORITY.cert_pem.write_to_path(tmp_path / "untrusted.crt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "untrusted.crt"))
    return tmp_path / "trusted.crt"


@pytest.fixture
def verified_dsn(proxy, ca_path):
    return f"{proxy.dsn}?sslmode=verify-full&sslrootcert={ca_path}"


class PasswordStore:
    """A `password=` function whose result changes."""

    def __init__(self, postgres):
        self.postgres, self.password = postgres, SECRET

    async def __call__(self):
        return self.password

    def rotate_password(self):
        self.password += "+"
        self.postgres.sql(f"ALTER USER postgres PASSWORD '{self.password}'")


MODES = {
    "prefer": ("", {}),
    "require": ("sslmode=require", {}),
    "verify-ca": ("sslmode=verify-ca&sslrootcert={ca_path}", {}),
    "verify-full": ("sslmode=verify-full&sslrootcert={ca_path}", {}),
    "system": ("sslrootcert=system", {}),
    "true": ("", {"ssl": True}),
    "context": ("", {}),
    "direct": ("sslmode=verify-full&sslrootcert={ca_path}&sslnegotiation=direct", {}),
}


@pytest.mark.parametrize("mode", MODES)
async def test_every_session_kind_uses_tls_and_current_password(
    client_class, postgres, proxy, ca_path, monkeypatch, caplog, mode
):
    caplog.set_level(logging.DEBUG, "asyncpg_resilient")
    parameters, options = MODES[mode]
    if mode in ("system", "true"):
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    if mode == "context":
        options = {"ssl": ssl.create_default_context(cafile=ca_path)}
    store, events = PasswordStore(postgres), []
    dsn = f"{proxy.dsn.replace(f':{SECRET}', '')}?{parameters.format(ca_path=ca_path)}"
    db = client_class(
        dsn, password=store, on_event=events.append, wait_timeout=5, **FAST_HEALTH_CHECK, **options
    )
    if mode == "direct" and int(postgres.sql("SHOW server_version_num")) < 170000:
        # An older server rejects the handshake as an invalid packet. There is no fallback.
        with pytest.raises((asyncpg.PostgresConnectionError, OSError)):
            await client_class(dsn, password=store, wait_timeout=0).open()
        return

    async with db, db.subscribe("orders") as stream:
        # Query and LISTEN.
        store.rotate_password()
        postgres.terminate_backends()
        assert isinstance(await anext(stream), Gap)
        await db.notify("orders", "back")
        assert (await anext(stream)).payload == "back"

        # A cancel request. The session stays open.
        store.rotate_password()
        pid = await db.fetchval("SELECT pg_backend_pid()")
        sleeping = asyncio.create_task(db.execute("SELECT pg_sleep(60)"))
        await wait_until(lambda: count_backends(postgres, SLEEPING))
        sleeping.cancel()
        await wait_until(lambda: not count_backends(postgres, SLEEPING))
        assert count_backends(postgres, f"pid = {pid}")

        # The stall probe, which must log in to see that the backend is gone.
        sleeping = asyncio.create_task(db.execute("SELECT pg_sleep(60)", idempotent=False))
        await wait_until(lambda: count_backends(postgres, SLEEPING))
        store.rotate_password()
        proxy.black_hole()
        postgres.terminate_backends()
        with pytest.raises(OutcomeUnknownError) as caught:
            await sleeping
    assert "its backend is gone" in "".join(traceback.format_exception(caught.value))
    assert SECRET not in caplog.text + repr(events) + repr(db.stats())


async def test_stall_probe_uses_rotated_password_from_dsn_function(
    client_class, postgres, proxy, verified_dsn
):
    store = PasswordStore(postgres)
    async with client_class(
        lambda: verified_dsn.replace(SECRET, store.password), **FAST_HEALTH_CHECK
    ) as db:
        store.rotate_password()
        sleeping = asyncio.create_task(db.execute("SELECT pg_sleep(60)", idempotent=False))
        await wait_until(lambda: count_backends(postgres, SLEEPING))
        proxy.black_hole()
        postgres.terminate_backends()
        with pytest.raises(OutcomeUnknownError):
            await asyncio.wait_for(sleeping, 10)


async def test_reconnect_calls_password_function_again_after_failure(
    client_class, postgres, verified_dsn
):
    passwords = [SECRET]

    def password():
        if passwords[-1] is None:
            raise LookupError("the store is sealed")
        return passwords[-1]

    async with client_class(verified_dsn, password=password, backoff=Backoff(maximum=0.05)) as db:
        postgres.sql("ALTER USER postgres PASSWORD 'new'")
        postgres.terminate_backends()
        await wait_until(lambda: isinstance(db.stats().last_error, asyncpg.InvalidPasswordError))
        passwords.append(None)
        await wait_until(lambda: isinstance(db.stats().last_error, LookupError))
        passwords.append("new")
        assert await db.fetchval("SELECT 1") == 1


@pytest.mark.parametrize("mode", ["prefer", "require"])
async def test_sslkeylogfile_receives_session_keys(postgres, tmp_path, mode):
    path = tmp_path / "keys.log"
    async with ResilientConnection(f"{postgres.dsn}?sslmode={mode}&sslkeylogfile={path}"):
        assert "CLIENT_" in path.read_text()


async def test_open_with_wrong_password_makes_one_login_with_sslmode_prefer(proxy):
    with pytest.raises(asyncpg.InvalidPasswordError):
        await ResilientConnection(f"{proxy.dsn}?sslmode=prefer", password="wrong").open()
    assert proxy.accepted == 1


# Verification.


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ("sslmode=verify-full&sslrootcert={untrusted}", {}),
        ("sslmode=verify-ca&sslrootcert={untrusted}", {}),
        ("sslmode=require&sslrootcert={untrusted}", {}),
        ("sslrootcert=system", {}),
        ("", {"ssl": True}),
    ],
)
async def test_open_with_untrusted_certificate_fails_before_sending_password(
    client_class, postgres, tmp_path, parameters, options
):
    login_count = postgres.log.count("connection authenticated: identity")
    dsn = f"{postgres.dsn}?{parameters.format(untrusted=tmp_path / 'untrusted.crt')}"
    with pytest.raises(ssl.SSLCertVerificationError):
        await client_class(dsn, wait_timeout=None, **options).open()
    assert postgres.log.count("connection authenticated: identity") == login_count


async def test_ssl_true_uses_root_certificate_from_dsn(postgres, ca_path, tmp_path, monkeypatch):
    async with ResilientConnection(f"{postgres.dsn}?sslrootcert={ca_path}", ssl=True) as db:
        assert db.is_connected
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    with pytest.raises(ssl.SSLCertVerificationError):
        await ResilientConnection(
            f"{postgres.dsn}?sslrootcert={tmp_path}/untrusted.crt", ssl=True
        ).open()


@pytest.mark.parametrize("source", ["{ca_path}&sslmode=verify-full", "system"])
async def test_verify_full_checks_host_name_not_hostaddr(postgres, ca_path, monkeypatch, source):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    dsn = f"{postgres.dsn}?host=localhost&hostaddr={postgres.host}&sslrootcert="
    with pytest.raises(ssl.SSLCertVerificationError, match="localhost"):
        await ResilientConnection(dsn + source.format(ca_path=ca_path)).open()
    async with ResilientConnection(f"{dsn}{ca_path}&sslmode=verify-ca") as db:
        assert db.is_connected


async def test_cancel_request_uses_hostaddr(client_class, postgres):
    with socket.socket() as closed_port:  # Bound but not listening, so `host` is unreachable.
        closed_port.bind(("127.0.0.2", postgres.port))
        async with client_class(
            f"{postgres.dsn}?host=127.0.0.2&hostaddr={postgres.host}&sslmode=require"
        ) as db:
            pid = await db.fetchval("SELECT pg_backend_pid()")
            with pytest.raises(TimeoutError):
                await db.execute("SELECT pg_sleep(60)", timeout=0.2)
            await wait_until(lambda: not count_backends(postgres, SLEEPING))
            assert count_backends(postgres, f"pid = {pid}")


@pytest.mark.parametrize(
    ("parameters", "error", "expected"),
    [
        ("sslmode=verify-full", asyncpg.ClientConfigurationError, "root certificate"),
        ("sslmode=require&sslrootcert={missing}", asyncpg.ClientConfigurationError, "sslrootcert"),
        ("sslmode=require&sslcert={missing}", asyncpg.ClientConfigurationError, "sslcert"),
        ("sslcert={missing}", asyncpg.ClientConfigurationError, "sslcert"),
        ("sslnegotiation=direct", asyncpg.ClientConfigurationError, "sslmode=require"),
        ("sslmode=disable", asyncpg.InvalidAuthorizationSpecificationError, "no encryption"),
    ],
)
async def test_open_with_invalid_tls_option_fails_immediately(
    postgres, tmp_path, parameters, error, expected
):
    dsn = f"{postgres.dsn}?{parameters.format(missing=tmp_path / 'missing.crt')}"
    with pytest.raises(error, match=expected):
        await ResilientConnection(dsn, wait_timeout=3).open()


@pytest.mark.parametrize("options", [{}, {"ssl": True}])
async def test_reconnect_reloads_certificates(postgres, ca_path, tmp_path, options):
    certificate_path = tmp_path / "client.pem"
    AUTHORITY.issue_cert("a", common_name="certified").private_key_and_cert_chain_pem.write_to_path(
        certificate_path
    )
    valid_certificate = certificate_path.read_bytes()
    dsn = f"{postgres.dsn}?user=certified&sslmode=verify-full&sslrootcert={ca_path}"
    dsn += f"&sslcert={certificate_path}"
    async with ResilientConnection(dsn, backoff=Backoff(maximum=0.05), **options) as db:
        certificate_path.write_text("half written")
        postgres.terminate_backends()
        await wait_until(lambda: "sslcert" in str(db.stats().last_error))
        certificate_path.write_bytes(valid_certificate)
        assert await db.fetchval("SELECT current_user") == "certified"


@pytest.mark.parametrize("mode", ["verify-full", "system", "true"])
async def test_reconnect_loads_certificates_outside_event_loop(
    client_class, postgres, ca_path, monkeypatch, mode
):
    threads, load = [], ssl.SSLContext.__new__

    def record_thread(cls, *arguments, **keywords):
        threads.append(threading.current_thread())
        return load(cls, *arguments, **keywords)

    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    monkeypatch.setattr(ssl.SSLContext, "__new__", record_thread)
    parameters, options = MODES[mode]
    async with client_class(
        f"{postgres.dsn}?{parameters.format(ca_path=ca_path)}", **FAST_HEALTH_CHECK, **options
    ) as db:
        await db.listen("orders", print)
        postgres.terminate_backends()
        await wait_until(lambda: db.stats().reconnects >= 2)
        await db.execute("SELECT pg_sleep(0.5)")  # Long enough for a stall probe.
    assert threads
    assert threading.current_thread() not in threads


# Faults.


@pytest.mark.parametrize("fault", ["reset", "silence", "restart", "crash"])
async def test_read_and_listen_survive_fault(client_class, postgres, proxy, verified_dsn, fault):
    async with (
        client_class(verified_dsn, **FAST_HEALTH_CHECK) as db,
        db.subscribe("orders") as stream,
    ):
        async with contextlib.AsyncExitStack() as stack:
            holder = await asyncpg.connect(
                host=str(postgres.socket_dir), port=postgres.port, user="postgres"
            )
            stack.callback(holder.terminate)
            await holder.execute("CREATE TABLE IF NOT EXISTS t AS SELECT 42 AS n; CHECKPOINT")
            await holder.execute("BEGIN; LOCK t")
            reading = asyncio.create_task(db.fetchval("TABLE t"))
            await wait_until(lambda: count_backends(postgres, "wait_event_type = 'Lock'"))
            if fault == "reset":
                proxy.cut()
            elif fault == "silence":
                proxy.black_hole()
            elif fault == "restart":
                postgres.restart()
            else:
                postgres.crash()
                await asyncio.to_thread(postgres.start)
        assert await reading == 42
        assert isinstance(await anext(stream), Gap)
        await db.wait_connected()
        await db.notify("orders", "back")
        while isinstance(item := await anext(stream), Gap):
            pass
        assert item.payload == "back"


async def test_write_after_idle_disconnect_is_sent_once(client_class, postgres):
    postgres.sql("DROP TABLE IF EXISTS w; CREATE TABLE w (n int)")
    async with client_class(f"{postgres.dsn}?sslmode=require") as db:
        for number in range(10):
            postgres.terminate_backends()  # Blocks the event loop.
            await db.execute("INSERT INTO w VALUES ($1)", number)
    assert postgres.sql("SELECT count(*) FROM w") == "10"


@pytest.mark.parametrize("call", ["executemany", "copy"])
async def test_upload_blocked_on_full_buffer_fails_at_disconnect(
    client_class, postgres, proxy, verified_dsn, call
):
    postgres.sql("DROP TABLE IF EXISTS big; CREATE TABLE big (text text)")
    sent = 0

    def generate_rows():
        nonlocal sent
        proxy.black_hole()
        for sent in range(2000):
            yield (f"{sent:0100000}",)

    async with client_class(verified_dsn) as db:
        upload = asyncio.create_task(
            db.executemany("INSERT INTO big VALUES ($1)", generate_rows())
            if call == "executemany"
            else db.copy_records_to_table("big", records=generate_rows())
        )
        await wait_until(lambda: sent)
        assert sent < 1999  # TLS propagates the backpressure.
        proxy.cut()
        with pytest.raises((OutcomeUnknownError, asyncpg.PostgresConnectionError)):
            await upload
        assert await db.fetchval("SELECT count(*) FROM big") == 0


async def test_concurrent_large_results_and_notifications_arrive_complete(
    client_class, postgres, verified_dsn
):
    async with client_class(verified_dsn) as db, db.subscribe("orders") as stream:
        results = await asyncio.gather(
            db.execute(
                "SELECT pg_notify('orders', lpad(n::text, 7000)) FROM generate_series(1, 500) n"
            ),
            *(db.fetchval("SELECT repeat($1, 3000000)", letter) for letter in "abc"),
        )
        assert results[1:] == [letter * 3_000_000 for letter in "abc"]
        assert [int((await anext(stream)).payload) for _ in range(500)] == list(range(1, 501))


async def test_close_with_unresponsive_peer_skips_tls_shutdown(client_class, proxy, verified_dsn):
    async with client_class(verified_dsn, health_check_interval=None) as db:
        await db.listen("orders", print)
        proxy.black_hole(new=True)
        with pytest.raises(TimeoutError):
            await db.execute("SELECT pg_sleep(60)", timeout=0.1)
        await asyncio.wait_for(db.close(), 20)  # TLS alone would wait for 30 s


@pytest.mark.parametrize("interruption", ["cancel", "reset"])
async def test_interrupted_handshake_leaks_nothing(
    client_class, postgres, proxy, verified_dsn, interruption
):
    proxy.delay(0.002)
    for step in range(20):
        db, accepted = client_class(verified_dsn), proxy.accepted
        opening = asyncio.create_task(db.open())
        await wait_until(lambda accepted=accepted: proxy.accepted > accepted)
        await asyncio.sleep(0.0015 * step)
        if interruption == "cancel":
            opening.cancel()
            await asyncio.wait([opening])
        else:
            proxy.cut()
            await opening
            assert await db.fetchval("SELECT 1") == 1
        await db.close()
    await wait_until(lambda: proxy.open_connections == 0 and count_backends(postgres) == 0)
