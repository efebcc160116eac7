import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import digit_dataset, hard_model, linear_problem, linear_robust

import robustvit
from robustvit import RobustvitError
from robustvit.models.sources.robustbench_zoo import _module


def cifar(n=12):
    """Images that lie far enough along their class's weights for half of them to be robust."""
    model, x, y = linear_problem(n, shape=(3, 32, 32))
    toward = model[1].weight.detach()[y].sign().view(x.shape)
    x = (x + toward * torch.linspace(0, 0.1, n).view(-1, 1, 1, 1)).clamp(0, 1).mul(255).round()
    np.savez("cifar.npz", x=x.byte().permute(0, 2, 3, 1).numpy(), y=y.numpy())
    return model, x / 255, y


def test_the_entry_has_the_boards_budget_and_its_first_images(monkeypatch):
    model, x, y = cifar()
    monkeypatch.setattr("pyautoattack.square.SquareAttack.perturb", lambda self, x, y: x)
    summary = robustvit.evaluate(model, "cifar.npz", "robustbench", limit=8)
    entry = json.loads((summary.folder / "model_info/cifar10/Linf/Sequential.json").read_text())
    robust = 100 * float(linear_robust(model, x[:8], y[:8], 8 / 255).double().mean())
    assert 0 < robust < 100 and entry["autoattack_acc"] == entry["reported"] == f"{robust:.2f}"
    assert (entry["eps"], entry["clean_acc"]) == ("8/255", "100.00")
    assert "8 images in place of the board's 10,000" in entry["footnote"]


def test_other_data_other_models_and_other_budgets_are_refused():
    model, *_ = cifar()
    with pytest.raises(RobustvitError, match="is not CIFAR-10, CIFAR-100 or ImageNet"):
        robustvit.evaluate(hard_model(), digit_dataset(), "robustbench")
    with pytest.raises(RobustvitError, match="has no eps="):
        robustvit.evaluate(model, "cifar.npz", "robustbench", eps=["4/255"])
    wide = linear_problem(1, 12, (3, 32, 32))[0]
    with pytest.raises(RobustvitError, match="12"):
        robustvit.evaluate(wide, "cifar.npz", "robustbench", allow_chance=True)


def test_a_model_of_its_zoo_loads_from_local_weights():
    pytest.importorskip("geotorch")
    zoo = _module("model_zoo.cifar10")
    network = zoo.linf["Wong2020Fast"]["model"]().eval()
    Path("models/cifar10/Linf").mkdir(parents=True)
    torch.save(network.state_dict(), "models/cifar10/Linf/Wong2020Fast.pt")
    x = torch.rand(2, 3, 32, 32)
    assert torch.equal(robustvit.load("robustbench:cifar10/Wong2020Fast")(x), network(x))
    with pytest.raises(RobustvitError, match="robustbench:imagenet/Linf/Wong2020Fast"):
        robustvit.load("robustbench:Wong2020Fast")
    with pytest.raises(RobustvitError, match="Rice2020Overfitting"):
        robustvit.load("robustbench:Rice2020Overfiting")
