"""`Postgres`, observed through plain asyncpg."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psutil
import pytest
from support import wait_until

from asyncpg_resilient.testing import Postgres

INSERT = "INSERT INTO t VALUES ($1)"


async def test_restart_keeps_address_settings_and_data(connect):
    async with Postgres(settings={"work_mem": "7MB", "app.note": "it's \\ é\nok"}) as postgres:
        postgres.sql("CREATE TABLE t AS SELECT 'é' AS a, 2 AS b")
        pid = postgres.pid
        postgres.restart()
        conn = await connect(postgres)
        assert postgres.pid != pid
        assert postgres.sql("TABLE t") == "é|2"
        assert await conn.fetchval("SHOW work_mem") == "7MB"
        assert await conn.fetchval("SHOW app.note") == "it's \\ é\nok"
        assert await conn.fetchval("SHOW server_encoding") == "UTF8"


async def test_stop_refuses_connections_and_keeps_port_reserved(private_server, connect):
    private_server.stop()
    with pytest.raises(ConnectionRefusedError):
        await connect(private_server)
    with socket.socket(type=socket.SOCK_DGRAM) as other_socket, pytest.raises(OSError):
        other_socket.bind((private_server.host, private_server.port))
    with pytest.raises(RuntimeError, match="not running"):
        private_server.sql("SELECT 1")


async def test_smart_stop_serves_only_existing_sessions(private_server, connect):
    conn = await connect(private_server)
    private_server.stop("smart", wait=False)
    with pytest.raises(asyncpg.CannotConnectNowError):
        await connect(private_server)
    assert await conn.fetchval("SELECT 1") == 1
    await conn.close()
    private_server.start()
    assert private_server.sql("SELECT 1") == "1"


async def test_crash_sends_no_message_and_loses_unflushed_commits(private_server, connect):
    private_server.sql("CREATE TABLE t (i int); INSERT INTO t VALUES (1)")
    conn = await connect(private_server, server_settings={"synchronous_commit": "off"})
    log_messages = []
    conn.add_log_listener(lambda _, message: log_messages.append(message))
    for name in ("walwriter", "background writer"):
        pid = private_server.sql(f"SELECT pid FROM pg_stat_activity WHERE backend_type = '{name}'")
        os.kill(int(pid), signal.SIGSTOP)
    await conn.execute(INSERT, 2)
    private_server.crash()
    await wait_until(conn.is_closed)
    private_server.start()
    assert log_messages == []
    assert private_server.sql("TABLE t") == "1"
    assert "automatic recovery in progress" in private_server.log


async def test_terminate_backends_returns_after_they_exit(postgres, connect):
    pids = [(await connect(postgres)).get_server_pid() for _ in range(3)]
    assert postgres.terminate_backends() == 3
    assert (
        postgres.sql(f"SELECT count(*) FROM pg_stat_activity WHERE pid = ANY(ARRAY{pids})") == "0"
    )
    assert postgres.terminate_backends() == 0


async def test_configure_reaches_open_sessions_and_persists(private_server, connect):
    conn = await connect(private_server)
    private_server.configure(default_transaction_read_only=True)
    assert await conn.fetchval("SHOW transaction_read_only") == "on"
    with pytest.raises(ValueError, match="no_such_thing"):
        private_server.configure(no_such_thing=1)
    private_server.restart()
    assert private_server.sql("SHOW transaction_read_only") == "on"


async def test_standby_streams_is_promoted_and_closes_with_primary(connect):
    with Postgres(password="p@ss'/word") as primary:
        standby = primary.standby()
        primary.sql("CREATE TABLE t AS SELECT 1 AS i")
        await wait_until(lambda: standby.sql("SELECT to_regclass('t')") == "t")
        conn = await connect(standby)
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await conn.execute(INSERT, 2)
        with pytest.raises(asyncpg.InvalidPasswordError):
            await connect(standby, password="wrong")
        standby.promote()
        await conn.execute(INSERT, 2)
        pid = standby.pid
    assert not psutil.pid_exists(pid)
    assert not standby.data_dir.exists()


def test_sql_ignores_pg_environment_variables(postgres, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c work_mem=9MB")
    assert postgres.sql("SHOW work_mem") == "4MB"


def test_restart_from_several_threads_leaves_server_running(private_server):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: private_server.restart(), range(12)))
    assert private_server.sql("SELECT 1") == "1"


def test_postgres_invalid_argument_raises_named_error(postgres, monkeypatch, tmp_path):
    with pytest.raises(RuntimeError, match="no_such_thing"):
        Postgres(settings={"no_such_thing": 1}).__enter__()
    with pytest.raises(RuntimeError, match="division by zero"):
        postgres.sql("SELECT 1 / 0")
    with pytest.raises(ValueError, match="port"):
        postgres.configure(port=1)
    with pytest.raises(ValueError, match="mode"):
        postgres.stop("invalid")
    with pytest.raises(ValueError, match="file name"):
        postgres.write_file("../x", "")
    monkeypatch.setenv("PG_BIN", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"PG_BIN.*has no postgres"):
        Postgres()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("fault", ["None", "os.kill(pg.pid, signal.SIGSTOP)"])
async def test_python_exit_removes_processes_files_and_shared_memory(signal_number, fault):
    script = f"""if True:
        import os, signal, time
        from asyncpg_resilient.testing import Postgres
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pg = Postgres()
        pg.start()
        pg.standby()
        {fault}
        print(pg.data_dir, flush=True)
        time.sleep(60)
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        data_dir = Path(child.stdout.readline().decode().strip())
        segment = get_segment_id(data_dir)
        descendants = psutil.Process(child.pid).children(recursive=True)
        os.killpg(child.pid, signal_number)
    await wait_until(lambda: not any(map(is_running, descendants)))
    assert len(descendants) > 5
    assert not data_dir.parent.parent.exists()
    assert segment not in list_segment_ids()


