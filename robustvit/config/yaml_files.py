"""Find and read the YAML files that users type, within limits on their size."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from robustvit.config.parsing import convert
from robustvit.errors import RobustvitError, first_line, suggestion
from robustvit.utils.files import bundled, read_text

MAX_BYTES, MAX_DEPTH = 256 * 1024, 16
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH}"


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, MAX_BYTES), str(path))
    return convert({} if content is None else content, dict, str(path))


def parse_yaml(text: str, place: str) -> Any:
    """The plain values in `text`. Error messages begin with `place`."""
    # YAML 1.2 reads 1e-3 and 010 as they look, and refuses a repeated key.
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        root = yaml.compose(text)
        _check_aliases(root)
        return root and yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = TOO_DEEP if isinstance(error, MaxDepthExceededError) else str(error.problem)
        if "'\\t'" in problem:
            problem = "indent with spaces, not tabs"
        problem = re.sub(r'(?s)found duplicate key "(.*?)".*', r"the key \1 is repeated", problem)
        raise RobustvitError(f"{place}{line}: {problem}") from error
    # A tag on a value that does not fit it raises the built-in errors.
    except (YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise RobustvitError(f"{place}: {first_line(error)}") from error


def _check_aliases(root: Any) -> None:
    """Measure the document with its aliases written out, before anything is built from it."""
    waiting, size = [(root, 0)] if root else [], 0
    while waiting:
        node, depth = waiting.pop()
        size += len(node.value) + 1
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if size > 2 * MAX_BYTES:
            raise ValueError(f"its aliases expand past the limit of {2 * MAX_BYTES // 1024} KiB")
        if not isinstance(node, ScalarNode):
            children = chain(*node.value) if isinstance(node, MappingNode) else node.value
            waiting += [(child, depth + 1) for child in children]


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
