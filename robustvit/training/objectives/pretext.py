"""The jigsaw task alone. It needs no labels."""

from torch import Tensor

from robustvit.config.recipe import Recipe
from robustvit.training.initial_model import InitialModel
from robustvit.training.loader import Batch
from robustvit.training.objectives.base import Measures
from robustvit.training.objectives.by_image import ScoredByImage


class Pretext(ScoredByImage):
    chosen_by = "jigsaw_accuracy"

    def __init__(self, initial: InitialModel, recipe: Recipe) -> None:
        super().__init__(initial, recipe)
        if hasattr(self.nets[0], "pos_embed") and not recipe.loss.jigsaw_positions:
            self.nets[0].pos_embed.requires_grad_(False)  # DDP waits for every trainable weight

    def forward(self, batch: Batch) -> Measures:  # type: ignore[override]
        measures = self.measure(batch.x, batch.label, batch.key)
        return {"loss": measures["jigsaw_loss"], **measures}

    def measure(self, x: Tensor, label: Tensor, key: Tensor) -> Measures:
        return self.both_flows(0, x, key, classify=False)[1]
