"""The report as one HTML page that needs no other file."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader

from robustvit.analysis.conclusions import Conclusions
from robustvit.reporting.details import detail_tables
from robustvit.reporting.method import caption, cautions, method
from robustvit.reporting.plots import plots
from robustvit.reporting.tables import paper_tables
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


def as_html(conclusions: Conclusions) -> str:
    summary = conclusions.summary
    templates = Environment(loader=PackageLoader("robustvit.reporting", ""), autoescape=True)
    templates.filters["base64"] = lambda data: b64encode(data).decode()
    return templates.get_template("report.html").render(
        verdict=verdict(conclusions),
        caption=caption(summary),
        cautions=cautions(conclusions),
        tables=paper_tables(conclusions),
        plots=list(plots(summary)),
        gallery=_gallery(conclusions),
        details=detail_tables(conclusions),
        method=method(summary),
    )
