"""A temporary Patroni cluster: a leader, two standbys and one etcd, on loopback.

Run as a script, it only installs the programs that come from conda-forge.
"""

import base64
import json
import os
import shutil
import sys
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from asyncpg_resilient.testing._binaries import find_bin_dir, install_package
from asyncpg_resilient.testing._postgres import DEFAULT_SETTINGS
from asyncpg_resilient.testing._reaper import kill_tree, wait_until
from asyncpg_resilient.testing._resource import ManagedResource
from asyncpg_resilient.testing._workspace import HOST, ProcessWorkspace, is_listening

SCOPE = "test"


def install_etcd():
    return install_package("etcd", 3) / "etcd"


def find_python():
    """Return a Python that the user `nobody` can run. That of root may be in /root."""
    if os.geteuid() != 0:
        return sys.executable
    return (
        install_package("python", f"{sys.version_info.major}.{sys.version_info.minor}") / "python"
    )


def send_request(port, path, body=None):
    """GET, or POST `body` as JSON. Return the status and the text (status 0: no response)."""
    try:
        with closing(HTTPConnection(HOST, port, timeout=60)) as http:
            http.request(*(("GET", path) if body is None else ("POST", path, json.dumps(body))))
            response = http.getresponse()
            return response.status, response.read().decode()
    except (OSError, HTTPException) as error:
        return 0, repr(error)


class Node:
    """One Patroni, and the PostgreSQL that it runs."""

    def __init__(self, name, library, etcd_port, synchronous):
        self.name = name
        self._library = library
        self._workspace = ProcessWorkspace()
        self._process = None
        self.port = self._workspace.reserve_port()
        self.api_port = self._workspace.reserve_port()
        self.dsn = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        api, address = f"{HOST}:{self.api_port}", f"{HOST}:{self.port}"
        config = {
            "scope": SCOPE,
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"host": f"{HOST}:{etcd_port}"},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": {
                    # The minimum values that Patroni accepts.
                    "ttl": 20,
                    "loop_wait": 1,
                    "retry_timeout": 3,
                    "synchronous_mode": synchronous,
                    "synchronous_mode_strict": synchronous,
                    "postgresql": {"use_pg_rewind": True},
                },
                "initdb": ["no-sync", {"encoding": "UTF8"}, {"locale": "C"}, {"wal-segsize": "1"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "bin_dir": str(find_bin_dir()),
                "data_dir": str(self._workspace.path / "data"),
                "authentication": {
                    "superuser": {"username": "postgres"},
                    "replication": {"username": "replicator"},
                },
                "pg_hba": [f"host {db} all {HOST}/32 trust" for db in ("all", "replication")],
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
                "parameters": {
                    **DEFAULT_SETTINGS,
                    "unix_socket_directories": str(self._workspace.path),
                },
            },
        }
        self._config = self._workspace.write_file("patroni.yml", json.dumps(config))

    def __repr__(self):
        return f"<Node {self.name} {HOST}:{self.port}>"

    @property
    def log(self):
        return self._workspace.read_log("patroni")

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def has_role(self, role):
        """Query Patroni's health check for "primary", "replica" or "synchronous"."""
        status, text = send_request(self.api_port, f"/{role}")
        # The winner of an election passes the check before its PostgreSQL is promoted.
        return status == 200 and (role != "primary" or json.loads(text)["role"] == "primary")

    def start(self):
        """Start Patroni. A node that was killed joins again as a standby."""
        if not self.is_running:
            command = (find_python(), "-m", "patroni", self._config)
            env = {"PYTHONPATH": str(self._library)}
            self._process = self._workspace.start_process("patroni", *command, env=env)
            self._workspace.wait_until_ready(
                "patroni", self._process, lambda: is_listening(self.api_port)
            )

    def kill(self):
        """Kill Patroni and PostgreSQL, as in a power failure."""
        if self.is_running:
            kill_tree(self._process.pid)
        self._workspace.kill_processes()

    def close(self):
        self.kill()
        self._workspace.close()


