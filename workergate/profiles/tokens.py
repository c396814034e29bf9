"""This module reads and rewrites the fields of a payload that hold its prompt and token limit."""

import copy
from collections.abc import Mapping
from typing import Any

import msgspec

from workergate.payloads.payload import first_number
from workergate.payloads.request_size import Size, size_of
from workergate.profiles.schema import FirstOf, Route


class TokenFields:
    def __init__(self, route: Route) -> None:
        assert route.tokens
        self._spec = spec = route.tokens
        formula = route.workload.first_of if isinstance(route.workload, FirstOf) else ()
        self.limit = formula if spec.limit is None else spec.limit

    def size_of(self, fields: Mapping[str, msgspec.Raw], asked: float | None) -> Size:
        """Return a request's size. `asked` is the token limit that the workload formula found."""
        spec = self._spec
        return size_of(
            fields, spec, asked if spec.limit is None else first_number(fields, spec.limit)
        )

    def rewritten(
        self, sample: Mapping[str, Any], prompt: str, limit: int, **beside_limit: Any
    ) -> dict[str, Any] | None:
        """Return the payload with a new prompt and token limit, or None if it lacks either."""
        inner = sample["input"] if isinstance(sample.get("input"), dict) else sample
        payload = copy.deepcopy(dict(inner))
        name = next((name for name in self._spec.prompt if name in payload), None)
        if name is None:
            return None
        payload[name] = _shaped_like(payload[name], prompt)
        for path in self.limit:
            *parents, last = path.split(".")
            section = payload
            for parent in parents:
                section = section.get(parent) or {}
            if last in section:
                section |= {last: limit, **beside_limit}
                return payload
        return None


def _shaped_like(example: Any, text: str) -> Any:
    if isinstance(example, list) and example:
        return [_shaped_like(example[0], text)]
    return {"role": "user", "content": text} if isinstance(example, dict) else text
