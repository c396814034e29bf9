"""These helpers read an engine's whole reply, whether or not it was streamed."""

from contextlib import suppress
from typing import Any

import msgspec

from workergate.hooks import PayloadError

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def objects_in(body: bytes) -> list[dict[str, Any]]:
    """Return the object of a JSON reply, or each object of a stream of events or lines.

    Raise PayloadError if one reports an error, since a stream that fails still has status 200.
    """
    try:
        objects = [_decode_object(body)]
    except ValueError:
        objects = []
        for line in body.splitlines():
            with suppress(ValueError):
                objects.append(_decode_object(line.removeprefix(b"data:")))
    if error := next((found["error"] for found in objects if found.get("error")), None):
        raise PayloadError(f"the engine's reply holds an error: {str(error)[:300]}")
    return objects


def is_event_stream(body: bytes) -> bool:
    return not body.lstrip().startswith(b"{")
