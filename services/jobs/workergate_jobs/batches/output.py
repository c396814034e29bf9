"""These pure rules write the lines of a batch's output file and error file."""

import base64
import contextlib
import re
from collections.abc import Iterator

import msgspec

from workergate.payloads.bounded_json import Json, split_array, split_object
from workergate.payloads.usage import usage_object_in
from workergate_jobs.records import StoredReply, Tokens

_BASE64_PIECE_BYTES = 3 * 2**16
_REASONING = re.compile(rb'"reasoning_tokens"\s*:\s*(\d{1,9})')
# Some readers end a line at each of these. In valid JSON, the first two are only between values,
# and the others only within strings.
_LINE_ENDS = {"\r": " ", "\n": " "} | {each: f"\\u{ord(each):04x}" for each in "\x85\u2028\u2029"}


def error_line(request_id: str, custom_id: str, code: str, message: str) -> bytes:
    """Return the line of a request that has no reply."""
    error = {"code": code, "message": message}
    return (
        _encode({"id": request_id, "custom_id": custom_id, "response": None, "error": error})
        + b"\n"
    )


def reply_line(
    request_id: str, custom_id: str, reply: StoredReply, body: bytearray, tokens: Tokens
) -> Iterator[bytes]:
    """Yield the line of a request in pieces, and add the reply's usage to `tokens`."""
    start = _encode({"id": request_id, "custom_id": custom_id, "error": None})[:-1]
    response = _encode({"status_code": reply.status, "request_id": request_id})[:-1]
    yield b'%b,"response":%b,"body":' % (start, response)
    media_type = reply.header("content-type").partition(";")[0].strip().lower()
    if "json" in media_type or media_type.startswith("text/") or not body:
        yield _as_json(body.decode(errors="replace"), tokens)
    else:
        yield _encode(f"data:{media_type or 'application/octet-stream'};base64,")[:-1]
        for at in range(0, len(body), _BASE64_PIECE_BYTES):
            yield base64.b64encode(body[at : at + _BASE64_PIECE_BYTES])
        yield b'"'
    yield b"}}\n"


def _as_json(text: str, tokens: Tokens) -> bytes:
    """Return a JSON object or array as the engine has written it, and other text as a string."""
    raw = text.strip().encode()
    with contextlib.suppress(ValueError, RecursionError):
        if raw.startswith(b"["):
            split_array(raw, len(raw))
        elif usage := split_object(raw).get("usage"):
            _count(usage, tokens)
        return _on_one_line(text.strip())
    return _encode(text)


def _count(usage: Json, tokens: Tokens) -> None:
    text = b'"usage":' + bytes(usage)
    if counts := usage_object_in(text):
        tokens.input += counts.prompt or 0
        tokens.cached += counts.cached or 0
        tokens.output += counts.answer or 0
        tokens.reasoning += int(found[1]) if (found := _REASONING.search(text)) else 0


def _encode(value: object) -> bytes:
    return _on_one_line(msgspec.json.encode(value).decode())


def _on_one_line(text: str) -> bytes:
    for end, replacement in _LINE_ENDS.items():
        text = text.replace(end, replacement)
    return text.encode()
