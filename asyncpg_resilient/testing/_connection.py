"""One connection through the proxy, and the effect of each fault on it."""

import asyncio
import enum
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from ._cut import CutFilter, CutRule, NewConnectionFault
from ._sockets import (
    READ_SIZE,
    RECEIVE_BUFFER_SIZE,
    close_with_reset,
    configure_socket,
    discard_input,
    wait_until_acknowledged,
)

_MAX_DELAYED_BYTES = 32 * 1024 * 1024  # The most that `delay` queues in one direction.
_QUEUE_ITEM_OVERHEAD = 128
_POLL_INTERVAL = 0.02  # How soon a sleeping relay notices that `delay` or `throttle` has changed.

type Address = tuple[socket.AddressFamily, Any]
# Data, followed by the sender's close, its reset, or a rule's cut.
type _QueueItem = bytes | Literal["close", "reset"] | CutRule


class _CloseMode(enum.Enum):
    """How a connection stops relaying."""

    CLOSED = enum.auto()  # Both peers closed it.
    RESET = enum.auto()
    CLIENT_RESET = enum.auto()  # The server gets an orderly close.
    FROZEN = enum.auto()


@dataclass
class NetworkConditions:
    """The settings that all connections of a proxy share. Only the proxy's thread uses them."""

    server_addresses: list[Address]
    new_connection_fault: NewConnectionFault | None = None
    delay: float = 0
    bytes_per_second: float | None = None
    idle_timeout: float | None = None
    rules: list[CutRule] = field(default_factory=list)

    def update(self, **changes: object) -> None:
        vars(self).update(changes)


class _Pipe:
    """One direction of a connection: a queue between two sockets."""

    def __init__(
        self,
        source: socket.socket,
        target: socket.socket,
        filter_data: Callable[[bytes, Sequence[CutRule]], bytes],
    ) -> None:
        self.source, self.target, self.filter_data = source, target, filter_data
        self.is_closed = False  # The target accepts no more data.
        self._queue = asyncio.Queue[tuple[float, _QueueItem]]()
        self._queued_size = 0
        self._size_decreased = asyncio.Event()

    def put_item(self, item: _QueueItem) -> None:
        if isinstance(item, bytes):
            if self.is_closed or not item:
                return
            self._queued_size += len(item) + _QUEUE_ITEM_OVERHEAD
        self._queue.put_nowait((time.monotonic(), item))

    async def get_item(self, conditions: NetworkConditions) -> _QueueItem:
        """Return the next item, once it has been queued for `conditions.delay` seconds."""
        queued_at, item = await self._queue.get()
        while (remaining := queued_at + conditions.delay - time.monotonic()) > 0:
            await asyncio.sleep(min(remaining, _POLL_INTERVAL))
        return item

    async def wait_for_capacity(self, conditions: NetworkConditions) -> None:
        while self._queued_size > (_MAX_DELAYED_BYTES if conditions.delay else 0):
            self._size_decreased.clear()
            await self._size_decreased.wait()

    async def send_data(self, data: bytes) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self.target, data)
        except OSError:  # The other pipe may still carry the target's last message.
            self.is_closed = True
        self._queued_size -= len(data) + _QUEUE_ITEM_OVERHEAD
        self._size_decreased.set()

    def close_target(self) -> None:
        with suppress(OSError):
            self.target.shutdown(socket.SHUT_WR)
        self.is_closed = True


