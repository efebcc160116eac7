from pathlib import Path

from robustvit.config.recipe import read_recipe
from robustvit.config.yaml_files import shipped_names


def test_every_recipe_reads_and_a_users_own_builds_on_one():
    assert all(read_recipe(name).description for name in shipped_names("recipes"))
    Path("mine.yaml").write_text("base: clothing1m\nepochs: 3\nlearning_rate: 1e-4")
    mine = read_recipe("mine.yaml", {"eta": 0.7})
    assert (mine.optimization.steps, mine.optimization.epochs) == (None, 3)
    assert (mine.optimization.learning_rate, mine.loss.eta, mine.loss.mask_ratio) == (
        1e-4,
        0.7,
        0.1,
    )
