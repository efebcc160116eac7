"""Read YAML that users type into dataclasses, naming the place of every mistake."""

import dataclasses
import reprlib
import types
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from robustvit.errors import RobustvitError, first_line, suggestion
from robustvit.files import bundled, read_text

MOST_BYTES = 256 * 1024
MOST_DEPTH = 16

# A distance on the [0,1] pixel scale. Typed as 8/255 or 0.031, never as 8.
PixelDistance = NewType("PixelDistance", float)
T = TypeVar("T")


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, of which YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                is_name = isinstance(key, yaml.ScalarNode)
                problem = f"the key {key.value} is repeated" if is_name else "a key is not a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 would read 010 as 8, and 1:30 as 90."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        digits = node.value.replace("_", "")
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def _check_extent(text: str) -> None:
    """Measure the document with its aliases written out, before anything is built from it."""
    open_nodes: list[tuple[str | None, int]] = []  # an anchor, and the count when it began
    heights, count = [0], 0
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _Loader):
        size, height = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            heights.append(0)
            anchored[event.anchor] = (0, MOST_DEPTH)  # an alias within itself has no bottom
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = open_nodes.pop(), heights.pop() + 1
            anchored[anchor] = (count - start, height)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchored.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = len(event.value) + 1
            anchored[event.anchor] = (size, 0)
        count, heights[-1] = count + size, max(heights[-1], height)
        problem = None
        if len(open_nodes) + height > MOST_DEPTH:
            problem = f"nested deeper than the limit of {MOST_DEPTH}"
        elif count > 2 * MOST_BYTES:
            problem = f"its aliases expand past the limit of {2 * MOST_BYTES // 1024} KiB"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def parse_yaml(text: str, place: str) -> Any:
    try:
        _check_extent(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise RobustvitError(f"{place}{line}: {problem}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # tags on bad values
        raise RobustvitError(f"{place}: {first_line(error)}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, MOST_BYTES), str(path))
    return convert({} if content is None else content, dict, str(path))


def shipped_names(folder: str) -> list[str]:
    return sorted(path.stem for path in bundled(folder).glob("*.yaml"))


def find_yaml(name: str | Path, folder: str, kind: str) -> Path:
    """The shipped file of that name, or the user's own file at that path."""
    if str(name) in shipped_names(folder):
        return bundled(folder) / f"{name}.yaml"
    if Path(name).is_file():
        return Path(name)
    hint = suggestion(name, shipped_names(folder))
    raise RobustvitError(f"{name} is neither a {kind} nor a file; {hint}")


def several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def check_keys(values: Mapping[str, Any], known: Iterable[str], place: str) -> None:
    known = list(known)
    for key in values:
        if key not in known:
            raise RobustvitError(f"{place}: unknown key {key}; {suggestion(key, known)}")


def build(
    kind: type[T], values: Mapping[str, Any], place: str, read_as: Mapping[Any, Any] | None = None
) -> T:
    """A dataclass from typed-in values. Its `__post_init__` may raise ValueError.

    `read_as` maps some of its fields' types to those that the values are read as.
    """
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}  # type: ignore[arg-type]
    check_keys(values, fields, place)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise RobustvitError(f"{place}: {name} is missing")
    hints = {key: (read_as or {}).get(hint, hint) for key, hint in get_type_hints(kind).items()}
    # A key with nothing after it, such as `description:`, is YAML for an empty text or list.
    optional = [
        name for name, f in fields.items() if f.default in ("", ()) or f.default_factory is dict
    ]
    values = {
        key: value for key, value in values.items() if value is not None or key not in optional
    }
    typed = {key: convert(value, hints[key], f"{place}: {key}") for key, value in values.items()}
    try:
        return kind(**typed)
    except ValueError as error:
        raise RobustvitError(f"{place}: {error}") from error


def convert(value: Any, hint: Any, place: str) -> Any:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return None if value is None else convert(value, options[0], place)
    if origin is Literal:
        if not isinstance(value, str) or value.lower() not in options:
            shown = reprlib.repr(value)
            raise RobustvitError(f"{place}: {shown} is unknown; {suggestion(shown, options)}")
        return value.lower()
    if origin is tuple:
        return tuple(convert(item, options[0], place) for item in several(value))
    if hint is PixelDistance:
        return _pixel_distance(value, place)
    if hint in (int, float):
        number = _number(value, place)
        if hint is int and not number.is_integer():
            raise RobustvitError(f"{place}: {value} is not a whole number")
        return hint(number)
    if not isinstance(value, origin or hint):
        wanted = {dict: "keys and values", str: "text", bool: "true or false"}[origin or hint]
        mend = "; put it in quotes" * (hint is str and isinstance(value, int | float))
        raise RobustvitError(f"{place}: expected {wanted}, found {reprlib.repr(value)}{mend}")
    return value


def _number(value: Any, place: str) -> float:
    try:
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            raise ValueError
        top, _, bottom = str(value).partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except (ValueError, ArithmeticError):
        problem = f"{reprlib.repr(value)} is not a number such as 10, 0.5, 1e-3 or 8/255"
        raise RobustvitError(f"{place}: {problem}") from None


def _pixel_distance(value: Any, place: str) -> float:
    number = _number(value, place)
    if number >= 1 and "/" not in str(value):
        raise RobustvitError(f"{place}: pixels run from 0 to 1, so write {value} as {value}/255")
    if not 0 <= number <= 1:
        raise RobustvitError(f"{place}: {value} is outside 0 to 255/255")
    return number
