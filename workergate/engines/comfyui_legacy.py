"""These hooks serve BACKEND=comfyui, which turns a prompt or a workflow into inline images."""

import base64
import functools
import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from workergate.engines import prompts
from workergate.hooks import Payload, PayloadError, Reply, Sample, Settings
from workergate.profiles.placeholders import random_int
from workergate.runtime.paths import CONFIG_DIR

_Amount = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
_Request = TypeVar("_Request", bound=msgspec.Struct)

# A standard image has a workload of 200 for each second that it takes on an RTX 4090.
_STANDARD_WORKLOAD = {"sd3": 6 * 200, "flux": 23 * 200}


class Size(msgspec.Struct):
    """This is an image's size and number of steps. The defaults are the standard image."""

    width: _Amount = 1024
    height: _Amount = 1024
    steps: _Amount = 28

    def effort(self) -> float:
        tiles = math.ceil(self.width / 512) * math.ceil(self.height / 512)
        return (85 + 175 * tiles) * (0.61 * self.steps + 6.57)


class _Prompt(msgspec.Struct):
    # The prompt stays encoded, because decoding could take four times its size.
    prompt: msgspec.Raw
    width: _Amount
    height: _Amount
    steps: _Amount
    seed: int


class _CustomWorkflow(msgspec.Struct):
    custom_fields: Size
    workflow: msgspec.Raw


class Job(dict[str, Any]):
    def __init__(self, workflow: Any, size: Size) -> None:
        super().__init__(input={"handler": "RawWorkflow", "workflow_json": workflow})
        self.size = size


def _read(payload: Payload, shape: type[_Request]) -> _Request:
    if missing := [
        field.name for field in msgspec.structs.fields(shape) if field.name not in payload
    ]:
        raise PayloadError(f"missing: {', '.join(missing)}")
    try:
        return msgspec.json.decode(payload.raw, type=shape, strict=False)
    except ValueError as error:
        raise PayloadError(str(error)) from None


@functools.cache
def _template(model: str | None) -> Any:
    return msgspec.json.decode((CONFIG_DIR / f"engines/comfyui/{model}.json").read_bytes())


def parse_prompt(payload: Payload, settings: Settings) -> Job:
    request = _read(payload, _Prompt)
    if not payload.value("prompt").is_text:
        raise PayloadError("prompt must be a string")
    values = {f"${name}": value for name, value in msgspec.structs.asdict(request).items()}

    def filled(inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: values.get(str(value), value) for name, value in inputs.items()}

    nodes = _template(settings.comfy_model).items()
    workflow = {name: node | {"inputs": filled(node["inputs"])} for name, node in nodes}
    return Job(workflow, Size(request.width, request.height, request.steps))


def parse_workflow(payload: Payload, _: Settings) -> Job:
    request = _read(payload, _CustomWorkflow)
    return Job(Payload(request.workflow, "workflow"), request.custom_fields)


def likeness(job: Job, _: Settings) -> Hashable:
    return job.size.width, job.size.height, job.size.steps


def workload(job: Job, settings: Settings) -> float:
    return _STANDARD_WORKLOAD[str(settings.comfy_model)] * job.size.effort() / Size().effort()


def _picture_paths(body: bytes) -> list[Path]:
    try:
        return [
            Path(image["local_path"]) for image in msgspec.json.decode(body)["output"]["images"]
        ]
    except (ValueError, KeyError, TypeError):
        return []


def inline_pictures(reply: Reply, _job: Job, _: Settings) -> Reply:
    if reply.status != 200:
        return reply
    paths = _picture_paths(reply.body)
    if not paths:
        return Reply(422, msgspec.json.encode({"error": "the workflow produced no image"}))
    try:
        pictures = [base64.b64encode(path.read_bytes()).decode() for path in paths]
    except OSError as error:
        raise PayloadError(
            f"the worker cannot read {error.filename} ({error.strerror}); "
            "it must see ComfyUI's output folder at the same path"
        ) from None
    images = [f"data:image/png;base64,{picture}" for picture in pictures]
    return Reply(200, msgspec.json.encode({"images": images}))


def check_pictures(body: bytes, _job: Job, _: Settings) -> None:
    """Fail a benchmark run that made no image.

    The body may be the engine's or the rewritten one.
    """
    if not _picture_paths(body) and not Payload(msgspec.Raw(body), "the reply").get("images"):
        raise PayloadError(f"the workflow produced no image: {body[:300].decode(errors='replace')}")


def prompt_sample(sample: Sample, _: Settings) -> Mapping[str, Any]:
    size = msgspec.structs.asdict(Size())
    return {"prompt": prompts.scene(sample), "seed": random_int(sample), **size}
