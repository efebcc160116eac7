"""`--help`, with a command's options in groups."""

from typing import Any

import click

# Options are listed in this order.
SECTIONS = {
    "Models": "--target --surrogate --stand-in --model --init",
    "Data": "--data --split --limit --labels --label-column --label-base --restrict-classes "
    "--crop-pct --skip-unreadable",
    "Attacks": "--suite --attack --eps --sigma --steps --only",
    "Training": "--seeds --match --recipe --epochs --jigsaw --eta --mask-ratio --pretext "
    "--adversarial --noise --overfit --set",
    "What a model's file does not say": "--arch --weights-key --ema --classes --input-size "
    "--channels --mean --std --allow-chance",
    "Pictures": "--show --heads --colours --resolution --plots",
    "Table": "--format --columns --intervals --caption --label --page",
    "Verdict": "--group --fail-under",
    "Computing": "--device --batch-size --micro-batch --stride --precision --compile --workers "
    "--seed --cache",
    "Output": "--out --reuse --save-adversarial --save-predictions --tensorboard --dry-run --help",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records: dict[str, Any] = {
            max(option.opts, key=len): record
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx))
        }
        sections = {title: names.split() for title, names in SECTIONS.items()}
        for title, names in (sections | {"Other options": list(records)}).items():
            if rows := [records.pop(name) for name in names if name in records]:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=26)


class Group(click.Group):
    command_class = GroupedCommand
