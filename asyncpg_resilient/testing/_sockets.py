"""Socket operations of the proxy."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress

RECEIVE_BUFFER_SIZE = 128 * 1024
READ_SIZE = 16 * 1024  # Larger reads, mostly unfilled, fragment the heap of the process under test.


def configure_socket(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # By default the kernel buffers megabytes, which hides a slow link from the sender.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_SIZE)


def close_with_reset(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


async def wait_until_acknowledged(sock: socket.socket) -> None:
    """Wait until the peer has all bytes that were sent, because a reset discards the rest."""
    with suppress(OSError):
        while any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
            sock.getpeername()  # Raises if the peer has disconnected.
            await asyncio.sleep(0.001)


async def discard_input(sock: socket.socket, max_size: int) -> bool:
    """Read and discard up to `max_size` bytes. Return whether the peer has disconnected."""
    with suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(sock, READ_SIZE):
            if (max_size := max_size - len(data)) <= 0:
                return False
    return True
