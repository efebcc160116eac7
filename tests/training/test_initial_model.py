"""New networks start as their recipes say."""

import pytest
from torch import nn

from robustvit.config.recipe import read_recipe
from robustvit.training.initial_model import initial_model
from robustvit.training.objectives import make_objective


def test_the_noisy_label_model_starts_as_its_authors_does():
    recipe = read_recipe("noisy-labels", {"jigsaw": True, "arch": "deit-tiny"})
    start = initial_model(recipe, ("a", "b"), (3, 224, 224))
    assert float(start.model.network.cls_token.detach().std()) == pytest.approx(0.02, rel=0.25)
    for layer in make_objective(start, recipe).jigsaw_heads():
        if isinstance(layer, nn.Linear):
            bound = (6 / sum(layer.weight.shape)) ** 0.5  # Glorot and Bengio's
            assert float(layer.weight.detach().abs().max()) == pytest.approx(bound, rel=0.01)
            assert not layer.bias.any()
