"""Cells under the names that papers give them, such as PGD-7 at 4/255."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from robustvit.runs.manifest import CellRecord
from robustvit.threats.base import DEFAULT_NORM, THREATS
from robustvit.threats.budgets import budget_text
from robustvit.threats.corruption import FAMILIES


@dataclass(frozen=True)
class Heading:
    cell: str
    name: str
    # What it shares with its neighbours, such as the budget.
    group: str
    # The same, to follow the name in a sentence.
    setting: str

    @property
    def title(self) -> str:
        """Where there is no room for a second line."""
        return f"{self.name} ({self.group})" if self.group else self.name

    @property
    def phrase(self) -> str:
        return f"{self.name} {self.setting}".strip()


def headings(cells: Mapping[str, CellRecord]) -> dict[str, Heading]:
    """By cell, with the members of a group together. No two have the same title."""
    found = {cell_id: _heading(cell_id, cell) for cell_id, cell in cells.items()}
    for cell_id in _alike(found):
        if (steps := cells[cell_id]["steps"]) and not found[cell_id].name.endswith(f"-{steps}"):
            found[cell_id] = replace(found[cell_id], name=f"{found[cell_id].name}-{steps}")
    for cell_id in _alike(found):
        found[cell_id] = replace(found[cell_id], name=cell_id.rpartition("/")[2])
    place = {group: at for at, group in enumerate(dict.fromkeys(h.group for h in found.values()))}
    return dict(sorted(found.items(), key=lambda item: place[item[1].group]))


def _alike(found: dict[str, Heading]) -> list[str]:
    counts = Counter(heading.title for heading in found.values())
    return [cell_id for cell_id, heading in found.items() if counts[heading.title] > 1]


def _of_corruption(cell_id: str, cell: CellRecord) -> Heading:
    if not (kind := cell["parameters"].get("kind")):
        return Heading(cell_id, cell["title"], "All corruptions", "of the corruptions")
    family = next((name for name, members in FAMILIES.items() if kind in members), "Extra")
    name, severity = FAMILIES.get(family, {}).get(kind, kind), cell["parameters"].get("severity")
    return Heading(
        cell_id, f"{name} {severity}" if severity else name, family, f"({family.lower()})"
    )


def _heading(cell_id: str, cell: CellRecord) -> Heading:
    if cell["norm"] is None:
        return Heading(cell_id, cell["title"], "", "")
    if cell["threat"] == "corruption":
        return _of_corruption(cell_id, cell)
    norm = THREATS[cell["norm"]].title
    if cell["threat"] == "certified":
        radius, sigma = f"{cell['eps']:g}", f"{cell['parameters']['sigma']:g}"
        return Heading(cell_id, f"r = {radius}", f"Certified, σ = {sigma}", f"with σ = {sigma}")
    if cell["figure"] == "distance":
        return Heading(cell_id, norm, "Median perturbation", "")
    name = cell["title"].removesuffix(f" ({norm})").rpartition(":")[2]
    if cell["reach"] is not None and (cell["steps"] or 1) > 1:
        name += f"-{cell['steps']}"
    group, setting = [norm[0].upper() + norm[1:]], []
    if cell["eps"] is not None:
        budget = budget_text(cell["eps"], cell["norm"])
        is_usual = cell["norm"] == DEFAULT_NORM
        group = [f"ε = {budget}"] if is_usual else [norm, f"ε = {budget}"]
        setting = [f"at {budget}"] if is_usual else [f"at {budget} in {norm}"]
    if cell["surrogate"]:
        group.insert(0, f"From {cell['surrogate']}")
        setting.insert(0, f"from {cell['surrogate']}")
    elif cell["threat"] != "white-box":
        group.insert(0, cell["threat"].capitalize())
    if "members" in cell:
        name, setting = "Worst", [f"case of the {cell['threat']} attacks", *setting]
    return Heading(cell_id, name, ", ".join(group), " ".join(setting))
