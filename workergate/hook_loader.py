"""Importing a hook, and calling it so that whatever it does wrong costs one request."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from workergate.errors import PayloadError, SetupError
from workergate.profile import Place, Profile
from workergate.settings import Settings

Result = TypeVar("Result")


class LoadedHook:
    """Takes `arguments`, to which a call adds the settings. Raises SetupError if it is unusable."""

    def __init__(self, name: str, arguments: str, profile: Profile, settings: Settings) -> None:
        self.name = name
        self._settings = settings
        place = profile.hook_places.get(name)
        try:
            self._function = _import(name, place)
            _check_signature(self._function, f"{arguments}, settings")
        except SetupError as error:
            raise SetupError(f"{place or profile.name}: the hook {name} {error}") from None

    def __call__(self, *arguments: Any, read: Callable[[Any], Result]) -> Result:
        """The result as `read` takes it, which raises TypeError to refuse it."""
        try:
            result = self._function(*arguments, self._settings)
        except (PayloadError, SetupError) as error:
            raise PayloadError(str(error)) from None
        except (Exception, SystemExit) as error:
            raise PayloadError(f"the hook {self.name} raised {_describe(error)}") from None
        try:
            return read(result)
        except Exception as error:  # reading a user's object runs the user's code
            kind = type(result).__name__
            raise PayloadError(f"the hook {self.name} returned {kind}: {error}") from None


def _describe(error: BaseException) -> str:
    # Escaped and cut short, because the message may quote a client's text.
    message = str(error)[:300].encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {message}"


def _import(name: str, place: Place | None) -> Callable[..., Any]:
    module_name, _, function_name = name.partition(":")
    folder = place and Path(place.file).parent
    file = folder and folder / f"{module_name.replace('.', '/')}.py"
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that it hides nothing; for the hook's own imports
    try:
        module = _run_file(file) if file and file.exists() else importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if file and f"{module_name}.".startswith(f"{missing}."):
            raise SetupError(f"is not there; create {file}, or install that module") from None
        raise SetupError(f"cannot be imported: {_describe(error)}") from None
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        functions = inspect.getmembers(module, inspect.isfunction)
        names = ", ".join(name for name, _ in functions if not name.startswith("_"))
        raise SetupError(f"is not in {module.__file__}, whose functions are: {names or 'none'}")
    return function


@functools.cache
def _run_file(file: Path) -> ModuleType:
    """Under a name of its own, so that a file called `code.py` is not taken for Python's."""
    spec = importlib.util.spec_from_file_location(f"workergate_hooks_{file.stem}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_signature(function: Callable[..., Any], arguments: str) -> None:
    if inspect.iscoroutinefunction(function):
        raise SetupError("is async; use a plain def")
    try:
        inspect.signature(function).bind(*arguments.split(","))
    except (TypeError, ValueError):
        raise SetupError(f"has other arguments; make it take ({arguments})") from None
