"""One checkout of a session, with the operations of the core that the dialect uses on it."""

from dataclasses import dataclass

from .._common.errors import OutcomeUnknownError
from .._config.options import Connection
from .._execution.commit_resolver import CommitResolver
from .._execution.finality import UnansweredCommand
from .._execution.retry import StatementRetry
from .._execution.statement import Statement, StatementForm
from .._execution.transaction import Transaction, TransactionOptions
from .._pool.entry import PoolEntry


@dataclass(eq=False)
class SessionState:
    """What the dialect knows about a session between its checkouts.

    Attributes:
        is_leased: True during a checkout and the `connect` listeners, but not during native calls.
    """

    conn: Connection
    is_leased: bool = False


class Lease:
    """The exclusive use of one pool entry by a DBAPI connection.

    Attributes:
        last_error: The last error of a statement. After some, the pool checks the session.
    """

    def __init__(self, entry: PoolEntry, state: SessionState, resolver: CommitResolver) -> None:
        self.entry = entry
        self.session = entry.session
        self.state = state
        self.pool = resolver.pool
        self.last_error: BaseException | None = None
        self._resolver = resolver

    def record_error(self, error: BaseException) -> None:
        self.last_error = error

    def create_transaction(self, options: TransactionOptions) -> Transaction:
        return Transaction(self.entry, options, self._resolver)

    async def create_unknown_error(self, sql: str, error: Exception) -> OutcomeUnknownError:
        """Return the error for the loss of `sql` after the caller's own COMMIT or ROLLBACK."""
        reason = "the connection was lost after a statement had ended the transaction"
        return await UnansweredCommand(self.pool, self.entry, sql).create_lost_error(reason, error)

    async def verify_autocommit_retry(self, sql: str, error: Exception) -> None:
        """Return if the lost statement `sql` had no effect, as decided for a native call.

        Raises:
            OutcomeUnknownError: It may have committed.
            TimeoutError: `error` is the expiry of `command_timeout`.
        """
        statement = Statement(sql, lambda conn: conn.execute(sql), StatementForm.PREPARED)
        retry = StatementRetry(self.pool, statement)
        retry.record_failure(self.entry, error, was_written=True, was_sent=True)
        self.pool.release_entry(await retry.acquire_entry(), needs_reset=False)
