"""This module decodes a JSON object field by field, so that a 422 can name each wrong field."""

import codecs
import functools
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from workergate.http.errors import malformed
from workergate.payloads.bounded_json import decode_value, split_object

T = TypeVar("T", bound=Struct)
Body = bytes | bytearray | memoryview

MAX_FIELD_BYTES = 65_536  # this limits each field that is decoded before authentication
DECODE_ERRORS = (ValueError, RecursionError)

_fields_of = functools.cache(msgspec.structs.fields)


def parse_object(body: Body | Raw, shape: type[T], prefix: str = "") -> T:
    """Decode the object, or raise HttpError. A field of the type Raw stays a view of the body."""
    raw_fields, values, problems = _split(body, prefix), {}, {}
    for field in _fields_of(shape):
        try:
            if field.name in raw_fields:
                values[field.name] = _decode_field(raw_fields[field.name], field.type)
            elif field.required:
                problems[prefix + field.name] = "missing"
        except DECODE_ERRORS as error:
            problems[prefix + field.name] = describe_problem(error)
    if problems:
        raise malformed(problems)
    return shape(**values)


def refuse_unknown_fields(body: Body | Raw, shape: type[Struct], prefix: str = "") -> None:
    if unknown := sorted(_split(body, prefix).keys() - shape.__struct_fields__):
        known = ", ".join(shape.__struct_fields__)
        problem = f"{unknown[0]!r:.50} is not one of its fields: {known}"
        raise malformed({prefix.rstrip(".") or "body": problem})


def describe_problem(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _split(body: Body | Raw, prefix: str) -> dict[str, Raw]:
    try:
        view = memoryview(body)
        return split_object(view[3:] if bytes(view[:3]) == codecs.BOM_UTF8 else view)
    except DECODE_ERRORS as error:
        raise malformed({prefix.rstrip(".") or "body": describe_problem(error)}) from None


def _decode_field(raw: Raw, kind: Any) -> Any:
    if kind is Raw:
        return raw
    if len(raw) > MAX_FIELD_BYTES:
        raise ValueError(f"longer than {MAX_FIELD_BYTES} bytes")
    return decode_value(raw) if kind is Any else msgspec.json.decode(raw, type=kind)
