"""Finding the payload in a body that is mostly files, without scanning those as JSON.

The payload is scanned anyway once its ticket is verified, and that finds whatever is wrong in it.
"""

from msgspec import Raw

LONG_BYTES = 65_536
_GAP = b"#"  # which is JSON only inside a string, so no bracket can have been left out


class ElidedBody:
    """The body without the ends of its long strings."""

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

    def restored(self, value: Raw) -> Raw | None:
        """A value of `text`, as the body has it. None unless all that was left out lies in it."""
        start = self.text.find(value)
        after = len(self.text) - start - len(value)
        # Not `rfind`, whose time can grow with the square of the length.
        is_unique = start >= 0 and self.text.find(value, start + 1) < 0
        if is_unique and start < len(self._pieces[0]) and after < len(self._pieces[-1]):
            return Raw(self._body[start : len(self._body) - after])
        return None