class Patroni(ManagedResource):
    """With `synchronous`, no commit is acknowledged before a standby has it. Methods block."""

    def __init__(self, synchronous=True):
        library = Path(sys.prefix, "patroni")
        if not library.exists():
            raise RuntimeError(f"Patroni is not installed: run tests/ha/install {sys.prefix}")
        self._synchronous = synchronous
        self._workspace = ProcessWorkspace()
        self._etcd_port = self._workspace.reserve_port()
        # The venv, too, may be unreadable for the user that runs Patroni.
        library = shutil.copytree(library, self._workspace.path / "library")
        self.nodes = [Node(f"node{i}", library, self._etcd_port, synchronous) for i in (1, 2, 3)]
        hosts = ",".join(f"{HOST}:{node.port}" for node in self.nodes)
        self.dsn = f"postgresql://postgres@{hosts}/postgres"

    def start(self):
        clients = f"http://{HOST}:{self._etcd_port}"
        peers = f"http://{HOST}:{self._workspace.reserve_port()}"
        etcd = self._workspace.start_process(
            "etcd",
            install_etcd(),
            f"--data-dir={self._workspace.path}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self._workspace.wait_until_ready(
            "etcd", etcd, lambda: send_request(self._etcd_port, "/health")[0] == 200
        )
        for node in self.nodes:
            node.start()
        self.wait_until_healthy()

    def wait_for_leader(self):
        """Wait until a node accepts writes, and return it."""
        return self._wait_for(lambda: self._find_node("primary"), "a leader")

    def wait_until_healthy(self):
        """Wait until all running nodes stream from a leader, one synchronously if required."""
        self._wait_for(self._is_healthy, "a healthy cluster")

    def run_switchover(self):
        """Move the leadership to a standby, and return the new leader."""
        self.wait_until_healthy()
        old, new = (
            self.wait_for_leader(),
            self._find_node("synchronous" if self._synchronous else "replica"),
        )
        status, text = send_request(
            old.api_port, "/switchover", {"leader": old.name, "candidate": new.name}
        )
        if status != 200:
            raise RuntimeError(f"the switchover failed: {text}")
        return self.wait_for_leader()

    def kill_leader(self, expire_lease=True):
        """Kill the leader's Patroni and PostgreSQL, and return that node at once.

        The others wait for its lease in etcd to expire, which takes up to 20 s. `expire_lease`
        revokes the lease.
        """
        self.wait_until_healthy()
        leader = self.wait_for_leader()
        key = base64.b64encode(f"/service/{SCOPE}/leader".encode()).decode()
        lease = self._call_etcd("kv/range", key=key)["kvs"][0]["lease"]
        leader.kill()
        if expire_lease:
            self._call_etcd("lease/revoke", ID=lease)
        return leader

    def close(self):
        for node in self.nodes:
            node.close()
        self._workspace.close()

    def _call_etcd(self, path, **body):
        status, text = send_request(self._etcd_port, f"/v3/{path}", body)
        if status != 200:
            raise RuntimeError(f"etcd refused {path}: {text}")
        return json.loads(text)

    def _find_node(self, role):
        return next((node for node in self.nodes if node.has_role(role)), None)

    def _is_healthy(self):
        if (leader := self._find_node("primary")) is None:
            return False
        status, text = send_request(leader.api_port, "/primary")
        if status != 200:
            return False
        senders = json.loads(text).get("replication", [])
        streaming = {s["application_name"] for s in senders if s["state"] == "streaming"}
        standbys = [node for node in self.nodes if node.is_running and node is not leader]
        if not all(node.name in streaming and node.has_role("replica") for node in standbys):
            return False
        return not self._synchronous or self._find_node("synchronous") is not None

    def _wait_for(self, condition, description):
        def poll_condition():
            # Each poll runs a query on every node, so it is followed by a delay.
            return condition() or time.sleep(0.05)

        try:
            return wait_until(poll_condition, description, timeout=90)
        except TimeoutError as error:
            for node in self.nodes:
                error.add_note(f"{node.name}:\n{node.log[-2000:]}")
            raise


if __name__ == "__main__":
    install_etcd()
    find_python()
    find_bin_dir()
