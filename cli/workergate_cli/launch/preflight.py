"""`workergate up` runs these checks and preparations before it starts a service."""

import asyncio
import contextlib
import mmap
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from workergate.errors import SetupError
from workergate.profiles.routes import load_routes
from workergate.profiles.schema import Profile
from workergate.runtime.children import tie_to_this_process
from workergate.runtime.forked import Fork
from workergate.runtime.sockets import listening_sockets
from workergate.runtime.tls import CertificateFiles, router_context
from workergate.settings import LOOPBACK, Settings
from workergate_cli.launch.services import import_libraries

_LONGEST_ERROR_BYTES = 2**16


def _listeners(settings: Settings, profile: Profile) -> dict[str, tuple[str, int]]:
    """Return the host and port of each listener, keyed by the variable that sets the port."""
    wanted = {
        "WORKER_PORT": (settings.worker_host, settings.worker_port),
        "WORKER_HTTP_PORT": (settings.worker_host, settings.worker_http_port),
        "STATUS_PORT": (settings.status_host, settings.status_port),
    }
    if router := settings.bundled_router:
        wanted["ROUTER_PORT"] = router.router_host, router.router_port
    if profile.release_port:
        wanted["NULL_CONTROL_PORT"] = LOOPBACK, profile.release_port
    return wanted


def check_hooks(profile: Profile, settings: Settings) -> None:
    """Load the hooks in a fork that then ends.

    The services are forks of this process too. They would inherit the user's modules without the
    threads and connections that those made, and a restart would not read the files again.
    """
    tie = tie_to_this_process()
    with mmap.mmap(-1, _LONGEST_ERROR_BYTES) as shared:

        def load() -> None:
            tie()
            try:
                load_routes(profile, settings)
            except SetupError as error:
                shared.write(str(error).encode(errors="replace")[: len(shared)])

        status = Fork(load).wait()
        if problem := shared.read().rstrip(b"\0").decode(errors="replace"):
            raise SetupError(problem)
    if status:
        raise SetupError(f"loading the hooks of {profile.name} ended with status {status}")


def check_ports(settings: Settings, profile: Profile) -> None:
    taken: dict[int, str] = {}
    for variable, (host, port) in _listeners(settings, profile).items():
        if taken.setdefault(port, variable) != variable:
            raise SetupError(f"{taken[port]} and {variable} are both {port}; change one")
        for listening in listening_sockets(variable, host, port):
            listening.close()


def check_engine_port_is_not_ours(settings: Settings, profile: Profile) -> None:
    """Refuse an engine on one of our own ports, where our service would answer in its place."""
    engine = urlsplit(profile.engine_url or "")
    for variable, (_, port) in _listeners(settings, profile).items():
        if engine.hostname in (LOOPBACK, "localhost", "0.0.0.0") and engine.port == port:
            raise SetupError(f"the engine and {variable} both use port {port}; change {variable}")


def check_worker_file(settings: Settings) -> None:
    if settings.worker_file and not settings.worker_file.is_file():
        raise SetupError(f"WORKER_FILE is {settings.worker_file}, but there is no such file")


def begin_model_log(path: Path) -> None:
    """Move the previous log aside, so that the worker does not act on the last boot's lines."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            path.replace(f"{path}.old")
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; change MODEL_LOG") from None


def check_engine_port(profile: Profile) -> None:
    """Check that the engine's port is free, or whatever listens there would pass for the engine."""
    port = urlsplit(profile.engine_url or "").port or 80
    for listening in listening_sockets("MODEL_SERVER_URL", LOOPBACK, port):
        listening.close()


def rotate_model_log(path: Path) -> None:
    """Copy the log to NAME.old and truncate it in place, because the engine may have it open."""
    try:
        with path.open("r+b") as log:
            (copy := Path(f"{path}.old")).touch(path.stat().st_mode & 0o777)
            with copy.open("ab") as old:
                shutil.copyfileobj(log, old)
            log.truncate(0)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SetupError(
            f"ROTATE_MODEL_LOG is set, but {error.filename or path}: {error.strerror}"
        ) from None


def check_certificate(settings: Settings) -> None:
    if settings.tls_cert_file and (settings.use_ssl or settings.bundled_router):
        CertificateFiles(settings.tls_cert_file, settings.tls_key_file)
    router_context(settings.router_trust)
    router_context.cache_clear()  # A service that starts later must read the files again.


def check_redis_url(settings: Settings) -> None:
    """Check REDIS_URL, and raise IdInUseError if another worker in that Redis has this one's id."""
    import_libraries()
    from workergate.bus.redis_bus import REDIS_ERRORS, RedisBus

    async def claim() -> None:
        bus = RedisBus(settings)
        async with bus.redis:
            await bus.claim()

    with contextlib.suppress(*REDIS_ERRORS):  # Redis may be down for now. Each service tries again.
        asyncio.run(claim())
