"""In a profile's benchmark payload, a field of the route's `files` holds the path of a file.

Only the profile's author can name a path. A client's payload never comes here.
"""

import base64
import mimetypes
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from workergate.errors import PayloadError
from workergate.payloads.data_urls import write_head
from workergate.profiles.forms import spellings


def with_paths_from(
    folder: Path, payload: Mapping[str, Any], files: Iterable[str]
) -> dict[str, Any]:
    """Return the payload with its paths made absolute."""
    return _with_each_path(payload, files, lambda path: str(folder / path.replace("\\", "/")))


def with_contents(payload: Mapping[str, Any], files: Iterable[str]) -> dict[str, Any]:
    """Return the payload with `data:` URLs in place of its paths, or raise PayloadError."""
    return _with_each_path(payload, files, _as_data_url)


def _with_each_path(
    payload: Mapping[str, Any], files: Iterable[str], change: Callable[[str], str]
) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        is_path = value is not None and not str(value).lower().startswith("data:")
        return change(str(value)) if is_path else value

    fields = spellings(files)
    return {name: changed(value) if name in fields else value for name, value in payload.items()}


def _as_data_url(path: str) -> str:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise PayloadError(
            f"cannot read {path}: {error.strerror}; name a file beside the profile"
        ) from None
    content_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return write_head(content_type, Path(path).name) + base64.b64encode(content).decode()
