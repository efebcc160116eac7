"""Read suite files into cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, Literal

from robustvit.attacks.base import Attack
from robustvit.attacks.step_size import step_for
from robustvit.data.preprocessing import Preprocessing
from robustvit.engine.attack_names import attack_maker, unknown_norm
from robustvit.errors import RobustvitError, some_of
from robustvit.results.budgets import budget_label
from robustvit.settings import build, convert, find_yaml, read_yaml
from robustvit.threats.norms import NORMS

MOST_CELLS = 1000
CLEAN = "clean"


@dataclass(frozen=True)
class Cell:
    id: str
    attack: Attack
    surrogate: str | None = None
    # The figure is plain top-1 on the image that the attack returns.
    shows_top1: bool = False

    @property
    def scores_result(self) -> bool:
        """The attack runs to its end, and only the image that it returns counts."""
        return self.surrogate is not None or self.shows_top1

    @property
    def is_curve(self) -> bool:
        return self.attack.finds_smallest and self.surrogate is None

    def crafted_on(self, surrogate: str) -> "Cell":
        return replace(self, id=f"{surrogate}/{self.id}", surrogate=surrogate)


@dataclass(frozen=True)
class SuiteFile:
    description: str = ""
    note: str = ""
    cells: tuple[dict, ...] = ()
    transfer: tuple[dict, ...] = ()
    surrogates: tuple[str, ...] = ()
    ensemble: bool = False
    transfer_figure: Literal["robust", "top1"] = "robust"
    whitebox_figure: Literal["robust", "top1"] = "robust"
    preprocessing: dict[str, Any] = field(default_factory=dict)
    surrogate_preprocessing: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """One or more suite files, joined. Transfer cells still lack their surrogate."""

    name: str
    direct: tuple[Cell, ...]
    transfer: tuple[Cell, ...]
    settings: SuiteFile

    def cells(self, surrogates: Sequence[str], only: Sequence[str] = ()) -> list[Cell]:
        crafted = (cell.crafted_on(name) for name in surrogates for cell in self.transfer)
        cells = [*self.direct, *crafted]
        ids = [CLEAN, *(cell.id for cell in cells)]
        for pattern in only:
            if not any(_matches(cell_id, pattern) for cell_id in ids):
                raise RobustvitError(f"--only {pattern} matches none of {some_of(ids, 30)}")
        return [c for c in cells if not only or any(_matches(c.id, pattern) for pattern in only)]


def _matches(cell_id: str, pattern: str) -> bool:
    return cell_id == pattern or fnmatchcase(cell_id, pattern)


def read_suite_file(path: Path) -> SuiteFile:
    if not (values := read_yaml(path)):
        raise RobustvitError(f"{path} is empty")
    suite = build(SuiteFile, values, str(path))
    for key in ("preprocessing", "surrogate_preprocessing"):
        build(Preprocessing, getattr(suite, key), f"{path}: {key}")
    return suite


def read_suites(names: Sequence[str | Path], eps: Sequence[str | float] = ()) -> Suite:
    """`eps` replaces the budgets of every cell that has one."""
    if not names:
        raise RobustvitError("no suite was given")
    paths = [find_yaml(name, "attacks", "suite") for name in dict.fromkeys(names)]
    files = [read_suite_file(path) for path in paths]
    for key in ("preprocessing", "surrogate_preprocessing", "transfer_figure", "whitebox_figure"):
        if any(getattr(file, key) != getattr(files[0], key) for file in files):
            raise RobustvitError(f"suites {some_of(names)} differ in {key}; run them apart")
    groups: dict[str, dict[str, Cell]] = {"cells": {}, "transfer": {}}
    for path, file in zip(paths, files, strict=True):
        for key, cells in groups.items():
            for number, entry in enumerate(getattr(file, key), 1):
                place = f"{path}: {key}, entry {number}"
                for cell in _expand(entry, list(eps), place):
                    figure = file.transfer_figure if key == "transfer" else file.whitebox_figure
                    # Any other attack returns a success if it has found one, so both figures agree.
                    differs = key == "transfer" or cell.attack.returns_last
                    cell = replace(cell, shows_top1=figure == "top1" and differs)
                    if cell.id == CLEAN or cells.setdefault(cell.id, cell) != cell:
                        raise RobustvitError(
                            f"{place}: another cell is already called {cell.id}; set id"
                        )
                    if cell.attack.only_transfers and key == "cells":
                        raise RobustvitError(f"{place}: {cell.attack.name} belongs under transfer")
                    if len(cells) > MOST_CELLS:
                        raise RobustvitError(f"{place}: over the limit of {MOST_CELLS} cells")
    settings = replace(
        files[0],
        note=" ".join(file.note for file in files if file.note),
        ensemble=any(file.ensemble for file in files),
        surrogates=tuple(dict.fromkeys(name for file in files for name in file.surrogates)),
    )
    direct, transfer = (tuple(cells.values()) for cells in groups.values())
    if eps and all(cell.attack.bound is None for cell in direct + transfer):
        raise RobustvitError("--eps changes nothing: no cell of this suite has a budget")
    return Suite("+".join(path.stem for path in paths), direct, transfer, settings)


def _expand(entry: dict[str, Any], eps: list[Any], place: str) -> Iterator[Cell]:
    """A list stands for one cell for each of its values."""
    values = dict(entry)
    if "attack" not in values:
        raise RobustvitError(f"{place}: the key attack is missing; it has {some_of(values, 8)}")
    name = convert(values.pop("attack"), str, f"{place}: attack")
    make = attack_maker(name, place)
    template = convert(values.pop("id", name.rpartition(":")[2].lower()), str, f"{place}: id")
    named = set() if "id" in entry else {"eps"} & set(values)
    # A cell without a bound, as the audit has, stays so.
    if eps and "eps" in values and not _is_whole_range(values["eps"], place):
        place += ", with --eps"
        values["eps"] = eps
        named.add("eps")
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    if empty := [key for key, choices in lists.items() if not choices]:
        raise RobustvitError(f"{place}: {empty[0]} has no values")
    # What varies always shows in the id, so that no two cells share one.
    for key, choices in lists.items():
        if (len(choices) > 1 or key in named) and f"{{{key}}}" not in template:
            template += f"-{{{key}}}"
    for count, choice in enumerate(product(*lists.values()), 1):
        if count > MOST_CELLS:
            raise RobustvitError(f"{place}: over the limit of {MOST_CELLS} cells")
        chosen = dict(zip(lists, choice, strict=True))
        attack = make(chosen, place)
        if step := _step_for_new_budget(attack, entry, place):
            attack = make(chosen | step, place)
        if attack.norm not in NORMS and (attack.norm, attack.bound) != ("patch", None):
            raise RobustvitError(f"{place}: {unknown_norm(name, attack.norm)}")
        cell_id = template
        for key, value in (chosen | vars(attack)).items():
            is_distance = key in ("eps", "step_size") and isinstance(value, float)
            label = (
                budget_label(value, attack.norm)
                if is_distance
                else _plain(value).replace("/", "of")
            )
            cell_id = cell_id.replace(f"{{{key}}}", label)
        if "{" in cell_id or "/" in cell_id:
            raise RobustvitError(f"{place}: id {cell_id} has a slash or an unknown {{parameter}}")
        yield Cell(cell_id, attack)


def _is_whole_range(eps: Any, place: str) -> bool:
    # Only a fraction can say so in L∞, and a bare 1 is an ordinary budget in L2.
    return isinstance(eps, str) and "/" in eps and convert(eps, float, f"{place}: eps") == 1


def _step_for_new_budget(attack: Attack, entry: dict[str, Any], place: str) -> dict[str, str]:
    """A step that the suite states for its own budgets has to grow with a larger --eps."""
    own = convert(entry.get("eps", ()), tuple[float, ...], f"{place}: eps")
    key = next((key for key in ("step_size", "alpha") if key in entry), None)
    if not (key and attack.walk and attack.bound) or attack.bound in own or not any(own):
        return {}
    step, steps = attack.walk
    step *= max(attack.bound / max(own), 1)
    if step * steps < attack.bound * (1 - 1e-9):
        step = step_for(attack.bound, steps, step)
    return {key: f"{min(step, 1) if attack.norm == 'linf' else step!r}/1"}


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
