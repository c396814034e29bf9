"""Making a workflow new for each benchmark run, because ComfyUI answers a repeat from its cache."""

import copy
from collections.abc import Mapping
from typing import Any

from workergate.hooks import PayloadError, Settings
from workergate.profiles.placeholders import RANDOM_INT, holds_placeholder

_NEW_SEED = "__RANDOM_INT_1_2147483647__"  # some nodes take no more than 31 bits

Nodes = Mapping[str, dict[str, Any]]  # each node's inputs, by its id


def vary_job(payload: Mapping[str, Any], _: Settings) -> Mapping[str, Any]:
    """The job with a placeholder for each seed. Refuses one in which nothing would change."""
    varied = copy.deepcopy(payload)
    job = varied.get("input")
    workflow = job.get("workflow_json") if isinstance(job, dict) else None
    if not isinstance(workflow, dict):
        return varied
    nodes = {
        name: node["inputs"]
        for name, node in workflow.items()
        if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
    }
    for inputs in nodes.values():
        for name in inputs:
            if name.lower().endswith("seed"):
                _vary(inputs, name, nodes, set())
    if not any(_changes_the_work(name, nodes) for name in nodes):
        raise PayloadError(
            "the workflow has no seed, so ComfyUI would answer every run but the first from its "
            f"cache; put {RANDOM_INT}, or a range such as __RANDOM_INT_1_100__, in an input of "
            "an early node"
        )
    return varied


def _source(value: Any, nodes: Nodes) -> str | None:
    """The node that a link comes from."""
    is_link = isinstance(value, list) and len(value) == 2 and str(value[0]) in nodes
    return str(value[0]) if is_link else None


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())


def _vary(inputs: dict[str, Any], name: str, nodes: Nodes, visited: set[str]) -> None:
    value = inputs[name]
    if _is_number(value):
        # With a space it stays text, and `int` still reads it.
        inputs[name] = _NEW_SEED if type(value) is int else f" {_NEW_SEED}"
    elif (source := _source(value, nodes)) and source not in visited:
        upstream = nodes[source]
        feeds = [key for key, item in upstream.items() if _is_number(item) or _source(item, nodes)]
        # A node with a seed of its own gets its turn. Of other nodes' numbers, a guess could
        # change the picture's size, so only a plain value is followed.
        if not any(key.lower().endswith("seed") for key in upstream):
            for key in feeds:
                if len(feeds) == 1 or key == "value":
                    _vary(upstream, key, nodes, visited | {source})


def _changes_the_work(name: str, nodes: Nodes) -> bool:
    """A node that nothing uses is either not run, or only saves what was cached."""
    inputs = nodes[name]
    is_used = any(_source(item, nodes) == name for each in nodes.values() for item in each.values())
    is_last = any(_source(item, nodes) for item in inputs.values())
    if is_used or len(nodes) == 1:
        return holds_placeholder(inputs)
    return is_last and any(
        holds_placeholder(item) and key.lower().endswith("seed") for key, item in inputs.items()
    )
