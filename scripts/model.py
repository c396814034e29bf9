"""The small instruct model of the tests, and of `make up` where no GGUF file can be downloaded."""

import sys
from pathlib import Path

from scripts.cache import CHECKOUT, cached_directory, run, say

_FILE = "SmolLM2-135M-Instruct-Q8_0.gguf"


def model_file() -> Path:
    """SmolLM2 as a GGUF file that any user, and so a container, may read."""

    def convert(directory: Path) -> None:
        say("Downloading and converting SmolLM2-135M-Instruct")
        directory.mkdir()
        run(sys.executable, CHECKOUT / "scripts/smollm2_to_gguf.py", directory / _FILE)
        (directory / _FILE).chmod(0o644)

    return cached_directory("model", convert) / _FILE
