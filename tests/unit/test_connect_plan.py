"""Building the connection plan from a DSN, the environment, and libpq's files."""

import os
import subprocess
import sys
from urllib.parse import parse_qsl, quote

import pytest
from asyncpg import ClientConfigurationError
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncpg_resilient._config.client_parameters import get_pool_options_from_dsn
from asyncpg_resilient._config.plan import build_connect_plan


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("PG"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def parse_target(dsn):
    """Return the address and the options for asyncpg, without connecting."""
    (target,) = build_connect_plan(dsn, {}).targets
    return target.address, dict(parse_qsl(target.dsn.partition("?")[2]))


@pytest.mark.parametrize(
    ("dsn_text", "address", "extra_options"),
    [
        (
            "postgres://u:p@ec2-1-2-3-4.compute-1.amazonaws.com:5432/d",
            "ec2-1-2-3-4.compute-1.amazonaws.com:5432",
            {},
        ),
        (
            "postgresql://u.ref:p@aws-0-eu-west-1.pooler.supabase.com:6543/d?pgbouncer=true"
            "&sslmode=require&workaround=supabase-pooler.vercel",
            "aws-0-eu-west-1.pooler.supabase.com:6543",
            {"user": "u.ref", "sslmode": "require"},
        ),
        (
            "postgresql://u:p@ep-a-1.eu.aws.neon.tech/d?sslmode=require&options=endpoint%3Dep-a-1",
            "ep-a-1.eu.aws.neon.tech:5432",
            {"sslmode": "require", "options": "endpoint=ep-a-1"},
        ),
        (
            "host=a.b.us-east-1.rds.amazonaws.com port=5432 dbname=d user=u sslmode=verify-full "
            "sslrootcert=./global-bundle.pem password=a:5432/?Action=connect&DBUser=u&X=a%2Fb",
            "a.b.us-east-1.rds.amazonaws.com:5432",
            {
                "sslmode": "verify-full",
                "sslrootcert": "./global-bundle.pem",
                "password": "a:5432/?Action=connect&DBUser=u&X=a%2Fb",
            },
        ),
        (
            "postgres://u%40s:p@s.postgres.database.azure.com/d?ssl=true",
            "s.postgres.database.azure.com:5432",
            {"user": "u@s", "sslmode": "require"},
        ),
        ("postgresql://u:p@[2001:db8::1]/d", "[2001:db8::1]:5432", {}),
        ("postgresql://u:p@[fe80::1%25eth0]:6432/d", "[fe80::1%eth0]:6432", {}),
        ("host=::ffff:192.0.2.1 user=u password=p dbname=d", "[::ffff:192.0.2.1]:5432", {}),
        ("postgresql://u:p@compose_db-1/d", "compose_db-1:5432", {}),
        ("postgresql://u:p@/d?host=/cloudsql/a:b:c", "/cloudsql/a:b:c:5432", {}),
    ],
)
def test_plan_for_provider_dsn_has_expected_options(dsn_text, address, extra_options):
    assert parse_target(dsn_text) == (
        address,
        {"user": "u", "password": "p", "dbname": "d", **extra_options},
    )


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
@settings(max_examples=200)
def test_plan_preserves_any_password_in_both_notations(password):
    escaped = password.replace("\\", "\\\\").replace("'", "\\'")
    for text in (f"postgres://u:{quote(password, safe='')}@h/d", f"host=h password='{escaped}'"):
        assert parse_target(text)[1]["password"] == password


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://a:1,b:2/d",
        "postgresql:///d?host=a,b&port=1,2",
        "postgresql+asyncpg://u@/d?host=a:1&host=b:2",
        "host=a,b port=1,2",
        "host=one-name hostaddr=a,b port=1,2",
    ],
)
def test_plan_with_several_hosts_defaults_to_read_write(text):
    plan = build_connect_plan(text, {})
    assert [target.address for target in plan.targets] == ["a:1", "b:2"]
    assert plan.target_session_attrs == "read-write"


def test_plan_with_load_balance_hosts_shuffles_hosts():
    text = "host=a,b load_balance_hosts=random"
    assert {build_connect_plan(text, {}).targets[0].address for _ in range(60)} == {
        "a:5432",
        "b:5432",
    }


# Parameters of libpq 18 and of other clients.


@pytest.mark.parametrize(
    "parameter",
    [
        "gssdelegation=0",
        "min_protocol_version=3.0",
        "max_protocol_version=latest",
        "sslkeylogfile=/keys",
        "connect_timeout=-1",
        "async_fallback=true",
        "connection_limit=5&pool_timeout=2",
    ],
)
def test_client_parameter_is_not_sent_to_server(parameter):
    assert parse_target(f"postgresql://h?{parameter}") == ("h:5432", {})
    assert build_connect_plan(f"postgresql://h?{parameter}", {}).timeout is None


