"""This module finds the payload in a body that is mostly files, without scanning them as JSON.

The payload is scanned anyway once its ticket is verified, and that finds whatever is wrong in it.
"""

from msgspec import Raw

LONG_BYTES = 65_536
# We cut out long runs of bytes without a quote, guessing that they lie inside a string, and put
# this in their place. It is valid JSON only there, so a wrong guess makes the parse fail.
_GAP = b"#"


class ElidedBody:
    """`text` is the body with its long strings cut short, or empty if that saves too little."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._body = view = memoryview(body)
        self._pieces: list[memoryview] = []
        kept_from, probe = 0, LONG_BYTES
        while (quote := body.find(b'"', probe)) >= 0:
            if quote - probe > LONG_BYTES and body[quote - 1] != ord("\\"):
                self._pieces.append(view[kept_from:probe])
                kept_from = quote
            probe = quote + LONG_BYTES
        self._pieces.append(view[kept_from:])
        is_worth_a_copy = sum(map(len, self._pieces)) < len(body) / 4
        self.text = _GAP.join(self._pieces) if is_worth_a_copy else b""

    def restore(self, value: Raw) -> Raw | None:
        """Return a value of `text` as it is in the body, or None unless it spans all the gaps."""
        start = self.text.find(value)
        after = len(self.text) - start - len(value)
        # This avoids `rfind`, whose time can grow with the square of the length.
        is_unique = start >= 0 and self.text.find(value, start + 1) < 0
        if is_unique and start < len(self._pieces[0]) and after < len(self._pieces[-1]):
            return Raw(self._body[start : len(self._body) - after])
        return None
