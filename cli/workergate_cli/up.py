"""`workergate up`: every service as a child process."""

import logging
import os
import sys

import click

from workergate.boot_error import reporting_boot_errors
from workergate.logs import configure_logging
from workergate.paths import CONFIG_DIR
from workergate.profile_loader import load_profile
from workergate.routes import load_routes
from workergate.settings import REDIS_SOCKET, Settings, local_url, read_settings, read_state_dir
from workergate.variables import path
from workergate_cli import preflight
from workergate_cli.supervision import Child, supervise

log = logging.getLogger("workergate.up")

_EXAMPLES = """\b
Examples:
  BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8000 workergate up
  ENGINE_PROFILE=my-engine.yaml workergate up
  workergate --env-file worker.env up
"""


@click.command(epilog=_EXAMPLES)
def up() -> None:
    """Run the worker in front of an engine that you have started.

    Starts the proxy, the reporter and the bencher; Redis, unless REDIS_URL is set; and the router,
    unless REPORT_ADDR or CONTAINER_ID is. Restarts whatever dies. SIGTERM drains and stops them.
    """
    configure_logging("up")
    try:
        with reporting_boot_errors(os.environ):
            lock = preflight.lock_state_dir(read_state_dir(os.environ))
            settings = read_settings(os.environ)
            configure_logging("up", settings.log_level, settings.log_format)
            stages = _prepare(settings)
    except preflight.AlreadyRunningError as error:  # reporting it would fail the one that runs
        raise click.ClickException(str(error)) from None
    log.info("status page: %s", local_url(settings.status_host, settings.status_port))
    if settings.bundled_router:
        log.info('router: %s; once ready, try `workergate ask "Hello"`', settings.router_url)
    with lock:
        supervise(stages, settings.drain_seconds)


def _prepare(settings: Settings) -> list[list[Child]]:
    """The children, in the order in which they stop."""
    profile = load_profile(settings)
    load_routes(profile, settings)
    preflight.check_ports(settings, profile)
    last = [_redis(settings)] if settings.bundled_redis else []
    if settings.bundled_router:
        last.append(_service("router"))
    if settings.rotate_model_log and profile.model_log:
        preflight.rotate_model_log(path(profile.model_log))
    return [[_service("proxy")], [_service("bencher"), _service("reporter")], last]


def _service(name: str) -> Child:
    # The environment holds the settings already; no other file may add to them.
    return Child(name, [sys.executable, "-m", "workergate_cli", "--env-file", os.devnull, name])


def _redis(settings: Settings) -> Child:
    options = {
        "--port": "0",
        "--unixsocket": str(settings.state_dir / REDIS_SOCKET),
        "--unixsocketperm": "600",
        "--dir": str(settings.state_dir),
    }
    words = [word for option in options.items() for word in option]
    command = [preflight.find_redis_server(), str(CONFIG_DIR / "redis.conf"), *words]
    return Child("redis-server", command, relay_output=True)
