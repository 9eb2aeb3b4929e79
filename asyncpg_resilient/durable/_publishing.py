"""Adding a message to a channel."""

from .._client.base import ResilientClient
from .._sql.quoting import validate_channel, validate_text
from ._schema import Database, translate_missing_schema

PUBLISH_SQL = "SELECT resilient.publish($1, $2)"


async def publish(db: Database, channel: str, payload: str = "") -> None:
    """Add a message to a channel, in the current transaction if there is one.

    Args:
        db: A client or an asyncpg connection.
        channel: A name of 1 to 63 bytes.
        payload: Text of any size.

    Raises:
        NotInstalledError: `install` has not been called for this database.
        OutcomeUnknownError: The response was lost. The statement is never retried.
    """
    validate_channel(channel)
    validate_text("payload", payload)
    with translate_missing_schema():
        if isinstance(db, ResilientClient):
            await db.execute(PUBLISH_SQL, channel, payload, idempotent=False)
        else:
            await db.execute(PUBLISH_SQL, channel, payload)
