"""The keys of a suite's YAML file. `evaluation.plan.cells` expands its entries into cells."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from robustvit.config.fields import AnyCase, OneOrMore
from robustvit.config.parsing import parse
from robustvit.config.preprocessing import PreprocessingChanges
from robustvit.config.yaml_files import read_yaml
from robustvit.errors import RobustvitError

Figure = AnyCase[Literal["robust", "top1"]]
# Suites that run together must agree on these.
SHARED_KEYS = (
    "preprocessing",
    "surrogate_preprocessing",
    "transfer_figure",
    "whitebox_figure",
    "leaderboard",
)


@dataclass(frozen=True)
class SuiteFile:
    """docs/suites.md explains each key."""

    description: str = ""
    note: str = ""
    cells: OneOrMore[dict] = ()
    transfer: OneOrMore[dict] = ()
    surrogates: OneOrMore[str] = ()
    ensemble: bool = False
    leaderboard: AnyCase[Literal["linf", "l2"]] | None = None
    transfer_figure: Figure = "robust"
    whitebox_figure: Figure = "robust"
    preprocessing: PreprocessingChanges = field(default_factory=dict)
    surrogate_preprocessing: PreprocessingChanges = field(default_factory=dict)


def read_suite_file(path: Path) -> SuiteFile:
    if not (values := read_yaml(path)):
        raise RobustvitError(f"{path} is empty")
    return parse(SuiteFile, values, str(path))
