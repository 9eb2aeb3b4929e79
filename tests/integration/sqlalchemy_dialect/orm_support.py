"""The model and the helpers that the dialect's tests share."""

from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

BACKEND_PID = text("SELECT pg_backend_pid()")
INSERT_ORDER = text("INSERT INTO orders (item) VALUES ('tea')")


class Base(DeclarativeBase):
    """The registry of the mapped classes."""


class Order(Base):
    """A row of `orders`."""

    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


def build_url(dsn):
    return dsn.replace("postgresql:", "postgresql+asyncpg_resilient:", 1)


async def fetch_value(engine, query):
    async with engine.connect() as conn:
        return await conn.scalar(text(query) if isinstance(query, str) else query)
