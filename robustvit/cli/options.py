"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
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
    help="A checkpoint, a name from `robustvit list`, timm:NAME, torchvision:NAME, hf:OWNER/NAME, "
    "robustbench:NAME or module:function. Repeatable.",
)
surrogate_option = click.option(
    "--surrogate",
    "surrogates",
    multiple=True,
    metavar="MODEL",
    help="A model to craft transfer attacks on. Repeatable.  [default: the suite's]",
)
cell_options = together(
    click.option("--only", multiple=True, metavar="GLOB,...", help="Cells to run, such as 'pgd*'."),
    click.option("--eps", multiple=True, metavar="8/255", help="Replaces the budgets. Repeatable."),
)
chance_option = click.option(
    "--allow-chance", is_flag=True, help="Go on although clean accuracy is at chance."
)
data_option = click.option(
    "--data",
    metavar="PATH|NAME",
    help="The images: a folder, a file or a name.  [default: the checkpoint's test images]",
)
folders_argument = click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
batch_option = click.option(
    "--batch-size", type=COUNT, help="Images in a pass.  [default: what fits]"
)
skip_option = click.option(
    "--skip-unreadable", is_flag=True, help="Leave unreadable images out, by name."
)
label_file_options = together(
    click.option(
        "--labels",
        metavar="FILE",
        help="A table of image names and labels, a list of images, or a .npy of labels.",
    ),
    click.option(
        "--label-column", metavar="NAME", help="The labels' column, by its name or its number."
    ),
)
base_option = click.option(
    "--label-base", type=click.IntRange(0, 1), metavar="0|1", help="The number of the first class."
)
label_options = together(label_file_options, base_option)
split_option = click.option(
    "--split", metavar="NAME", help="train, val, test or all.  [default: held-out]"
)
selection_options = together(
    split_option,
    click.option("--limit", type=COUNT, help="Score a seeded sample of this many images."),
    click.option(
        "--crop-pct",
        type=float,
        help="The share of a resized image that is kept.  [default: each target's own]",
    ),
    click.option("--restrict-classes", is_flag=True, help="Only the data's classes compete."),
    skip_option,
)
description_options = together(
    click.option(
        "--arch",
        metavar="NAME",
        help="timm's name for the network, or torchvision:NAME.  [default: what the file says]",
    ),
    click.option("--weights-key", metavar="KEY", help="One of several networks in a file."),
    click.option("--ema", is_flag=True, help="Use a checkpoint's EMA weights."),
    click.option(
        "--classes", metavar="FILE|N", help="The outputs' names, one on each line, or their count."
    ),
    click.option(
        "--input-size",
        "size",
        metavar="N|HxW",
        callback=_numbers,
        help="The input's height and width.",
    ),
    click.option("--channels", type=click.Choice([1, 3]), help="The input's channels."),
    click.option("--mean", metavar="R,G,B", callback=_numbers, help="Subtracted from the pixels."),
    click.option(
        "--std", metavar="R,G,B", callback=_numbers, help="Divides the pixels, after the mean."
    ),
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0, 2**32),
    default=0,
    show_default=True,
    metavar="N",
    help="Seeds every random draw.",
)
device_option = click.option(
    "--device", metavar="cpu|cuda[:N]", help="Where to compute.  [default: CUDA if present]"
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "fp16", "bf16"]),
    default="auto",
    help="The number format of the search. fp32 decides whatever is near the boundary.",
)
compile_option = click.option(
    "--compile/--no-compile",
    default=None,
    help="Speed passes up with torch.compile.  [default: for long runs on CUDA]",
)
group_option = click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="NAME=GLOB,...",
    help="Targets that are seeds of one model. Repeatable.",
)
verdict_options = together(
    group_option,
    click.option(
        "--fail-under",
        callback=_percent,
        metavar="PERCENT",
        help="Exit with 3 if an accuracy is lower, or the audit doubts one.",
    ),
)


class GateFailed(click.ClickException):
    exit_code = 3


def apply_gate(conclusions: Any, minimum: float | None) -> None:
    from robustvit.analysis.gate import gate_failure

    if minimum is not None and (reason := gate_failure(conclusions, minimum)):
        raise GateFailed(f"--fail-under: {reason}")


def print_results(results: Any, fail_under: float | None = None) -> None:
    """`results` is None after a dry run."""
    from robustvit.reporting.terminal import print_summary
    from robustvit.utils.cluster import rank_and_world

    # Of several ranks, the last to finish has the whole table.
    if results and (results.complete or rank_and_world()[1] == 1):
        print_summary(results.conclusions)
        apply_gate(results.conclusions, fail_under)
