"""This module asks the engine for the fields that its profile's `about` names. The call blocks."""

import json

from workergate.profiles.schema import About
from workergate.runtime.blocking_http import get, no_answer
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets

_MAX_VALUE_LENGTH = 80


def fetch_about(
    about: About, engine_url: str, settings: Settings, timeout_s: float
) -> tuple[dict[str, str] | None, str]:
    """Return the parts of the setup that the engine reports, and a description of any problem.

    The parts are None if it is worth asking again.
    """
    url = engine_url + about.route
    try:
        status, body = get(url, settings.engine_api_key, timeout_s)
    except OSError as error:
        return None, no_answer(url, error)
    if status != 200:
        return {} if status == 404 else None, f"{url} answers {status}"
    try:
        body_fields = json.loads(body)
        found = {name: body_fields.get(name) for name in about.fields}
    except (ValueError, AttributeError, RecursionError):
        return {}, f"{url} answers with no JSON object"
    parts = {
        # The prefix keeps a field such as `commit` apart from our own part of that name.
        f"reported {name}": without_secrets(str(value), settings)[:_MAX_VALUE_LENGTH]
        for name, value in found.items()
        if isinstance(value, str | int | float)
    }
    missing = ", ".join(name for name in found if f"reported {name}" not in parts)
    return parts, missing and f"{url} gives no text or number as {missing}"