async def test_close_after_killed_postmaster_removes_shared_memory(private_server):
    segment = get_segment_id(private_server.data_dir)
    os.kill(private_server.pid, signal.SIGKILL)
    private_server.close()
    await wait_until(lambda: segment not in list_segment_ids())
    assert not private_server.socket_dir.exists()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_segment_id(data_dir):
    segment = (data_dir / "postmaster.pid").read_text().splitlines()[6].split()[1]
    assert segment in list_segment_ids()
    return segment


def list_segment_ids():
    rows = subprocess.check_output(["ipcs", "-m"], text=True).splitlines()
    return {row.split()[1] for row in rows if "0x" in row}


@pytest.mark.parametrize(
    "script",
    [
        "",
        "SELECT 1 WHERE false; SELECT NULL, '', 'é|\n', 2::text; -- SELECT 3;",
        "SELECT ';', $x$;$x$, E'\\';' AS \";\" /* ; */;; SELECT (ARRAY[1, 2])[2:2]",
        "VACUUM t; BEGIN; INSERT INTO t VALUES (1) RETURNING i; ROLLBACK; SELECT count(*) FROM t",
        "BEGIN; CREATE RULE r AS ON INSERT TO t DO (NOTIFY c; SELECT 2); INSERT INTO t VALUES (1)",
        "DO 'BEGIN RAISE NOTICE ''note''; END'; SELECT repeat('x', 100000), current_user",
    ],
)
def test_sql_without_psql_returns_same_output_as_psql(postgres, script):
    assert postgres.sql(script) == postgres.sql(f"\\set requires_psql 1\n{script}")


@pytest.mark.parametrize(
    "script",
    [
        "\\set n 7\nSELECT :n",
        "COPY t FROM STDIN;\n7\n\\.\nTABLE t",
        "COPY (SELECT 7) TO STDOUT",
        "CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT 7; END; SELECT pg_temp.f()",
    ],
)
def test_sql_with_psql_syntax_returns_its_output(postgres, script):
    assert postgres.sql(script) == "7"


def test_sql_with_error_keeps_earlier_statements_and_skips_later_ones(postgres):
    with pytest.raises(RuntimeError, match=r"ERROR:  failed\nHINT:  retry"):
        postgres.sql(
            "INSERT INTO t VALUES (1); DO $$ BEGIN RAISE 'failed' USING HINT = 'retry'; END $$;"
            "INSERT INTO t VALUES (2)"
        )
    assert postgres.sql("TABLE t") == "1"
    with pytest.raises(RuntimeError, match="administrator command"):
        postgres.sql("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(20)")
    with pytest.raises(RuntimeError, match='"missing" does not exist'):
        postgres.sql("SELECT 1", database="missing")


def test_start_after_close_of_other_server_has_none_of_its_changes():
    state_query = """SELECT pg_current_xact_id(), to_regclass('t'), to_regrole('app'),
        current_setting('work_mem'), (SELECT count(*) FROM pg_database)"""
    states, inodes = [], []
    for _ in range(2):
        with Postgres() as server:
            states.append(server.sql(state_query))
            inodes.append((server.data_dir / "PG_VERSION").stat().st_ino)
            assert not (server.data_dir / "note").exists()
            server.write_file("note", "")
            server.sql(
                "CREATE TABLE t (); CREATE ROLE app; ALTER SYSTEM SET work_mem = '9MB';"
                "ALTER DATABASE template1 IS_TEMPLATE false; DROP DATABASE template1; CHECKPOINT"
            )
    assert states[0] == states[1]
    assert inodes[0] == inodes[1]  # The second server did reuse the files.


def test_sql_runs_in_named_database(postgres):
    name = "it's \\ a name"
    postgres.sql(f'CREATE DATABASE "{name}"')
    assert postgres.sql("SELECT current_database()", database=name) == name
