"""A temporary Pgpool-II in front of a primary and its standbys."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from asyncpg_resilient.testing._reaper import kill_tree
from asyncpg_resilient.testing._resource import ManagedResource
from asyncpg_resilient.testing._workspace import HOST, ProcessWorkspace


def get_segment_creators():
    """Map the id of each System V shared memory segment to the pid of its creator."""
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return {row[1]: int(row[4]) for row in rows}


class Pgpool(ManagedResource):
    """Pgpool-II in streaming replication mode. `settings` go into pgpool.conf.

    With standbys, every statement that Pgpool-II can balance runs on one of them.
    """

    def __init__(self, primary, *standbys, **settings):
        self._program = shutil.which("pgpool", path=f"{os.environ['PATH']}:/usr/sbin")
        if self._program is None:
            raise RuntimeError("Pgpool-II is not installed: run tests/ha/install .venv")
        self._process = None
        self._workspace = workspace = ProcessWorkspace()
        self.port = workspace.reserve_port()
        self.dsn = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        settings = {
            "backend_clustering_mode": "streaming_replication",
            "listen_addresses": HOST,
            "port": self.port,
            "pcp_listen_addresses": HOST,
            "pcp_port": workspace.reserve_port(),
            "socket_dir": workspace.path,  # unix_socket_directories since version 4.4.
            "unix_socket_directories": workspace.path,
            "pcp_socket_dir": workspace.path,
            "logdir": workspace.path,
            "pid_file_name": workspace.path / "main.lock",
            "pool_passwd": "",
            "num_init_children": 24,
            "max_pool": 1,
            "sr_check_user": "postgres",
            "sr_check_period": 0,
            "load_balance_mode": "on",
            "failover_on_backend_shutdown": "on",
            **settings,
        }
        for index, server in enumerate((primary, *standbys)):
            settings[f"backend_hostname{index}"] = server.host
            settings[f"backend_port{index}"] = server.port
            settings[f"backend_weight{index}"] = 0 if standbys and server is primary else 1
        lines = (f"{name} = '{value}'\n" for name, value in settings.items())
        self._config_path = workspace.write_file("pgpool.conf", "".join(lines))
        self._pcp_config_path = workspace.write_file("pcp.conf", "")

    @property
    def log(self):
        return self._workspace.read_log("pgpool")

    def start(self):
        options = ("-n", "-f", self._config_path, "-F", self._pcp_config_path)
        self._workspace.write_file("pgpool.log", "")
        self._earlier_segments = get_segment_creators()
        self._process = self._workspace.start_process("pgpool", self._program, *options)
        self._workspace.wait_until_ready(
            "pgpool", self._process, lambda: "successfully started" in self.log
        )

    def close(self):
        if self._process is not None and self._process.poll() is None:
            child_pids = {child.pid for child in psutil.Process(self._process.pid).children()}
            # After SIGKILL, its shared memory and semaphores would stay until the next reboot.
            kill_tree(self._process.pid, signal.SIGQUIT)
            # The main process does not remove the segment that its PCP child has created.
            for segment_id, pid in get_segment_creators().items():
                if pid in child_pids and segment_id not in self._earlier_segments:
                    subprocess.run(["ipcrm", "-m", segment_id], check=True)
        self._workspace.close()
