"""This module reads one profile file and checks it against the schema. Errors name the line.

Keys may be in any letter case, with `-` or a space for `_`. A single value stands for a list of
one, and a file may be indented with tabs throughout.
"""

import difflib
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml
from msgspec import Struct, structs

from workergate.errors import SetupError
from workergate.profiles.placeholders import places_of_placeholders
from workergate.profiles.schema import Hook, Marker, Profile, SourceLocation, Text
from workergate.runtime.files import read_user_text

_fields_of = functools.cache(structs.fields)  # It evaluates every annotation each time.
_NOT_KEYS = ("name", "places", "manifest", "folder")
_NULL = "tag:yaml.org,2002:null"
# PyYAML's own words may quote a value, such as a password that begins with a star.
_NOT_YAML = (
    "this is not YAML; check the indentation, and put the value in quotes if it holds a colon, a "
    "bracket or a ${NAME}, or begins with a sign"
)
_BLANKS = "\t\N{NO-BREAK SPACE}"
_INDENT = re.compile(f"^[ {_BLANKS}]+", re.M)
# These patterns decide which unquoted values are not text. PyYAML's own table follows YAML 1.1,
# where `no` is false, `16:9` is 969, `010` is 8, and `1e-4` is text.
_PLAIN_VALUES = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?(0|[1-9][\d_]*|(?-i:0x)[\da-f]+)",
    "float": r"[-+]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}


@dataclass
class Section:
    """A section is one mapping of a profile file. It may lack keys that `extends` will supply."""

    kind: Any  # This is the Struct, or dict, that `build` makes.
    place: SourceLocation
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, SourceLocation] = field(default_factory=dict)

    def extended_by(self, other: "Section") -> "Section":
        values = self.values | other.values
        for key in self.values.keys() & other.values.keys():
            base, change = self.values[key], other.values[key]
            if isinstance(base, Section) and isinstance(change, Section):
                values[key] = base.extended_by(change)
        return Section(self.kind, other.place, values, self.places | other.places)

    def build(self) -> Any:
        for wanted in () if self.kind is dict else _fields_of(self.kind):
            if wanted.required and wanted.name not in self.values:
                raise SetupError(f"{self.place}: this section has no {wanted.name}; add it")
        items = self.values.items()
        return self.kind(**{k: v.build() if isinstance(v, Section) else v for k, v in items})


def read_profile_file(path: Path) -> Section:
    """Return the file's keys, including `extends`, and the lines of its hooks and placeholders."""
    reader, text = _Reader(path, _shown), _with_spaces(read_user_text(path), path)
    section = _read(
        reader, path, text, Profile, "a profile is made of keys, such as `extends: vllm`"
    )
    places = reader.hook_places | places_of_placeholders(text, path)
    section.values["places"] = Section(dict, section.place, places)
    return section


def read_private_file(path: Path, kind: type[Struct]) -> Any:
    """Read another kind of file by the same rules. Its errors quote no value, as it has secrets."""
    reader, text = _Reader(path, lambda _: "not valid"), _with_spaces(read_user_text(path), path)
    advice = "this file is made of `key: value` lines"
    return _read(reader, path, text, kind, advice, is_private=True).build()


def _read(
    reader: "_Reader",
    path: Path,
    text: str,
    kind: type[Struct],
    advice: str,
    *,
    is_private: bool = False,
) -> Section:
    try:
        root = _Loader(text).get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"{path}, line 1: {advice}")
        return reader.section(root, kind, reader.place(root))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = error.context_mark and f" ({error.context} from line {error.context_mark.line + 1})"
        line = mark.line + 1 if mark else 1
        problem = _NOT_YAML if is_private else f"{error.problem}{began or ''}"
        raise SetupError(f"{path}, line {line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(
            f"{path} holds the control character {error.character:#04x}; save it as UTF-8 text"
        ) from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply, or an alias contains itself") from None


