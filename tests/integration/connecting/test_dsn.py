"""Each form of DSN either connects, or raises an error that does not contain the password."""

import asyncio
import logging
import os
import socket
import traceback
from urllib.parse import quote

import asyncpg
import psutil
import pytest
from asyncpg import ClientConfigurationError
from support import count_backends, wait_until

from asyncpg_resilient import (
    DatabaseUnavailableError,
    PoolTimeoutError,
    ResilientConnection,
    ResilientPool,
)
from asyncpg_resilient._config.plan import build_connect_plan
from asyncpg_resilient.testing import Postgres

SECRET = "hunter2"
SPECIAL_PASSWORD = f"{SECRET} @:/?#&=%+'\\é"


@pytest.fixture(scope="module")
def postgres():
    with Postgres(password="not used") as server:
        literal = SPECIAL_PASSWORD.replace("'", "''")
        server.sql(
            f"""CREATE DATABASE shop; CREATE USER app PASSWORD '{SECRET}';
            CREATE USER "app@server" PASSWORD '{SECRET}'; CREATE USER "app.ref" PASSWORD '{SECRET}';
            CREATE USER special PASSWORD '{literal}'; CREATE USER raw PASSWORD 'a@b#c?d:e%f+[g]'"""
        )
        yield server


@pytest.fixture(autouse=True)
def clean_environment(postgres, monkeypatch, tmp_path):
    """Remove the developer's settings, so that a DSN without a host reaches no other server."""
    for name in list(os.environ):
        if name.startswith("PG") and name != "PG_BIN":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PGHOST", str(tmp_path))


@pytest.fixture
def dsn(postgres):
    return f"postgresql://app:{SECRET}@{postgres.host}:{postgres.port}/shop"


def format_dsn(template, postgres):
    return template.format(
        at=f"{postgres.host}:{postgres.port}",
        host=postgres.host,
        port=postgres.port,
        dir=postgres.socket_dir,
        encoded_dir=quote(str(postgres.socket_dir), safe=""),
        pw=SECRET,
    )


async def fetch_row(dsn, query="SELECT current_user, current_database()", **options):
    async with ResilientConnection(dsn, wait_timeout=0, **options) as db:
        return tuple(await db.fetchrow(query))


def format_full_error(error):
    return "".join(traceback.format_exception(error)) + repr(error)


FORMS = {
    "postgres": "postgres://app:{pw}@{at}/shop",
    "capitals": "POSTGRESQL://app:{pw}@{at}/shop",
    "sqlalchemy": "postgresql+asyncpg://app:{pw}@{at}/shop?prepared_statement_cache_size=0",
    "sqlalchemy psycopg": "postgresql+psycopg2://app:{pw}@{at}/shop?client_encoding=utf8",
    "sqlalchemy host": "postgresql+asyncpg://app:{pw}@/shop?host={at}",
    "whitespace": " \tpostgresql://app:{pw}@{at}/shop\r\n",
    "quoted": "'postgresql://app:{pw}@{at}/shop'\n",
    "parameters": "postgresql://?host={host}&port={port}&user=app&password={pw}&dbname=shop&",
    "prisma": "postgresql://app:{pw}@{at}/shop?pgbouncer=true&connection_limit=1&pool_timeout=9",
    "no-op": "postgresql://app:{pw}@{at}/shop?channel_binding=prefer&gssencmode=disable&sslsni=1",
    "pairs": "host={host} port={port} dbname=shop user=app password={pw}",
    "pair spacing": "host = {host}\n port='{port}' dbname=shop\tuser=app options='' password={pw}",
    "heroku pairs": '"dbname=shop host={host} port={port} user=app password={pw}"',
    "hostaddr": "hostaddr={host} port={port} dbname=shop user=app password={pw}",
    "socket pairs": "host={dir} port={port} dbname=shop user=app keepalives_idle=30",
    "socket parameter": "postgresql://app@/shop?host={dir}&port={port}",
    "socket as host": "postgresql://app@{encoded_dir}:{port}/shop?sslmode=require",
}


@pytest.mark.parametrize("form", FORMS)
async def test_open_with_each_dsn_form_queries_and_listens(postgres, form):
    async with (
        ResilientConnection(format_dsn(FORMS[form], postgres)) as db,
        db.subscribe("c") as stream,
    ):
        await db.execute("SELECT pg_notify('c', current_user || ' ' || current_database())")
        assert (await anext(stream)).payload == "app shop"


