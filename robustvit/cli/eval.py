from typing import Any

import click

from robustvit.cli import options
from robustvit.cli.help import GroupedCommand


@click.command("eval", cls=GroupedCommand)
@options.targets_option
@click.option(
    "--data",
    multiple=True,
    metavar="PATH|NAME",
    help="A folder, a file or a name. Repeatable.  [default: the checkpoint's test images]",
)
@options.label_options
@options.selection_options
@options.description_options
@options.seed_option
@options.batch_option
@options.device_option
def evaluate(model: tuple[str, ...], data: tuple[str, ...], **settings: Any) -> None:
    """Print clean top-1 and top-5 for each target on each set."""
    if settings["labels"] and len(data) != 1:
        raise click.UsageError(
            "--labels needs exactly one --data; or put a labels.csv in each folder"
        )

    from robustvit.analysis.statistics import accuracy_text
    from robustvit.evaluation.accuracy import clean_accuracies
    from robustvit.reporting.tables import Table
    from robustvit.reporting.terminal import print_notes, print_table

    results = list(clean_accuracies(model, data or [None], progress=True, **settings))
    rows = []
    for each in results:
        top5 = "–" if each.top5 is None else accuracy_text(each.top5, each.n)
        rows.append([each.target, each.data, str(each.n), accuracy_text(each.top1, each.n), top5])
    title = "Clean accuracy in percent, with its 95% Wilson interval."
    print_table(Table(title, ["Target", "Data", "n", "Top-1", "Top-5"], rows, label_columns=2))
    print_notes(note for result in results for note in result.notes)
