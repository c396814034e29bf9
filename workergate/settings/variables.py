"""The kinds of value that a variable can hold, each read as people type it.

A reader takes stripped, non-empty text and raises ValueError saying what to use instead.
"""

import ipaddress
import math
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

_HOST_NAME = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
_LARGEST = 1e9  # timers and sizes overflow not far beyond
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def is_unset(name: str, text: str) -> bool:
    """For a Service named "router", Kubernetes gives every pod ROUTER_PORT=tcp://10.0.0.1:8080."""
    return not text.strip() or (name.endswith("_PORT") and text.startswith(("tcp://", "udp://")))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


def flag(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[text.lower()]


def _finite(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def whole(lowest: int, highest: int = 2**53) -> Callable[[str], int]:
    def read(text: str) -> int:
        value = _finite(text)
        if value is None or not value.is_integer() or not lowest <= value <= highest:
            span = f"of {lowest} or more" if highest == 2**53 else f"from {lowest} to {highest}"
            raise ValueError(f"a whole number {span}")
        return int(value)

    return read


port = whole(1, 65535)


def positive(text: str) -> float:
    if (value := _finite(text)) is None or not 0 < value <= _LARGEST:
        raise ValueError("a number above 0 and up to a billion, without a unit, such as 30 or 1.5")
    return value


def not_negative(text: str) -> float:
    if (value := _finite(text)) is None or value < 0:
        raise ValueError("a number of 0 or more, without a unit, such as 30 or 1.5")
    return value


def share(text: str) -> float:
    if (value := _finite(text)) is None or not 0 < value <= 1:
        raise ValueError("a share above 0 and up to 1, such as 0.9")
    return value


def choice(*options: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return text.lower()

    return read


def log_level(text: str) -> str:
    return choice("debug", "info", "warning", "error")(re.sub(r"(?i)^warn$", "warning", text))


def path(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("a path whose ~user exists") from None


def program(text: str) -> str:
    """A path, or a name to look for on PATH."""
    return str(path(text)) if "/" in text else text


def host(text: str) -> str:
    if not re.fullmatch(rf"{_HOST_NAME}|\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?", text, re.I | re.A):
        raise ValueError("an IP address or a host name, without a scheme or a port")
    return text.strip("[]").lower()


def url(text: str) -> str:
    """Lower-cases the scheme and the host, and drops trailing slashes."""
    advice = ValueError("an address such as http://127.0.0.1:8000")
    try:
        parts = urlsplit(text)
        usable = (
            parts.scheme in ("http", "https") and host(parts.hostname or "") and parts.port != 0
        )
    except ValueError:
        raise advice from None
    if not usable or not re.fullmatch(r"[!-~]+", text) or parts.username or parts.query:
        raise advice
    return urlunsplit((parts.scheme, parts.netloc.lower(), parts.path.rstrip("/"), "", ""))


def origin(text: str) -> str:
    """As a browser writes it: in lower case, and without a slash or the scheme's own port."""
    found = re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", text.lower().rstrip("/"), re.A)
    if not found:
        raise ValueError("origins such as https://app.example.com, without a path, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", found[0])


def redis_url(text: str) -> str:
    advice = ValueError("an address such as redis://127.0.0.1:6379 or unix:///run/redis.sock")
    scheme, _, rest = text.partition("://")
    try:
        usable = scheme.lower() in ("redis", "rediss", "unix") and rest and urlsplit(text).port != 0
    except ValueError:
        raise advice from None
    if not usable:
        raise advice
    return f"{scheme.lower()}://{rest.rstrip('/')}"


def job_storage(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return "redis" if text.lower() == "redis" else str(path(text))
    if scheme.lower() != "s3" or not re.fullmatch(r"[\w.-]+(/[\w.=-]+)*/*", rest, re.ASCII):
        raise ValueError("a folder, an address such as s3://bucket/folder, or the word redis")
    return f"s3://{rest.rstrip('/')}"


def route(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a path such as /v1/completions")
    return "/" + text.strip("/")


def route_or_url(text: str) -> str:
    return url(text) if "://" in text else route(text)


def name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,200}", text, re.A):
        raise ValueError("up to 200 letters, digits, dots, dashes and underscores")
    return text.lower()


def secret(text: str) -> str:
    if not re.fullmatch(r"[ -~]+", text):
        raise ValueError("printable ASCII on one line, because it is sent in a header")
    return text


def commas(read: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    def read_all(text: str) -> tuple[str, ...]:
        items = tuple(read(item.strip()) for item in text.split(",") if item.strip())
        if not items:
            raise ValueError("at least one value between the commas")
        return items

    return read_all


def endpoints(text: str) -> tuple[tuple[str, str], ...]:
    """Read MODEL=ENDPOINT pairs. Several models may share an endpoint."""
    pairs = [tuple(map(str.strip, item.rpartition("=")[::2])) for item in commas(str)(text)]
    if not all(model and endpoint for model, endpoint in pairs):
        raise ValueError("pairs of MODEL=ENDPOINT, separated by commas")
    if len(dict.fromkeys(model for model, _ in pairs)) < len(pairs):
        raise ValueError("only one endpoint for each model")
    return tuple((model, endpoint) for model, endpoint in pairs)


def lines(text: str) -> tuple[str, ...]:
    return tuple(line.strip() for line in text.splitlines() if line.strip())
