"""This hook tells when Ollama is ready. Its health route answers before it has a model."""

import msgspec

from workergate.hooks import Settings

_DEFAULT_PREFIXES = ("registry.ollama.ai/", "library/")


def has_model(body: bytes, settings: Settings) -> bool:
    """Return whether the reply of /api/tags lists MODEL_NAME."""
    models = msgspec.json.decode(body).get("models") or ()
    return _short_name(settings.model_name) in (_short_name(model["name"]) for model in models)


def _short_name(name: str) -> str:
    name = name.lower().removesuffix(":latest")
    for prefix in _DEFAULT_PREFIXES:
        name = name.removeprefix(prefix)
    return name
