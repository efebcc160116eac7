"""The segmenters' table under attack. Each image counts with its worst point for each measure."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robustvit.analysis.statistics import Estimate, about_intervals, estimate_text
from robustvit.reporting.markdown import markdown_page
from robustvit.reporting.tables import Table
from robustvit.segmentation.metrics import mean_iou
from robustvit.segmentation.scores import MEASURES, Scores
from robustvit.segmentation.setup import Setup
from robustvit.utils.files import write_table, write_text

CLEAN = "clean"
MAX_ROUNDS = 10


def worst_for_accuracy(counts: np.ndarray) -> np.ndarray:
    """From images × points × (right, predicted, labelled) × classes, one point for each image."""
    return counts[np.arange(len(counts)), counts[:, :, 0].sum(2).argmin(1)]


def worst_for_iou(counts: np.ndarray) -> np.ndarray:
    """mIoU pools the images, so each in turn takes the point that lowers it most."""
    chosen = worst_for_accuracy(counts)
    total = chosen.sum(0)
    for _ in range(MAX_ROUNDS):
        before = mean_iou(total)
        for at, points in enumerate(counts):
            rest = total - chosen[at]
            chosen[at] = min(points, key=lambda point: mean_iou(rest + point))
            total = rest + chosen[at]
        if mean_iou(total) >= before:
            break
    return chosen


@dataclass(frozen=True)
class AttackScores:
    # By budget, with "clean" first, and by measure.
    scores: dict[str, dict[str, Scores]]
    targets: list[str]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, setup: Setup, budgets: list[str], counts: np.ndarray) -> "AttackScores":
        """`counts` is targets × budgets × images × points × …, and each first point is clean."""

        def scored(chosen: list[np.ndarray]) -> Scores:
            return Scores(
                setup.names, setup.images.title, setup.images.classes, np.stack(chosen), ()
            )

        found = {CLEAN: dict.fromkeys(MEASURES, scored(list(counts[:, 0, :, 0])))}
        for level, budget in enumerate(budgets):
            within = [np.concatenate(own[: level + 1], 1) for own in counts]
            found[budget] = {
                "pixel_accuracy": scored(list(map(worst_for_accuracy, within))),
                "mean_iou": scored(list(map(worst_for_iou, within))),
            }
        return cls(found, setup.names, setup.notes)

    def figure(self, target: str, measure: str, eps: str = CLEAN) -> Estimate:
        """In percent, with its 95% interval.

        Args:
            target: A segmenter's name.
            measure: pixel_accuracy or mean_iou.
            eps: A budget as the table writes it, such as "4/255".
        """
        return self.scores[eps][measure].figure(target, measure)

    @property
    def table(self) -> Table:
        rows = []
        for eps, scores in self.scores.items():
            for target in self.targets:
                rows.append(
                    [eps, target, *(estimate_text(self.figure(target, m, eps)) for m in MEASURES)]
                )
            for target in self.targets[1:]:
                texts = (
                    estimate_text(scores[m].difference(target, m), signed=True) for m in MEASURES
                )
                rows.append([eps, f"{target} − {self.targets[0]}", *texts])
        clean = self.scores[CLEAN]["mean_iou"]
        n = clean.counts.shape[1]
        title = f"In percent on n = {n} images of {clean.data}, at one scale{about_intervals(n)}."
        return Table(title, ["Budget", "Target", "Pixel accuracy", "mIoU"], rows, label_columns=2)

    def write(self, out: Path, method: list[str]) -> None:
        rows = [
            {"target": target, "eps": eps, "n": scores["mean_iou"].counts.shape[1]}
            | {
                name: value
                for m in MEASURES
                for name, value in scores[m].columns(target, m).items()
            }
            for eps, scores in self.scores.items()
            for target in self.targets
        ]
        write_table(out / "segmentation.csv", rows)
        lines = [*self.notes, *method]
        write_text(
            out / "segmentation.md",
            markdown_page("Segmentation under attack", self.table, lines, ["overlays.png"]),
        )
