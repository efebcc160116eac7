import numpy as np
import timm
import torch
from PIL import Image
from toys import picture

from robustvit.data.transforms import as_floats, to_input
from robustvit.models.architectures import timm_preprocessing


def test_preprocessing_is_timms_but_spares_images_of_the_right_size(tmp_path):
    preprocessing = timm_preprocessing("deit_small_patch16_224.fb_in1k")
    theirs = timm.data.create_transform(
        224, crop_pct=0.9, interpolation="bicubic", mean=[0] * 3, std=[1] * 3
    )
    wide, exact = (picture(tmp_path / f"{w}.png", size=(w, 224)) for w in (333, 224))
    assert torch.equal(
        as_floats(to_input(wide.read_bytes(), "", preprocessing)), theirs(Image.open(wide))
    )
    untouched = torch.tensor(np.asarray(Image.open(exact))).permute(2, 0, 1) / 255
    assert torch.equal(as_floats(to_input(exact.read_bytes(), "", preprocessing)), untouched)
