"""Finding the id of a response, whole or streamed, of OpenAI's Responses API."""

import re

ID_WITHIN_BYTES = 8192

_ID = re.compile(rb'"id": ?"([\w.:=/+@-]{1,256})"')


def response_id(beginning: bytes) -> str | None:
    found = _ID.search(beginning, 0, ID_WITHIN_BYTES)
    return found[1].decode() if found else None