@pytest.mark.parametrize(
    ("template", "user"),
    [
        ("postgresql://special:" + quote(SPECIAL_PASSWORD, safe="") + "@{at}/shop", "special"),
        ("postgresql://special@{at}/shop?password=" + quote(SPECIAL_PASSWORD, safe="+"), "special"),
        (
            r"host={host} port={port} dbname=shop user=special password='{pw} @:/?#&=%+\'\\é'",
            "special",
        ),
        ("postgresql://raw:a@b#c?d:e%f+[g]@{at}/shop", "raw"),
        ("postgresql://app@server:{pw}@{at}/shop", "app@server"),
        ("postgresql://{at}/shop?user=app@server&password={pw}", "app@server"),
        ("postgresql://app.ref:{pw}@{at}/shop?supa=base-pooler.x", "app.ref"),
    ],
)
async def test_open_with_special_characters_in_credentials_logs_in(postgres, template, user):
    assert await fetch_row(format_dsn(template, postgres)) == (user, "shop")


@pytest.mark.parametrize(
    "template", ["postgresql://app:{}@[::1]:{}/shop", "password={} host=::1 port={} user=app"]
)
async def test_open_with_ipv6_address_connects(postgres, template):
    async def copy_stream(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def relay_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection(postgres.host, postgres.port)
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    async with await asyncio.start_server(relay_connection, "::1", 0) as server:
        text = template.format(SECRET, server.sockets[0].getsockname()[1])
        assert await fetch_row(text, database="shop") == ("app", "shop")
    await wait_until(lambda: count_backends(postgres) == 0)


# Other sources.


async def test_open_without_dsn_uses_environment(postgres, monkeypatch):
    variables = {
        "PGHOST": postgres.host,
        "PGPORT": str(postgres.port),
        "PGUSER": "app",
        "PGPASSWORD": SECRET,
        "PGDATABASE": "shop",
        "PGAPPNAME": "from env",
        "PGOPTIONS": "-c work_mem=7MB",
        "PGTZ": "Etc/GMT-3",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    query = """SELECT current_user, current_database(), current_setting('application_name'),
        current_setting('work_mem'), current_setting('timezone')"""
    assert await fetch_row(None, query) == ("app", "shop", "from env", "7MB", "Etc/GMT-3")


@pytest.mark.parametrize("source", ["pairs", "url", "keyword", "variable"])
async def test_open_with_service_reads_service_file(postgres, monkeypatch, tmp_path, source):
    (tmp_path / ".pg_service.conf").write_text(
        f"# a comment\n[shop]\nhost={postgres.host}\nport={postgres.port}\ndbname=shop\n"
        f"user=special\npassword={SPECIAL_PASSWORD}\nkeepalives_idle=30\n\n[other]\nuser=nobody\n"
    )
    if source == "variable":
        monkeypatch.setenv("PGSERVICE", "shop")
    text = {"pairs": "service=shop", "url": "postgresql://?service=shop"}.get(source)
    options = {"service": "shop"} if source == "keyword" else {}
    assert await fetch_row(text, **options) == ("special", "shop")


async def test_open_prefers_keywords_then_dsn_then_service_then_environment(
    dsn, monkeypatch, tmp_path
):
    (tmp_path / "services").write_text("[s]\napplication_name=service\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    show = "SHOW application_name"
    assert await fetch_row(f"{dsn}?fallback_application_name=fallback", show) == ("fallback",)
    monkeypatch.setenv("PGAPPNAME", "env")
    assert await fetch_row(f"{dsn}?fallback_application_name=fallback", show) == ("env",)
    assert await fetch_row(f"{dsn}?service=s", show) == ("service",)
    both = f"{dsn}?service=s&application_name=dsn"
    assert await fetch_row(both, show) == ("dsn",)
    assert await fetch_row(both, show, server_settings={"application_name": "keyword"}) == (
        "keyword",
    )
    assert await fetch_row(both, user="app.ref", database="postgres") == ("app.ref", "postgres")


@pytest.mark.parametrize("content", ["[other]\n", f"password={SECRET}\n", f"[s]\n{SECRET}\n"])
async def test_open_with_missing_or_malformed_service_names_it(tmp_path, content):
    (tmp_path / ".pg_service.conf").write_text(content)
    with pytest.raises(ClientConfigurationError, match=r"service 's'.*pg_service") as caught:
        await fetch_row("service=s")
    assert SECRET not in format_full_error(caught.value)


async def test_open_without_password_reads_password_file(postgres, tmp_path):
    (tmp_path / ".pgpass").write_text(f"{postgres.host}:{postgres.port}:shop:app:{SECRET}\n")
    (tmp_path / ".pgpass").chmod(0o600)
    assert await fetch_row(format_dsn("postgresql://app@{at}/shop", postgres)) == ("app", "shop")


# Client options.


def get_socket_options(postgres):
    """Return the keepalive options of each socket that this process has to `postgres`."""
    results = []
    for conn in psutil.Process().net_connections("tcp"):
        if conn.raddr and conn.raddr.port == postgres.port:
            with socket.socket(fileno=os.dup(conn.fd)) as sock:
                names = ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT")
                tcp = [sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, n)) for n in names]
                results.append((sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), *tcp))
    return results


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("", (1, 15, 5, 3, 0)),
        ("keepalives=0", (0, 15, 5, 3, 0)),
        (
            "keepalives_idle=30&keepalives_interval=7&keepalives_count=9&tcp_user_timeout=40000",
            (1, 30, 7, 9, 40000),
        ),
    ],
)
async def test_keepalive_options_apply_to_every_socket(
    client_class, postgres, dsn, parameters, expected
):
    async with client_class(f"{dsn}?{parameters}") as db:
        await db.listen("c", print)
        assert get_socket_options(postgres) == [expected] * 2
        postgres.terminate_backends()
        await wait_until(lambda: db.stats().reconnects == 2 and db.is_connected)
        assert get_socket_options(postgres) == [expected] * 2


