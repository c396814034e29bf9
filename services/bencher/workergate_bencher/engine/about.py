"""Asking the engine for the fields of its profile's `about`. This blocks."""

import json

from workergate.profiles.schema import About
from workergate.runtime.blocking_http import get, no_answer
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets

_LONGEST_FACT = 80


def ask_about(
    about: About, engine_url: str, settings: Settings, timeout_s: float
) -> tuple[dict[str, str] | None, str]:
    """Return parts of the setup, or None if it is worth asking again, and what went wrong."""
    url = engine_url + about.route
    try:
        status, body = get(url, settings.engine_api_key, timeout_s)
    except OSError as error:
        return None, no_answer(url, error)
    if status != 200:
        return {} if status == 404 else None, f"{url} answers {status}"
    try:
        facts = json.loads(body)
        found = {name: facts.get(name) for name in about.fields}
    except (ValueError, AttributeError, RecursionError):
        return {}, f"{url} answers with no JSON object"
    parts = {
        # The prefix keeps a field such as `commit` apart from our own part of that name.
        f"reported {name}": without_secrets(str(fact), settings)[:_LONGEST_FACT]
        for name, fact in found.items()
        if isinstance(fact, str | int | float)
    }
    missing = ", ".join(name for name in found if f"reported {name}" not in parts)
    return parts, missing and f"{url} gives no text or number as {missing}"
