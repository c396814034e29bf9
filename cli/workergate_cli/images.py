"""The per-engine images that `images/engines.yaml` describes."""

import msgspec

from workergate.errors import SetupError
from workergate.paths import IMAGES_DIR


class ModelFlags(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """For an engine that is told of a model on a hub and of one on disk with different flags."""

    name: str
    path: str


class EngineImage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    base: str
    warning: str = ""  # about that base
    command: tuple[str, ...] = ()  # empty: there is no engine
    environment: dict[str, str] = {}  # defaults, which the user's variables replace
    model_variable: str | None = None  # wins over MODEL_NAME; None: the engine takes no model
    model_flags: ModelFlags | None = None
    arguments_variable: str | None = None
    arguments_file: str | None = None
    parallel_flag: str | None = None  # spreads the model over GPU_COUNT cards
    aliases: tuple[str, ...] = ()


def engine_images() -> dict[str, EngineImage]:
    table = (IMAGES_DIR / "engines.yaml").read_bytes()
    return msgspec.yaml.decode(table, type=dict[str, EngineImage])


def find_image(engine: str) -> tuple[str, EngineImage]:
    """The image's own name and its description, for an engine's name as someone typed it."""
    images = engine_images()
    typed = engine.strip().lower().replace("_", "-")
    for name, image in images.items():
        if typed in (name.replace("_", "-"), *image.aliases):
            return name, image
    raise SetupError(f"there is no image for {engine!r}; use one of {', '.join(sorted(images))}")
