import pytest
import torch

import robustvit
from robustvit import RobustvitError


def test_a_checkpoint_from_a_later_release_says_so(digits_checkpoint):
    torch.save(torch.load(digits_checkpoint, weights_only=True) | {"format_version": 99}, "c.pt")
    with pytest.raises(RobustvitError, match="upgrade robustvit"):
        robustvit.load("c.pt")
