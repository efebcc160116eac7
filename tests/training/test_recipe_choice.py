from pathlib import Path

from toys import digit_folders


def test_a_fitting_recipe_is_chosen_and_named(command, tmp_path):
    digit_folders(tmp_path / "d", range(60))
    assert "Recipe small-images" in command("train --data d --epochs 1")[2]
    assert "trains on scikit-learn's" in command("train --set steps=1 --out b.pt")[2]
    assert command("train --set steps=1 --out c.pt --tensorboard board")[0] == 0
    assert list(Path("board").glob("events*"))
