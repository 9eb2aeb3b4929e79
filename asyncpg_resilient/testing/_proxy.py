"""A TCP proxy that injects network faults."""

import asyncio
import math
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import get_args
from urllib.parse import parse_qs, urlsplit

from ._connection import Address, NetworkConditions, ProxiedConnection
from ._cut import (
    CLIENT_MESSAGE_TYPES,
    SERVER_MESSAGE_TYPES,
    Cut,
    CutMethod,
    CutRule,
    CutTiming,
    NewConnectionFault,
)
from ._resource import ManagedResource
from ._sockets import close_with_reset, configure_socket
from ._workspace import HOST


class FaultProxy(ManagedResource):
    """Relays connections to a server, on a thread of its own, from its creation until `close()`.

    Each method returns once its fault is in effect, and may be called from any thread.

    Args:
        dsn: The server's URL, with one TCP host.

    Attributes:
        dsn: The same URL, with the proxy's `host` and `port`.

    Raises:
        ValueError: `dsn` does not have exactly one TCP host.
    """

    def __init__(self, dsn: str) -> None:
        self._conditions = NetworkConditions(_resolve_addresses(dsn))
        self._connections: dict[asyncio.Task[None], ProxiedConnection] = {}
        self._accepted_count = 0
        self._lock = threading.RLock()
        self._listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        configure_socket(self._listener)
        self.host = HOST
        self.port: int = self._listener.getsockname()[1]
        url = urlsplit(dsn.strip())
        credentials, separator, _ = url.netloc.rpartition("@")
        self.dsn = url._replace(netloc=f"{credentials}{separator}{self.host}:{self.port}").geturl()
        self._loop = asyncio.SelectorEventLoop()
        self._loop.add_reader(self._listener, self._accept_connection)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name=f"FaultProxy:{self.port}", daemon=True
        )
        self._thread.start()

    def __repr__(self) -> str:
        return f"<FaultProxy {self.host}:{self.port}>"

    @property
    def accepted(self) -> int:
        """The number of connections so far, including refused and frozen ones."""
        return self._accepted_count

    @property
    def open_connections(self) -> int:
        """The number of connections that were neither cut nor closed by their client."""
        return sum(connection.is_open for connection in self._connections.copy().values())

    def cut(self) -> None:
        """Reset all current connections, including frozen ones."""
        self._apply_change(lambda: None, reset_connections=True)

    def black_hole(self, new: bool = False) -> None:
        """Freeze current connections permanently: neither data nor a close passes.

        Args:
            new: Also accept and freeze later connections, until `heal`.
        """

        def freeze_connections() -> None:
            if new:
                self._conditions.update(new_connection_fault="black_hole")
            for connection in self._connections.values():
                connection.freeze()

        self._apply_change(freeze_connections)

    def refuse(self) -> None:
        """Reset all current connections, and each new one immediately, until `heal`."""
        self._apply_change(
            lambda: self._conditions.update(new_connection_fault="refuse"), reset_connections=True
        )

    def heal(self) -> None:
        """Relay new connections, and end `delay` and `throttle`. Frozen connections stay frozen."""
        self._set_conditions(new_connection_fault=None, delay=0, bytes_per_second=None)

    def delay(self, seconds: float) -> None:
        """Add `seconds` of latency in each direction.

        Raises:
            ValueError: `seconds` is negative or not finite.
        """
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be zero or more, not {seconds!r}")
        self._set_conditions(delay=seconds)

    def throttle(self, bytes_per_second: float | None) -> None:
        """Limit each direction of each connection to `bytes_per_second`. None removes the limit.

        Raises:
            ValueError: `bytes_per_second` is not positive and finite.
        """
        _validate_positive("bytes_per_second", bytes_per_second)
        self._set_conditions(bytes_per_second=bytes_per_second)

    def forget_idle(self, seconds: float | None) -> None:
        """Freeze each connection that carries no data for `seconds`, as a NAT does. None ends it.

        Raises:
            ValueError: `seconds` is not positive and finite.
        """
        _validate_positive("seconds", seconds)

        def set_idle_timeout() -> None:
            for connection in self._connections.values():
                connection.freeze_if_idle()
            self._conditions.update(idle_timeout=seconds)

        self._apply_change(set_idle_timeout)

    def retarget(self, dsn: str) -> None:
        """Send new connections to the server at `dsn`. Current connections are not affected.

        Raises:
            ValueError: `dsn` does not have exactly one TCP host.
        """
        self._set_conditions(server_addresses=_resolve_addresses(dsn))

    def cut_at(
        self,
        message: str,
        *,
        containing: str | bytes = b"",
        when: CutTiming = "before",
        by: CutMethod = "reset",
        skip: int = 0,
        times: int = 1,
        then: NewConnectionFault | None = None,
    ) -> Cut:
        """Break the unencrypted connection that next carries a matching protocol message.

        If a client's message is part of a pipeline, the responses to earlier commands arrive
        before the cut, and later commands do not reach the server.

        Args:
            message: From the client: "Parse", "Bind", "Execute", "Sync", "Query", "CopyData" or
                "CopyDone". From the server: "DataRow", "CommandComplete", "ReadyForQuery",
                "Notification" or "CopyOutData".
            containing: Text to find in the first 64 KiB of the message, or of its statement's SQL.
            when: With "before", the message never arrives. With "after", it arrives (an Execute
                with its Sync), and nothing follows it. With "answered", the server completes its
                response to a client's message, and that response is lost.
            by: "reset" resets the connection, and "silence" freezes it.
            skip: The number of matches to pass first.
            times: The number of matches to cut at.
            then: "refuse" or "black_hole": the fault for new connections from the cut until `heal`.

        Returns:
            An event that is set at the first cut.

        Raises:
            ValueError: An argument is out of range, or "answered" is used with a server's message.
        """
        message_types = CLIENT_MESSAGE_TYPES | SERVER_MESSAGE_TYPES
        for name, value, choices in (
            ("message", message, tuple(message_types)),
            ("when", when, get_args(CutTiming.__value__)),
            ("by", by, get_args(CutMethod.__value__)),
            ("then", then, (None, *get_args(NewConnectionFault.__value__))),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        from_client = message in CLIENT_MESSAGE_TYPES
        if when == "answered" and not from_client:
            raise ValueError(f"when='answered' requires a client's message, not {message!r}")
        if skip < 0 or times < 1:
            raise ValueError(f"expected skip >= 0 and times >= 1, got {skip=} and {times=}")
        rule = CutRule(
            from_client=from_client,
            message_type=message_types[message],
            containing=containing.encode() if isinstance(containing, str) else containing,
            when=when,
            by=by,
            skip=skip,
            times=times,
            then=then,
            cut=Cut(),
        )

        def add_rule() -> None:
            active_rules = [other for other in self._conditions.rules if other.times]
            self._conditions.update(rules=[*active_rules, rule])

        self._apply_change(add_rule)
        return rule.cut

    def close(self) -> None:
        """Reset all connections, and stop listening."""
        with self._lock:
            if not self._loop.is_closed():
                self._apply_change(
                    lambda: self._loop.remove_reader(self._listener), reset_connections=True
                )
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
                self._listener.close()

    def _accept_connection(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            client_socket, _ = self._listener.accept()
            self._accepted_count += 1
            if self._conditions.new_connection_fault == "refuse":
                close_with_reset(client_socket)
                return
            configure_socket(client_socket)
            connection = ProxiedConnection(client_socket, self._conditions)
            self._connections[task := connection.start()] = connection
            task.add_done_callback(self._connections.pop)
            if self._conditions.new_connection_fault == "black_hole":
                connection.freeze()

    def _set_conditions(self, **changes: object) -> None:
        self._apply_change(lambda: self._conditions.update(**changes))

    def _apply_change(
        self, change: Callable[[], object], *, reset_connections: bool = False
    ) -> None:
        """Call `change` on the proxy's thread, in the same loop iteration as the optional reset."""

        async def run_change() -> None:
            change()
            if reset_connections and self._connections:
                for connection in self._connections.values():
                    connection.reset()
                await asyncio.wait(list(self._connections))

        with self._lock:
            if self._loop.is_closed():
                raise RuntimeError("the proxy is closed")
            asyncio.run_coroutine_threadsafe(run_change(), self._loop).result()


def _resolve_addresses(dsn: str) -> list[Address]:
    url = urlsplit(dsn.strip())
    hosts = url.netloc.rpartition("@")[2]
    if not url.hostname or "," in hosts or {"host", "hostaddr", "port"} & set(parse_qs(url.query)):
        raise ValueError("expected a URL with one TCP host, like postgresql://user@host:5432/db")
    results = socket.getaddrinfo(url.hostname, url.port or 5432, type=socket.SOCK_STREAM)
    return [(family, address) for family, _, _, _, address in results]


def _validate_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be more than zero, or None, not {value!r}")
