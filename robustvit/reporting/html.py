"""The report as one HTML page that needs no other file."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, PackageLoader

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.blocks import blocks, by_group
from robustvit.reporting.details import detail_tables
from robustvit.reporting.method import about_flags, caption, general_cautions, method
from robustvit.reporting.paper import paper_table
from robustvit.reporting.plots import plots
from robustvit.reporting.tables import tables_by_kind
from robustvit.reporting.verdict import verdict
from robustvit.runs.gallery import Example, read_example

MAX_EXAMPLES = 12


def _gallery(conclusions: Conclusions) -> list[tuple[Example, bytes]]:
    """For each target, examples spread evenly over its cells."""
    summary, shown = conclusions.summary, []
    room = max(MAX_EXAMPLES // len(conclusions.targets), 1)
    for target in conclusions.targets:
        kept = (read_example(f, target, cell) for cell in summary.cells for f in summary.folders)
        examples = list({found[0].cell: found for found in kept if found}.values())
        shown += examples[:: max(-(-len(examples) // room), 1)]
    return shown


@cache
def _templates() -> Environment:
    templates = Environment(loader=PackageLoader("robustvit.reporting"), autoescape=True)
    templates.filters["base64"] = lambda data: b64encode(data).decode()
    templates.globals |= {"blocks": blocks, "by_group": by_group}
    return templates


def _page(template: str, conclusions: Conclusions, **parts: object) -> str:
    return (
        _templates()
        .get_template(template)
        .render(
            paper=paper_table(conclusions, intervals=True),
            verdict=verdict(conclusions),
            cautions=general_cautions(conclusions),
            **parts,
        )
    )


def as_fragment(conclusions: Conclusions) -> str:
    """The paper's table and the verdict, for a notebook."""
    return _page("notebook.html", conclusions)


def as_html(conclusions: Conclusions, pictures: dict[str, bytes] | None = None) -> str:
    """`pictures` are the plots as PNG, by their titles, if they are already drawn."""
    if pictures is None:
        pictures = {plot.title: plot.files("png")["png"] for plot in plots(conclusions)}
    return _page(
        "report.html",
        conclusions,
        plots=pictures,
        flags=about_flags(conclusions),
        caption=caption(conclusions.summary),
        tables=tables_by_kind(conclusions),
        gallery=_gallery(conclusions),
        details=detail_tables(conclusions),
        method=method(conclusions.summary),
    )
