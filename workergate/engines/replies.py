"""Reading an engine's whole reply, streamed or not."""

from contextlib import suppress
from typing import Any

import msgspec

from workergate.hooks import PayloadError

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def objects_in(body: bytes) -> list[dict[str, Any]]:
    """The one object of a JSON reply, or each of a stream of events or lines.

    Raises PayloadError if one reports an error: a stream cannot take back its status 200.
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
