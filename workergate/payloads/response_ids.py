"""This module finds the id in a whole or streamed reply of OpenAI's Responses API."""

import re

ID_WITHIN_BYTES = 8192

_FORM = r"[\w.:=/+@-]{1,256}"
_ID = re.compile(f'"id": ?"({_FORM})"'.encode())

is_response_id = re.compile(_FORM, re.ASCII).fullmatch


def response_id(beginning: bytes) -> str | None:
    found = _ID.search(beginning, 0, ID_WITHIN_BYTES)
    return found[1].decode() if found else None
