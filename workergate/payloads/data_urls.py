"""This module writes and reads the head of a `data:` URL, which is the part before the comma.

The head carries what a form said about a file from the gateway to a worker. All of it comes from a
client and ends up in a header, so a type may keep only printable characters.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_UNKNOWN_TYPE = "application/octet-stream"
_LONGEST_TYPE_CHARS = 128
# This leaves room for the headers of a form's part, which quoting can make three times as long.
_HEAD = re.compile(r"data:([^,]{0,32768}),", re.I)
_OURS = re.compile(r";(name|declared|field)=([^;]*)", re.I | re.A)
_TYPE = re.compile(r"[a-z0-9][\w.+-]*/[a-z0-9][\w.+-]*", re.A)
_PARAMETER = re.compile(r'(?!name=|declared=|field=)([\w-]+)=("?)([\w.+-]+)\2', re.A | re.I)


class DataUrlHead(NamedTuple):
    content_type: str = ""  # This is in lower case, and has only plain parameters.
    declared_type: str = ""  # This is the type as the client spelled it, or empty if it gave none.
    name: str | None = None
    field: str = ""  # This is the form's field, if the payload's has another name.
    is_base64: bool = False


def write_head(declared_type: str, name: str, field: str = "") -> str:
    content_type = _safe_type(declared_type) or _UNKNOWN_TYPE
    parameters = {"name": name}
    if declared_type != content_type:
        parameters["declared"] = declared_type
    if field:
        parameters["field"] = field
    quoted = (f"{key}={quote(text, safe='', errors='replace')}" for key, text in parameters.items())
    return f"data:{content_type};{';'.join(quoted)};base64,"


def read_head(text: str) -> tuple[DataUrlHead, str]:
    """Return the head and the text after it. Plain base64 has an empty head."""
    if (head := _HEAD.match(text)) is None:
        return DataUrlHead(), text
    ours = {key.lower(): unquote(value) for key, value in _OURS.findall(head[1])}
    content_type = _safe_type(head[1])
    declared = ours.get("declared", content_type)
    found = DataUrlHead(
        content_type,
        declared if declared.isprintable() else content_type,
        ours.get("name"),
        ours.get("field", ""),
        is_base64=head[1].lower().endswith(";base64"),
    )
    return found, text[head.end() :]


def _safe_type(declared: str) -> str:
    """Return the type with its plain parameters, such as `codecs=opus`, or "" if it is no type."""
    essence, *parameters = (part.strip() for part in declared.split(";"))
    if len(essence) > _LONGEST_TYPE_CHARS or not _TYPE.fullmatch(essence := essence.lower()):
        return ""
    plain = filter(None, map(_PARAMETER.fullmatch, parameters))
    whole = essence + "".join(f";{found[1]}={found[3]}" for found in plain)
    return whole if len(whole) <= _LONGEST_TYPE_CHARS else essence
