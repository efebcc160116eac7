"""A run as an object: it prints as its table, and gives DataFrames, figures and LaTeX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from robustvit.analysis.comparison import parse_groups
from robustvit.analysis.conclusions import Conclusions
from robustvit.analysis.summary import Summary
from robustvit.config.fields import OneOrMore, as_list
from robustvit.config.parsing import convert
from robustvit.errors import RobustvitError, suggestion
from robustvit.reporting.formats import paper_csv
from robustvit.reporting.html import as_fragment
from robustvit.reporting.latex import DEFAULT_LABEL, paper_latex
from robustvit.reporting.markdown import paper_markdown
from robustvit.reporting.paper import paper_table
from robustvit.reporting.plots import plots
from robustvit.reporting.terminal import PIPE_WIDTH, summary_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Results(Summary):
    """The figures of one or more run folders.

    `rows` has a row for each target and cell, and `results["deit-small", "pgd7-8"]` is one of them.
    """

    @cached_property
    def conclusions(self) -> Conclusions:
        """The comparisons between the targets, and the audit."""
        return Conclusions(self)

    def __repr__(self) -> str:
        return summary_text(self.conclusions, PIPE_WIDTH)

    def _repr_html_(self) -> str:
        return as_fragment(self.conclusions)

    def to_dataframe(self, worst_cases: bool = False) -> DataFrame:
        """The columns of results.csv, and the audit's `flags`, for each target and cell.

        Args:
            worst_cases: Also give the worst cases, and the means over corruptions.
        """
        from robustvit.reporting.frames import rows_frame  # pandas is slow to import

        return rows_frame(
            self.conclusions, self.rows + (self.worst_cases + self.means if worst_cases else [])
        )

    def outcomes(self, target: str = "*", cell: str = "*") -> DataFrame:
        """A row for each image in each cell, with its label and its predictions.

        Args:
            target: The name of a target, or a pattern.
            cell: The id of a cell, or a pattern such as "pgd*".
        """
        from robustvit.reporting.frames import outcomes_frame

        return outcomes_frame(self, target, cell)

    def plots(self) -> dict[str, Figure]:
        """New matplotlib figures, by name: "accuracy", and any curves that the run can show."""
        return {plot.name: plot.draw() for plot in plots(self.conclusions)}

    def table(
        self,
        format: Literal["latex", "md", "csv"] = "latex",
        *,
        columns: str | Sequence[str] = (),
        models: str | Sequence[str] | Mapping[str, str] = (),
        intervals: bool = False,
        label: str = DEFAULT_LABEL,
        caption: str | None = None,
        page: Literal["two-column", "one-column"] = "two-column",
    ) -> str:
        """The table for a paper, with a row for each model and a column for each attack.

        Args:
            format: LaTeX, which needs booktabs, or Markdown or CSV.
            columns: The attacks to show, in order: ids such as "pgd7-8", names such as "FGSM", or
                patterns. By default, all.
            models: The models to show, in order. A dictionary also gives each its printed name.
            intervals: Show each figure's 95% interval.
            label: For LaTeX's \\ref.
            caption: Replaces the caption. It is text, not LaTeX.
            page: The layout that the LaTeX has to fit.
        """
        if not isinstance(models, Mapping):
            texts = ([t] if t in self.conclusions.sides else t.split(",") for t in as_list(models))
            models = {name: name for names in texts for name in names}
        table = paper_table(self.conclusions, as_list(columns), models, intervals, caption)
        writers = {
            "latex": lambda t: paper_latex(t, label, page),
            "md": paper_markdown,
            "csv": paper_csv,
        }
        if format not in writers:
            raise RobustvitError(f"the format {format} is unknown; {suggestion(format, writers)}")
        return writers[format](table)


def open_run(*folders: str | Path, groups: str | Sequence[str] = ()) -> Results:
    """Open a run folder, or join several that used the same images. It needs no model.

    Args:
        folders: What `evaluate` or `robustvit attack` wrote, in this or any earlier release.
        groups: Texts such as "deit=deit-*.pt", which name seeds of one model.

    Raises:
        RobustvitError: If a folder is no run folder, or the runs cannot stand in one table.
    """
    if not (paths := [Path(path).expanduser() for given in folders for path in as_list(given)]):
        raise RobustvitError("no run folder was given")
    results = Results(paths)
    if groups:
        texts = convert(groups, OneOrMore[str], "groups")
        results.manifest["groups"] = parse_groups(texts, list(results.manifest["asked"]))
    return results
