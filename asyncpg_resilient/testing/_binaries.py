"""Find PostgreSQL's binaries, or install them from conda-forge."""

import asyncio
import fcntl
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_REQUIRED_BINARIES = ("postgres", "initdb", "psql", "pg_basebackup")
_DEFAULT_MAJOR_VERSION = 18


def find_bin_dir() -> Path:
    """Return PG_BIN, or else an installed PostgreSQL, or else one from conda-forge."""
    if not (configured_path := os.environ.get("PG_BIN")):
        return _find_default_bin_dir()
    directory = Path(configured_path).resolve()
    if reason := _get_rejection_reason(directory):
        raise RuntimeError(f"PG_BIN is {configured_path}, which {reason}")
    return directory


@functools.cache
def _find_default_bin_dir() -> Path:
    usable_directories = (
        directory
        for directory in _list_installed_bin_dirs()
        if not _get_rejection_reason(directory)
    )
    return next(usable_directories, None) or install_package("postgresql", _DEFAULT_MAJOR_VERSION)


def _list_installed_bin_dirs() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        result = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        yield Path(result.stdout.strip())
    yield from sorted(Path("/usr/lib/postgresql").glob("[1-9][0-9]/bin"), reverse=True)


def _get_rejection_reason(directory: Path) -> str | None:
    if missing := [name for name in _REQUIRED_BINARIES if not (directory / name).is_file()]:
        return f"has no {', '.join(missing)}"
    if os.geteuid() == 0 and not all(
        path.stat().st_mode & 1 for path in (directory, *directory.parents)
    ):
        return "is not accessible to other users, and under root the server runs as nobody"
    return None


def install_package(package: str, version: int | str) -> Path:
    """Install a conda-forge package into the cache, once, and return its bin directory."""
    if os.geteuid() == 0:
        cache = Path("/var/cache/asyncpg-resilient")  # The server's user cannot read root's home.
    else:
        cache = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "asyncpg-resilient"
        )
    prefix = cache / f"{package}-{version}"
    if not (prefix / "complete").exists():
        # A subprocess isolates the umask, the event loop and rattler's threads.
        command = [sys.executable, "-P", __file__, f"{package} {version}.*", str(prefix)]
        result = subprocess.run(command, umask=0o022, capture_output=True, text=True)
        if result.returncode:
            reason = result.stderr.strip() or f"exit status {result.returncode}"
            raise RuntimeError(f"could not install {package} {version} from conda-forge: {reason}")
    return prefix / "bin"


async def _download_package(spec: str, prefix: Path) -> None:
    import rattler

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(prefix.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / "complete").exists():
            return
        shutil.rmtree(prefix, ignore_errors=True)
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=prefix.parent / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=prefix.parent / "packages", show_progress=False
        )
        (prefix / "complete").touch()


if __name__ == "__main__":
    try:
        asyncio.run(_download_package(sys.argv[1], Path(sys.argv[2])))
    except ModuleNotFoundError:
        sys.exit("py-rattler is missing. Install the `testing` extra or PostgreSQL, or set PG_BIN.")
    except Exception as error:
        sys.exit(str(error))
