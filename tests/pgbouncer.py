"""A temporary PgBouncer in front of a test server."""

import os
import shutil
from urllib.parse import unquote, urlsplit

import asyncpg

from asyncpg_resilient.testing._resource import ManagedResource
from asyncpg_resilient.testing._workspace import HOST, ProcessWorkspace, is_listening


class PgBouncer(ManagedResource):
    """Pools every database of `postgres`, for its superuser.

    `database_options` go into [databases], and `settings` into [pgbouncer].
    """

    def __init__(self, postgres, mode="session", database_options="", **settings):
        self._program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if self._program is None:
            raise RuntimeError("PgBouncer is not installed: run tests/install-pgbouncer")
        self._workspace = ProcessWorkspace()
        self._process = None
        self.port = self._workspace.reserve_port()
        url = urlsplit(postgres.dsn)
        login = url.netloc.rpartition("@")[0]
        self.dsn = url._replace(netloc=f"{login}@{HOST}:{self.port}").geturl()
        password = unquote(url.password or "").replace('"', '""')
        self._database_options = database_options
        self._settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": mode,
            "auth_type": "scram-sha-256" if password else "trust",
            "auth_file": self._workspace.write_file(
                "users.txt", f'"{url.username}" "{password}"\n'
            ),
            "admin_users": url.username,
            "server_login_retry": 0.1,  # The default keeps clients out for 15 s after an outage.
            **settings,
        }
        self._write_config(postgres)

    def _write_config(self, postgres):
        url = urlsplit(postgres.dsn)
        self._config = self._workspace.write_file(
            "pgbouncer.ini",
            f"[databases]\n* = host={url.hostname} port={url.port} {self._database_options}\n"
            "[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in self._settings.items()),
        )

    async def switch_server(self, postgres):
        """Route the connected clients to another server, with PAUSE, RELOAD and RESUME."""
        self._write_config(postgres)
        console = await asyncpg.connect(self.dsn, database="pgbouncer")
        try:
            for command in ("PAUSE", "RELOAD", "RESUME"):
                await console.execute(command)
        finally:
            await console.close()

    @property
    def log(self):
        return self._workspace.read_log("pgbouncer")

    def start(self):
        if self._process is None or self._process.poll() is not None:
            self._process = self._workspace.start_process("pgbouncer", self._program, self._config)
            self._workspace.wait_until_ready(
                "pgbouncer", self._process, lambda: is_listening(self.port)
            )

    def stop(self):
        """Drop every client and server connection at once."""
        self._workspace.kill_processes()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self._workspace.close()