@pytest.mark.parametrize(
    ("parameters", "variable", "options", "timeout"),
    [
        ("connect_timeout=1", "60", {}, "1"),
        ("", "1", {}, "1"),
        ("connect_timeout=60", "", {"timeout": 0.1}, "0.1"),
    ],
)
async def test_connect_timeout_limits_attempt(monkeypatch, parameters, variable, options, timeout):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        port = unresponsive_server.getsockname()[1]
        text = f"postgresql://app@127.0.0.1:{port}/shop?{parameters}"
        with pytest.raises(DatabaseUnavailableError, match="TimeoutError"):
            async with asyncio.timeout(float(timeout) + 3):  # Less than the default of 5 s.
                await fetch_row(text, **options)


@pytest.mark.parametrize(
    "parameters",
    [
        "options=-c%20work_mem%3D7MB%20-c%20timezone%3DEtc/GMT+5",
        "options=-c+work_mem%3D7MB+-c+timezone%3DEtc%2FGMT%2B5",
        "work_mem=7MB&TimeZone=Etc/GMT+5",
    ],
)
async def test_server_settings_in_dsn_take_effect(dsn, parameters):
    query = "SELECT current_setting('work_mem'), current_setting('timezone')"
    assert await fetch_row(f"{dsn}?{parameters}", query) == ("7MB", "Etc/GMT+5")


@pytest.mark.parametrize(("parameters", "expected"), [("", True), ("pgbouncer=true", False)])
async def test_pgbouncer_parameter_disables_named_statements(dsn, parameters, expected):
    query = "SELECT count(*) > 0 FROM pg_prepared_statements"
    assert await fetch_row(f"{dsn}?{parameters}", query) == (expected,)


async def test_prisma_parameters_configure_pool(dsn):
    async with (
        ResilientPool(f"{dsn}?connection_limit=1&pool_timeout=0.1&schema=Shop") as pool,
        pool.acquire() as conn,
    ):
        assert await conn.fetchval("SHOW search_path") == '"Shop"'
        with pytest.raises(PoolTimeoutError):
            await pool.fetchval("SELECT 1")


async def test_open_with_misspelled_option_names_it(dsn):
    with pytest.raises(asyncpg.UndefinedObjectError, match="conect_timeout"):
        await fetch_row(f"{dsn}?conect_timeout=3")


# Invalid options.


