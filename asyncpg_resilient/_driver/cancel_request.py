"""Send a cancel request, which takes a connection of its own."""

from typing import Any, cast

from asyncpg import connect_utils


async def send_cancel_request(conn: Any) -> None:
    """Ask the server to cancel the statement that the backend of `conn` is running, if any."""
    if (protocol := conn._protocol) is not None:
        await cast(Any, connect_utils)._cancel(
            loop=conn._loop,
            addr=conn._addr,
            params=conn._params,
            backend_pid=protocol.backend_pid,
            backend_secret=protocol.backend_secret,
        )
