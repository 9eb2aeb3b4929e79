"""An orders API on FastAPI and SQLAlchemy's ORM. DATABASE_URL selects the dialect."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI
from fastapi.responses import JSONResponse
from models import Order
from sqlalchemy import exc, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

from asyncpg_resilient import OutcomeUnknownError
from asyncpg_resilient.sqlalchemy import run_transaction

# A request waits up to 15 s for a database that is down. After that it gets a 503.
engine = create_async_engine(os.environ["DATABASE_URL"], pool_timeout=15)
sessions = async_sessionmaker(engine)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def open_session() -> AsyncIterator[AsyncSession]:
    async with sessions() as session:
        yield session


@app.get("/orders")
async def list_orders(session: Annotated[AsyncSession, Depends(open_session)]):
    # The first statement of a transaction is retried if the connection is lost.
    orders = await session.scalars(select(Order).order_by(Order.id.desc()).limit(20))
    return [{"id": order.id, "item": order.item} for order in orders]


@app.post("/orders", status_code=201)
async def create_order(item: Annotated[str, Body(embed=True, max_length=200)]):
    async def insert_order(session: AsyncSession) -> Order:
        session.add(order := Order(item=item))
        return order

    # `insert_order` is called again only after an attempt that is proven not to have committed.
    order = await run_transaction(sessions, insert_order)
    return {"id": order.id, "item": order.item}


@app.exception_handler(exc.OperationalError)
@app.exception_handler(exc.TimeoutError)
async def report_not_applied(request, error):
    body = {"outcome": "not applied", "detail": "The database is unavailable. Try again."}
    return JSONResponse(body, 503, headers={"Retry-After": "1"})


@app.exception_handler(OutcomeUnknownError)
async def report_unknown_outcome(request, error):
    # Not 502, 503 or 504, and no Retry-After: those ask clients and proxies to repeat the request.
    body = {"outcome": "unknown", "detail": "It may be saved. Check before you send it again."}
    return JSONResponse(body, 500)


@app.exception_handler(exc.DataError)
async def report_invalid_value(request, error):
    return JSONResponse({"detail": "The database cannot store this value."}, 422)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, port=parser.parse_args().port, access_log=False)
