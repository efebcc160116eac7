"""Test each target's gradient, and add an adaptive attack at every budget if one misleads."""

import logging
from collections.abc import Sequence

import numpy as np

from robustvit.attacks.fast import Fast
from robustvit.data.image_set import ImageSet
from robustvit.data.stream import load_pixels
from robustvit.engine.diagnosis import IMAGES
from robustvit.engine.runner import Runner
from robustvit.engine.suite import Cell
from robustvit.errors import RobustvitError
from robustvit.results.budgets import budget_label

log = logging.getLogger(__name__)


def with_adaptive_cells(
    cells: Sequence[Cell], targets: Sequence[Runner], images: ImageSet, stand_in: Runner | None
) -> list[Cell]:
    """Diagnoses the `targets`, unless all `cells` are crafted elsewhere.

    Every target gets the added cells, so that their worst cases can be compared.
    """
    direct = [cell.attack for cell in cells if cell.surrogate is None]
    bounded = [
        a for a in direct if a.uses_gradient and a.bound and (a.norm, a.bound) != ("linf", 1)
    ]
    if stand_in and not bounded:
        raise RobustvitError("--stand-in has no use: no white-box cell has a budget")
    for target in targets if direct else ():
        _diagnose(target, images, stand_in)
        if (fault := target.diagnosis.fault) and any(attack.uses_gradient for attack in direct):
            log.info("%s misleads plain attacks: %s.", target.model.name, fault)
    if not (stand_in or any(target.diagnosis.fault for target in targets)):
        return list(cells)
    budgets = {(a.norm, a.bound or 0) for a in bounded}
    added = []
    for norm, eps in sorted(budgets - {(a.norm, a.bound) for a in bounded if a.is_adaptive}):
        name = "adaptive" if norm == "linf" else f"adaptive-{norm}"
        added.append(Cell(f"{name}-{budget_label(eps, norm)}", Fast(eps=eps, norm=norm)))  # type: ignore[arg-type]
    if taken := {cell.id for cell in added} & {cell.id for cell in cells}:
        raise RobustvitError(f"the id {min(taken)} is needed for an adaptive attack; set another")
    return [*cells, *added]


def _diagnose(target: Runner, images: ImageSet, stand_in: Runner | None) -> None:
    if stand_in and not np.array_equal(stand_in.labels(images), target.labels(images)):  # type: ignore[arg-type]
        raise RobustvitError(
            f"--stand-in {stand_in.model.name} orders the classes unlike the target"
        )
    if stand_in and len(stand_in.classes) != len(target.classes):
        counts = f"{len(stand_in.classes)} outputs, and {target.model.name} {len(target.classes)}"
        raise RobustvitError(f"--stand-in {stand_in.model.name} has {counts}")
    target.stand_in = stand_in
    chosen = images.first_by_content(IMAGES)
    target.diagnose(load_pixels(images, chosen, target.model.preprocessing).to(target.device))
    if stand_in and "stand-in" not in target.diagnosis.sources:
        raise RobustvitError(f"--stand-in {stand_in.model.name} gives no gradient")