class ProxiedConnection:
    """Relays between one accepted socket and the server, under the proxy's conditions."""

    def __init__(self, client_socket: socket.socket, conditions: NetworkConditions) -> None:
        self.is_open = True  # From the client's point of view.
        self._client_socket, self._conditions = client_socket, conditions
        self._sockets = [client_socket]
        self._filter = CutFilter()
        self._last_activity_at = time.monotonic()
        self._relay_tasks: list[asyncio.Task[None]] = []
        self._pipes_before_cut: list[_Pipe] | None = None  # Those that have data left to send.
        self._close_mode: _CloseMode | None = None

    def start(self) -> asyncio.Task[None]:
        """Start relaying. The task that is returned ends when the sockets are closed."""
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._close_sockets())
        return self._task

    def freeze(self) -> None:
        self._stop_relaying(_CloseMode.FROZEN)

    def reset(self) -> None:
        self._stop_relaying(_CloseMode.RESET)
        self._task.cancel()

    def freeze_if_idle(self) -> bool:
        timeout = self._conditions.idle_timeout
        if is_idle := timeout is not None and time.monotonic() - self._last_activity_at > timeout:
            self.freeze()
        return is_idle

    def _stop_relaying(self, close_mode: _CloseMode) -> None:
        if self._close_mode is None:
            self._close_mode = close_mode
            for task in self._relay_tasks:
                task.cancel()

    def _close_sockets(self) -> None:
        self.is_open = False
        for sock in self._sockets:
            if self._close_mode is _CloseMode.CLOSED:
                sock.close()
            else:
                close_with_reset(sock)

    async def _run(self) -> None:
        if self._close_mode is None:
            async with asyncio.TaskGroup() as self._task_group:
                self._start_relay_task(self._connect_to_server())
        if self._close_mode is _CloseMode.FROZEN:
            # Reading shows when the client disconnects. Past the limit, its sends block.
            if self.is_open and await discard_input(self._client_socket, 2 * RECEIVE_BUFFER_SIZE):
                self.is_open = False
            await asyncio.Future()
        elif self._close_mode is _CloseMode.CLIENT_RESET:
            # A reset could discard data that the server has not read yet.
            self.is_open = False
            close_with_reset(self._client_socket)
            self._to_server.close_target()
            await discard_input(self._to_server.target, _MAX_DELAYED_BYTES)

    def _start_relay_task(self, coroutine: Coroutine[None, None, None]) -> None:
        self._relay_tasks.append(self._task_group.create_task(coroutine))

    async def _connect_to_server(self) -> None:
        for family, address in self._conditions.server_addresses:
            with suppress(OSError):
                self._sockets.append(server_socket := socket.socket(family))
                configure_socket(server_socket)
                await asyncio.get_running_loop().sock_connect(server_socket, address)
                break
        else:
            self._stop_relaying(_CloseMode.RESET)
            return
        self._to_server = _Pipe(self._client_socket, server_socket, self._filter.filter_client_data)
        self._to_client = _Pipe(server_socket, self._client_socket, self._filter.filter_server_data)
        for pipe in (self._to_server, self._to_client):
            self._start_relay_task(self._read_source(pipe))
            self._start_relay_task(self._write_target(pipe))

    async def _read_source(self, pipe: _Pipe) -> None:
        last_item: _QueueItem = "reset"
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(pipe.source, READ_SIZE):
                if self.freeze_if_idle():
                    return
                await self._enqueue_data(pipe, data)
            last_item = "close"
        if pipe is self._to_server:
            self.is_open = False
        if not self.freeze_if_idle():
            pipe.put_item(last_item)

    async def _enqueue_data(self, pipe: _Pipe, data: bytes) -> None:
        while data:
            rate = self._conditions.bytes_per_second
            size = min(len(data), max(1, int(rate * _POLL_INTERVAL))) if rate else len(data)
            await asyncio.sleep(size / rate if rate else 0)
            self._last_activity_at = time.monotonic()
            if self._pipes_before_cut is None:
                pipe.put_item(pipe.filter_data(data[:size], self._conditions.rules))
                if rule := self._filter.triggered_rule:
                    self._enqueue_cut(rule)
            data = data[size:]
            await pipe.wait_for_capacity(self._conditions)

    def _enqueue_cut(self, rule: CutRule) -> None:
        self._pipes_before_cut = [self._to_client]
        if rule.from_client:
            self._pipes_before_cut.append(self._to_server)
        for pipe in self._pipes_before_cut:
            pipe.put_item(rule)

    async def _write_target(self, pipe: _Pipe) -> None:
        while True:
            match await pipe.get_item(self._conditions):
                case bytes(data):
                    await pipe.send_data(data)
                    self._last_activity_at = time.monotonic()
                case "close":
                    pipe.close_target()
                case "reset":
                    await wait_until_acknowledged(pipe.target)
                    self._stop_relaying(_CloseMode.RESET)
                    return
                case CutRule() as rule:
                    assert self._pipes_before_cut is not None
                    self._pipes_before_cut.remove(pipe)
                    if not self._pipes_before_cut:
                        await self._apply_cut(rule)
                    return
            if self._to_server.is_closed and self._to_client.is_closed:
                self._stop_relaying(_CloseMode.CLOSED)

    async def _apply_cut(self, rule: CutRule) -> None:
        if rule.then:
            self._conditions.update(new_connection_fault=rule.then)
        rule.cut._record_cut()
        if rule.by == "silence":
            self.freeze()
        else:
            await wait_until_acknowledged(self._client_socket)
            self._stop_relaying(_CloseMode.CLIENT_RESET if rule.from_client else _CloseMode.RESET)
