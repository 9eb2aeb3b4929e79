"""A TCP relay that adds a constant delay in each direction.

`FaultProxy.delay` parses the protocol and uses asyncio timers, which have a resolution of 1 ms.
This relay makes only two system calls per chunk, and `select` has microsecond timeouts.
"""

import select
import socket
import threading
from collections import deque
from contextlib import suppress
from time import monotonic

DELAY_SECONDS = 0.001
_CHUNK_BYTES = 65536
_STOP_POLL_SECONDS = 0.05


class DelayRelay:
    """A context manager that relays `address` to `server_address` in a thread.

    Writes block, so it suits only traffic that fits into the socket buffers.
    """

    def __init__(self, server_address):
        self._server_address = server_address
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._destinations = {}  # by source socket, until that reaches EOF
        self._sockets = [self._listener]
        self._chunks = deque()  # (due time, destination, data); empty data is EOF
        self._is_stopping = False
        self._thread = threading.Thread(target=self._relay_chunks, name="delay relay")
        self.address = self._listener.getsockname()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._is_stopping = True
        self._thread.join()
        for sock in self._sockets:
            sock.close()

    def _relay_chunks(self):
        while not self._is_stopping:
            timeout = self._chunks[0][0] - monotonic() if self._chunks else _STOP_POLL_SECONDS
            sources = [self._listener, *self._destinations]
            for source in select.select(sources, (), (), max(timeout, 0))[0]:
                if source is self._listener:
                    self._accept_client()
                else:
                    self._receive_chunk(source)
            self._send_due_chunks()

    def _accept_client(self):
        client, _ = self._listener.accept()
        server = socket.create_connection(self._server_address)
        for source, destination in (client, server), (server, client):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._destinations[source] = destination
            self._sockets.append(source)

    def _receive_chunk(self, source):
        try:
            data = source.recv(_CHUNK_BYTES)
        except ConnectionError:
            data = b""
        self._chunks.append((monotonic() + DELAY_SECONDS, self._destinations[source], data))
        if not data:
            del self._destinations[source]

    def _send_due_chunks(self):
        now = monotonic()
        while self._chunks and self._chunks[0][0] <= now:
            _, destination, data = self._chunks.popleft()
            with suppress(OSError):  # The destination has disconnected.
                if data:
                    destination.sendall(data)
                else:
                    destination.shutdown(socket.SHUT_WR)
