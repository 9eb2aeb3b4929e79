"""Calling the schema's routines, in the foreground or with retries in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import asyncpg

from .._client.base import ResilientClient
from .._common.backoff import Backoff
from .._common.errors import OutcomeUnknownError, format_error
from .._runtime.context import ClientContext
from ._schema import translate_missing_schema

RETRY_BACKOFF = Backoff(initial=0.05, factor=2, maximum=1)


async def fetch_rows(db: ResilientClient, sql: str, *args: object) -> list[asyncpg.Record]:
    """Run an idempotent statement, independently of the user's codecs and record class."""
    with translate_missing_schema():
        return await db._fetch_internal(sql, *args, idempotent=True)


async def retry_until_success[T](
    context: ClientContext, description: str, operation: Callable[[], Awaitable[T]]
) -> T:
    """Repeat a background operation until it returns. A recurring error is logged once."""
    delays = RETRY_BACKOFF.waits()
    logged_text = ""
    while True:
        try:
            return await operation()
        except Exception as error:
            # The client logs its own connection errors.
            is_logged = isinstance(error, asyncpg.PostgresConnectionError | OutcomeUnknownError)
            if not (is_logged or context.is_closing) and format_error(error) != logged_text:
                logged_text = format_error(error)
                context.log(logging.ERROR, "cannot %s (%s); retrying", description, logged_text)
        await asyncio.sleep(next(delays))
