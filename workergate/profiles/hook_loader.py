"""This module imports hooks and calls them, so that a hook's failure fails only one request."""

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
from workergate.profiles.schema import Profile, SourceLocation
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets

Result = TypeVar("Result")

_LONGEST_MESSAGE_CHARS = 10_000


class LoadedHook:
    """This is an imported hook, which takes the named `arguments` and then the settings.

    Creating one raises SetupError if the hook is missing or has the wrong signature.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        profile: Profile,
        settings: Settings,
        may_wait: bool = False,
    ) -> None:
        self.name = name
        self.settings = settings
        place = profile.places.get(name)
        try:
            self._function = _import(name, place)
            self.is_async = inspect.iscoroutinefunction(self._function)
            if inspect.isasyncgenfunction(self._function) or (self.is_async and not may_wait):
                raise SetupError(
                    "is async; use a plain def, except for parse, workload and response"
                )
            _check_signature(self._function, f"{arguments}, settings")
        except SetupError as error:
            problem = without_secrets(str(error), settings)
            raise SetupError(f"{place or profile.name}: the hook {name} {problem}") from None

    def __call__(self, *arguments: Any, read: Callable[[Any], Result]) -> Result:
        """Call the hook and return `read(result)`. `read` raises TypeError for a bad result."""
        return self.guarded(self._function, *arguments, self.settings, read=read)

    async def awaited(self, *arguments: Any, read: Callable[[Any], Result]) -> Result:
        """Call a hook that may be async, and return `read(result)`."""
        if not self.is_async:
            return self(*arguments, read=read)
        try:
            result = await self._function(*arguments, self.settings)
        except (Exception, SystemExit) as error:
            raise self._raised(error) from None
        return self.guarded(lambda: result, read=read)

    def guarded(
        self, code: Callable[..., Any], *arguments: Any, read: Callable[[Any], Result]
    ) -> Result:
        """Run the hook, or one step of a generator hook. Turn any failure into a PayloadError."""
        try:
            result = code(*arguments)
        except (Exception, SystemExit) as error:
            raise self._raised(error) from None
        try:
            return read(result)
        except Exception as error:  # Reading a user's object can run the user's code.
            raise self._error(f"returned {type(result).__name__}", error) from None

    def _raised(self, error: BaseException) -> PayloadError:
        meant = isinstance(error, PayloadError | SetupError)
        return self._error("" if meant else f"raised {type(error).__name__}", error)

    def _error(self, what_it_did: str, error: BaseException) -> PayloadError:
        # The message goes to the client, and may quote the settings or the client's own text. It is
        # first cut with a margin, because a secret that was cut in half would not be recognised.
        text = without_secrets(str(error)[: 2 * _LONGEST_MESSAGE_CHARS], self.settings)
        text = text[:_LONGEST_MESSAGE_CHARS]
        text = f"the hook {self.name} {what_it_did}: {text[:300]}" if what_it_did else text
        return PayloadError(text.encode(errors="backslashreplace").decode())


def _import(name: str, place: SourceLocation | None) -> Callable[..., Any]:
    module_name, _, function_name = name.partition(":")
    folder = place and Path(place.file).parent
    file = folder and folder / f"{module_name.replace('.', '/')}.py"
    if folder and str(folder) not in sys.path:
        # Let the hook import its neighbours. The folder goes last, so that it shadows nothing.
        sys.path.append(str(folder))
    try:
        module = _run_file(file) if file and file.exists() else importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if file and f"{module_name}.".startswith(f"{missing}."):
            raise SetupError(f"is not there; create {file}, or install that module") from None
        raise SetupError(f"cannot be imported: {type(error).__name__}: {error}") from None
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        functions = inspect.getmembers(module, inspect.isfunction)
        names = ", ".join(name for name, _ in functions if not name.startswith("_"))
        raise SetupError(f"is not in {module.__file__}, whose functions are: {names or 'none'}")
    return function


@functools.cache
def _run_file(file: Path) -> ModuleType:
    """Import a file under a prefixed name, so that `code.py` does not clash with Python's."""
    spec = importlib.util.spec_from_file_location(f"workergate_hooks_{file.stem}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_signature(function: Callable[..., Any], arguments: str) -> None:
    try:
        inspect.signature(function).bind(*arguments.split(","))
    except (TypeError, ValueError):
        raise SetupError(f"has other arguments; make it take ({arguments})") from None
