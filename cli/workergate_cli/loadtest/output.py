"""This module writes a load test's JSON and chart. It never overwrites a file."""

import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from workergate.errors import SetupError
from workergate.runtime.files import read_user_text
from workergate_cli.loadtest.results import FORMAT_VERSION, Results


@contextmanager
def _writing_to(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write to {directory}: {error.strerror}") from None


def check_writable(directory: Path) -> None:
    """Check the output folder before a long test, so that its results are not lost afterwards."""
    with _writing_to(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


def write_new(wanted: Path, content: bytes) -> Path:
    """Write to `wanted` or, if that is taken, to NAME-2, NAME-3 and so on."""
    path, numbers = wanted, itertools.count(2)
    with _writing_to(wanted.parent):
        while True:
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(content)
                return path
            path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")


def read_results(path: Path) -> Results:
    try:
        results = msgspec.json.decode(read_user_text(path), type=Results)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not the JSON of a load test: {error}") from None
    if results.version != FORMAT_VERSION:
        raise SetupError(f"{path} has format {results.version}; upgrade workergate to read it")
    return results


def write_chart(results: Results, json_path: Path) -> Path | None:
    """Write the chart beside the JSON and return its path, or None if matplotlib is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        return None
    from workergate_cli.loadtest.chart import draw

    return write_new(json_path.with_suffix(".png"), draw(results))
