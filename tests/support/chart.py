"""The Helm chart, and the programs that check it."""

import functools
import json
import shutil
from pathlib import Path

import yaml

from scripts.cache import CHECKOUT, run
from scripts.programs import conda_environment

CHART = CHECKOUT / "deploy/workergate"
_PACKAGES = {"helm": "kubernetes-helm=4.2.0", "kubectl": "kubernetes-client=1.34.3"}


@functools.cache
def program(name):
    return Path(shutil.which(name) or conda_environment(_PACKAGES[name]) / "bin" / name)


def render(values, namespace="team"):
    """The objects of a release named "wg", by kind and name."""
    command = program("helm"), "template", "wg", CHART, "--namespace", namespace, "--values", "-"
    objects = yaml.safe_load_all(run(*command, input=json.dumps(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in filter(None, objects)}
