"""This module writes and reads the head of a `data:` URL, which is the part before the comma.

The head carries an upload's type and name from the gateway to a worker. Both come from a client and
end up in a header, so a type may keep only the characters of an HTTP token.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_UNKNOWN_TYPE = "application/octet-stream"
_LONGEST_TYPE_CHARS = 128
# Only the end of a name is kept. Quoting makes up to 12 characters of one, and the head must still
# match _HEAD.
_NAME_END_CHARS = 64
_HEAD = re.compile(r"data:([^,]{0,1024}),", re.I)
_NAME = re.compile(r";name=([^;]*)", re.I)
_TYPE = re.compile(r"[a-z0-9][\w.+-]*/[a-z0-9][\w.+-]*", re.A)
_PARAMETER = re.compile(r'(?!name=)([\w-]+)=("?)([\w.+-]+)\2', re.A | re.I)


class DataUrlHead(NamedTuple):
    content_type: str = ""
    name: str = ""


def write_head(content_type: str, name: str) -> str:
    quoted = quote(name[-_NAME_END_CHARS:], safe="", errors="replace")
    return f"data:{_safe_type(content_type) or _UNKNOWN_TYPE};name={quoted};base64,"


def read_head(text: str) -> tuple[DataUrlHead, str]:
    """Return the head and the text after it. Plain base64 has an empty head."""
    if (head := _HEAD.match(text)) is None:
        return DataUrlHead(), text
    name = _NAME.search(head[1])
    return DataUrlHead(_safe_type(head[1]), unquote(name[1]) if name else ""), text[head.end() :]


def _safe_type(declared: str) -> str:
    """Return the type with its plain parameters, such as `codecs=opus`, or "" if it is no type."""
    essence, *parameters = (part.strip() for part in declared.split(";"))
    if len(essence) > _LONGEST_TYPE_CHARS or not _TYPE.fullmatch(essence := essence.lower()):
        return ""
    plain = filter(None, map(_PARAMETER.fullmatch, parameters))
    whole = essence + "".join(f";{found[1]}={found[3]}" for found in plain)
    return whole if len(whole) <= _LONGEST_TYPE_CHARS else essence
