import numpy as np
import torch

from robustvit.config.preprocessing import Preprocessing
from robustvit.config.recipe import read_recipe
from robustvit.segmentation.annotated import IGNORED, open_annotated
from robustvit.segmentation.crops import Crops


def test_augmented_pixels_keep_their_labels_and_padding_is_ignored(scenes):
    shape = Preprocessing((32, 32), mean=(0.5,))
    crops = Crops(open_annotated(scenes)["train"], shape, read_recipe("segmenter"), seed=0)
    batches = [crops.batch(step, np.arange(8)) for step in range(4)]
    x, label = (torch.cat([getattr(b, part) for b in batches]) for part in ("x", "label"))
    assert (x.argmax(1) == label)[label != IGNORED].float().mean() > 0.97
    padded = (x == 0.5).all(1)
    assert padded.any() and (label[padded] == IGNORED).all()
