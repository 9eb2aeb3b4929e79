"""Alembic's entry point. Nothing in it is specific to the dialect."""

import asyncio
import os

from alembic import context
from models import Base
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine


def apply_migrations(connection):
    context.configure(connection=connection, target_metadata=Base.metadata)
    with context.begin_transaction():
        context.run_migrations()


async def main():
    engine = create_async_engine(os.environ["DATABASE_URL"], poolclass=NullPool)
    async with engine.connect() as connection:
        await connection.run_sync(apply_migrations)
    await engine.dispose()


asyncio.run(main())
