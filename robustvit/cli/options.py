"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]
COUNT = click.IntRange(min=1)


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.lower().replace("x", ",").split(",")


def _percent(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    value = click.FLOAT(text.removesuffix("%"), option, context)
    if not 0 <= value <= 100:
        raise click.BadParameter(f"{text} is not from 0 to 100")
    if 0 < value < 1 and not text.endswith("%"):
        raise click.BadParameter(
            f"{text} could mean {100 * value:g}% or {text}%; write one of those"
        )
    return value


targets_option = click.option(
    "--target",
    "model",
    multiple=True,
    required=True,
    metavar="MODEL",
    help="A checkpoint, a name from `robustvit list`, timm:NAME or module:function. Repeatable.",
)
batch_option = click.option("--batch-size", type=COUNT, help="[default: what fits]")
skip_option = click.option(
    "--skip-unreadable", is_flag=True, help="Leave unreadable images out, by name."
)
label_file_options = together(
    click.option("--labels", metavar="FILE", help="A table of image names and labels."),
    click.option(
        "--label-column", metavar="NAME", help="The labels' column, in a table or Parquet."
    ),
)
base_option = click.option(
    "--label-base", type=click.IntRange(0, 1), help="The number of the first class."
)
label_options = together(label_file_options, base_option)
split_option = click.option(
    "--split", metavar="NAME", help="train, val, test or all.  [default: held-out]"
)
selection_options = together(
    split_option,
    click.option("--limit", type=COUNT, help="A seeded sample across the classes."),
    click.option("--crop-pct", type=float, help="[default: each target's own]"),
    click.option("--restrict-classes", is_flag=True, help="Only the data's classes compete."),
    skip_option,
)
description_options = together(
    click.option("--arch", metavar="NAME", help="[default: what the file or its tensors say]"),
    click.option("--weights-key", metavar="KEY", help="One of several networks in a file."),
    click.option("--ema", is_flag=True, help="Use a checkpoint's EMA weights."),
    click.option("--classes", metavar="FILE", help="A model's classes, one on each line."),
    click.option(
        "--input-size", "size", metavar="N|HxW", callback=_numbers, help="A model's input."
    ),
    click.option("--channels", type=click.Choice([1, 3]), help="A model's input channels."),
    click.option("--mean", metavar="R,G,B", callback=_numbers, help="A model's normalisation."),
    click.option("--std", metavar="R,G,B", callback=_numbers, help="A model's normalisation."),
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
device_option = click.option("--device", metavar="cpu|cuda[:N]", help="[default: CUDA if present]")
compile_option = click.option(
    "--compile/--no-compile", default=None, help="[default: for long runs on CUDA]"
)
verdict_options = together(
    click.option(
        "--group", "groups", multiple=True, metavar="NAME=GLOB,...", help="Seeds of one model."
    ),
    click.option(
        "--fail-under",
        callback=_percent,
        metavar="PERCENT",
        help="Exit with 3 if an accuracy is lower, or the audit doubts one.",
    ),
)


class GateFailed(click.ClickException):
    exit_code = 3


def apply_gate(summary: Any, minimum: float | None) -> None:
    from robustvit.analysis.conclusions import Conclusions
    from robustvit.analysis.gate import gate_failure

    if minimum is not None and (reason := gate_failure(Conclusions(summary), minimum)):
        raise GateFailed(f"--fail-under: {reason}")
