"""This module pulls a base image and builds on it through Docker's API, showing the progress."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import docker
from docker.errors import APIError, DockerException, ImageNotFound
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TaskID

from workergate.errors import SetupError
from workergate.profiles.loader import OWN_BACKENDS
from workergate.profiles.schema import Profile
from workergate_cli.images.context import (
    OWN_DOCKERFILE,
    build_context,
    dockerfile_context,
    model_files,
)

DEFAULT_BASE = "python:3.12-slim-bookworm"


class _FailedStepError(Exception):
    """Docker reported a failure in its stream of events, after answering with status 200."""


def build_image(profile: Profile, path: Path | None, *, base: str, tag: str) -> None:
    """Build an engine's image.

    `path` is the user's own profile, if any. If `base` is empty, the profile chooses the base
    image.
    """
    launch = profile.launch
    if path and profile.routes and not launch.command:
        raise SetupError(f"{path} does not say how its engine starts; add launch.command")
    model = model_files(path, launch) if path else None
    api = _connect()
    if path and launch.dockerfile and not base:
        base, dockerfile = f"{tag}-base", Path(launch.folder, launch.dockerfile)
        if not dockerfile.is_file():
            raise SetupError(f"launch.dockerfile is {dockerfile}, but there is no such file")
        with dockerfile_context(Path(launch.folder), dockerfile) as context:
            _build(api, base, str(dockerfile), fileobj=context, dockerfile=OWN_DOCKERFILE)
    base = base or launch.image or DEFAULT_BASE
    try:
        _pull_if_missing(api, base)
        base_id = api.inspect_image(base)["Id"]  # type: ignore[no-untyped-call]
    except (DockerException, OSError, _FailedStepError) as error:
        raise SetupError(
            f"cannot pull {base} ({_cause(error)}); check the name, the network and "
            "`docker login`, or give --base an image that this machine has"
        ) from None
    engine = OWN_BACKENDS[0] if path else profile.name
    arguments = {"BASE": base, "BASE_ID": base_id, "ENGINE": engine}
    with build_context(model) as context:
        arguments |= {"PROFILE": path.name} if path else {}
        _build(api, tag, base, fileobj=context, buildargs=arguments)


def _build(api: docker.APIClient, tag: str, source: str, **context: Any) -> None:
    try:
        events = api.build(
            tag=tag, custom_context=True, rm=True, forcerm=True, decode=True, **context
        )
        for event in _checked(events):
            click.echo(event.get("stream", ""), nl=False, err=True)
    except (DockerException, OSError, _FailedStepError) as error:
        raise SetupError(f"cannot build {tag} on {source}: {_cause(error)}") from None


def _connect() -> docker.APIClient:
    try:
        # Saving a layer on top of a 20 GB base can take minutes, with no output.
        return docker.from_env(timeout=3600).api
    except DockerException as error:
        raise SetupError(
            f"no Docker engine answers ({_cause(error)}); start Docker, "
            "check that this user may use it, or set DOCKER_HOST"
        ) from None


def _pull_if_missing(api: docker.APIClient, base: str) -> None:
    with contextlib.suppress(ImageNotFound):
        api.inspect_image(base)  # type: ignore[no-untyped-call]
        return
    click.echo(f"Pulling {base}", err=True)
    _show_layers(_checked(api.pull(base, stream=True, decode=True)))


def _show_layers(events: Iterable[dict[str, Any]]) -> None:
    columns = (*Progress.get_default_columns(), DownloadColumn())
    layers: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        for event in events:
            detail = event.get("progressDetail") or {}
            if detail.get("total"):
                if event["id"] not in layers:
                    layers[event["id"]] = progress.add_task("")
                progress.update(
                    layers[event["id"]],
                    description=f"{event['id']} {event['status']}",
                    completed=detail.get("current", 0),
                    total=detail["total"],
                )


def _checked(events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for event in events:
        if failure := event.get("errorDetail"):
            raise _FailedStepError(failure.get("message", "no reason given"))
        yield event


def _cause(error: BaseException) -> str:
    if isinstance(error, APIError):
        return str(error.explanation).strip()
    return _cause(error.__context__) if error.__context__ else str(error).strip()
