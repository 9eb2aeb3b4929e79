"""The mapped classes, which the app and Alembic share."""

from sqlalchemy import Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    """The registry of the mapped classes."""


class Order(Base):
    """A row of `orm_orders`."""

    __tablename__ = "orm_orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(Text)
