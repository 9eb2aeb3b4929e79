"""Add the reset to each request after which a pooler in transaction mode takes the backend."""

import functools
from collections.abc import Callable

import asyncpg

from .._driver.responses import BatchResponse, InternalBatch
from .._driver.trailer import Trailer
from .._runtime.context import logger
from .._session.session import Session
from .._sql.lexer import only_sets_session_state
from .._sql.script import Words, split_script
from .reset_commands import END_TRANSACTION, START_TRANSACTION, ResetCommands
from .shared_backend import (
    ResetPosition,
    can_fail_after_committing_state,
    changes_session_state,
    decide_reset_position,
    needs_extended_protocol,
)

# asyncpg sends this before it introspects a type, which JIT compilation would slow down greatly.
# The reset follows the introspection query.
_DISABLE_JIT_TEXT = "set_config('jit', 'off', false) AS new"
_CAN_USE_PLPGSQL_SQL = """SELECT FROM pg_catalog.pg_language
    WHERE lanname = 'plpgsql' AND pg_catalog.has_language_privilege(oid, 'USAGE')"""


async def can_use_plpgsql(session: Session) -> bool:
    """Return True if the session's role may run a DO block."""
    return bool(await session.driver.fetch(_CAN_USE_PLPGSQL_SQL))


class ResetTrailerSource:
    """The `TrailerSource` of a pooled session whose backend other clients share.

    Args:
        session: The session.
        commands: Its reset.
        has_plpgsql: True if the reset can drop the statements from `PREPARE`.
        on_sent: Receives the response to each reset, just before it is written.
        on_complete: Called when that response is complete.
    """

    def __init__(
        self,
        session: Session,
        commands: ResetCommands,
        has_plpgsql: bool,
        on_sent: Callable[[BatchResponse], object],
        on_complete: Callable[[], None],
    ) -> None:
        self._session = session
        self._server_settings = session.conn.get_settings()
        self._on_sent = on_sent
        self._on_complete = on_complete
        self._has_warned = False
        self._has_state = False  # True if a text since the last trailer has changed the session
        # A failed check could not be repaired: the backend is gone by then.
        body = [*commands.unchecked, commands.deallocate] if has_plpgsql else commands.unchecked

        @functools.cache
        def get_batch(position: ResetPosition, is_text: bool) -> InternalBatch:
            """A batch remembers its response, which depends on `is_text`."""
            must_commit = position is ResetPosition.AFTER_STATEMENT
            prefix = [START_TRANSACTION, END_TRANSACTION] if must_commit else []
            return InternalBatch([*prefix, *body], is_cached=False, caller_error_count=len(prefix))

        self._get_batch = get_batch

    def _split_script(self, sql: str) -> tuple[Words, ...]:
        value = getattr(self._server_settings, "standard_conforming_strings", "on")
        return split_script(sql, has_standard_strings=value == "on")

    def check_script(self, sql: str) -> None:
        """Raise `asyncpg.InterfaceError` if an error in `sql` would leave state on the backend."""
        has_state = self._has_state and self._session.driver.is_in_transaction()
        if can_fail_after_committing_state(self._split_script(sql), has_state):
            raise asyncpg.InterfaceError(
                "the script changes the session, commits, and then continues. If it failed there, "
                f"the pooler at {self._session.target.address}, which is in transaction mode, "
                "would pass the change on to other clients. Nothing was sent. Use SET LOCAL, or "
                "one call for each transaction."
            )

    def create_trailer(self, sql: str, is_query: bool) -> Trailer | None:
        """Return the reset for a request that runs `sql`, if the pooler takes the backend then."""
        session, statements = self._session, self._split_script(sql)
        position = decide_reset_position(statements, session.driver.is_in_transaction())
        if position is ResetPosition.NONE or _DISABLE_JIT_TEXT in sql:
            self._has_state = self._has_state or any(map(changes_session_state, statements))
            return None
        if not self._has_warned and only_sets_session_state(sql):
            self._has_warned = True
            logger.warning(
                "SET outside a transaction has no effect behind the pooler at %s, which is in "
                "transaction mode: use SET LOCAL inside a transaction",
                session.target.address,
            )
        is_text = is_query and not needs_extended_protocol(statements)
        response = BatchResponse(self._get_batch(position, is_text), False, self._on_response)
        self._on_sent(response)
        return Trailer(response, len(statements), is_text)

    def _on_response(self, response: BatchResponse) -> None:
        if not response.has_failed or not self._session.driver.is_in_transaction():
            self._has_state = False
        self._on_complete()
