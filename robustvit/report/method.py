"""The sentences around the tables: how to read them, what to beware of, and the method."""

from collections.abc import Iterator
from typing import Any

from robustvit.results.budgets import budget_text
from robustvit.results.summary import Summary


def caption(summary: Summary) -> str:
    first, *others = summary.manifest["asked"]
    text = f"Accuracy in percent on n = {summary.n} images, with its 95% Wilson interval."
    return text + (f" Differences are in points, from {first}." if others else "")


def cautions(summary: Summary) -> list[str]:
    lines = []
    if not summary.complete:
        lines.append("This run is unfinished. Run the same command again to continue it.")
    for (target, cell), verdicts in summary.verdicts.items():
        if verdicts.errors:
            causes = ", ".join(f"{count} × {cause}" for cause, count in verdicts.errors.items())
            lines.append(f"{target}, {cell}: {causes}. These images count as not robust.")
    return lines + list(_weak_gradients(summary)) + summary.manifest["notes"]


def _weak_gradients(summary: Summary) -> Iterator[str]:
    """An attack without gradients should not beat the best one that has them."""
    cells = summary.manifest["cells"]
    finished = [row for row in summary.rows if row.complete and row.eps]
    for row in finished:
        white_box = [
            other.correct or 0
            for other in finished
            if (other.target, other.eps) == (row.target, row.eps)
            and cells[other.cell]["threat"] == "white-box"
            and (other.steps or 0) > 1
        ]
        lead = min(white_box, default=0) - (row.correct or 0)
        if cells[row.cell]["threat"] != "white-box" and lead > 2 + 0.02 * summary.n:
            yield (
                f"{row.target}: {row.cell} fools {lead} more images than any white-box attack of "
                "its budget, so those figures are too high. Try --suite autoattack."
            )


def method(summary: Summary) -> list[str]:
    manifest = summary.manifest
    data, cells = manifest["data"], manifest["cells"]
    split = "" if data["split"] == "all" else f", {data['split']} split"
    lines = [
        f"Data: {data['n']} of the {data['available']} images of {data['source']}{split}. "
        f"Seed {manifest['seed']}.",
        "An image counts if it is right when clean and still right under attack. A white-box or "
        "query attack wins if any point that it tries is misclassified.",
    ]
    lines.append("An image that already has a model's input size is neither resized nor cropped.")
    if any(cell["figure"] == "top1" for cell in cells.values()):
        lines.append("Transfer cells show plain top-1 instead; results.csv has both figures.")
    if any(cell["norm"] == "l2" for cell in cells.values()):
        lines.append("L2 is the median distance of each image's first success, not its smallest.")
    for role in ("targets", "surrogates"):
        for name, model in manifest[role].items():
            lines.append(
                f"{role[:-1].capitalize()} {name}: {model['description']}; weights "
                f"{model['weights'][:12]}; {model['input']}."
            )
    reduced = sum(verdicts.reduced_precision for verdicts in summary.verdicts.values())
    if manifest["precision"] == "fp32":
        lines.append("Attacks and verdicts ran in fp32.")
    else:
        total = sum(row.n for row in summary.rows if row.norm)
        lines.append(
            f"{reduced} of {total} outcomes were searched in {manifest['precision']}, after a "
            "trial against fp32, and the rest in fp32. Every success was verified in fp32."
        )
    return lines + _attack_lines(cells)


def _attack_lines(cells: dict[str, dict[str, Any]]) -> list[str]:
    """Each attack with the values that its parameters take."""
    values: dict[str, dict[str, dict[str, None]]] = {}
    for cell in cells.values():
        title = cell["title"] + (" for transfer" if cell["surrogate"] else "")
        for key, value in cell["parameters"].items():
            text = budget_text(value) if key in ("eps", "step_size") else str(value)
            values.setdefault(title, {}).setdefault(key.replace("_", " "), {})[text] = None
    return [
        f"{title}: "
        + "; ".join(f"{key} {', '.join(texts)}" for key, texts in parameters.items())
        + "."
        for title, parameters in values.items()
    ]
