"""Decode a recorded response again, without running its statement again."""

import asyncio
from typing import Any

import asyncpg
from asyncpg.protocol import protocol as asyncpg_protocol

from .framing import LOGIN_RESPONSE


class _NullTransport:
    def write(self, data: memoryview) -> None:
        pass

    def get_extra_info(self, name: str) -> None:
        return None


async def decode_response(conn: Any, statement: Any, response: bytes, returns_status: bool) -> Any:
    """Return what asyncpg's `bind_execute` would for `response`, with the codecs of `statement`."""
    loop = asyncio.get_running_loop()
    protocol: Any = asyncpg_protocol.Protocol(
        conn._addr, loop.create_future(), conn._params, asyncpg.Record, loop
    )
    protocol.connection_made(_NullTransport())
    protocol.data_received(LOGIN_RESPONSE)
    loop.call_soon(protocol.data_received, response)
    return await protocol.execute(statement, "", 0, returns_status, asyncpg_protocol.NO_TIMEOUT)
