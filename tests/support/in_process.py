"""A worker whose proxy, reporter and bencher run inside the test's loop, on a real Redis."""

import asyncio
import gc
import logging
import subprocess

import workergate_bencher.main
import workergate_proxy.main
import workergate_reporter.main
from tests.support.waiting import until
from tests.support.worker import Worker, clean_environment
from workergate.runtime.service import cancel_until_ended
from workergate.settings import REDIS_SOCKET, read_settings

_SERVICES = (workergate_proxy.main, workergate_reporter.main, workergate_bencher.main)


class InProcessWorker(Worker):
    """It needs a stored score, because a benchmark takes its settings from the environment."""

    _redis = None
    _services = ()

    async def start(self):
        socket = self.directory / REDIS_SOCKET
        command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
        self._redis = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        await until(socket.exists)
        return await super().start()

    def spawn(self):
        self._log_file = logging.FileHandler(self.directory / "output.log")
        logging.root.addHandler(self._log_file)
        self._gc_threshold = gc.get_threshold()
        settings = read_settings(clean_environment(self.env))
        self._services = [asyncio.create_task(service.serve(settings)) for service in _SERVICES]

    async def close(self):
        """Cancel the services, and raise the error of any that had died."""
        self.kill()
        dead = [service for service in self._services if service.done()]
        if self._services:
            await cancel_until_ended(self._services)
            logging.root.removeHandler(self._log_file)
            self._log_file.close()
            gc.unfreeze()  # the proxy tunes the collector for a process of its own
            gc.set_threshold(*self._gc_threshold)
        if self._redis:
            self._redis.kill()
            self._redis.wait()
        for service in dead:
            service.result()
