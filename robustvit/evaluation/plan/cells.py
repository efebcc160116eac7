"""Expand suites into cells. A cell is one attack with one value for each of its parameters."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import Any

from robustvit.attacks.base import Attack
from robustvit.attacks.factory import make_attack, registered_kind
from robustvit.attacks.measures import Certifier, ImageChange
from robustvit.attacks.step_size import step_for
from robustvit.config.fields import Number, OneOrMore, as_list
from robustvit.config.parsing import convert
from robustvit.config.suite import SHARED_KEYS, SuiteFile, read_suite_file
from robustvit.config.yaml_files import find_yaml
from robustvit.errors import RobustvitError, some_of
from robustvit.runs.manifest import CLEAN
from robustvit.threats.budgets import DISTANCE_KEYS, budget_label
from robustvit.utils.patterns import matching

MAX_CELLS = 1000


@dataclass(frozen=True)
class Cell:
    id: str
    attack: Attack
    # For a transfer cell, the model that the images are crafted on.
    surrogate: str | None = None
    # The figure is plain top-1 on the image that the attack returns.
    shows_top1: bool = False
    # The ids of the suite's own cells that `--eps` has replaced with this one.
    former_ids: tuple[str, ...] = field(default=(), compare=False)

    @property
    def runs_to_the_end(self) -> bool:
        """The attack does not stop at a mistake, and only the image that it returns counts."""
        return self.surrogate is not None or self.shows_top1


@dataclass(frozen=True)
class Suite:
    """One or more suite files, joined. Its transfer cells do not have a surrogate yet."""

    name: str
    direct: tuple[Cell, ...]
    transfer: tuple[Cell, ...]
    settings: SuiteFile
    paths: tuple[Path, ...]

    def has(self, kind: type[Attack]) -> bool:
        return any(isinstance(cell.attack, kind) for cell in self.direct)

    def cells(self, surrogates: Sequence[str], only: Sequence[str] = ()) -> list[Cell]:
        """With a transfer cell for each surrogate. `only` has patterns for the ids to keep."""
        cells = [*self.direct]
        for name, cell in product(surrogates, self.transfer):
            new, *former = (f"{name}/{each}" for each in (cell.id, *cell.former_ids))
            cells.append(replace(cell, id=new, surrogate=name, former_ids=tuple(former)))
        ids, wanted = [CLEAN, *(cell.id for cell in cells)], set()
        for pattern in only or ["*"]:
            found = matching(ids, [pattern])
            if not (found := found or [c.id for c in cells if matching(c.former_ids, [pattern])]):
                raise RobustvitError(f"--only {pattern} matches none of {some_of(ids, 30)}")
            wanted.update(found)
        return [cell for cell in cells if cell.id in wanted]


def read_suites(
    names: Sequence[str | Path],
    eps: Sequence[str | float] = (),
    sigma: float | None = None,
    training_noise: float | None = None,
) -> Suite:
    """Join the shipped suites or files called `names`.

    `eps` replaces their budgets, and `sigma` the noise of their certificates. A certificate that
    states no noise takes the `training_noise` of the targets.
    """
    if not names:
        raise RobustvitError("no suite was given")
    paths = [find_yaml(name, "attacks", "suite") for name in dict.fromkeys(names)]
    files = [read_suite_file(path) for path in paths]
    for key in SHARED_KEYS:
        if any(getattr(file, key) != getattr(files[0], key) for file in files):
            raise RobustvitError(f"suites {some_of(names)} differ in {key}; run them apart")
    files = [
        replace(f, cells=tuple(_completed(e, sigma, training_noise) for e in f.cells))
        for f in files
    ]
    direct, transfer = (_cells(paths, files, key, list(eps)) for key in ("cells", "transfer"))
    if eps and all(cell.attack.budget is None for cell in direct + transfer):
        raise RobustvitError("--eps changes nothing: no cell of this suite has a budget")
    if sigma and not any(isinstance(cell.attack, Certifier) for cell in direct):
        raise RobustvitError("--sigma changes nothing: it is the noise of --suite certify")
    settings = replace(
        files[0],
        note=" ".join(file.note for file in files if file.note),
        ensemble=any(file.ensemble for file in files),
        surrogates=tuple(dict.fromkeys(name for file in files for name in file.surrogates)),
    )
    return Suite("+".join(path.stem for path in paths), direct, transfer, settings, tuple(paths))


def _completed(entry: dict[str, Any], sigma: float | None, trained: float | None) -> dict[str, Any]:
    kind = registered_kind(entry.get("attack"))
    with suppress(ValueError):  # a faulty value is named when the attack is made
        return kind.completed(entry, sigma, trained) if issubclass(kind, Certifier) else entry
    return entry


def _cells(paths: list[Path], files: list[SuiteFile], key: str, eps: list[Any]) -> tuple[Cell, ...]:
    """Those under `key`, which is `cells` or `transfer`."""
    cells: dict[str, Cell] = {}
    for path, file in zip(paths, files, strict=True):
        figure = file.transfer_figure if key == "transfer" else file.whitebox_figure
        for number, entry in enumerate(getattr(file, key), 1):
            place = f"{path}: {key}, entry {number}"
            own = list(_expanded(entry, [], place))
            for cell, others in _expanded(entry, eps, place) if eps else own:
                former = tuple(old.id for old, theirs in own if theirs == others) if eps else ()
                # Any other attack returns a success if it has found one, so both figures agree.
                differs = key == "transfer" or cell.attack.returns_last
                is_top1 = (figure == "top1" and differs) or isinstance(cell.attack, ImageChange)
                cell = replace(cell, shows_top1=is_top1, former_ids=former)
                if key == "transfer" and not cell.attack.searches:
                    raise RobustvitError(f"{place}: {cell.attack.name} belongs under cells")
                if cell.id == CLEAN or cells.setdefault(cell.id, cell) != cell:
                    raise RobustvitError(
                        f"{place}: another cell is already called {cell.id}; set id"
                    )
                if cell.attack.only_transfers and key == "cells":
                    raise RobustvitError(f"{place}: {cell.attack.name} belongs under transfer")
                if len(cells) > MAX_CELLS:
                    raise RobustvitError(f"{place}: over the limit of {MAX_CELLS} cells")
    return tuple(cells.values())


def _expanded(entry: dict[str, Any], eps: list[Any], place: str) -> Iterator[tuple[Cell, dict]]:
    """A cell for each combination of the entry's values, with those values apart from `eps`."""
    values = dict(entry)
    if "attack" not in values:
        raise RobustvitError(f"{place}: the key attack is missing; it has {some_of(values, 8)}")
    name = convert(values.pop("attack"), str, f"{place}: attack")
    template = convert(values.pop("id", name.rpartition(":")[2].lower()), str, f"{place}: id")
    shows_eps = "id" not in entry
    # The audit's cell without a bound stays so.
    if eps and "eps" in values and not _is_whole_range(values["eps"], place):
        values["eps"], shows_eps, place = eps, True, f"{place}, with --eps"
    lists = {key: as_list(value) for key, value in values.items()}
    if empty := [key for key, choices in lists.items() if not choices]:
        raise RobustvitError(f"{place}: {empty[0]} has no values")
    if math.prod(map(len, lists.values())) > MAX_CELLS:
        raise RobustvitError(f"{place}: over the limit of {MAX_CELLS} cells")
    # What varies always shows in the id, so that no two cells share one.
    for key, choices in lists.items():
        if (len(choices) > 1 or (key == "eps" and shows_eps)) and f"{{{key}}}" not in template:
            template += f"-{{{key}}}"
    for choice in product(*lists.values()):
        chosen = dict(zip(lists, choice, strict=True))
        attack = make_attack(name, chosen, place)
        if step := _step_for_new_budget(attack, entry, place):
            attack = make_attack(name, chosen | step, place)
        cell_id = _filled(template, chosen | asdict(attack), attack.norm, place)
        yield Cell(cell_id, attack), chosen | {"eps": None}


