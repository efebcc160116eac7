"""Show a run's history: a line in the log, a CSV file, a plot and TensorBoard."""

import math
from pathlib import Path
from typing import Any

from robustvit.errors import RobustvitError
from robustvit.utils.files import atomic_write, write_table

Row = dict[str, float]
PANELS = {
    "Classification loss": ("train_class_loss", "val_class_loss"),
    "Accuracy, %": ("val_top1", "val_ema_top1", "val_pgd_top1", "val_noisy_top1"),
    "Segmentation, %": ("val_pixel_accuracy", "val_mean_iou"),
    "Jigsaw loss": ("train_jigsaw_loss", "val_jigsaw_loss", "jigsaw_loss_chance"),
    "Patches placed, %": ("train_jigsaw_accuracy", "val_jigsaw_accuracy", "jigsaw_accuracy_chance"),
}


def metrics_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.metrics.csv")


def curves_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.curves.png")


def chance_levels(places: int) -> Row:
    return {"jigsaw_loss_chance": math.log(places), "jigsaw_accuracy_chance": 100 / places}


def describe(row: Row) -> str:
    phrases = {
        "train_loss": "loss {train_loss:.3f}",
        "val_top1": "validation top-1 {val_top1:.1f}%",
        "val_mean_iou": "validation pixel accuracy {val_pixel_accuracy:.1f}%, "
        "mIoU {val_mean_iou:.1f}%",
        "val_pgd_top1": "under PGD {val_pgd_top1:.1f}%",
        "val_noisy_top1": "under noise {val_noisy_top1:.1f}%",
        "val_kept_features": "with {val_kept_features:.0f} features",
        "train_jigsaw_loss": "jigsaw loss {train_jigsaw_loss:.2f} "
        "(chance {jigsaw_loss_chance:.2f})",
        "train_jigsaw_accuracy": "placed {train_jigsaw_accuracy:.1f}% "
        "(chance {jigsaw_accuracy_chance:.1f}%)",
    }
    parts = (phrase.format(**row) for key, phrase in phrases.items() if key in row)
    return f"step {row['step']:.0f}: {', '.join(parts)}"


def write_metrics(history: list[Row], checkpoint: Path) -> None:
    rows = [{key: round(value, 12) for key, value in row.items()} for row in history]
    write_table(metrics_file(checkpoint), rows)


def plot_curves(history: list[Row], checkpoint: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    panels = {title: [k for k in keys if k in history[-1]] for title, keys in PANELS.items()}
    panels = {title: keys for title, keys in panels.items() if keys}
    figure = Figure(figsize=(3.6 * len(panels), 3.2), layout="constrained")
    for axes, (title, keys) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for key in keys:
            points = [(row["step"], row[key]) for row in history if key in row]
            style: dict[str, Any] = {"marker": ".", "label": key.replace("_", " ")}
            if key.endswith("chance"):
                style = {"linestyle": "--", "color": "grey", "label": "chance"}
            axes.plot(*zip(*points, strict=True), **style)
        axes.set(title=title, xlabel="step")
        axes.legend(frameon=False, fontsize="small")
    with atomic_write(curves_file(checkpoint)) as stream:
        figure.savefig(stream, format="png", dpi=110)


def open_tensorboard(folder: str | Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise RobustvitError("--tensorboard needs TensorBoard: pip install tensorboard") from error
    return SummaryWriter(str(folder), purge_step=step + 1)
