"""What the one training loop can optimise."""

from robustvit.training.networks import Start
from robustvit.training.objectives.base import Objective
from robustvit.training.objectives.co_teaching import CoTeaching
from robustvit.training.objectives.pretext import Pretext
from robustvit.training.objectives.supervised import Supervised
from robustvit.training.recipe import Recipe


def make_objective(start: Start, recipe: Recipe) -> Objective:
    kinds: dict[str, type[Objective]] = {
        "supervised": Supervised,
        "pretext": Pretext,
        "co-teaching": CoTeaching,
    }
    return kinds[recipe.objective](start, recipe)
