"""This module locates the shipped `config/` and `images/` folders, in a wheel or a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "config").is_dir() else _PACKAGE.parent

CONFIG_DIR = _ROOT / "config"
IMAGES_DIR = _ROOT / "images"
