"""Kill the processes of a workspace, and delete its directory.

As a script, this module is the reaper process. It creates a root directory and prints its path.
It deletes that directory when its standard input closes, which happens however the parent exits.
The script runs outside the package, so this module imports only the standard library.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def wait_until[T](condition: Callable[[], T], description: str, timeout: float = 60) -> T:
    """Poll `condition`, and return its first true result. Raise `TimeoutError` after `timeout`."""
    started_at = time.monotonic()
    while not (result := condition()):
        elapsed = time.monotonic() - started_at
        if elapsed > timeout:
            raise TimeoutError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(0.001 + elapsed / 100)
    return result


def get_parent_pids(pid: int | None = None) -> dict[int, int]:
    """Map each process id, or only `pid`, to that of its parent. Zombies are omitted."""
    if sys.platform == "linux":  # Small container images have no ps.
        names = filter(str.isdigit, os.listdir("/proc")) if pid is None else [str(pid)]
        rows = [
            [name, *stat.rpartition(")")[2].split(maxsplit=2)[:2]]
            for name in names
            if (stat := _read_proc_file(f"/proc/{name}/stat"))
        ]
    else:
        output = _run_ps("-A" if pid is None else f"-p{pid}", "pid=,state=,ppid=")
        rows = [line.split() for line in output.splitlines()]
    return {int(child): int(parent) for child, state, parent in rows if state[0] != "Z"}


def get_command(pid: int) -> str:
    """Return the command line of a process, or an empty string if it has exited."""
    is_linux = sys.platform == "linux"
    return _read_proc_file(f"/proc/{pid}/cmdline") if is_linux else _run_ps(f"-p{pid}", "command=")


def _read_proc_file(path: str) -> str:
    # A scan reads one file for each process, and pathlib would take most of its time.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(os.read(descriptor, 8192))
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _run_ps(selector: str, columns: str) -> str:
    result = subprocess.run(["ps", "-ww", selector, "-o", columns], capture_output=True)
    return os.fsdecode(result.stdout)


def is_alive(pid: int) -> bool:
    return bool(get_parent_pids(pid))


def send_signal(pid: int, signal_number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)


def kill_tree(pid: int, root_signal: signal.Signals = signal.SIGKILL) -> None:
    """Suspend a process tree, kill the descendants, and send `root_signal` to `pid`."""
    tree_pids: list[int] = []
    new_pids = [pid]
    try:
        while new_pids:
            tree_pids += new_pids
            for new_pid in new_pids:
                send_signal(new_pid, signal.SIGSTOP)
            new_pids = [
                child_pid
                for child_pid, parent_pid in get_parent_pids().items()
                if parent_pid in tree_pids and child_pid not in tree_pids
            ]
    finally:
        for descendant_pid in tree_pids[1:]:
            send_signal(descendant_pid, signal.SIGKILL)
        send_signal(pid, root_signal)
        send_signal(pid, signal.SIGCONT)

    def has_exited() -> bool:
        return not any(map(is_alive, tree_pids))

    def kill_new_children() -> bool:
        # An exiting postmaster still forks for each new connection, and waits for those children.
        for child_pid, parent_pid in get_parent_pids().items():
            if parent_pid == pid:
                send_signal(child_pid, signal.SIGKILL)
        return has_exited()

    try:  # Usually there is no new child, and no scan for one is necessary.
        wait_until(has_exited, f"process {pid} to exit", timeout=0.05)
    except TimeoutError:
        wait_until(kill_new_children, f"process {pid} to exit")


def kill_workspace_processes(directory: Path) -> None:
    """Kill the processes whose pid files are in `directory`, or in a data directory within it."""
    # The second pass finds a postmaster that a supervisor started while it was being killed.
    for pattern in ("*/postmaster.pid", "*.pid", "*/postmaster.pid"):
        for pid_file in directory.glob(pattern):
            with suppress(FileNotFoundError, IndexError, ValueError):
                pid = abs(int(pid_file.read_text().split()[0]))  # Negative in single-user mode.
                # A pid file can outlive its process, and the system can reuse the pid.
                if str(directory) in get_command(pid):
                    # Without children, a postmaster only frees its shared memory and exits.
                    is_postmaster = pid_file.stem == "postmaster"
                    kill_tree(pid, signal.SIGQUIT if is_postmaster else signal.SIGKILL)


def _kill_orphans(data_dir: Path) -> None:
    """Kill the children of a dead postmaster. One that is starting may not notice its death."""
    for pid in get_parent_pids():
        with suppress(OSError):  # The process has exited, or the system has no /proc.
            is_server_process = _read_proc_file(f"/proc/{pid}/comm") == "postgres\n"
            if is_server_process and data_dir.samefile(f"/proc/{pid}/cwd"):
                send_signal(pid, signal.SIGKILL)


def remove_workspace(directory: Path) -> None:
    """Remove the processes, the shared memory and the files of a workspace."""
    # A killed initdb would leave a file in /dev/shm, and it needs only a second to finish.
    with suppress(TimeoutError):
        initdb_pattern = re.compile(rf"/initdb\W.*{re.escape(str(directory))}")
        wait_until(
            lambda: not any(initdb_pattern.search(get_command(pid)) for pid in get_parent_pids()),
            "initdb to exit",
            timeout=10,
        )
    kill_workspace_processes(directory)
    for pid_file in directory.glob("*/postmaster.pid"):
        # Only a postmaster that was killed leaves this file, and the segment named in it.
        _kill_orphans(pid_file.parent)
        with suppress(IndexError):
            segment_id = pid_file.read_text().splitlines()[6].split()[1]
            subprocess.run(["ipcrm", "-m", segment_id], capture_output=True)
    shutil.rmtree(directory, ignore_errors=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # TMPDIR may be inaccessible to the server's user, or too long for a socket path.
    parent_directory = os.path.abspath(os.environ.get("ASYNCPG_RESILIENT_TMPDIR") or "/tmp")
    root = Path(tempfile.mkdtemp(prefix="asyncpg-resilient-", dir=parent_directory))
    try:
        root.chmod(0o711)
        print(root, flush=True)
        sys.stdin.buffer.read(1)
        for directory in root.iterdir():
            remove_workspace(directory)
    finally:
        shutil.rmtree(root, ignore_errors=True)


if __name__ == "__main__":
    main()
