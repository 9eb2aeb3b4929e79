"""A temporary PostgreSQL server."""

import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from ._binaries import find_bin_dir
from ._reaper import is_alive, wait_until
from ._resource import ManagedResource
from ._script import run_statements, split_script
from ._template import DataTemplate
from ._workspace import HOST, ProcessWorkspace

DEFAULT_SETTINGS = {
    "fsync": False,
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # Files in the data directory, deleted with it.
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "50ms",
    "timezone": "UTC",
    "log_timezone": "UTC",
}
_STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
_APPLICATION_NAME = "asyncpg_resilient.testing"

_templates: dict[tuple[int, Path], DataTemplate] = {}


class Postgres(ManagedResource):
    """A real server on loopback. Its processes and files are removed at `close()` or at exit.

    Each method blocks until its effect is complete, and may be called from any thread.

    Args:
        settings: Entries of postgresql.conf.
        password: The password of the role `postgres`. With one, TCP connections use SCRAM.

    Raises:
        ValueError: `password` is empty, or `settings` has an invalid name or sets the address.
        RuntimeError: PostgreSQL's binaries cannot be found or installed.
    """

    def __init__(
        self, *, settings: Mapping[str, object] | None = None, password: str | None = None
    ) -> None:
        if password == "":
            raise ValueError("PostgreSQL has no empty password; pass None for no password")
        self._settings = {**DEFAULT_SETTINGS, **_validate_settings(settings or {})}
        self._password = password
        self._lock = threading.RLock()
        self._postmaster: subprocess.Popen[bytes] | None = None
        self._standbys: list[Postgres] = []
        self._template: DataTemplate | None = None
        self._is_closed = False
        self.bin_dir = find_bin_dir()
        self._workspace = ProcessWorkspace()
        self.host = HOST
        self.port = self._workspace.reserve_port()
        self.socket_dir = self._workspace.path
        self._socket_path = self.socket_dir / f".s.PGSQL.{self.port}"
        self.data_dir = self._workspace.create_directory("data")
        credentials = "postgres" if password is None else f"postgres:{quote(password, safe='')}"
        self.dsn = f"postgresql://{credentials}@{self.host}:{self.port}/postgres"
        method = "trust" if password is None else "scram-sha-256"
        self.write_file(
            "pg_hba.conf",
            f"local all,replication all trust\nhost all,replication all {HOST}/32 {method}\n",
        )

    def __repr__(self) -> str:
        return f"<Postgres {self.host}:{self.port} {self._get_status()}>"

    @property
    def pid(self) -> int:
        """The postmaster's process id."""
        return self._get_postmaster().pid

    @property
    def log(self) -> str:
        """The text of the server's log."""
        return self._workspace.read_log("postgres")

    def write_file(self, name: str, content: str | bytes) -> Path:
        """Write `content` to the file `name` in the data directory, also before `start`.

        Returns:
            The file's path.

        Raises:
            ValueError: `name` has a directory part.
        """
        if Path(name).name != name or name in ("", ".."):
            raise ValueError(f"expected a file name without a directory, not {name!r}")
        return self._workspace.write_file(f"data/{name}", content)

    def start(self) -> None:
        """Start the server, unless it is running. It keeps its port and its data.

        Raises:
            RuntimeError: The server is closed, or did not start. The message includes its log.
        """
        if self._get_status() == "stopping":
            wait_until(lambda: self._get_status() != "stopping", "the server to stop")
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the server is closed")
            if self._get_status() != "stopped":
                return
            if is_new := not (self.data_dir / "PG_VERSION").exists():
                self._copy_template()
            self._write_settings(self._settings)
            self._postmaster = self._workspace.start_process(
                "postgres", self.bin_dir / "postgres", "-D", self.data_dir
            )
            self._workspace.wait_until_ready(
                "postgres", self._postmaster, lambda: self._get_status() in ("ready", "standby")
            )
            if is_new and self._password is not None:
                literal = self._password.replace("'", "''")
                self.sql(
                    "SET default_transaction_read_only = off; SET synchronous_commit = local;"
                    f" ALTER ROLE postgres PASSWORD '{literal}'"
                )

    def stop(self, mode: Literal["fast", "smart", "immediate"] = "fast", wait: bool = True) -> None:
        """Shut the server down.

        Args:
            mode: The shutdown mode, as in `pg_ctl stop`.
            wait: If false, return as soon as the server rejects new connections.

        Raises:
            ValueError: `mode` is unknown.
        """
        if mode not in _STOP_SIGNALS:
            raise ValueError(f"mode must be one of {', '.join(_STOP_SIGNALS)}, not {mode!r}")
        with self._lock:
            if (postmaster := self._postmaster) is None:
                return
            postmaster.send_signal(_STOP_SIGNALS[mode])
        # Without the lock, so that another thread can escalate a smart shutdown.
        wait_until(
            lambda: (
                postmaster.poll() is not None or (not wait and self._get_status() == "stopping")
            ),
            "the server to stop",
        )

    def restart(self) -> None:
        """Run a fast shutdown, and start the server again."""
        self.stop()
        self.start()

    def crash(self) -> None:
        """Kill the server. Its clients get no error message, and unwritten WAL is lost."""
        with self._lock:
            self._workspace.kill_processes()

    def terminate_backends(self) -> int:
        """Terminate all client backends, wait until they have exited, and return their count."""
        rows = self.sql(
            "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity"
            f" WHERE backend_type = 'client backend' AND application_name <> '{_APPLICATION_NAME}'"
        )
        pids = [int(row.partition("|")[0]) for row in rows.split()]
        wait_until(lambda: not any(map(is_alive, pids)), "the backends to exit")
        return len(pids)

    def sql(self, query: str, *, database: str = "postgres") -> str:
        """Run the psql script `query` in `database`, as the superuser, in autocommit mode.

        Returns:
            A line for each row, with `|` between columns.

        Raises:
            RuntimeError: A statement failed, or the server is not running.
        """
        self._get_postmaster()
        if (statements := split_script(query)) is None:
            return self._run_psql(query, database)
        return run_statements(
            self._socket_path,
            statements,
            user="postgres",
            database=database,
            client_encoding="UTF8",
            application_name=_APPLICATION_NAME,
        )

    def configure(self, **settings: object) -> None:
        """Change `settings` permanently, and reload. Some take effect only after a restart.

        Raises:
            ValueError: A name or a value is invalid. No setting is changed.
        """
        with self._lock:
            merged = {**self._settings, **_validate_settings(settings)}
            if self._postmaster is not None:
                self._write_settings(merged)
                result = self._workspace.run_client(
                    self.bin_dir / "postgres", "-C", "port", "-D", "data"
                )
                if result.returncode:
                    self._write_settings(self._settings)
                    raise ValueError(result.stderr.decode(errors="replace").strip())
                self._postmaster.send_signal(signal.SIGHUP)
                # The postmaster reloads and signals its backends before it accepts this socket.
                with suppress(OSError), socket.socket(socket.AF_UNIX) as probe_socket:
                    probe_socket.settimeout(60)
                    probe_socket.connect(str(self._socket_path))
                    probe_socket.shutdown(socket.SHUT_WR)
                    probe_socket.recv(1)
            self._settings = merged

    def standby(self, *, settings: Mapping[str, object] | None = None) -> Postgres:
        """Start and return a streaming standby, which is closed when this server is.

        Args:
            settings: Overrides of the settings that it inherits from this server.
        """
        with self._lock:
            self._get_postmaster()
            inherited = {
                **self._settings,
                "primary_conninfo": self._build_conninfo(),
                "synchronous_standby_names": "",  # Otherwise commits hang after its promotion.
            }
            standby = Postgres(settings={**inherited, **(settings or {})}, password=self._password)
            self._standbys.append(standby)
            standby.bin_dir = self.bin_dir
            (standby.data_dir / "pg_hba.conf").unlink()
            standby._workspace.run_command(
                self.bin_dir / "pg_basebackup",
                *("--checkpoint=fast", "--wal-method=fetch", "--no-sync", "--no-manifest"),
                *("--dbname", self._build_conninfo(), "--pgdata", standby.data_dir),
            )
        standby.write_file("standby.signal", "")
        standby.start()
        wait_until(lambda: "started streaming WAL" in standby.log, "the standby to stream")
        return standby

    def promote(self) -> None:
        """Make this standby a primary. The former primary is not affected."""
        self.sql("SELECT pg_promote(wait => false)")
        wait_until(lambda: self.sql("SELECT pg_is_in_recovery()") == "f", "the promotion")

    def close(self) -> None:
        """Kill the server and its standbys, and delete their data."""
        with self._lock:
            self._is_closed = True
            for standby in self._standbys:
                standby.close()
            template, self._template = self._template, None
            try:
                self._workspace.kill_processes()
                # A killed postmaster leaves this file, and its backends may still be writing.
                if template and not (self.data_dir / "postmaster.pid").exists():
                    with suppress(OSError):  # The test may have removed or changed the directory.
                        template.recycle_directory(self.data_dir)
            finally:
                self._workspace.close()

    @contextmanager
    def _preserve_configuration(self) -> Iterator[None]:
        """At exit, close the standbys that the block started, and restore the settings."""
        settings, standby_count = self._settings, len(self._standbys)
        try:
            yield
        finally:
            while len(self._standbys) > standby_count:
                self._standbys.pop().close()
            if self._settings != settings:
                self._settings = settings
                self.restart()

    def _run_psql(self, query: str, database: str) -> str:
        quoted_database = database.replace("\\", "\\\\").replace("'", "\\'")
        result = self._workspace.run_client(
            self.bin_dir / "psql",
            *("--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"),
            f"{self._build_conninfo()} dbname='{quoted_database}' client_encoding=UTF8"
            f" application_name={_APPLICATION_NAME}",
            stdin=f"SELECT pg_backend_pid();\n{query}",
        )
        backend_pid, _, rows = result.stdout.decode().partition("\n")
        if backend_pid:  # A test that counts backends next must not see this one.
            wait_until(lambda: not is_alive(int(backend_pid)), "psql's backend to exit")
        if result.returncode:
            raise RuntimeError(result.stderr.decode(errors="replace").strip())
        return rows.removesuffix("\n")

    def _copy_template(self) -> None:
        key = (os.getpid(), self.bin_dir)  # A forked child must not take its parent's spares.
        self._template = _templates.setdefault(key, DataTemplate(self.bin_dir))
        self._template.fill_directory(self.data_dir)

    def _write_settings(self, settings: Mapping[str, object]) -> None:
        address = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": self.socket_dir,
        }
        lines = []
        for name, value in {**settings, **address}.items():
            text = str(value).replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
            lines.append(f"{name} = '{text}'\n")
        self.write_file("postgresql.conf", "".join(lines))

    def _build_conninfo(self) -> str:
        return f"host={self.socket_dir} port={self.port} user=postgres"

    def _get_postmaster(self) -> subprocess.Popen[bytes]:
        if self._postmaster is None or self._postmaster.poll() is not None:
            raise RuntimeError("the server is not running")
        return self._postmaster

    def _get_status(self) -> str:
        """Return "stopped", or the status in postmaster.pid: starting, ready, standby, stopping."""
        if self._postmaster is None or self._postmaster.poll() is not None:
            return "stopped"
        try:
            lines = (self.data_dir / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:  # The postmaster creates it first, and removes it last.
            return "stopping"
        is_current = len(lines) > 7 and lines[0] == str(self._postmaster.pid)
        return lines[7].strip() if is_current else "starting"


def _validate_settings(settings: Mapping[str, object]) -> Mapping[str, object]:
    for name in settings:
        if not re.fullmatch(r"[\w.]+", name):
            raise ValueError(f"{name!r} is not the name of a setting")
        if name.lower() in ("port", "listen_addresses", "unix_socket_directories"):
            raise ValueError(f"{name} cannot be set: the server chooses its own address")
    return settings
