import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import seeded, small_network

import robustvit
from robustvit import RobustvitError
from robustvit.config.preprocessing import Preprocessing
from robustvit.models.architectures import Architecture
from robustvit.models.checkpoint import Checkpoint

X = torch.rand(2, 3, 224, 224, generator=seeded(0))


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_loading_runs_no_code():
    network = small_network()
    for call in ((subprocess.call, (["mkdir", "sprung"],)), (eval, ("open('sprung', 'w')",))):
        torch.save({"model": network.state_dict(), "hook": Trap(*call)}, "w.pth")
        assert torch.equal(robustvit.load("w.pth", arch="test_resnet").network(X), network(X))
    for save, cause in [
        (lambda: torch.save({"model": Trap(os.mkdir, ("sprung",))}, "w.pth"), "could run code"),
        (lambda: torch.save(network, "w.pth"), "whole pickled model"),
        (lambda: torch.save({"model": network}, "w.pth"), "whole pickled model"),
        (lambda: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("w.pth"), "TorchScript"),
    ]:
        save()
        with pytest.raises(RobustvitError, match=cause):
            robustvit.load("w.pth", arch="test_resnet")
    assert not Path("sprung").exists()
    sly = Architecture("resnet18", {"checkpoint_path": "w.pth"})
    Checkpoint({}, sly, ("a", "b"), Preprocessing()).save(Path("sly.pt"))
    with pytest.raises(RobustvitError, match="unknown key checkpoint_path"):
        robustvit.load("sly.pt")
