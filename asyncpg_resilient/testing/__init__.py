"""A temporary PostgreSQL server and a fault injection proxy, for testing a service."""

from ._cut import Cut
from ._postgres import Postgres
from ._proxy import FaultProxy
from ._rollback import force_rollback

__all__ = ["Cut", "FaultProxy", "Postgres", "force_rollback"]
