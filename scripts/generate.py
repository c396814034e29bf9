"""The files that follow from others: from the profiles, the settings and `pyproject.toml`.

They are committed, because `docker compose up` and Vast's start script run none of our code first.
"""

import re
import shlex
import sys
from typing import Any

import yaml

from scripts.cache import CHECKOUT
from workergate.profiles.loader import OWN_BACKENDS, built_in_names, read_built_in
from workergate.profiles.schema import Launch, Profile
from workergate.settings import READERS

_PORT = 18000
_IMAGES = "/opt/workergate/images"
_PLACES = {
    "host": "0.0.0.0",
    "port": _PORT,
    "key": "${ENGINE_API_KEY:-}",
    "images": _IMAGES,
    "config": "/opt/workergate/source/config",
    "python": "python",
    "workspace": "/workspace",
}
_CHECK = ("CMD", "bash", f"{_IMAGES}/healthcheck.sh", str(_PORT))  # not every image has curl
_GPU = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
_SHARED_MEMORY = "16gb"  # tensor parallelism exchanges through it
# Read by an engine or its scripts, or named after another setting.
_OTHER_VARIABLES = (
    *("AUTO_PARALLEL", "GPU_COUNT", "USE_ALL_GPUS", "HF_TOKEN", "PROVISIONING_SCRIPT"),
    "VAST_TCP_PORT_3000",
    *("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_PROTOCOL"),
    *("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_RESOURCE_ATTRIBUTES", "OTEL_SDK_DISABLED"),
    *(
        "OTEL_SERVICE_NAME",
        "OTEL_TRACES_EXPORTER",
        "OTEL_TRACES_SAMPLER",
        "OTEL_TRACES_SAMPLER_ARG",
    ),
)


def _heading(source: str, *lines: str) -> str:
    return "".join(f"# {line}\n" for line in (f"Made by `make format` from {source}.", *lines))


def _profiles() -> list[Profile]:
    return [read_built_in(name) for name in built_in_names()]


def _command(launch: Launch) -> str:
    """Compose splits it into words as a shell would, but no shell runs it."""
    model = f"${{MODEL_NAME:-{launch.default_model}}}"
    if launch.model_variable != "MODEL_NAME":
        model = f"${{{launch.model_variable}:-{model}}}"
    arguments = launch.arguments_variable and f"${{{launch.arguments_variable}:-}}"
    places = _PLACES | {"model": f'"{model}"', "arguments": arguments}
    relays = [
        f"python3 /opt/workergate/compose/relay.py {port} {inner}"
        for port, inner in enumerate(launch.loopback_ports, _PORT)
    ]
    words = (
        word.format_map(places) if "{" in word else shlex.quote(word)
        for word in shlex.split(launch.command)
    )
    return " ".join((*relays, *words))


def _container(profile: Profile) -> dict[str, Any]:
    launch, route = profile.launch, profile.health.route
    ours = {"image": "${SERVICES_IMAGE:-workergate-services}", "pull_policy": "never"}
    if not launch.command:
        return ours | {"scale": 0}
    container: dict[str, Any]
    if "{python}" in launch.command:
        container = ours | {"image": f"${{ENGINE_IMAGE:-{ours['image']}}}"}
    elif launch.cpu_image:
        container = {"image": f"${{ENGINE_IMAGE:-{launch.cpu_image}}}"}
    else:
        container = _on_the_gpu(launch) | {"shm_size": _SHARED_MEMORY}
    # A path must stay inside the volume, whatever the host's shell says. A constant is a default.
    environment = {
        name: value.format_map(_PLACES) if "{" in value else f"${{{name}:-{value}}}"
        for name, value in launch.environment.items()
    }
    return container | {
        "command": _command(launch),
        "healthcheck": {"test": [*_CHECK, route or "/", "200 OK" if route else "HTTP/1"]},
        **launch.compose,
        "environment": environment | launch.compose.get("environment", {}),
    }


