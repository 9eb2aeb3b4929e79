"""Track which server is the primary, and which host receives the client's queries."""

from typing import Protocol

from .._config.plan import HostTarget
from .._session.identity import ServerIdentity
from .._session.session import Session


class PreferredHostError(ConnectionAbortedError):
    """The reason for leaving a working host, because `target_session_attrs` prefers another."""


class TopologyObserver(Protocol):
    """An owner of sessions, which moves them when the topology changes."""

    def on_primary_changed(self, primary: ServerIdentity) -> None:
        """Leave each server other than `primary`."""

    def on_address_unusable(self, address: str, reason: BaseException) -> None:
        """Leave `address`: its server is shutting down, or `reason` is a `PreferredHostError`."""

    def on_session_lost(self) -> None:
        """Validate each session, because one of the client's sessions was lost."""

    def has_writable_session(self, server: ServerIdentity) -> bool:
        """Return True if a writable session on `server` is known to work."""


def matches_session_attrs(session: Session, attrs: str | None) -> bool:
    """Return True if `attrs`, a value of `target_session_attrs`, accepts `session`."""
    return {
        "read-write": not session.read_only,
        "read-only": session.read_only,
        "primary": not session.server.is_standby,
        "standby": session.server.is_standby,
    }.get(attrs or "any", True)


class TopologyTracker:
    """Records what each login reveals about the servers, and notifies the observers of changes.

    Attributes:
        primary: The server that the client writes to.
        target_session_attrs: The value in the latest plan for query sessions.
        query_target: The host of the latest query session. Connection attempts try it first.
        query_server: The server at `query_target`.
    """

    def __init__(self) -> None:
        self.primary: ServerIdentity | None = None
        self.target_session_attrs: str | None = None
        self.query_target: HostTarget | None = None
        self.query_server: ServerIdentity | None = None
        self._observers: list[TopologyObserver] = []
        self._adopted_primary: ServerIdentity | None = None

    def subscribe(self, observer: TopologyObserver) -> None:
        """Notify `observer` of each later change. Observers are called in subscription order."""
        self._observers.append(observer)

    def record_session_attrs(self, attrs: str | None) -> None:
        """Store `target_session_attrs`, which a DSN function can change between attempts."""
        self.target_session_attrs = attrs

    def record_server(self, session: Session, is_query_session: bool) -> None:
        """Update the primary from the server of `session`.

        Any session can reveal a promotion, by a later timeline. A writable query session also
        makes an unrelated server the primary.
        """
        server, primary = session.server, self.primary
        if is_query_session:
            self.query_target, self.query_server = session.target, server
        is_promotion = primary is not None and server.supersedes(primary)
        is_other_server = primary is None or not server.is_same(primary)
        if is_promotion or (is_query_session and is_other_server and not session.read_only):
            self._change_primary(server)

    def record_promotion(self, server: ServerIdentity | None) -> None:
        """Make `server`, which another client has found, the primary if its timeline is later."""
        if server is not None and self.primary is not None and server.supersedes(self.primary):
            self._change_primary(server)

    def adopt_primary(self, other: TopologyTracker) -> None:
        """Follow each change of the primary of `other`, unless that is a former primary."""
        server = other.primary
        if server is None or server is self._adopted_primary:
            return
        self._adopted_primary = server
        if self.primary is None or not self.primary.supersedes(server):
            if other.query_server is not None and other.query_server.is_same(server):
                self.query_target = other.query_target
            self._change_primary(server)

    def _change_primary(self, server: ServerIdentity) -> None:
        self.primary = server
        for observer in self._observers:
            observer.on_primary_changed(server)

    def record_shutdown(self, target: HostTarget, reason: BaseException) -> None:
        """Report that the server at `target` refuses logins, as it does during a shutdown."""
        current = self.query_target
        is_same_name = current is not None and current.address == target.address
        if current and is_same_name and current.hostaddr and current.hostaddr != target.hostaddr:
            return  # The sessions use another IP address of this host name.
        self._notify_address_unusable(target.address, reason)

    def record_session_loss(self) -> None:
        """Report that a session was lost. The same fault may have broken the others."""
        for observer in self._observers:
            observer.on_session_lost()

    def move_to_preferred_host(self, session: Session) -> None:
        """Move the query sessions to the host of `session`."""
        previous_target = self.query_target
        self.record_server(session, is_query_session=True)
        if previous_target is not None:
            reason = PreferredHostError(
                f"target_session_attrs={self.target_session_attrs!r} prefers "
                f"{session.target.address}, which is available again"
            )
            self._notify_address_unusable(previous_target.address, reason)

    def is_primary_in_use(self) -> bool:
        """Return True if an observer has a working, writable session on the primary."""
        primary = self.primary
        return primary is not None and any(
            observer.has_writable_session(primary) for observer in self._observers
        )

    def _notify_address_unusable(self, address: str, reason: BaseException) -> None:
        for observer in self._observers:
            observer.on_address_unusable(address, reason)
