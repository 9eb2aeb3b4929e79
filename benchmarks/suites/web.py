"""Requests per second of the FastAPI example under wrk, on each pool."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

lazy import uvicorn

lazy from examples.fastapi_app import app

from ..harness.case import BOTH_LOOPS, Case, Comparison
from ..harness.timing import require
from ..query_clients import CLIENT_FACTORIES

SCHEMA = """
    CREATE TABLE orders (id bigserial PRIMARY KEY, item text NOT NULL);
    INSERT INTO orders (item) SELECT 'tea' FROM generate_series(1, 1000)"""
POST_SCRIPT = Path(__file__).with_name("post_order.lua")
HTTP_CONNECTION_COUNT = 32


class AsyncpgPoolFacade:
    """The methods that the example calls, on an asyncpg.Pool."""

    def __init__(self, pool):
        self._pool = pool
        self.fetch = pool.fetch

    @asynccontextmanager
    async def transaction(self, timeout=None):
        async with self._pool.acquire(timeout=timeout) as conn, conn.transaction():
            yield conn


async def sample_requests(http_method, subject, context):
    @asynccontextmanager
    async def open_database(_):
        async with CLIENT_FACTORIES[subject](context.dsn) as pool:
            yield {"db": AsyncpgPoolFacade(pool) if subject == "asyncpg.Pool" else pool}

    app.router.lifespan_context = open_database
    app.user_middleware.clear()  # The consistency cookie has no equivalent on an asyncpg.Pool.
    server_socket = socket.create_server(("127.0.0.1", 0))
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, access_log=False))
    server_task = asyncio.create_task(server.serve([server_socket]))
    while not server.started:
        require(not server_task.done(), "uvicorn to start")
        await asyncio.sleep(0.01)
    command = ["wrk", "--threads=1", f"--connections={HTTP_CONNECTION_COUNT}", "--duration=1s"]
    if http_method == "POST":
        command.append(f"--script={POST_SCRIPT}")
    command.append(f"http://127.0.0.1:{server_socket.getsockname()[1]}/orders")
    while True:
        wrk = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        report = (await wrk.communicate())[0].decode()
        has_errors = wrk.returncode or re.search("Non-2xx|errors", report)
        require(not has_errors, f"no error from wrk, which printed: {report}")
        while server.server_state.tasks:  # Finish these before another subject's round starts.
            await asyncio.sleep(0.01)
        yield float(re.search(r"Requests/sec: *([\d.]+)", report)[1])


POOLS = "ResilientPool", "asyncpg.Pool"
CASES = [
    Case(
        table="FastAPI example",
        name=f"{http_method} /orders",
        unit="/s",
        subjects={name: partial(sample_requests, http_method, name) for name in POOLS},
        comparisons=[Comparison(*POOLS, target=1)],
        schema=SCHEMA,
        loops=BOTH_LOOPS,
        round_count=3,
        summary_label=f"FastAPI example: {http_method}",
    )
    for http_method in ("GET", "POST")
]
