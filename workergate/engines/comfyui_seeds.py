"""This hook varies a workflow's seeds for each benchmark run, because ComfyUI caches repeats."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from workergate.hooks import PayloadError, Settings
from workergate.profiles.placeholders import RANDOM_INT, holds_placeholder

_NEW_SEED = "__RANDOM_INT_1_2147483647__"  # Some nodes accept no more than 31 bits.
_OUTPUT = re.compile("Save|Preview|VideoCombine")

Nodes = Mapping[str, dict[str, Any]]  # This maps a node's id to its inputs.


def vary_job(payload: Mapping[str, Any], _: Settings) -> Mapping[str, Any]:
    """Return the job with a placeholder for each seed. Refuse a job that would still be cached."""
    varied = copy.deepcopy(payload)
    job = varied.get("input")
    if not isinstance(job, dict):
        return varied
    if not isinstance(workflow := job.get("workflow_json"), dict):
        if isinstance(modifications := job.get("modifications"), dict):
            _vary_seeds({"": modifications})
        return varied
    with_inputs = {
        name: node
        for name, node in workflow.items()
        if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
    }
    nodes = {name: node["inputs"] for name, node in with_inputs.items()}
    outputs = _outputs(with_inputs, nodes)
    upstream = _upstream_of(outputs, nodes)
    _vary_seeds({name: nodes[name] for name in sorted(upstream | outputs)})
    # Of an output node's inputs, only seeds count. The others just name the file to save.
    seeds = [nodes[name][key] for name in outputs for key in nodes[name] if _is_seed(key)]
    if not holds_placeholder([seeds, [nodes[name] for name in upstream]]):
        raise _would_be_cached("the workflow has no seed")
    return varied


def _would_be_cached(cause: str) -> PayloadError:
    return PayloadError(
        f"{cause}, so ComfyUI would answer every run but the first from its cache; put "
        f"{RANDOM_INT}, or a range such as __RANDOM_INT_1_100__, in an input of an early node"
    )


def _is_seed(input_name: str) -> bool:
    return input_name.lower().endswith("seed")


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())


def _source(value: Any, nodes: Nodes) -> str | None:
    """Return the id of the node that an input is linked to, or None if it is not a link."""
    is_link = isinstance(value, list) and len(value) == 2 and str(value[0]) in nodes
    return str(value[0]) if is_link else None


def _upstream_of(names: set[str], nodes: Nodes) -> set[str]:
    found: set[str] = set()
    while names:
        links = (_source(value, nodes) for name in names for value in nodes[name].values())
        names = set(filter(None, links)) - found
        found |= names
    return found


def _outputs(workflow: Mapping[str, Any], nodes: Nodes) -> set[str]:
    """Return the output nodes, guessed from class names. ComfyUI runs only what leads to them."""
    last = set(nodes) - _upstream_of(set(nodes), nodes)
    return {name for name in last if _OUTPUT.search(str(workflow[name].get("class_type")))} or {
        name for name in last if len(last) == 1 or _upstream_of({name}, nodes)
    }


def _vary_seeds(nodes: Nodes) -> None:
    for name, inputs in nodes.items():
        for key in filter(_is_seed, inputs):
            _vary(inputs, key, nodes, set())
            source = _source(inputs[key], nodes)
            feeding = source and [nodes[each] for each in {source} | _upstream_of({source}, nodes)]
            if feeding and not holds_placeholder(feeding):
                raise _would_be_cached(
                    f"the {key} of node {name} comes from a node in which no number can be varied"
                )


def _vary(inputs: dict[str, Any], key: str, nodes: Nodes, visited: set[str]) -> None:
    value = inputs[key]
    if _is_number(value):
        # A leading space keeps the value a string, and `int` still reads it.
        inputs[key] = _NEW_SEED if type(value) is int else f" {_NEW_SEED}"
    elif (source := _source(value, nodes)) and source not in visited:
        upstream = nodes[source]
        feeds = [
            name
            for name, item in upstream.items()
            if _is_number(item) or _source(item, nodes) or holds_placeholder(item)
        ]
        # Vary only the likely seeds, because another number could be the image's size.
        likely = [name for name in feeds if _is_seed(name)] or [
            name for name in feeds if len(feeds) == 1 or name in ("value", "a")
        ]
        for name in likely:
            _vary(upstream, name, nodes, visited | {source})
