"""Fixtures that all tests share, and the leak check that follows each async test."""

import contextlib
import gc
import inspect
import os
import shutil
import socket
import stat

import hypothesis
import pytest
from pgbouncer import PgBouncer
from support import get_library_tasks, wait_until

from asyncpg_resilient import ResilientConnection, ResilientPool
from asyncpg_resilient.testing import FaultProxy, Postgres

TCP_CLOSE, TCP_LISTEN = 7, 10  # Values of tcpi_state in Linux.
MIN_TMPFS_FREE_SIZE = 4 * 1024**3

# The result of a property test must depend neither on the machine's load nor on chance.
hypothesis.settings.register_profile(
    "deterministic",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("deterministic")


def pytest_configure():
    """Keep the servers' files in memory, where copying and deleting them is cheaper."""
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > MIN_TMPFS_FREE_SIZE:
        os.environ.setdefault("ASYNCPG_RESILIENT_TMPDIR", "/dev/shm")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the modules and test items, which live until exit, from each garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def anyio_backend():
    """`LOOP=uvloop` runs the suite on uvloop."""
    return "asyncio", {"use_uvloop": os.environ.get("LOOP") == "uvloop"}


@pytest.fixture(params=[ResilientConnection, ResilientPool], ids=["connection", "pool"])
def client_class(request):
    return request.param


@pytest.fixture
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def server():
    """A server for a whole module, which overrides `postgres` to reset it before each test."""
    with Postgres() as server:
        yield server


@pytest.fixture
def proxy(postgres):
    with FaultProxy(postgres.dsn) as fault_proxy:
        yield fault_proxy


@pytest.fixture
def start_pgbouncer():
    """Return a function that starts `PgBouncer(upstream, mode, **settings)` for this test.

    `upstream` is a `Postgres` or a `FaultProxy`.
    """
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(PgBouncer(*args, **settings))


@pytest.fixture
async def db(client_class, proxy):
    """An open client with default settings, behind `proxy`."""
    async with client_class(proxy.dsn) as client:
        yield client


def _get_connected_sockets():
    """Return the descriptors of this process's TCP connections, without a system-wide scan."""
    descriptors = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # Another thread may close it.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as duplicate:
                    state = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
                if state not in (TCP_CLOSE, TCP_LISTEN):
                    descriptors.add(descriptor)
    return descriptors


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Fail an async test that leaks a library task, a socket or an unretrieved exception."""
    if inspect.iscoroutinefunction(request.function):
        request.getfixturevalue("_async_no_leaks")


@pytest.fixture
async def _async_no_leaks():
    initial_sockets = _get_connected_sockets()
    yield
    gc.collect(0)  # A future reports an unretrieved exception when it is collected.
    assert not get_library_tasks()
    await wait_until(lambda: _get_connected_sockets() <= initial_sockets, timeout=2)
