from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand

jigsaw_options = options.together(
    click.option("--eta", type=float, help="The jigsaw loss's weight."),
    click.option("--mask-ratio", type=float, help="The share of patches that the branch drops."),
)
loop_options = options.together(
    options.skip_option,
    click.option(
        "--epochs", type=options.COUNT, help="Passes over the data.  [default: the recipe's]"
    ),
    click.option("--batch-size", type=options.COUNT, help="Images to a step, over all ranks."),
    click.option("--set", "fields", multiple=True, metavar="FIELD=VALUE", help="Any recipe field."),
    options.seed_option,
    options.device_option,
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16"]),
        default="auto",
        help="The number format.  [default: the fastest]",
    ),
    options.compile_option,
    click.option("--micro-batch", type=options.COUNT, help="Images in memory at a time."),
    click.option("--workers", type=click.IntRange(min=0), help="Loader processes for each rank."),
)
training_options = options.together(
    click.option(
        "--data",
        metavar="PATH|NAME",
        help="The images: a folder, a file or a name.  [default: scikit-learn's digits]",
    ),
    options.label_file_options,
    click.option(
        "--recipe",
        metavar="NAME|FILE",
        help="The settings, also from a checkpoint.  [default: one that fits the data]",
    ),
    click.option(
        "--arch", metavar="NAME", help="The architecture: deit-tiny, small-vit, or any timm name."
    ),
    click.option(
        "--init", multiple=True, metavar="MODEL", help="A checkpoint or named model to start from."
    ),
    click.option("--classes", metavar="FILE", help="The classes of bare --init weights, in order."),
    click.option("--adversarial", metavar="4/255", help="Train on PGD images of this budget."),
    click.option(
        "--noise", metavar="0.25", help="Train under this Gaussian noise, for --suite certify."
    ),
    loop_options,
)


def as_keywords(fields: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    """The options that were given, with each --set as a keyword of its own."""
    from robustvit.config.parsing import check_keys, flat_fields
    from robustvit.config.recipe import Recipe
    from robustvit.config.yaml_files import parse_yaml

    changes = {}
    for field in fields:
        name, has_value, text = field.partition("=")
        if not has_value:
            raise click.BadParameter(f"{field} is not FIELD=VALUE", param_hint="--set")
        changes[name.strip().replace("-", "_")] = parse_yaml(text, f"--set {name}")
    check_keys(changes, flat_fields(Recipe), "--set")
    given = {key: value for key, value in settings.items() if value is not None}
    if twice := given.keys() & changes.keys():
        raise click.UsageError(f"{twice.pop()} is given both as an option and with --set")
    return given | changes


@click.command(cls=GroupedCommand)
@click.option("--jigsaw/--no-jigsaw", default=None, help="Add the jigsaw branch.")
@jigsaw_options
@click.option("--pretext", is_flag=True, help="Learn the jigsaw task alone; needs no labels.")
@training_options
@click.option("--tensorboard", metavar="DIR", help="Also log for TensorBoard there.")
@click.option(
    "--out", default="ckpt.pt", show_default=True, metavar="FILE", help="The checkpoint to write."
)
def train(pretext: bool, **settings: Any) -> None:
    """Train DeiT, or with --jigsaw Jigsaw-ViT. The same command resumes a stopped run."""
    keywords = as_keywords(objective="pretext" if pretext else None, **settings)

    from robustvit.training.train import train

    train(progress=True, **keywords)
