"""These hooks serve the native routes of Text Generation Inference."""

from collections.abc import Mapping
from typing import Any

from workergate.engines import prompts
from workergate.engines.replies import objects_in
from workergate.hooks import Payload, Sample, Settings


def generate_sample(sample: Sample, _: Settings) -> Mapping[str, Any]:
    parameters = {
        "max_new_tokens": sample.scaled(128, least=8),
        "temperature": 0.7,
        "return_full_text": False,
        "details": True,  # TGI may always stop early, so have it count the tokens.
    }
    return {"inputs": prompts.prompt(sample), "parameters": parameters}


def tokens_delivered(body: bytes, _payload: Payload, _: Settings) -> float | None:
    events = objects_in(body)
    counts = [(event.get("details") or {}).get("generated_tokens") for event in events]
    counted: int | None = next((count for count in counts if count is not None), None)
    return counted if counted is not None else sum("token" in event for event in events) or None