def _filled(template: str, values: dict[str, Any], norm: str, place: str) -> str:
    for key, value in values.items():
        text = f"{value:g}" if isinstance(value, float) else str(value).replace("/", "of")
        if key in DISTANCE_KEYS and isinstance(value, float):
            text = budget_label(value, norm)
        template = template.replace(f"{{{key}}}", text)
    if "{" in template or "/" in template:
        raise RobustvitError(f"{place}: id {template} has a slash or an unknown {{parameter}}")
    return template


def _is_whole_range(eps: Any, place: str) -> bool:
    # Only a fraction can say so in L∞, and a bare 1 is an ordinary budget in L2.
    return isinstance(eps, str) and "/" in eps and convert(eps, Number, f"{place}: eps") == 1


def _step_for_new_budget(attack: Attack, entry: dict[str, Any], place: str) -> dict[str, Fraction]:
    """A step that the suite states for its own budgets has to grow with a larger --eps."""
    own = convert(entry.get("eps", ()), OneOrMore[Number], f"{place}: eps")
    key = next((key for key in ("step_size", "alpha") if key in entry), None)
    if not (key and attack.fixed_steps and attack.budget) or attack.budget in own or not any(own):
        return {}
    step, steps = attack.fixed_steps
    step *= max(attack.budget / max(own), 1)
    if step * steps < attack.budget * (1 - 1e-9):
        step = step_for(attack.budget, steps, step)
    return {key: Fraction(min(step, attack.threat.max_distance))}
