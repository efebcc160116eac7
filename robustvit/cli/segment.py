from pathlib import Path
from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import Group
from robustvit.cli.train import as_keywords, loop_options


@click.group(cls=Group)
def segment() -> None:
    """Train, score and attack Segmenter on a DeiT or Jigsaw-ViT."""


@segment.command()
@click.option(
    "--data", required=True, metavar="DIR", help="Images and annotations in ADE20K's layout."
)
@options.base_option
@click.option(
    "--init", metavar="MODEL", help="The encoder to start from.  [default: pretrained deit-small]"
)
@click.option("--arch", metavar="NAME", help="The architecture of bare --init weights.")
@click.option("--recipe", metavar="NAME|FILE", help="The training settings.  [default: segmenter]")
@click.option("--overfit", is_flag=True, help="Train and score on 8 images, to check a set-up.")
@loop_options
@click.option("--tensorboard", metavar="DIR", help="Also log for TensorBoard there.")
@click.option(
    "--out",
    default="segmenter.pt",
    show_default=True,
    metavar="FILE",
    help="The checkpoint to write.",
)
def train(**settings: Any) -> None:
    """Train a mask decoder and its encoder. The same command resumes a stopped run."""
    keywords = as_keywords(**settings)

    from robustvit.segmentation.training import train_segmenter

    train_segmenter(progress=True, **keywords)


scoring_options = options.together(
    click.option(
        "--target",
        "model",
        multiple=True,
        required=True,
        metavar="FILE",
        help="A segmenter's checkpoint. Repeatable.",
    ),
    click.option(
        "--data", metavar="DIR", help="Images and annotations.  [default: the checkpoint's own]"
    ),
    options.base_option,
    options.split_option,
    click.option("--limit", type=options.COUNT, help="Score a seeded sample of this many images."),
    options.skip_option,
    click.option(
        "--stride", type=options.COUNT, help="Pixels between windows.  [default: one window]"
    ),
    click.option(
        "--show", type=options.COUNT, default=6, show_default=True, help="Images to draw."
    ),
    options.seed_option,
    options.device_option,
)


@segment.command()
@scoring_options
@click.option(
    "--eps",
    multiple=True,
    default=["4/255"],
    metavar="4/255",
    help="The budget in L∞. Repeatable.  [default: 4/255]",
)
@click.option(
    "--steps",
    type=options.COUNT,
    default=100,
    show_default=True,
    help="For each of the three losses.",
)
@options.precision_option
@click.option(
    "--out",
    type=Path,
    default="reports/segmentation-attack",
    show_default=True,
    metavar="DIR",
    help="For the outcomes, the report and the overlays.",
)
def attack(**settings: Any) -> None:
    """Print pixel accuracy and mIoU under attack. The same command resumes a stopped run."""
    from robustvit.segmentation.robustness import attack_segmenters

    _print(attack_segmenters(progress=True, **settings), settings["out"])


@segment.command("eval")
@scoring_options
@click.option(
    "--save-predictions", is_flag=True, help="Save the masks as PNG files, like the annotations."
)
@click.option(
    "--out",
    type=Path,
    default="reports/segmentation",
    show_default=True,
    metavar="DIR",
    help="For the report and the overlays.",
)
def evaluate(**settings: Any) -> None:
    """Print pixel accuracy and mIoU for each target, and draw overlays."""
    from robustvit.segmentation.evaluation import evaluate_segmenters

    _print(evaluate_segmenters(progress=True, **settings), settings["out"])


def _print(scores: Any, out: Path) -> None:
    from robustvit.reporting.terminal import print_notes, print_table

    print_table(scores.table)
    print_notes(scores.notes)
    click.echo(f"Report: {out / 'segmentation.md'}, with overlays.png")
