"""SQLAlchemy's tests for third-party dialects. Run them with `make test-dialect`."""

from sqlalchemy.testing.suite import *  # noqa: F403
from sqlalchemy.testing.suite import ServerSideCursorsTest as _ServerSideCursorsTest


class ServerSideCursorsTest(_ServerSideCursorsTest):
    def _is_server_side(self, cursor):
        """Use the check for asyncpg: the original selects one by the name of the driver."""
        return cursor.server_side