@pytest.mark.parametrize(
    "parameter",
    ["load_balance_hosts=yes", "connection_limit=0", "pool_timeout=-1", "sslaccept=any"],
)
def test_invalid_client_parameter_is_named(parameter):
    with pytest.raises(ClientConfigurationError, match=parameter.partition("=")[0]):
        build_connect_plan(f"postgresql://h?{parameter}", {})


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("schema=Shop", {"search_path": '"Shop"'}),
        ("schema=a%22b", {"search_path": '"a""b"'}),
        ("schema=public&pgbouncer=true", {}),
        ("sslaccept=strict", {"sslmode": "verify-full", "sslrootcert": "system"}),
        ("sslaccept=strict&sslcert=ca.pem", {"sslmode": "verify-full", "sslrootcert": "ca.pem"}),
        ("sslaccept=accept_invalid_certs&sslmode=require", {"sslmode": "require"}),
    ],
)
def test_prisma_parameter_becomes_libpq_option(parameters, expected):
    assert parse_target(f"postgresql://h?{parameters}")[1] == expected


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        ("socket_timeout", "command_timeout"),
        ("command_timeout", "command_timeout"),
        ("prepared_statement_cache_size", "statement_cache_size"),
        ("max_cached_statement_lifetime", "max_cached_statement_lifetime"),
    ],
)
def test_parameter_becomes_asyncpg_argument_unless_keyword_is_given(parameter, argument):
    dsn = f"postgresql://h?{parameter}=7"
    assert build_connect_plan(dsn, {}).targets[0].arguments[argument] == 7
    assert build_connect_plan(dsn, {argument: 9}).targets[0].arguments[argument] == 9


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("connection_limit=3&pool_timeout=2", {"max_size": 3, "acquire_timeout": 2}),
        ("pool_timeout=0", {"acquire_timeout": None}),
        ("max_connection_lifetime=60", {"max_lifetime": 60}),
        ("max_idle_connection_lifetime=0", {"max_inactive_connection_lifetime": 0}),
    ],
)
def test_prisma_parameter_becomes_pool_option(parameters, expected):
    assert get_pool_options_from_dsn(f"postgresql://h?{parameters}") == expected


# The service file and the password file.


@pytest.mark.parametrize(
    "content",
    [
        b"[s]\nhost=h\npassword=a%b #c;\n",
        b"[s]\r\nhost=h\r\npassword=a%b #c;\r\n",
        b"[s]\rhost=h\rpassword=a%b #c;\r",
        b"  [s]\n\thost=h  \n  password=a%b #c;",
        b"# caf\xe9\n[other]\nmalformed \xff\n[s]\nhost=h\npassword=a%b #c;\n",
        b"[s]\nhost=h\nhost=later\npassword=a%b #c;\n[s]\nuser=later\n",
        b"[DEFAULT]\nuser=inherited\n[s]\nhost=h\npassword=a%b #c;\n",
    ],
    ids=["plain", "CRLF", "CR", "indented", "Latin-1 elsewhere", "duplicates", "DEFAULT section"],
)
def test_service_file_is_read_as_in_libpq(tmp_path, content):
    (tmp_path / ".pg_service.conf").write_bytes(content)
    assert parse_target("service=s") == ("h:5432", {"password": "a%b #c;"})


def test_service_missing_from_user_file_is_read_from_system_file(tmp_path, monkeypatch):
    (tmp_path / ".pg_service.conf").write_text("[user]\nhost=from-user\n")
    (tmp_path / "pg_service.conf").write_text("[user]\nhost=ignored\n[system]\nhost=from-system\n")
    monkeypatch.setenv("PGSYSCONFDIR", str(tmp_path))
    assert parse_target("service=user")[0] == "from-user:5432"
    assert parse_target("service=system")[0] == "from-system:5432"


def write_password_file(directory, content):
    path = directory / ".pgpass"
    path.touch(0o600)
    path.write_bytes(content)
    return path


def get_passwords(dsn):
    return [target.arguments["password"] for target in build_connect_plan(dsn, {}).targets]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (rb"*:*:*:u:a\:b\\c", "a:b\\c"),
        (b"h:5432:d:u:secret\r\n", "secret"),
        (b"*:*:*:u: spaces \n", " spaces "),
        (b"*:*:*:u:secret:ignored\n", "secret"),
        (b"#*:*:*:*:comment\nshort:line\nh:1:*:*:other port\n*:*:*:*:1st\n*:*:*:*:2nd", "1st"),
        (b"*:*:*:caf\xe9:other\n*:*:*:u:caf\xc3\xa9\n", "café"),
        (rb"\*:*:*:u:literal asterisk", ""),
    ],
)
def test_password_file_is_read_as_in_libpq(tmp_path, content, expected):
    write_password_file(tmp_path, content)
    assert get_passwords("postgresql://u@h/d") == [expected]


def test_password_file_is_searched_for_each_host(tmp_path):
    write_password_file(tmp_path, b"a:*:*:*:first\n\\:\\:1:*:*:*:second\nlocalhost:*:*:*:third")
    assert get_passwords("host=a,::1,/run/postgresql") == ["first", "second", "third"]


def test_world_readable_password_file_is_ignored_with_warning(tmp_path):
    write_password_file(tmp_path, b"*:*:*:*:secret").chmod(0o644)
    with pytest.warns(UserWarning, match="0600"):
        assert get_passwords("host=h") == [""]


def test_files_with_non_ascii_values_are_read_in_c_locale(tmp_path):
    (tmp_path / ".pg_service.conf").write_bytes("[s]\nhost=h\nuser=rené\n".encode())
    write_password_file(tmp_path, "*:*:*:rené:paßwort\n".encode())
    script = """from asyncpg_resilient._config.plan import build_connect_plan
(target,) = build_connect_plan("service=s", {}).targets
print(ascii((target.user, target.arguments["password"])))"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == ascii(("rené", "paßwort"))
