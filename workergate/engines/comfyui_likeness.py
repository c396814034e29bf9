"""Which ComfyUI jobs take about equally long."""

import re
from collections.abc import Hashable
from typing import TypeGuard

import msgspec

from workergate.hooks import Payload, Settings

_SETS_THE_EFFORT = re.compile(
    r"width|height|steps|batch|length|frames|seconds|duration|scale_by|megapixels|resolution"
    r"|^(ckpt|unet|model|sampler)_name$",
    re.I,
)


def job_likeness(job: Payload, _: Settings) -> Hashable:
    """The same nodes, models and sizes. Prompts, seeds and pictures may differ."""
    fields = Payload(job.fields["input"])
    workflow = fields.fields.get("workflow_json")
    if not _is_object(workflow):
        return str(fields.get("modifier")), _effort(fields.fields.get("modifications"))
    nodes = map(Payload, Payload(workflow).fields.values())
    return tuple(
        sorted((str(node.get("class_type")), _effort(node.fields.get("inputs"))) for node in nodes)
    )


def _is_object(raw: msgspec.Raw | None) -> TypeGuard[msgspec.Raw]:
    return raw is not None and memoryview(raw)[0] == ord("{")


def _effort(inputs: msgspec.Raw | None) -> tuple[tuple[str, bytes], ...]:
    fields = Payload(inputs).fields if _is_object(inputs) else {}
    return tuple(
        sorted((name, bytes(raw)) for name, raw in fields.items() if _SETS_THE_EFFORT.search(name))
    )
