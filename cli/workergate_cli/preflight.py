"""What `workergate up` checks and prepares before it starts a service."""

import fcntl
import shutil
import socket
from pathlib import Path
from typing import IO

from workergate.errors import SetupError, cannot_listen
from workergate.profile import Profile
from workergate.settings import LOOPBACK, Settings


class AlreadyRunningError(Exception):
    pass


def lock_state_dir(state_dir: Path) -> IO[str]:
    """The lock lasts while the returned file is open."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (state_dir / "up.lock").open("a")
    except OSError as error:
        raise SetupError(
            f"STATE_DIR is {state_dir}, which cannot be used: {error.strerror}"
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise AlreadyRunningError(
            f"another `workergate up` is using {state_dir}; stop it, or set another STATE_DIR"
        ) from None
    return lock


def listeners(settings: Settings, profile: Profile) -> dict[str, tuple[str, int]]:
    """Host and port, by the variable that sets the port."""
    wanted = {
        "WORKER_PORT": (settings.worker_host, settings.worker_port),
        "WORKER_HTTP_PORT": (settings.worker_host, settings.worker_http_port),
        "STATUS_PORT": (settings.status_host, settings.status_port),
    }
    if settings.bundled_router:
        wanted["ROUTER_PORT"] = settings.router_host, settings.router_port
    if profile.release_port:
        wanted["NULL_CONTROL_PORT"] = LOOPBACK, profile.release_port
    return wanted


def check_ports(settings: Settings, profile: Profile) -> None:
    taken: dict[int, str] = {}
    for variable, (host, port) in listeners(settings, profile).items():
        if taken.setdefault(port, variable) != variable:
            raise SetupError(f"{taken[port]} and {variable} are both {port}; change one")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise cannot_listen(variable, host, port, error) from None


def find_redis_server() -> str:
    if program := shutil.which("redis-server"):
        return program
    raise SetupError(
        "redis-server is not on PATH; install it (`apt-get install redis-server`), or set REDIS_URL"
    )


def rotate_model_log(path: Path) -> None:
    """In place, because the engine may have it open already."""
    try:
        with path.open("r+b") as log, Path(f"{path}.old").open("ab") as old:
            shutil.copyfileobj(log, old)
            log.truncate(0)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SetupError(
            f"ROTATE_MODEL_LOG is set, but {error.filename or path}: {error.strerror}"
        ) from None
