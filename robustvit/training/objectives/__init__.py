"""What the one training loop can optimise."""

from robustvit.config.recipe import Recipe
from robustvit.training.initial_model import InitialModel
from robustvit.training.objectives.base import Objective
from robustvit.training.objectives.co_teaching import CoTeaching
from robustvit.training.objectives.pretext import Pretext
from robustvit.training.objectives.supervised import Supervised


def make_objective(initial: InitialModel, recipe: Recipe) -> Objective:
    kinds: dict[str, type[Objective]] = {
        "supervised": Supervised,
        "pretext": Pretext,
        "co-teaching": CoTeaching,
    }
    return kinds[recipe.loss.objective](initial, recipe)
