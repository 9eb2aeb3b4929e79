"""Describes the machine and the software versions of a benchmark run."""

import os
import platform
from datetime import UTC, datetime
from importlib.metadata import version

import cpuinfo
import psutil

from asyncpg_resilient.testing import Postgres

PACKAGES = ("asyncpg", "uvloop", "psycopg", "psycopg-pool", "SQLAlchemy", "asyncpg-listen")


def describe_conditions():
    """Return the date, the machine and the versions, as text for the documentation."""
    with Postgres() as postgres:
        server_version = postgres.sql("SHOW server_version").split()[0]
    cpu_model = cpuinfo.get_cpu_info().get("brand_raw", "an unknown CPU")
    package_versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"Measured on {datetime.now(UTC):%Y-%m-%d}: {os.cpu_count()} cores of {cpu_model}"
        f" ({platform.machine()}), {psutil.virtual_memory().total / 2**30:.0f} GiB,"
        f" {platform.system()}. Python {platform.python_version()},"
        f" PostgreSQL {server_version}, {package_versions}."
    )
