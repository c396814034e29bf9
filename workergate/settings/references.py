"""Expanding `$NAME` and `${NAME}` in a value of a `.env` file, with Docker Compose's syntax."""

import re
from collections.abc import Callable, Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|({_NAME})|\{{)")
_BRACED = re.compile(rf"({_NAME})(?:(:?)([-+?])(.*))?", re.DOTALL)
_COMMAND = re.compile(r"\$\(.*\s.*\)|^\s*(\$\(.*\)|`.*`)\s*$")
_KEY_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASS|PASSWORD|^REDIS_URL|_REPO)$", re.IGNORECASE)
_ADVICE = "put the value in single quotes to keep it as it is typed"


def expand(variable: str, text: str, known: Mapping[str, str]) -> str:
    """Return the value of `variable`, or raise ValueError. No message quotes the value.

    Compose leaves out a variable that is not set. That would silently shorten a key such as
    `pa$sword` or `sk-${TYPO}`, so the first stays whole and the second is refused.
    """
    is_key = bool(_KEY_VARIABLE.search(variable))
    if is_key and _COMMAND.search(text):
        raise ValueError("holds a command, which nothing runs; write the key itself")
    has_other_text = bool(_expand(text, known, lambda _: "").strip())

    def unset(reference: str) -> str:
        braced, inside_key = reference.startswith("${"), is_key and has_other_text
        if reference.strip("${}") in known:  # but empty
            if inside_key:
                raise ValueError("refers to a variable that is empty; set that first")
            return ""
        if inside_key and not braced:
            return reference
        if braced and not inside_key:
            return ""
        raise ValueError(f"refers to a variable that is not set; set that first, or {_ADVICE}")

    return _expand(text, known, unset)


def expand_strictly(text: str, known: Mapping[str, str]) -> str:
    """Expand a value of a YAML file. A variable without a value or a default is an error."""

    def unset(reference: str) -> str:
        if reference.startswith("${"):
            raise ValueError(f"refers to {reference[2:-1]}, which is not set; set it first")
        # What follows the sign may be the rest of a password, so it is not quoted.
        raise ValueError(f"has a $ before a name that is not set; set that first, or {_ADVICE}")

    try:
        return _expand(text, known, unset)
    except ValueError as error:  # YAML's quotes do not keep a value as it is typed.
        raise ValueError(str(error).replace(_ADVICE, "write $$ for a dollar sign")) from None


def _expand(text: str, known: Mapping[str, str], unset: Callable[[str], str]) -> str:
    pieces, end = [], 0
    while found := _REFERENCE.search(text, end):
        pieces.append(text[end : found.start()])
        end = found.end()
        if found[0] == "$$":
            pieces.append("$")
        elif name := found[1]:
            pieces.append(known.get(name) or unset(found[0]))
        else:
            end = _end_of_braces(text, end)
            pieces.append(_expand_braced(text[found.end() : end - 1], known, unset))
    return "".join(pieces) + text[end:]


def _end_of_braces(text: str, start: int) -> int:
    depth = 1
    for end, character in enumerate(text[start:], start + 1):
        depth += (character == "{") - (character == "}")
        if not depth:
            return end
    raise ValueError(f"has a ${{ without its }}; close it, or {_ADVICE}")


def _expand_braced(inside: str, known: Mapping[str, str], unset: Callable[[str], str]) -> str:
    if not (found := _BRACED.fullmatch(inside)):
        raise ValueError(f"has a ${{...}} that is not ${{NAME}} or ${{NAME:-default}}; {_ADVICE}")
    name, empty_is_unset, operator, word = found.groups()
    is_set = bool(known.get(name)) if empty_is_unset else name in known
    if operator == "+":
        return _expand(word, known, unset) if is_set else ""
    if is_set and (operator or known[name]):
        return known[name]
    if operator == "-":
        return _expand(word, known, unset)
    if operator == "?":
        raise ValueError(f"needs {name}, which is not set" + (f": {word}" if word else ""))
    return unset(f"${{{name}}}")
