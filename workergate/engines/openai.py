"""These hooks serve the text routes of OpenAI-compatible engines.

A worker has one score for all its routes, so their workloads share one unit. Each route has a
reference request, which counts as much as 500 generated tokens.
"""

import math
from collections.abc import Mapping
from typing import Any

from workergate.engines import prompts
from workergate.engines.replies import is_event_stream, objects_in
from workergate.hooks import Payload, Sample, Settings, as_payload

REFERENCE_TOKENS = 500
BATCH_SIZE = 4

_LEAST_SHARE = 0.1
_MOST_REQUESTED_SHARE = 8  # The PyWorker has the same limit.
_CHARS_PER_TOKEN = 4
_QUERY_CHARS, _DOCUMENT_CHARS, _DOCUMENTS = 60, 250, 16
_MOST_COUNTED_CHATS = 10_000
# A larger field is too costly to decode, so each byte counts as a character.
_HUGE_BYTES = 1_000_000


def in_reference_units(size: float, reference: float, settings: Settings) -> float:
    most = math.inf if settings.workload_mode == "measured" else _MOST_REQUESTED_SHARE
    return REFERENCE_TOKENS * min(max(size / reference, _LEAST_SHARE), most)


def positive(value: Any, default: float) -> float:
    """Return a client's value as a number if that is finite and above 0, and else `default`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return number if 0 < number < math.inf else default


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def scaled_size(sample: Sample, size: int) -> int:
    """Scale a benchmark request's size, but not below the least size that a workload counts."""
    return sample.scaled(size, least=math.ceil(size * _LEAST_SHARE))


def with_model(settings: Settings, **payload: Any) -> dict[str, Any]:
    return {"model": settings.model_name, **payload} if settings.model_name else payload


def chat_batch_workload(parsed: Mapping[str, Any], settings: Settings) -> float:
    payload = as_payload(parsed)
    tokens = positive(payload.value("max_tokens").short(), REFERENCE_TOKENS)
    tokens = positive(payload.value("max_completion_tokens").short(), tokens)
    tokens *= len(payload.value("messages").items(_MOST_COUNTED_CHATS))
    return in_reference_units(tokens, REFERENCE_TOKENS, settings)


def embeddings_workload(payload: Payload, settings: Settings) -> float:
    def chars(item: Any) -> int:
        if isinstance(item, str):
            return len(item)
        return _CHARS_PER_TOKEN * (len(item) if isinstance(item, list) else 1)

    # Cohere's API says `texts`, and OpenAI's `input`.
    name = "texts" if "texts" in payload else "input"
    if (size := len(payload.fields.get(name, b""))) <= _HUGE_BYTES:
        size = sum(map(chars, _as_list(payload.get(name))))
    return in_reference_units(size, settings.benchmark_embed_chars, settings)


def pairs_workload(payload: Payload, settings: Settings) -> float:
    """Return the workload of a rerank or score request.

    A single query is read once with every document. Several queries are paired with the documents.
    """

    def sizes(*names: str) -> list[int]:
        value = next((v for name in names if (v := payload.get(name)) is not None), None)
        return [len(item) if isinstance(item, str) else _DOCUMENT_CHARS for item in _as_list(value)]

    if (size := sum(map(len, payload.fields.values()))) <= _HUGE_BYTES:
        queries = sizes("query", "queries", "text_1", "data_1")
        documents = sizes("documents", "items", "text_2", "data_2")
        queries *= len(documents) if len(queries) == 1 else 1
        size = sum(map(sum, zip(queries, documents, strict=False)))
    return in_reference_units(size, _DOCUMENTS * (_QUERY_CHARS + _DOCUMENT_CHARS), settings)


def _generation(sample: Sample, settings: Settings, **text: Any) -> dict[str, Any]:
    tokens = sample.scaled(REFERENCE_TOKENS, least=8)
    payload = with_model(settings, **text, max_tokens=tokens, temperature=0.7, ignore_eos=True)
    if sample.stream:
        payload |= {"stream": True, "stream_options": {"include_usage": True}}
    return payload


def completions_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return _generation(sample, settings, prompt=prompts.prompt(sample))


def chat_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    return _generation(sample, settings, messages=prompts.messages(sample))


def chat_batch_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    chats = [prompts.messages(sample, 250 // BATCH_SIZE) for _ in range(BATCH_SIZE)]
    tokens = scaled_size(sample, REFERENCE_TOKENS // BATCH_SIZE)
    return with_model(settings, messages=chats, max_tokens=tokens, temperature=0.7, ignore_eos=True)


def embeddings_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    chars = scaled_size(sample, settings.benchmark_embed_chars)
    return with_model(settings, input=prompts.text(sample, chars))


def _documents(sample: Sample) -> list[str]:
    return [prompts.text(sample, _DOCUMENT_CHARS) for _ in range(scaled_size(sample, _DOCUMENTS))]


def rerank_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    query = prompts.text(sample, _QUERY_CHARS)
    return with_model(settings, query=query, documents=_documents(sample))


def score_sample(sample: Sample, settings: Settings) -> Mapping[str, Any]:
    query = prompts.text(sample, _QUERY_CHARS)
    return with_model(settings, text_1=query, text_2=_documents(sample))


def tokens_delivered(body: bytes, _payload: Payload, _: Settings) -> float | None:
    """Return the engine's count of answer tokens, or else the number of streamed text chunks."""
    events = objects_in(body)
    for event in reversed(events):
        if isinstance(tokens := (event.get("usage") or {}).get("completion_tokens"), int):
            return tokens
    if not is_event_stream(body):
        return None
    choices = [choice for event in events for choice in event.get("choices") or ()]
    return sum(map(_holds_text, choices))


def _holds_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    kinds = ("content", "reasoning", "reasoning_content")
    return bool(choice.get("text")) or any(map(delta.get, kinds))
