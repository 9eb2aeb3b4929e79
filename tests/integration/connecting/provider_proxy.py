"""An imitation of a hosted service's proxy, built from the providers' documented behavior."""

import asyncio
import contextlib
import itertools
import struct

SSL_REQUEST_CODE = 80877103


class ProviderProxy:
    """Relays sessions to each upstream in turn, and replaces the pid as Neon and RDS Proxy do.

    Attributes:
        login_errors: An iterator of (SQLSTATE, message). While it yields, logins are rejected.
        login_count: The number of logins, including the rejected ones.
        client_data: All bytes that clients have sent after their startup message.
    """

    def __init__(self, *upstreams):
        self._ports = itertools.cycle([upstream.port for upstream in upstreams])
        self._client_tasks = {}  # uvloop's server has no `abort_clients`
        self.login_errors = iter(())
        self.login_count = 0
        self.client_data = bytearray()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve_client, "127.0.0.1", 0)
        port = self._listener.sockets[0].getsockname()[1]
        self.dsn = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        return self

    async def __aexit__(self, *exc_info):
        self._listener.close()
        self.disconnect_clients()
        await asyncio.gather(*self._client_tasks)
        await self._listener.wait_closed()

    def disconnect_clients(self):
        for writer in self._client_tasks.values():
            writer.transport.abort()

    async def _serve_client(self, reader, writer):
        self._client_tasks[task := asyncio.current_task()] = writer
        task.add_done_callback(self._client_tasks.pop)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while True:
                header = await reader.readexactly(8)
                length, code = struct.unpack("!II", header)
                if code != SSL_REQUEST_CODE:
                    break
                writer.write(b"N")
            startup_message = header + await reader.readexactly(length - 8)
            self.login_count += 1
            if (error := next(self.login_errors, None)) is not None:
                fields = "SFATAL\0VFATAL\0C{}\0M{}\0\0".format(*error).encode()
                writer.write(b"E" + struct.pack("!I", len(fields) + 4) + fields)
                return
            server_reader, server_writer = await asyncio.open_connection(
                "127.0.0.1", next(self._ports)
            )
            server_writer.write(startup_message)
            await asyncio.gather(
                self._relay_requests(reader, server_writer),
                self._relay_responses(server_reader, writer),
                return_exceptions=True,
            )

    async def _relay_requests(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                self.client_data += data
                writer.write(data)

    async def _relay_responses(self, reader, writer):
        with contextlib.closing(writer):
            while True:
                header = await reader.readexactly(5)
                body = await reader.readexactly(int.from_bytes(header[1:]) - 4)
                if header.startswith(b"K"):  # BackendKeyData.
                    body = struct.pack("!I", 2**31 - 1) + body[4:]
                writer.write(header + body)
