"""The segmenters' table, with intervals over the images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robustvit.analysis.statistics import Estimate, about_intervals, estimate_text, jackknife
from robustvit.reporting.markdown import markdown_page
from robustvit.reporting.tables import Table
from robustvit.segmentation.metrics import class_iou, mean_iou, pixel_accuracy
from robustvit.utils.files import write_table, write_text

MEASURES = {"pixel_accuracy": pixel_accuracy, "mean_iou": mean_iou}


@dataclass(frozen=True)
class Scores:
    targets: list[str]
    data: str
    classes: tuple[str, ...]
    # Targets × images × (right, predicted, labelled) × classes.
    counts: np.ndarray
    notes: tuple[str, ...]

    def _values(self, target: str, measure: str) -> np.ndarray:
        """The figure over all images, and then without each one in turn."""
        each = self.counts[self.targets.index(target)]
        total = each.sum(0)
        return np.array([MEASURES[measure](pooled) for pooled in (total, *(total - each))])

    def figure(self, target: str, measure: str) -> Estimate:
        """`measure` is pixel_accuracy or mean_iou. In percent, with its 95% interval."""
        values = self._values(target, measure)
        return jackknife(values[0], values[1:], 0)

    def columns(self, target: str, measure: str) -> dict[str, float]:
        """That figure as the CSV has it."""
        names = (measure, f"{measure}_ci_low", f"{measure}_ci_high")
        return dict(zip(names, self.figure(target, measure), strict=True))

    def difference(self, target: str, measure: str) -> Estimate:
        values = self._values(target, measure) - self._values(self.targets[0], measure)
        return jackknife(values[0], values[1:], -100)

    @property
    def table(self) -> Table:
        rows = [[t, *(estimate_text(self.figure(t, m)) for m in MEASURES)] for t in self.targets]
        for target in self.targets[1:]:
            texts = (estimate_text(self.difference(target, m), signed=True) for m in MEASURES)
            rows.append([f"{target} − {self.targets[0]}", *texts])
        n = self.counts.shape[1]
        title = f"In percent on n = {n} images of {self.data}, at one scale{about_intervals(n)}."
        return Table(title, ["Target", "Pixel accuracy", "mIoU"], rows)

    def write(self, out: Path, method: list[str], label_base: int) -> None:
        rows, by_class = [], []
        for target, counts in zip(self.targets, self.counts.sum(1), strict=True):
            name = {"target": target}
            row: dict[str, object] = {**name, "n": self.counts.shape[1]}
            for measure in MEASURES:
                row |= self.columns(target, measure)
            rows.append(row)
            by_class += [
                {**name, "number": at + label_base, "class": self.classes[at]}
                | {"pixels": counts[2, at], "iou": iou}
                for at, iou in enumerate(class_iou(counts).tolist())
            ]
        write_table(out / "segmentation.csv", rows)
        write_table(out / "classes.csv", by_class)
        page = markdown_page("Segmentation", self.table, [*self.notes, *method], ["overlays.png"])
        write_text(out / "segmentation.md", page)