def _own_container() -> dict[str, Any]:
    """For a user's profile, which Compose cannot read: `workergate launch` does."""
    return {
        "image": "${ENGINE_IMAGE:-${SERVICES_IMAGE:-workergate-services}}",
        "pull_policy": "never",
        "command": 'workergate launch --compose "${ENGINE_PROFILE:-}"',
        "working_dir": "/app",
        "shm_size": _SHARED_MEMORY,
        "environment": {"HOME": "/workspace", "STATE_DIR": "/workspace/workergate"},
        "volumes": ["../local:/app/local:ro"],
        "healthcheck": {"test": [*_CHECK, "/", "HTTP/1"]},
    }


def _on_the_gpu(launch: Launch) -> dict[str, Any]:
    reservation = {"resources": {"reservations": {"devices": [_GPU]}}}
    return {"image": f"${{ENGINE_IMAGE:-{launch.image}}}", "deploy": reservation}


def compose_engines() -> str:
    services = {}
    for profile in _profiles():
        services[profile.name] = container = _container(profile)
        services |= dict.fromkeys(profile.aliases, container)
        if profile.launch.cpu_image:
            services[f"{profile.name}-gpu"] = _on_the_gpu(profile.launch)
    on_cpu, on_gpu = OWN_BACKENDS
    services |= {on_cpu: _own_container(), on_gpu: _on_the_gpu(Launch()) | _own_container()}
    about = f"The engine's container for each BACKEND. Each listens on port {_PORT}."
    text = yaml.safe_dump(
        {"services": services}, sort_keys=False, default_flow_style=None, width=1000
    )
    return _heading("each profile's `launch`", about) + text


def chart_engines() -> str:
    """Only what Helm must know. A pod reads the rest of the launch from the profile itself."""
    engines = {}
    for profile in _profiles():
        launch = profile.launch
        images = {"image": launch.image, "cpuImage": launch.cpu_image}
        engine = {
            **({} if "{python}" in launch.command else images),
            "user": int(launch.compose.get("user", "0").partition(":")[0]),
            "needsModel": bool(launch.model_variable),
            "launches": bool(launch.command),
        }
        for name in (profile.name, *profile.aliases):
            engines[name] = {key: value for key, value in engine.items() if value}
    return _heading("each profile's `launch`") + yaml.safe_dump(engines, sort_keys=False)


def compose_settings() -> str:
    launches = [profile.launch for profile in _profiles()]
    given = (name for each in launches for name in (each.model_variable, each.arguments_variable))
    names = sorted(filter(None, {*READERS, *given, *_OTHER_VARIABLES}))
    about = "A name without a value passes the shell's value on to the containers."
    return _heading("the settings and the profiles", about) + "".join(f"{n}\n" for n in names)


def chart_copy(name: str) -> str:
    about = "Helm reads only the chart's own folder."
    return _heading(f"config/{name}", about) + (CHECKOUT / "config" / name).read_text()


def requirements() -> str:
    project = (CHECKOUT / "pyproject.toml").read_text()
    listed = project.partition("\ndependencies = [")[2].partition("\n]")[0]
    about = (
        "Vast's start script installs these for worker.py, which checks them with `packaging`.",
        "The script runs in another folder, so this file cannot name the project itself.",
    )
    names = [*re.findall(r'^ *"(.+?)"', listed, re.M), "packaging>=22"]
    return _heading("pyproject.toml", *about) + "".join(f"{name}\n" for name in names)


def outdated() -> dict[str, str]:
    """The new text of each file that differs."""
    texts = {
        "compose/engines.yaml": compose_engines(),
        "compose/settings.env": compose_settings(),
        "deploy/workergate/files/engines.yaml": chart_engines(),
        "deploy/workergate/files/redis/redis.conf": chart_copy("redis.conf"),
        "deploy/workergate/files/redis/start-redis.sh": chart_copy("start-redis.sh"),
        "requirements.txt": requirements(),
    }
    return {name: text for name, text in texts.items() if (CHECKOUT / name).read_text() != text}


def write_all() -> None:
    for name, text in outdated().items():
        (CHECKOUT / name).write_text(text)


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        write_all()
    elif stale := outdated():
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make format`.")
