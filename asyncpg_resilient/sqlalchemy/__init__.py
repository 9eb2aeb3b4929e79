"""The SQLAlchemy dialect `postgresql+asyncpg_resilient://`. Requires the extra `sqlalchemy`."""

from ._dialect import get_client
from ._run_transaction import run_transaction

__all__ = ["get_client", "run_transaction"]