async def get_open_error_message(text, **options):
    """Return the message of the error that opening raises before it connects."""
    with pytest.raises(ClientConfigurationError):
        build_connect_plan(text, options)  # First, so that a parser bug opens no socket.
    with pytest.raises(ClientConfigurationError) as caught:
        await ResilientConnection(text, background=True, **options).open()
    assert SECRET not in format_full_error(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("channel_binding=require", "verify-full"),
        ("gssencmode=require", "verify-full"),
        ("require_auth=scram-sha-256", "verify-full"),
        ("requirepeer=postgres", "directory"),
        ("sslcertmode=require", "sslcert"),
        ("sslcrldir=/crls", "one file"),
        ("sslsni=0", "IP address"),
        ("sslcrl=/a.crl&sslrootcert=system", "as a file"),
        ("sslrootcert=system&sslmode=require", "verify-full"),
        ("sslmode=no-verify", "require"),
        (f"oauth_client_secret={SECRET}", "password"),
        (f"scram_client_key={SECRET}", "password"),
    ],
)
async def test_open_with_unsupported_security_option_names_it(dsn, option, hint):
    message = await get_open_error_message(f"{dsn}?{option}")
    assert option.partition("=")[0] in message
    assert hint in message


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PGCHANNELBINDING", "require"), ("PGREQUIREAUTH", "md5"), ("PGSSLSNI", "0")],
)
async def test_open_with_unsupported_security_variable_names_it(dsn, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert variable in await get_open_error_message(dsn)


@pytest.mark.parametrize(
    "parameter", ["sslmode=require", "ssl=true", "ssl=require", "requiressl=1"]
)
async def test_open_with_required_tls_never_uses_plaintext(dsn, monkeypatch, parameter):
    monkeypatch.setenv("PGSSLMODE", "disable")
    with pytest.raises(ConnectionError, match="rejected SSL upgrade"):
        await fetch_row(f"{dsn}?{parameter}")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("mysql://app:{pw}@{at}/shop", "'mysql'"),
        ("jdbc:postgresql://{at}/shop?user=app&password={pw}", "'jdbc'"),
        ("postgresql://{at}/shop?connect_timeout=soon", "connect_timeout"),
        ("postgresql://{at}/shop?keepalives_count=1000", "keepalives_count"),
        ("postgresql://{at}/shop?target_session_attrs=master", "read-write"),
        ("postgresql://{host}:99999/shop", "65535"),
        ("host={host},{host} port=1,2,3", "differ in number"),
        ("postgresql://app%00options%00x@{at}/shop", "NUL"),
        ("postgresql://app:{pw}/x@{at}/shop", "percent-encode"),
        ("postgresql://app:1/{pw}@{at}/shop", "percent-encode"),
        ("postgresql://app:x@{pw}/y?a=b@{at}/shop", "percent-encode"),
        ("postgresql://{at}?user=app&password=x@{pw}", "percent-encode"),
        ("postgresql://app:{pw}", "host or port"),
        ("postgresql://app:{pw}{at}/shop", "host or port"),
        ("postgresql://app%3A{pw}%40{at}/shop", "a host must be"),
        ("postgresql://app@{at}/shop&password={pw}", "& between"),
        ("postgresql://app@{at}/shop?application_name=x?password={pw}", "& between"),
        ("postgresql://app@{at}/shop?password:{pw}", "key=value"),
        ("postgresql:/app:{pw}@{at}/shop", "postgresql://"),
        ("postgresql//app:{pw}@{at}/shop", "postgresql://"),
        ("app:{pw}@{at}/shop", "postgresql://"),
        ("app:{pw}://x@{at}/shop", "scheme"),
        ("psql 'postgresql://app:{pw}@{at}/shop'", "postgresql://"),
        ("DATABASE_URL=postgresql://app:{pw}@{at}/shop", "on its own"),
        ("dbname=postgresql://app:{pw}@{at}/shop", "on its own"),
        ("host=app:{pw}@{at}", "a host must be"),
        ("host={host} port={port} user= password={pw}", "empty value"),
        ("host={host} port={pw}", "port"),
        ("host={host},port={port},password={pw}", "spaces"),
        ("Server={host};Port={port};Password={pw};", "spaces"),
        ("host={host} password=my {pw}", "single quotes"),
        ("host={host} password='{pw}", "single quotes"),
    ],
)
async def test_open_with_malformed_dsn_raises_without_password(postgres, template, expected):
    assert expected in await get_open_error_message(format_dsn(template, postgres))


async def test_open_with_url_as_host_raises_without_password(dsn, monkeypatch):
    assert "a host must be" in await get_open_error_message("user=app", host=dsn)
    monkeypatch.setenv("PGHOST", dsn)
    assert "on its own" in await get_open_error_message("user=app")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://app:{pw}x@{at}/shop",
        "postgresql://app:{pw}@{at}/no_such_database",
        "postgresql://app:{pw}@{at}/shop?sslmode=verify-full&sslpassword={pw}",
        "postgresql://app:{pw}@{at}/shop?pasword={pw}",
        "postgresql://app:{pw}@{at},{at}/shop?target_session_attrs=standby",
        "postgresql://app:{pw}/x@{at}/shop",
    ],
)
async def test_reconnect_with_invalid_dsn_never_shows_password(
    client_class, postgres, dsn, caplog, template
):
    caplog.set_level(logging.DEBUG, "asyncpg_resilient")
    dsns, events = [dsn], []
    async with client_class(
        lambda: dsns[-1], background=True, wait_timeout=0.05, on_event=events.append
    ) as db:
        await db.wait_connected()
        subscription = await db.listen("c", print)
        dsns.append(format_dsn(template, postgres))
        postgres.terminate_backends()
        await wait_until(
            lambda: any(event.kind == "retrying" and event.attempt for event in events)
        )
        with pytest.raises(DatabaseUnavailableError) as caught:
            await db.fetch("SELECT 1")
        diagnostics = [repr(db), repr(db.stats()), repr(subscription), repr(vars(db))]
    diagnostics += [format_full_error(caught.value), caplog.text, repr(events)]
    diagnostics += [format_full_error(event.error) for event in events if event.error]
    assert SECRET not in "".join(diagnostics)
