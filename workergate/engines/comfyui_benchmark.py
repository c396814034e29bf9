"""The benchmark of `comfyui-json` runs the user's workflow, or else draws a small image."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workergate.engines import prompts
from workergate.engines.comfyui_seeds import vary_job
from workergate.errors import PayloadError, SetupError
from workergate.hooks import Sample, Settings
from workergate.payloads.payload_files import only_payload_in
from workergate.profiles.placeholders import fill_placeholders, places_of_placeholders, random_int
from workergate.profiles.schema import SourceLocation
from workergate.runtime.files import read_user_text
from workergate.runtime.paths import CONFIG_DIR

USUAL_PLACES = (
    CONFIG_DIR / "engines/comfyui-json/benchmark.json",
    # Vast's image has one here.
    Path("/opt/comfyui-api-wrapper/workflows/pyworker_benchmark.json"),
)


def sample_job(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    path = settings.benchmark_json_path or next(filter(os.path.isfile, USUAL_PLACES), None)
    if path is not None:
        try:
            workflow, places = _read_workflow(path)
            job = {"input": {"workflow_json": workflow}}
            # A dry run skips this check, so that a worker with a stored score can start even if its
            # workflow cannot be measured.
            varied = job if sample.dry_run else vary_job(job, settings)
            return dict(fill_placeholders(varied, sample, places))
        except (PayloadError, SetupError) as error:
            where = "BENCHMARK_JSON_PATH" if settings.benchmark_json_path else "benchmark.json"
            raise SetupError(f"{where}: {error}") from None
    picture = {
        "prompt": prompts.scene(sample),
        "seed": random_int(sample),
        "width": settings.benchmark_test_width,
        "height": settings.benchmark_test_height,
        "steps": settings.benchmark_test_steps,
    }
    return {"input": {"modifier": "Text2Image", "modifications": picture}}


@functools.cache
def _read_workflow(path: Path) -> tuple[dict[str, Any], dict[str, SourceLocation]]:
    text = read_user_text(path)
    workflow = json.loads(only_payload_in(text, str(path)))
    # The file may hold a whole request, as a client sends it.
    for wrapper in ("input", "workflow_json"):
        if isinstance(workflow, dict):
            workflow = workflow.get(wrapper, workflow)
    nodes = workflow.values() if isinstance(workflow, dict) else ()
    if not any(isinstance(node, dict) and "class_type" in node for node in nodes):
        raise SetupError(f"{path} is not a workflow in API format; in ComfyUI, use Export (API)")
    return dict(workflow), places_of_placeholders(text, path)
