"""An orders API on FastAPI that outlives restarts, sheds load and reads from standbys."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Annotated

import anyio
import asyncpg
import uvicorn
from fastapi import Body, Cookie, Depends, FastAPI, HTTPException, WebSocket, WebSocketDisconnect
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse

from asyncpg_resilient import (
    ConnectionLostError,
    DatabaseUnavailableError,
    Gap,
    OutcomeUnknownError,
    ResilientPool,
    TooManyRequestsError,
)
from asyncpg_resilient.replicas import ReplicaPool
from asyncpg_resilient.testing import Postgres

MAX_WAITING = 50
SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('orders'));  -- Several workers may start concurrently.
CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, item text NOT NULL)
"""


@asynccontextmanager
async def lifespan(app: FastAPI):
    # A request gets a 503 after 5 s without a database, or at once if MAX_WAITING others wait.
    dsn = os.environ["DATABASE_URL"]
    async with ResilientPool(dsn, wait_timeout=5, max_waiting=MAX_WAITING) as db:
        await db.execute(SCHEMA, idempotent=True)
        async with ReplicaPool(db) as replicas:  # The standbys among the hosts of `dsn`, if any.
            yield {"db": db, "replicas": replicas}


app = FastAPI(lifespan=lifespan)


async def get_database(connection: HTTPConnection) -> ResilientPool:
    return connection.state.db


async def get_replicas(connection: HTTPConnection) -> ReplicaPool:
    return connection.state.replicas


Database = Annotated[ResilientPool, Depends(get_database)]
Replicas = Annotated[ReplicaPool, Depends(get_replicas)]


async def begin_transaction(db: Database) -> AsyncIterator[asyncpg.Connection]:
    async with db.transaction() as conn:
        yield conn


# With the default scope COMMIT would run after the response, and a failed one would return 201.
Transaction = Annotated[asyncpg.Connection, Depends(begin_transaction, scope="function")]


@app.middleware("http")
async def set_consistency_cookie(request, call_next):
    """Let the next request see this one's write, also in another worker. It runs after COMMIT."""
    response = await call_next(request)
    if request.method == "POST" and response.status_code < 300:
        with suppress(DatabaseUnavailableError):  # A 503 would invite a duplicate order.
            token = await request.state.replicas.get_consistency_token()
            response.set_cookie("consistency_token", token, max_age=60, httponly=True)
    return response


@app.get("/orders")
async def list_orders(db: Database):
    # Outside a transaction, a read whose response is lost is retried.
    return [dict(row) for row in await db.fetch("SELECT * FROM orders ORDER BY id DESC LIMIT 20")]


@app.get("/orders/{order_id}")
async def get_order(
    order_id: int, replicas: Replicas, consistency_token: Annotated[str | None, Cookie()] = None
):
    query = "SELECT * FROM orders WHERE id = $1"
    try:
        order = await replicas.fetchrow(query, order_id, after=consistency_token)
    except ValueError:
        raise HTTPException(400, "The consistency_token cookie is malformed.") from None
    if order is None:
        raise HTTPException(404)
    return dict(order)


@app.post("/orders", status_code=201)
async def create_order(item: Annotated[str, Body(embed=True, max_length=200)], conn: Transaction):
    order = await conn.fetchrow("INSERT INTO orders (item) VALUES ($1) RETURNING *", item)
    await conn.execute("SELECT pg_notify('orders', $1)", str(order["id"]))
    return dict(order)


@app.websocket("/orders/live")
async def stream_orders(socket: WebSocket, db: Database):
    """All sockets share one LISTEN. One with a backlog of 1 MiB gets a "reload" message."""

    async def forward_notifications():
        with suppress(WebSocketDisconnect):
            async for item in stream:
                message = {"reload": item.reason} if isinstance(item, Gap) else {"id": item.payload}
                await socket.send_json(message)

    async with db.subscribe("orders", max_buffer_bytes=2**20) as stream:
        await socket.accept()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(forward_notifications)
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
            tasks.cancel_scope.cancel()


@app.get("/readyz")
async def check_readiness(db: Database):
    stats = db.stats()
    if not db.is_connected:
        since, reason = str(stats.down_since), repr(stats.last_error)
        raise HTTPException(503, {"state": stats.state, "since": since, "reason": reason})
    return {"state": stats.state}


@app.exception_handler(DatabaseUnavailableError)
@app.exception_handler(ConnectionLostError)
async def handle_unapplied_call(request, error):
    state = "overloaded" if isinstance(error, TooManyRequestsError) else "unavailable"
    body = {"outcome": "not applied", "detail": f"The database is {state}. Try again."}
    return JSONResponse(body, 503, headers={"Retry-After": "1"})


@app.exception_handler(OutcomeUnknownError)
async def handle_unknown_outcome(request, error):
    # Not 502, 503 or 504, and no Retry-After: clients and proxies retry after those.
    body = {"outcome": "unknown", "detail": "It may be saved. Check before you send it again."}
    return JSONResponse(body, 500)


@app.exception_handler(asyncpg.DataError)
async def handle_invalid_value(request, error):
    return JSONResponse({"detail": "The database cannot store this value."}, 422)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with ExitStack() as stack:
        os.environ["DATABASE_URL"] = args.dsn or stack.enter_context(Postgres()).dsn
        uvicorn.run(app, port=args.port, access_log=False)
