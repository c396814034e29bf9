"""These rules turn an endpoint's file into the fields that Vast is sent."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from workergate.errors import SetupError
from workergate.settings import READERS
from workergate_cli.deploy.file import EndpointFile, Repository, expanded
from workergate_cli.deploy.flags import docker_flags
from workergate_cli.deploy.search import search_of
from workergate_cli.deploy.secrets import hide, secrets_in
from workergate_cli.hosting.git import without_login

Fields = dict[str, Any]

GROUP_SCALING = ("max_workers", "cold_workers", "min_load", "target_util", "cold_mult")
_SCALING = (
    *GROUP_SCALING,
    *("min_cold_load", "inactivity_timeout", "max_queue_time", "target_queue_time"),
)
_STOCK_IMAGE = "vastai/base-image:@vastai-automatic-tag"
_IMAGE = re.compile(r"([a-z\d][a-z\d._-]*(?::\d+(?=/))?[a-z\d._/-]*(?:@sha256)?)(?::([\w.@-]+))?")
_SET_FOR_EACH_WORKER = ("CONTAINER_ID", "PUBLIC_IPADDR", "MASTER_TOKEN")
_DIGEST_LENGTH = 12
_SHORTEST_REFERENCED_SECRET = 8


@dataclass(frozen=True)
class Release:
    """A release is one version of an endpoint's file, with its references resolved."""

    version: str  # Workers name this in their status and log.
    search: str
    template: Fields = field(repr=False)
    secrets: frozenset[str] = field(repr=False)


def scaling_of(file: EndpointFile) -> Fields:
    """Every field is sent, so that none takes Vast's default or keeps an earlier value."""
    return {name: getattr(file, name) for name in _SCALING}


def is_template_of(endpoint_name: str, template_name: str) -> bool:
    pattern = rf"workergate-{re.escape(endpoint_name)}-[\da-f]{{{_DIGEST_LENGTH}}}"
    return bool(re.fullmatch(pattern, template_name))


def release_of(
    file: EndpointFile, environ: Mapping[str, str], commit_of: Callable[[str, str], str]
) -> Release:
    """`commit_of` takes a repository's URL and a ref."""
    image, tag = _split_image(expanded("image", file.image, environ) or _STOCK_IMAGE)
    search = search_of(expanded("gpus", file.gpus, environ), file.disk_gb)
    variables = _variables(file.env, environ)
    source = f"{image}:{tag}"
    if file.repository:
        variables |= _repository_variables(file.repository, environ, commit_of)
        source = f"{without_login(variables['WORKER_REPO'])}@{variables['WORKER_REF'][:12]}"
    _check_for_account_key(variables, environ)
    login = _login(file, image, environ)
    secrets = secrets_in(variables | login) | _referenced(file.env, environ)
    # This digest is printed, so it leaves out the secrets, which could be guessed against it.
    settings = {name: hide(value, secrets) for name, value in variables.items()}
    version = f"{source}+{_digest(settings)[:6]}"
    port = READERS["WORKER_PORT"](variables.get("WORKER_PORT", "3000"))
    template = login | {
        "image": image,
        "tag": tag,
        "env": docker_flags(port, variables | {"DEPLOYED_VERSION": version}),
        "runtype": "args",  # This mode keeps the image's entrypoint.
        "recommended_disk_space": file.disk_gb,
        "private": True,
    }
    # Vast may not show a password or a search as it was sent, so the name stands for all of it.
    template["name"] = f"workergate-{file.name}-{_digest([template, search])}"
    return Release(version, search, template, frozenset(secrets))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _split_image(text: str) -> tuple[str, str]:
    if not (found := _IMAGE.fullmatch(text)):
        raise SetupError(
            "image is not the name of an image; use the name that you pushed, in lower case, "
            "such as ghcr.io/my-team/worker:1"
        )
    return found[1], found[2] or "latest"


def _variables(env: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """Check the worker's settings here, where a mistake costs nothing."""
    variables = {name: expanded(name, text, environ) for name, text in env.items()}
    variables = {name: value for name, value in variables.items() if value}
    for name, value in variables.items():
        if name in _SET_FOR_EACH_WORKER:
            raise SetupError(f"Vast sets {name} for each worker; remove it from env")
        if name == "VAST_API_KEY":
            raise SetupError(
                "a worker needs no VAST_API_KEY, and its host could read it; remove it"
            )
        try:
            if not name.startswith("LOG_"):  # An engine may read these in its own way.
                READERS.get(name, str)(value)
        except ValueError as advice:
            raise SetupError(f"{name} is not valid; use {advice}") from None
    return variables


def _check_for_account_key(variables: Mapping[str, str], environ: Mapping[str, str]) -> None:
    key = environ.get("VAST_API_KEY", "").strip()
    for name, value in variables.items():
        if len(key) >= _SHORTEST_REFERENCED_SECRET and key in value:
            raise SetupError(
                f"{name} holds your account's key, which a worker's host could read; remove it"
            )


def _referenced(env: Mapping[str, str], environ: Mapping[str, str]) -> set[str]:
    """Return the values that were kept out of the file. Any of them may be a secret."""
    names = re.findall(r"\$\{?(\w+)", " ".join(env.values()))
    values = (environ.get(name, "").strip() for name in names)
    return {value for value in values if len(value) >= _SHORTEST_REFERENCED_SECRET}


def _repository_variables(
    repository: Repository, environ: Mapping[str, str], commit_of: Callable[[str, str], str]
) -> dict[str, str]:
    url, ref, profile, workergate = (
        expanded(f"repository.{key}", getattr(repository, key), environ)
        for key in ("url", "ref", "profile", "workergate")
    )
    if not all(re.fullmatch(r"https?://\S+", address) for address in (url, workergate)):
        raise SetupError("an instance clones the repositories itself; use https:// addresses")
    commit_of(workergate, "HEAD")  # A wrong address should fail here, and not on a rented GPU.
    return {
        "SERVERLESS": "true",  # This makes a stock image start its worker.
        "PYWORKER_REPO": workergate,
        "WORKER_REPO": url,
        "WORKER_REF": commit_of(url, ref),  # Workers that start later must run the same code.
    } | ({"WORKER_PROFILE": profile.replace("\\", "/")} if profile else {})


def _login(file: EndpointFile, image: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Vast wants all three fields, even without a login."""
    server = user = password = ""
    if file.registry:
        host, slash, _ = image.partition("/")
        server = host if slash and re.search(r"[.:]", host) else "docker.io"
        user = expanded("registry.user", file.registry.user, environ)
        password = expanded("registry.password", file.registry.password, environ)
    return {"docker_login_repo": server, "docker_login_user": user, "docker_login_pass": password}
