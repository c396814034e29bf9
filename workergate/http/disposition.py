"""A form's part has its name, and any file name, in its Content-Disposition."""

import re
from urllib.parse import unquote

_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^;]*))')


def disposition_parameters(disposition: str) -> dict[str, str]:
    """Read a Content-Disposition. aiohttp's parser loses names with semicolons or backslashes."""
    found = {
        key.lower(): re.sub(r'\\(["\\])', r"\1", quoted) or token.strip()
        for key, quoted, token in _PARAMETER.findall(disposition)
    }
    for key in ("name", "filename"):
        if extended := found.get(f"{key}*"):  # such as UTF-8''caf%C3%A9
            charset, _, text = extended.split("'", 2)
            found[key] = unquote(text, "latin-1" if charset.lower() == "iso-8859-1" else "utf-8")
    return found
