"""`workergate up`: every service as a child process."""

import logging
import os
import signal

import click

from workergate.children import python_command
from workergate.paths import CONFIG_DIR
from workergate.profile_loader import load_profile
from workergate.routes import load_routes
from workergate.settings import REDIS_SOCKET, Settings, local_url
from workergate.variables import path
from workergate_cli import preflight
from workergate_cli.starting import starting
from workergate_cli.supervision import Child, supervise

log = logging.getLogger("workergate.up")

_EXAMPLES = """\b
Examples:
  BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8000 workergate up
  ENGINE_PROFILE=my-engine.yaml workergate up
  workergate --env-file worker.env up
"""


@click.command(epilog=_EXAMPLES)
@click.option("--stay", is_flag=True, help="If it cannot start, keep reporting why; do not exit.")
def up(stay: bool) -> None:
    """Run the worker in front of an engine that you have started.

    Starts the proxy, the reporter and the bencher; Redis, unless REDIS_URL is set; and the router,
    unless REPORT_ADDR or CONTAINER_ID is. Restarts whatever dies. SIGTERM drains and stops them.
    """
    with starting("up", stay=stay) as settings:
        stages = _prepare(settings)
        log.info("status page: %s", local_url(settings.status_host, settings.status_port))
        if settings.bundled_router:
            log.info('router: %s; once ready, try `workergate ask "Hello"`', settings.router_url)
        supervise(stages, settings.drain_seconds)


def _prepare(settings: Settings) -> list[list[Child]]:
    """The children, in the order in which they stop."""
    profile = load_profile(settings)
    load_routes(profile, settings)
    preflight.check_ports(settings, profile)
    preflight.check_certificate(settings)
    last = [_redis(settings)] if settings.bundled_redis else []
    if not settings.bundled_redis:
        preflight.check_redis_url(settings)
    if settings.bundled_router:
        last.append(_service("router"))
    if settings.rotate_model_log and profile.model_log:
        preflight.rotate_model_log(path(profile.model_log))
    return [[_service("proxy", signal.SIGQUIT)], [_service("bencher"), _service("reporter")], last]


def _service(name: str, cut_signal: int = signal.SIGKILL) -> Child:
    # The environment holds the settings already; no other file may add to them.
    return Child(
        name, [*python_command("workergate_cli.main"), "--env-file", os.devnull, name], cut_signal
    )


def _redis(settings: Settings) -> Child:
    preflight.check_redis_server()
    script = ["sh", str(CONFIG_DIR / "start-redis.sh"), str(settings.state_dir)]
    socket = ["--unixsocket", str(settings.state_dir / REDIS_SOCKET), "--unixsocketperm", "600"]
    return Child("redis-server", [*script, "--port", "0", *socket], relay_output=True)
