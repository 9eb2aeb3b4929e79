"""Build the wheel and the sdist, and install them into clean virtual environments."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from test_docs import get_python_blocks

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "asyncpg_resilient"


def run_command(*command, cwd, **env):
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": "", **env},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_in_venv(directory, *requirements):
    """Install `requirements` in `directory`/venv, created if missing. Return its interpreter."""
    python = directory / "venv/bin/python"
    if not python.exists():
        run_command(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=directory)
    pip = sys.executable, "-m", "pip", "--python", python
    run_command(*pip, "install", "--quiet", "--no-compile", *requirements, cwd=directory)
    return python


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """`build` makes the wheel from the sdist, so the sdist contains every file of the wheel."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT, cwd=directory
    )
    (wheel,), (sdist,) = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


def test_wheel_and_sdist_contain_whole_package_and_license(distributions):
    with (
        zipfile.ZipFile(distributions["wheel"]) as wheel,
        tarfile.open(distributions["sdist"]) as sdist,
    ):
        wheel_paths = set(wheel.namelist())
        sdist_paths = {name.partition("/")[2] for name in sdist.getnames()}
    source_paths = {
        str(path.relative_to(ROOT))
        for path in PACKAGE.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {
        "asyncpg_resilient/py.typed",
        "asyncpg_resilient/durable/sql/schema.sql",
    } <= source_paths
    assert {name for name in wheel_paths if ".dist-info/" not in name} == source_paths
    assert any(name.endswith("/LICENSE") for name in wheel_paths)
    assert source_paths | {"LICENSE", "README.md"} <= sdist_paths
    assert not [name for name in sdist_paths if name.startswith(".venv") or "cache/" in name]


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
def test_first_readme_example_runs_in_clean_venv(distributions, kind, postgres, tmp_path):
    python = install_in_venv(tmp_path, distributions[kind])
    (tmp_path / "first.py").write_text(get_python_blocks(ROOT / "README.md")[0])
    assert run_command(python, "-W", "error", "first.py", cwd=tmp_path, DATABASE_URL=postgres.dsn)

    print_schema_script = "from asyncpg_resilient import durable, testing; print(durable.SCHEMA)"
    postgres.sql(run_command(python, "-c", print_schema_script, cwd=tmp_path))
    assert postgres.sql("SELECT count(*) FROM resilient.messages") == "0"


def test_typed_usage_passes_strict_mypy_against_installed_wheel(distributions, tmp_path):
    python = install_in_venv(tmp_path, f"{distributions['wheel']}[otel]", "asyncpg-stubs")
    shutil.copy(ROOT / "tests/typed_usage.py", tmp_path)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", python
    assert "Success" in run_command(*mypy, "typed_usage.py", cwd=tmp_path)


DIALECT_SCRIPT = """
import asyncio, os, sys

import asyncpg_resilient

assert not {"sqlalchemy", "greenlet"} & sys.modules.keys()

from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

async def main():
    engine = create_async_engine(os.environ["DATABASE_URL"])
    async with engine.connect() as conn:
        print(engine.driver, await conn.scalar(text("SELECT 6 * 7")))
    await engine.dispose()

asyncio.run(main())
"""


def create_git_repository(sdist_path, directory):
    """Commit the contents of the sdist to a new repository, and return its URL for pip."""
    shutil.unpack_archive(sdist_path, directory)
    (repository,) = directory.iterdir()
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Import"]):
        run_command(*git, *arguments, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_dialect_url_works_in_clean_venv(distributions, kind, postgres, tmp_path):
    if kind == "wheel":
        location = distributions["wheel"].as_uri()
    else:
        location = create_git_repository(distributions["sdist"], tmp_path / "git")
    python = install_in_venv(tmp_path, f"asyncpg-resilient[sqlalchemy] @ {location}")
    url = postgres.dsn.replace("postgresql:", "postgresql+asyncpg_resilient:")
    output = run_command(python, "-c", DIALECT_SCRIPT, cwd=tmp_path, DATABASE_URL=url)
    assert output == "asyncpg_resilient 42\n"