def _with_spaces(text: str, path: Path) -> str:
    """Replace tab indents, which YAML forbids, with spaces. Refuse a file that mixes the two."""
    text = _INDENT.sub(lambda indent: indent[0].replace("\N{NO-BREAK SPACE}", " "), text)
    tabbed = re.search(r"^ *\t[ \t]*[^\s#]", text, re.M)
    if tabbed and re.search(r"^ +[^\s#]", text, re.M):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise SetupError(f"{path}, line {line}: indented with a tab among spaces; use spaces only")
    return _INDENT.sub(lambda indent: indent[0].replace("\t", "  "), text)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own attribute
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z", re.I | re.A))
            for tag, pattern in _PLAIN_VALUES.items()
        ]
    }

    def peek(self, index: int = 0) -> str:
        """Make the scanner treat a tab or a no-break space as a space.

        The scanner copies values with `prefix`, so a tab inside a value stays a tab.
        """
        character: str = super().peek(index)
        return " " if character in _BLANKS else character

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key. PyYAML would silently keep the last one."""
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := str(key.value)) in lines:
                problem = f"{name} is already set on line {lines[name]}; keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = key.start_mark.line + 1
        self.flatten_mapping(node)
        return node


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _keys_of(kind: Any) -> dict[str, Any]:
    hidden = _NOT_KEYS if kind.__module__ == Profile.__module__ else ()
    keys = {key.name: key.type for key in _fields_of(kind) if key.name not in hidden}
    return {"extends": Text} | keys if kind is Profile else keys


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and issubclass(kind, Struct)


class _Reader:
    def __init__(self, path: Path, show_value: Callable[[yaml.Node], str]) -> None:
        self._path = path
        self._show_value = show_value
        self.hook_places: dict[str, SourceLocation] = {}

    def place(self, node: yaml.Node) -> SourceLocation:
        return SourceLocation(str(self._path), node.start_mark.line + 1)

    def section(self, node: yaml.Node, kind: Any, place: SourceLocation) -> Section:
        section = Section(get_origin(kind) or kind, place)
        spellings: dict[str, str] = {}
        for key_node, value_node in node.value if isinstance(node, yaml.MappingNode) else ():
            key, value_kind = self._key(key_node, kind)
            here = self.place(key_node)
            if spellings.setdefault(key, key_node.value) != key_node.value:
                raise SetupError(f"{here}: {key} is already set as {spellings[key]}; keep one")
            section.places[key] = here
            section.values[key] = self._value(value_node, value_kind, key, here)
        return section

    def _key(self, node: yaml.Node, kind: Any) -> tuple[str, Any]:
        if not _is_section(kind):
            key_kind, value_kind = get_args(kind)
            return self._value(node, key_kind, "the key", self.place(node)), value_kind
        keys = _keys_of(kind)
        key = re.sub(r"[ -]+", "_", str(node.value).strip().lower())
        if key not in keys:
            close = difflib.get_close_matches(key, keys, n=1)
            guess = f"did you mean {close[0]}? " if close else ""
            # Without a space after its colon, a key includes its value.
            shown = re.sub(r"(?<=[:=]).+(?=.$)", "...", _shown(node))
            raise SetupError(
                f"{self.place(node)}: {shown} is not a key here; "
                f"{guess}the keys are {', '.join(keys)}"
            )
        return key, keys[key]

    def _value(self, node: yaml.Node, kind: Any, key: str, place: SourceLocation) -> Any:
        options = _options(kind)
        if node.tag == _NULL and NoneType in options:
            return None
        advice = []
        for option in options:
            try:
                if option is not NoneType:
                    return self._as(node, option, key, place)
            except ValueError as error:
                advice.append(str(error))
        shown = self._show_value(node)
        raise SetupError(f"{self.place(node)}: {key} is {shown}; use {', or '.join(advice)}")

    def _as(self, node: yaml.Node, kind: Any, key: str, place: SourceLocation) -> Any:
        """Convert a node to `kind`, or raise a ValueError that says what to write instead."""
        if get_origin(kind) is Annotated:
            return self._scalar(node, kind)
        if get_origin(kind) is tuple:
            return tuple(self._value(item, get_args(kind)[0], key, place) for item in _items(node))
        is_json = kind == dict[str, Any]
        if not isinstance(node, yaml.MappingNode) and (is_json or node.tag != _NULL):
            keys = f" ({', '.join(_keys_of(kind))})" if _is_section(kind) else ""
            raise ValueError(f"indented `key: value` lines{keys}")
        return _json(node) if is_json else self.section(node, kind, place)

    def _scalar(self, node: yaml.Node, kind: Any) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError("a single value, in quotes if it holds a colon or a bracket")
        if not node.value.strip():
            raise ValueError("a value, or remove the line")
        # Read the text as typed, ignoring YAML's types: in `extends: null`, "null" is a name.
        read = kind.__metadata__[0]
        value = read(node.value if kind == Marker else node.value.strip())
        if kind == Hook and not value.startswith("workergate."):
            self.hook_places.setdefault(value, self.place(node))
        return value


def _items(node: yaml.Node) -> Iterator[yaml.Node]:
    """Return a list's items, without the empty ones. A single value is a list of one."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return (item for item in items if item.tag != _NULL)


def _json(node: yaml.Node) -> Any:
    try:
        value = yaml.constructor.SafeConstructor().construct_document(node)
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(f"values that JSON can hold ({error})") from None


def _shown(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return repr(node.value) if node.value else "empty"
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
