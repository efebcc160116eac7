"""One row for each target and cell, computed from run folders alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from robustvit.errors import RobustvitError
from robustvit.results.manifest import Manifest, conflict, joined, read_manifest
from robustvit.results.outcomes import Outcomes, read_outcomes
from robustvit.results.statistics import interval


@dataclass
class Verdicts:
    """Every image's outcome in one cell of one target."""

    done: np.ndarray
    clean_correct: np.ndarray
    robust: np.ndarray
    top1: np.ndarray
    distance: np.ndarray
    passes: int = 0
    reduced_precision: int = 0
    errors: Counter[str] = field(default_factory=Counter)

    @classmethod
    def empty(cls, n: int) -> "Verdicts":
        done, clean_correct, robust, top1 = np.zeros((4, n), dtype=bool)
        return cls(done, clean_correct, robust, top1, np.full(n, np.nan, dtype=np.float32))

    def add(self, outcomes: Outcomes) -> None:
        # Folders that are reported together may both hold an outcome.
        new = ~self.done[outcomes.index]
        index, columns = outcomes.index[new], {k: v[new] for k, v in outcomes.columns.items()}
        self.done[index] = True
        for name in ("clean_correct", "robust", "top1", "distance"):
            getattr(self, name)[index] = columns[name]
        self.passes += int(np.nansum(columns["passes"]))
        self.reduced_precision += sum(p not in (None, "fp32") for p in columns["precision"])
        self.errors.update(filter(None, columns["error"]))


@dataclass(frozen=True)
class Result:
    """A row of results.csv. An unfinished cell has no figures: easy images finish first."""

    target: str
    cell: str
    attack: str
    surrogate: str | None
    norm: str | None
    eps: float | None
    steps: int | None
    n: int
    correct: int | None = None
    accuracy: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    top1: float | None = None
    top1_ci_low: float | None = None
    top1_ci_high: float | None = None
    median_distance: float | None = None
    mean_passes: float | None = None
    errors: int = 0
    complete: bool = False


class Summary:
    """`summary["deit-small", "pgd7-8"]` is a Result."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folder = folders[0]
        self.manifest: Manifest = read_manifest(folders[0])
        for folder in folders[1:]:
            other = read_manifest(folder)
            if reason := conflict(other, self.manifest):
                raise RobustvitError(f"{folder} cannot join this report: it has {reason}")
            self.manifest = joined(self.manifest, other)
        self.n: int = self.manifest["data"]["n"]
        self.verdicts = {
            (target, cell): Verdicts.empty(self.n)
            for target, cells in self.manifest["asked"].items()
            for cell in cells
        }
        for folder in folders:
            for outcomes in read_outcomes(folder):
                if (outcomes.target, outcomes.cell) in self.verdicts:
                    self.verdicts[outcomes.target, outcomes.cell].add(outcomes)
        self._results = {pair: self._result(*pair) for pair in self.verdicts}

    @property
    def rows(self) -> list[Result]:
        return list(self._results.values())

    @property
    def complete(self) -> bool:
        return all(row.complete for row in self.rows)

    def __getitem__(self, target_and_cell: tuple[str, str]) -> Result:
        return self._results[target_and_cell]

    def _result(self, target: str, cell_id: str) -> Result:
        verdicts, cell = self.verdicts[target, cell_id], self.manifest["cells"][cell_id]
        n = int(verdicts.done.sum())
        row = {key: cell[key] for key in ("attack", "surrogate", "norm", "eps", "steps")}
        row |= {"n": n, "errors": verdicts.errors.total()}
        if n == self.n:
            correct = int(verdicts.robust.sum())
            row |= {"complete": True, "correct": correct, "accuracy": 100 * correct / n}
            row["ci_low"], row["ci_high"] = interval(correct, n)
            row["mean_passes"] = verdicts.passes / n if cell["norm"] else None
            if cell["surrogate"]:
                row["top1"] = 100 * int(verdicts.top1.sum()) / n
                row["top1_ci_low"], row["top1_ci_high"] = interval(int(verdicts.top1.sum()), n)
            flipped = verdicts.distance[verdicts.clean_correct & ~verdicts.robust]
            if np.isfinite(flipped).any():
                row["median_distance"] = float(np.nanmedian(flipped))
        return Result(target, cell_id, **row)
