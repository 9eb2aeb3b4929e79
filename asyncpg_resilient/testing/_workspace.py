"""A temporary directory, with the processes and ports that share its lifetime."""

import atexit
import functools
import os
import pwd
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from . import _reaper

HOST = "127.0.0.1"

_reaper_lock = threading.Lock()
_rng = random.SystemRandom()  # Parallel tests may all give the global generator the same seed.


@functools.cache
def _start_reaper() -> tuple[Path, IO[bytes]]:
    """Return the reaper's root directory, and the pipe whose closing starts the cleanup."""
    reaper = subprocess.Popen(
        [sys.executable, "-I", "-S", _reaper.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert reaper.stdin and reaper.stdout
    with reaper.stdout:
        root = reaper.stdout.readline().decode().strip()
    if not root:
        raise RuntimeError("could not create a directory in ASYNCPG_RESILIENT_TMPDIR or /tmp")
    owner_pid, reaper_pipe = os.getpid(), reaper.stdin

    @atexit.register
    def stop_reaper() -> None:
        if os.getpid() == owner_pid:
            with suppress(BrokenPipeError), reaper_pipe:
                reaper_pipe.write(b".")  # A forked child may hold the pipe open.
            reaper.wait()

    return Path(root), reaper_pipe


@functools.cache
def _find_setpriv_command(uid: int, gid: int) -> tuple[str, ...]:
    """Return a command prefix that switches to `uid` and `gid`, or () if there is none.

    With its own `user` argument, `subprocess` cannot use vfork, and copies this process's pages.
    """
    if program := shutil.which("setpriv"):
        prefix = (program, f"--reuid={uid}", f"--regid={gid}", "--clear-groups")
        # BusyBox has a setpriv without these options.
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return ()


def is_listening(port: int) -> bool:
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex((HOST, port)) == 0


class ProcessWorkspace:
    """Owns a directory, processes and ports, which are removed at `close()` or when Python exits.

    Under root, the files and processes belong to `nobody`, because PostgreSQL refuses root.
    """

    def __init__(self) -> None:
        with _reaper_lock:
            root, self._reaper_pipe = _start_reaper()
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._port_lock_sockets: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self.path = self._set_owner(Path(tempfile.mkdtemp(prefix="", dir=root)))

    def create_directory(self, name: str) -> Path:
        path = self.path / name
        path.mkdir(0o700)
        return self._set_owner(path)

    def write_file(self, name: str, content: str | bytes) -> Path:
        """Atomically write a file that only the processes' user can read."""
        path = self.path / name
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return self._set_owner(Path(temporary_path)).replace(path)

    def reserve_port(self) -> int:
        """Return a TCP port that stays reserved for this workspace, also while nothing listens.

        It is below the ephemeral range. The UDP port of the same number serves as a lock that
        excludes every other workspace, in any process.
        """
        for port in _rng.sample(range(15000, 30000), 1000):
            lock_socket = socket.socket(type=socket.SOCK_DGRAM)
            try:
                lock_socket.bind((HOST, port))
                with socket.socket() as probe_socket:
                    probe_socket.bind((HOST, port))
            except OSError:
                lock_socket.close()
            else:
                self._port_lock_sockets.append(lock_socket)
                return port
        raise RuntimeError("found no free port between 15000 and 30000")

    def start_process(
        self, name: str, *command: object, env: Mapping[str, str] = frozendict()
    ) -> subprocess.Popen[bytes]:
        """Start a process that logs to `name`.log. `command` must contain `self.path`."""
        # The shell holds the reaper's pipe open until the pid file exists.
        script = 'echo $$ >"$0.pid"; exec "$@" </dev/null >>"$0.log" 2>&1'
        process = subprocess.Popen(
            stdin=self._reaper_pipe,
            **self._build_process_options(
                ("/bin/sh", "-c", script, self.path / name, *command), env
            ),
        )
        self._processes = [*(other for other in self._processes if other.poll() is None), process]
        return process

    def wait_until_ready(
        self, name: str, process: subprocess.Popen[bytes], is_ready: Callable[[], object]
    ) -> None:
        """Wait for `is_ready()`. If `process` exits first, raise with the end of its log."""
        _reaper.wait_until(lambda: process.poll() is not None or is_ready(), f"{name} to start")
        if process.returncode is not None:
            raise RuntimeError(f"{name} did not start:\n{self.read_log(name)[-2000:]}")

    def run_command(self, *command: object) -> None:
        """Run a command that modifies the directory. If it fails, raise with its output."""
        name = secrets.token_hex(4)
        if self.start_process(name, *command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.read_log(name)[-2000:]}")

    def run_client(self, *command: object, stdin: str = "") -> subprocess.CompletedProcess[bytes]:
        """Run a client program. It needs no pid file, because it exits with its server."""
        return subprocess.run(
            input=stdin.encode(),
            capture_output=True,
            **self._build_process_options(command, {}),
        )

    def read_log(self, name: str) -> str:
        return (self.path / f"{name}.log").read_text(errors="replace")

    def kill_processes(self) -> None:
        """Kill all processes, and keep the files."""
        _reaper.kill_workspace_processes(self.path)
        for process in self._processes:
            process.kill()  # It may not have written its pid file yet.
            process.wait()

    def close(self) -> None:
        self.kill_processes()
        _reaper.remove_workspace(self.path)
        for lock_socket in self._port_lock_sockets:
            lock_socket.close()

    def _set_owner(self, path: Path) -> Path:
        if self._user:
            os.chown(path, self._user.pw_uid, self._user.pw_gid, follow_symlinks=False)
        return path

    def _build_process_options(
        self, command: Sequence[object], env: Mapping[str, str]
    ) -> dict[str, Any]:
        # The caller's PGHOST, PGOPTIONS and similar variables refer to another server.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
        options: dict[str, Any] = {
            "args": list(map(str, command)),
            "cwd": self.path,
            "env": {**inherited, "HOME": str(self.path), "LC_ALL": "C", **env},
            "start_new_session": True,  # After Ctrl-C, the test's cleanup may need its server.
        }
        if self._user is None:
            return options
        if prefix := _find_setpriv_command(self._user.pw_uid, self._user.pw_gid):
            options["args"][:0] = prefix
        else:
            options.update(user=self._user.pw_uid, group=self._user.pw_gid, extra_groups=[])
        return options
