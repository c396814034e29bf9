"""Without REDIS_URL, the router runs a Redis of its own in STATE_DIR."""

import asyncio
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from workergate.runtime.files import make_private_folder
from workergate.runtime.service import poll_until
from workergate.runtime.supervised import redis_server
from workergate.settings import check_socket_path

_POLL_S = 0.5


class OwnRedis:
    """It has a folder to itself, because a worker in the same STATE_DIR runs a Redis too."""

    def __init__(self, state_dir: Path) -> None:
        socket, data_dir = state_dir / "usage.sock", state_dir / "router-redis"
        check_socket_path(socket)
        make_private_folder(data_dir)
        self.url = f"unix://{quote(str(socket))}"
        self._child = redis_server(data_dir, socket)

    async def keep_running(self) -> NoReturn:
        while True:
            self._child.keep_running()
            await asyncio.sleep(_POLL_S)

    async def stop(self) -> None:
        child = self._child
        if child.process:
            child.process.terminate()
            await poll_until(lambda: not child.running, child.shortest_stop_s)
            child.kill()
