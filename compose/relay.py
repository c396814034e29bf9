"""relay.py PORT INNER_PORT COMMAND...: becomes COMMAND, and passes PORT on to its loopback port.

For the ComfyUI images, whose start-up scripts bind the API where no other container reaches it.
"""

import asyncio
import contextlib
import os
import sys


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closes at the first end, which is how the engine learns that a client has left."""
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while piece := await reader.read(65_536):
            writer.write(piece)
            await writer.drain()


async def relay(port: int, inner_port: int) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", inner_port)
            await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

    server = await asyncio.start_server(connect, "0.0.0.0", port)
    await server.serve_forever()


if __name__ == "__main__":
    if os.fork():
        os.execvp(sys.argv[3], sys.argv[3:])
    asyncio.run(relay(int(sys.argv[1]), int(sys.argv[2])))
