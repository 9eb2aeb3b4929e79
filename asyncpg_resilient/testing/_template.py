"""The initial contents of a data directory, and copies of them."""

import os
import shutil
import stat
import threading
from pathlib import Path

from ._workspace import ProcessWorkspace

_INITDB_OPTIONS = "--username=postgres --auth=trust --encoding=UTF8 --locale=C --wal-segsize=1"
_MAX_SPARE_COUNT = 2

# For each name in a directory: its status, and its own listing if it is a directory.
type _Listing = dict[str, tuple[os.stat_result, _Listing | None]]


class DataTemplate:
    """Runs initdb once, and fills data directories with its result.

    A server modifies few of its thousand files, so restoring those in a used directory is many
    times faster than deleting it and making another copy.
    """

    def __init__(self, bin_dir: Path) -> None:
        self._bin_dir = bin_dir
        self._lock = threading.Lock()
        self._workspace: ProcessWorkspace | None = None
        self._listing: _Listing = {}
        self._spares: list[Path] = []

    def fill_directory(self, data_dir: Path) -> None:
        """Add the initial files to `data_dir`, which keeps the other files that it has."""
        with self._lock:
            if self._workspace is None:
                self._workspace = self._run_initdb()
            spare = self._spares.pop() if self._spares else self._create_spare(None)
        for name in self._listing:
            os.replace(spare / name, data_dir / name)
        spare.rmdir()

    def recycle_directory(self, data_dir: Path) -> None:
        """Take the files of `data_dir`, which no process may have open, for a later server."""
        with self._lock:
            if len(self._spares) < _MAX_SPARE_COUNT:
                self._spares.append(self._create_spare(data_dir))

    def _run_initdb(self) -> ProcessWorkspace:
        workspace = ProcessWorkspace()
        source = workspace.path / "data"
        workspace.run_command(
            self._bin_dir / "initdb", "--no-sync", *_INITDB_OPTIONS.split(), source
        )
        for name in ("postgresql.conf", "pg_hba.conf"):
            (source / name).unlink()
        self._listing = _list_directory(source)
        return workspace

    def _create_spare(self, used_directory: Path | None) -> Path:
        assert self._workspace is not None
        spare = self._workspace.create_directory(os.urandom(8).hex())
        if used_directory is not None:
            used_directory.replace(spare)
        _restore_directory(spare, self._workspace.path / "data", self._listing)
        return spare


def _list_directory(directory: Path) -> _Listing:
    return {
        path.name: (path.stat(), _list_directory(path) if path.is_dir() else None)
        for path in directory.iterdir()
    }


def _restore_directory(target: Path, source: Path, listing: _Listing) -> None:
    """Make `target` a copy of `source`. A file with the modification time 0 is one already."""
    kept_names = set()
    for entry in list(os.scandir(target)):
        status = entry.stat(follow_symlinks=False)
        is_directory = stat.S_ISDIR(status.st_mode)
        has_same_mode = entry.name in listing and status.st_mode == listing[entry.name][0].st_mode
        if has_same_mode and (is_directory or status.st_mtime_ns == 0):
            kept_names.add(entry.name)
        elif is_directory:
            shutil.rmtree(entry)
        else:
            os.unlink(entry)
    for name, (status, sublisting) in listing.items():
        if name not in kept_names:
            path = target / name
            if sublisting is None:
                shutil.copyfile(source / name, path)
                os.utime(path, ns=(0, 0))
            else:
                path.mkdir()
            path.chmod(stat.S_IMODE(status.st_mode))
            os.chown(path, status.st_uid, status.st_gid)
        if sublisting is not None:
            _restore_directory(target / name, source / name, sublisting)
