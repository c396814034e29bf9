"""This hook groups ComfyUI jobs that take about the same time."""

import re
import zlib
from collections.abc import Hashable
from typing import TypeGuard

import msgspec

from workergate.hooks import Payload, Settings

_COST_INPUT = re.compile(
    r"width|height|steps|batch|length|frames|seconds|duration|scale_by|megapixels|resolution"
    r"|^(ckpt|unet|model|sampler)_name$",
    re.I,
)


def job_likeness(job: Payload, _: Settings) -> Hashable:
    """Return a key that is equal for jobs with the same nodes, models and sizes.

    Prompts, seeds and input images may differ. The key holds checksums of the values, because a
    value may be as large as the body.
    """
    fields = Payload(job.fields["input"])
    workflow = fields.fields.get("workflow_json")
    if not _is_object(workflow):
        return zlib.crc32(fields.value("modifier").raw), _cost_inputs(
            fields.fields.get("modifications")
        )
    nodes = map(Payload, Payload(workflow).fields.values())
    return tuple(sorted(map(_node_likeness, nodes)))


def _node_likeness(node: Payload) -> tuple[int, tuple[tuple[str, int], ...]]:
    return zlib.crc32(node.value("class_type").raw), _cost_inputs(node.fields.get("inputs"))


def _is_object(raw: msgspec.Raw | None) -> TypeGuard[msgspec.Raw]:
    return raw is not None and memoryview(raw)[0] == ord("{")


def _cost_inputs(inputs: msgspec.Raw | None) -> tuple[tuple[str, int], ...]:
    fields = Payload(inputs).fields if _is_object(inputs) else {}
    names = sorted(filter(_COST_INPUT.search, fields))
    return tuple((name, zlib.crc32(fields[name])) for name in names)
