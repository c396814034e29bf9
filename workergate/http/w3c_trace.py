"""This module reads `traceparent` and `tracestate` as W3C Trace Context asks a proxy to."""

import re

# A later version may add fields, and is passed on as version 00.
_PARENT = re.compile(
    r"(?!ff|00.{53}.)[0-9a-f]{2}"
    r"(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(?:-.*)?"
)
_is_entry = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=(?:(?!=)[ -~]){1,256}").fullmatch
_MAX_ENTRIES = 32
_MAX_CHARS = 512
_LONG_ENTRY_CHARS = 128


def read_trace_context(parents: list[str], states: list[str]) -> dict[str, str]:
    """Return the headers to pass on, given each value that the client sent for the two."""
    found = _PARENT.fullmatch(parents[0].lower()) if len(parents) == 1 else None
    if found is None:
        return {}
    context = {"traceparent": f"00{found[1]}"}
    if state := _shortened([entry.strip() for entry in ",".join(states).split(",")]):
        context["tracestate"] = state
    return context


def _shortened(received: list[str]) -> str:
    """Join the valid entries within the size limit, dropping long ones and then the oldest."""
    entries = list(filter(_is_entry, received))[:_MAX_ENTRIES]
    while len(",".join(entries)) > _MAX_CHARS:
        long_ones = [entry for entry in entries if len(entry) > _LONG_ENTRY_CHARS]
        entries.remove((long_ones or entries)[-1])
    return ",".join(entries)
