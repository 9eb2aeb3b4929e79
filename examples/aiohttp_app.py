"""A message board on aiohttp: server-sent events from a durable channel, with no message lost."""

import argparse
import asyncio
import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from aiohttp import web

from asyncpg_resilient import (
    ConnectionLostError,
    DatabaseUnavailableError,
    Gap,
    OutcomeUnknownError,
    ResilientPool,
    durable,
)
from asyncpg_resilient.testing import Postgres

DB = web.AppKey("db", ResilientPool)
routes = web.RouteTableDef()


@routes.get("/")
async def get_page(request):
    return web.FileResponse(Path(__file__).with_suffix(".html"))


@routes.post("/messages")
async def post_message(request):
    text = (await request.read()).decode(errors="replace")
    if not text or "\0" in text:
        raise web.HTTPBadRequest(text="The message must be non-empty text without NUL.")
    try:
        await request.app[DB].run_transaction(lambda conn: durable.publish(conn, "board", text))
    except DatabaseUnavailableError, ConnectionLostError:
        raise web.HTTPServiceUnavailable(text="Not sent: the database is unavailable.") from None
    except OutcomeUnknownError:
        raise web.HTTPInternalServerError(
            text="The outcome is unknown: check the list before you resend."
        ) from None
    return web.Response(status=204)


@routes.get("/events")
async def stream_events(request):
    db = request.app[DB]
    last_id = request.headers.get("Last-Event-ID", "0")  # a browser sends it when it reconnects
    if not re.fullmatch("[0-9]{1,18}", last_id):
        raise web.HTTPBadRequest(text="Last-Event-ID must be the id of a message.")
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    )

    async def send_event(name, data, extra_field=""):
        # As JSON, a line break in the data cannot end the event.
        await response.write(f"{extra_field}event: {name}\ndata: {json.dumps(data)}\n\n".encode())

    # A browser does not reconnect after an error status, but does after a 200 that ends early.
    with suppress(ConnectionError, DatabaseUnavailableError):
        await response.prepare(request)
        await send_event("state", db.state, "retry: 1000\n")
        async with durable.subscribe(db, "board", after=int(last_id)) as stream:
            while True:
                try:
                    async with asyncio.timeout(0.5):  # a cancelled anext loses nothing
                        item = await anext(stream, None)
                except TimeoutError:
                    await send_event("state", db.state)  # this also detects a disconnect
                    continue
                match item:
                    case durable.Message():
                        await send_event("message", item.payload, f"id: {item.id}\n")
                    case Gap(reason):
                        await send_event("gap", reason)
                    case None:
                        break
    return response


def create_app(dsn):
    async def open_database(app):
        async with app[DB] as db:
            await durable.install(db)
            yield

    app = web.Application()
    app[DB] = ResilientPool(dsn, wait_timeout=5)
    app.add_routes(routes)
    app.cleanup_ctx.append(open_database)
    # Closing the pool ends the streams. Otherwise they would delay the shutdown.
    app.on_shutdown.append(lambda app: app[DB].close())
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", nargs="?", help="default: a temporary server")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    with ExitStack() as stack:
        dsn = args.dsn or stack.enter_context(Postgres()).dsn
        web.run_app(create_app(dsn), host="127.0.0.1", port=args.port)
