from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from toys import (
    held_out_digits,
    run_cells,
)


def test_saved_l2_images_stay_in_their_ball():
    x, _ = held_out_digits(100)
    run_cells("{id: a, attack: apgd-l2, eps: 0.6, steps: 10}", save_adversarial="adv")
    files = sorted(Path("adv").glob("*/*.png"))
    saved = torch.stack([to_tensor(Image.open(path)) for path in files])
    assert 0.55 < (saved - x).flatten(1).norm(dim=1).max() <= 0.6001
