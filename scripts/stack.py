"""`make up`, `make down`, `make logs` and `make images`."""

import os
import sys
from urllib.parse import urlsplit

import click
from dotenv import dotenv_values, set_key

from scripts import generate, processes
from scripts.cache import CHECKOUT, run, say
from scripts.containers import TEST_IMAGE, Compose, own_state_dir
from scripts.model import model_file
from scripts.programs import compose_command, docker_runs
from scripts.readiness import wait_until_ready
from scripts.stack_settings import checked, container_paths, given_variables, llama_model_file
from workergate.errors import SetupError
from workergate.profiles.loader import OWN_BACKENDS, load_profile
from workergate.runtime.children import without_worker_secrets
from workergate.runtime.files import read_user_text, replace_file
from workergate.settings import LOOPBACK, Settings, local_url, read_router_settings, read_state_dir
from workergate.settings.keys import STATUS_KEY_FILE, router_api_key, router_master_token
from workergate_cli.clients.status import page_link

# Read by the `workergate` command, so that it finds this stack from the checkout.
STACK_FILE = CHECKOUT / ".stack.env"
_SHARED_WITH_COMMANDS = (
    *("BACKEND", "ENGINE_PROFILE", "MODEL_NAME", "STATE_DIR", "MODEL_SERVER_URL", "MODEL_LOG"),
    *("ROUTER_HOST", "ROUTER_PORT", "STATUS_HOST", "STATUS_PORT", "WORKER_PORT"),
    *("TLS_CERT_FILE", "TLS_KEY_FILE"),
    *("ROUTER_API_KEY", "MASTER_TOKEN", "COMPOSE_PROJECT_NAME", "WORKERGATE_CONTAINER"),
    "ROUTER_KEYS_FILE",
)


@click.group()
def stack() -> None:
    pass


@stack.command()
def up() -> None:
    generate.write_all()
    given = given_variables(os.environ)
    # A profile looks here for the variables that it requires, and every installer inherits them.
    environ = without_worker_secrets(os.environ | given)
    os.environ.clear()
    os.environ.update(environ)
    variables, settings = checked(given)
    engine_host = urlsplit(settings.model_server_url or "").hostname
    if settings.hosts_a_file:
        say("Compose cannot host a worker.py, so the worker runs as local processes")
        key = _up_as_processes(variables, settings)
    elif engine_host in (LOOPBACK, "localhost", "::1"):
        say("No container can reach an engine on loopback, so the worker runs as local processes")
        key = _up_as_processes(variables, settings)
    elif not docker_runs():
        say("No Docker engine answers, so the same stack runs as local processes")
        key = _up_as_processes(variables, settings)
    else:
        key = _up_as_containers(variables, settings)
    say(f"The worker is ready. Its status page is {page_link(_status_url(settings), key)}")
    if settings.bundled_router and load_profile(settings).routes.get("/v1/chat/completions"):
        command = 'ask "What is the capital of France?"'
        say("Try it with this, and stop it with `make down`:\n")
    else:
        command = "status"
        say("See its state with this, and stop it with `make down`:\n")
    print(f"    .venv/bin/workergate {command}\n")


def _up_as_processes(variables: dict[str, str], settings: Settings) -> str:
    """Return the status key."""
    starts_itself = settings.hosts_a_file or settings.backend in ("null", *OWN_BACKENDS)
    if not settings.model_server_url and not starts_itself:
        if settings.backend != "llama":
            raise SetupError(
                f"without Docker only llama.cpp is started for you; start {settings.backend} "
                "yourself, and name it in MODEL_SERVER_URL and its log in MODEL_LOG"
            )
        if model := llama_model_file(variables):
            variables["LLAMA_MODEL"] = str(model)
            variables.setdefault("MODEL_NAME", model.stem)
        variables |= processes.llama_addresses(settings)
    processes.start(variables, settings)
    # The worker also sees what is no setting, and XDG_STATE_HOME moves its folder.
    state_dir = read_state_dir(os.environ | variables)
    if settings.bundled_router:
        router = read_router_settings(os.environ | variables)
        variables["ROUTER_API_KEY"] = router_api_key(router)
        variables["MASTER_TOKEN"] = router_master_token(router)
    _remember(variables)

    def status_key() -> str:
        return read_user_text(state_dir / STATUS_KEY_FILE)

    wait_until_ready(_status_url(settings), status_key, processes.last_words)
    return status_key()


def _up_as_containers(variables: dict[str, str], settings: Settings) -> str:
    """Return the status key."""
    compose = Compose(variables | container_paths(variables))
    if "STATE_DIR" in variables:
        compose.variables |= own_state_dir(settings.state_dir)
    with_engine = not settings.model_server_url
    if with_engine and settings.backend == "llama" and (model := llama_model_file(variables)):
        compose.use_llama_model(model)
        variables["MODEL_NAME"] = compose.variables["MODEL_NAME"]
    if with_engine and settings.backend in OWN_BACKENDS and settings.engine_profile:
        compose.use_own_profile(settings.engine_profile)
    compose.prepare_images(with_engine=with_engine)
    processes.stop()
    say("Starting the containers")
    scale = () if with_engine else ("--scale", "engine=0")
    compose.output("up", "--detach", "--no-build", "--remove-orphans", *scale)
    if settings.bundled_router:
        key = ("exec", "--no-TTY", "router", "workergate", "key")
        variables["ROUTER_API_KEY"] = compose.output(*key).strip()
        variables["MASTER_TOKEN"] = compose.output(*key, "--master-token").strip()
    _remember(variables | {"WORKERGATE_CONTAINER": f"{compose.project}-reporter-1"})

    def status_key() -> str:
        return compose.output("exec", "--no-TTY", "reporter", "cat", f"/state/{STATUS_KEY_FILE}")

    wait_until_ready(_status_url(settings), status_key, compose.last_words)
    return status_key()


def _status_url(settings: Settings) -> str:
    return local_url(settings.status_host, settings.status_port)


def _remember(variables: dict[str, str]) -> None:
    replace_file(STACK_FILE, b"# Written by `make up`, and deleted by `make down`.\n", 0o600)
    for name in _SHARED_WITH_COMMANDS:
        if name in variables:
            set_key(STACK_FILE, name, variables[name])


def _by_project_name() -> list[str]:
    """Compose then goes by its containers' labels, and works whatever `.env` holds by now."""
    remembered = dotenv_values(STACK_FILE) if STACK_FILE.exists() else given_variables(os.environ)
    project = remembered.get("COMPOSE_PROJECT_NAME") or "workergate"
    return [*compose_command(), "--env-file", os.devnull, "--project-name", project]


@stack.command()
def down() -> None:
    if processes.running():
        say("Stopping the local processes")
        processes.stop()
    elif docker_runs():
        say("Stopping the containers; their volumes are kept")
        run(*_by_project_name(), "down", "--remove-orphans")
    STACK_FILE.unlink(missing_ok=True)


@stack.command()
def logs() -> None:
    if processes.running() or not docker_runs():
        os.execvp("tail", ["tail", "-n", "100", "-f", str(processes.OUTPUT)])
    command = [*_by_project_name(), "logs", "--tail", "100", "--follow"]
    os.execvp(command[0], command)


@stack.command()
def images() -> None:
    model_file()
    if docker_runs():
        Compose({"SERVICES_IMAGE": TEST_IMAGE}).prepare_images()


if __name__ == "__main__":
    try:
        stack()
    except SetupError as error:
        sys.exit(f"Error: {error}")
