"""This module turns a JSON payload into a form, whose files the payload holds in base64.

Any value may be as large as the body, so none is decoded whole.
"""

import io
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import msgspec

from workergate.hooks import File, Form, Payload, PayloadError, Value
from workergate.payloads.data_urls import DataUrlHead, read_head

MAX_VALUES = 1000  # This limits the values in a form or a list.

# A `str` can take four times the memory of its bytes. So once a form holds this much text, only
# short values are decoded.
_DECODED_TEXT_BYTES, _SHORT_TEXT_BYTES = 2**20, 1024

# A reader returns the files that one field of a payload holds, each with its field in the form.
FileReader = Callable[[Value], Iterable[tuple[str, File]]]


def listed(value: Value) -> list[Value]:
    """Return a list's items. Null is an empty list, and any other value one item."""
    if len(items := value.items(MAX_VALUES + 1)) > MAX_VALUES:
        raise PayloadError(f"{value.name:.100} holds more than {MAX_VALUES} values; send fewer")
    return items


def as_form(
    payload: Payload, readers: Mapping[str, FileReader], json_lists: Container[str] = ()
) -> Form:
    """Return the payload as a form. Fields with a reader become files, and the others text.

    Nulls are dropped and lists repeat, but a list in one of `json_lists` stays one JSON text.
    """
    fields: list[tuple[str, str | bytes | File]] = []
    text_bytes = 0
    for field in payload:
        whole = payload.value(field)
        if field in readers:
            fields += readers[field](whole)
        elif values := listed(whole):
            for value in [whole] if field in json_lists else values:
                if not value.is_null:
                    text_bytes += len(text := _as_text(value))
                    is_long = text_bytes > _DECODED_TEXT_BYTES and len(text) > _SHORT_TEXT_BYTES
                    fields.append((field, text if is_long else text.decode(errors="replace")))
        if len(fields) > MAX_VALUES:
            raise PayloadError(f"the form would hold more than {MAX_VALUES} values; send fewer")
    return Form(fields)


def spellings(fields: Iterable[str]) -> set[str]:
    """Return the names with and without the `[]` that some clients add to a list of files."""
    return {field.removesuffix("[]") + brackets for field in fields for brackets in ("", "[]")}


def files_as_sent(field: Value) -> Iterator[tuple[str, File]]:
    """Read a field of a route's `files`, and keep each file's name and type as they are."""
    for value in listed(field):
        head, content = decode_file(value)
        # Without this, a path or any other text that happens to be base64 would pass as a file.
        if content is None or not head.is_base64:
            raise PayloadError(
                f"{field.name} must be a file: upload it in a form, or send a URL such as "
                "data:image/png;name=cat.png;base64,iVBORw0KGgo="
            )
        in_form = head.field if head.field == f"{field.name}[]" else field.name
        name = field.name if head.name is None else head.name
        yield in_form, File(name, content, head.declared_type)


def decode_file(value: Value) -> tuple[DataUrlHead, bytes | None]:
    """Return the head of a `data:` URL, if any, and the content, or None if it is not base64."""
    pieces = value.pieces()
    head, start = read_head(next(pieces, ""))
    content, rest = io.BytesIO(), ""
    try:
        for piece in itertools.chain([start], pieces):
            text = rest + "".join(piece.split())  # The `base64` command wraps its lines.
            # Hold back the last four characters, because only the file's end may have padding.
            cut = max(len(text) - 1, 0) // 4 * 4
            text, rest = text[:cut], text[cut:]
            if text.endswith("="):
                return head, None
            content.write(msgspec.convert(text, bytes))  # This is four times as fast as `base64`.
        content.write(msgspec.convert(rest, bytes))
    except (msgspec.ValidationError, UnicodeError):
        return head, None
    return head, content.getvalue()


def _as_text(value: Value) -> bytes:
    if not value.is_text:
        return bytes(value.raw)
    text = io.BytesIO()
    text.writelines(piece.encode(errors="replace") for piece in value.pieces())
    return text.getvalue()
