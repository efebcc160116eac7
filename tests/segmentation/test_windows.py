import numpy as np
import torch
from PIL import Image
from toys import seeded

from robustvit.models.loading import load_checkpoint
from robustvit.models.segmenter import enlarged
from robustvit.segmentation import windows
from robustvit.segmentation.annotated import open_annotated


def test_sliding_windows_equal_one_pass_when_the_image_fits(trained):
    model = load_checkpoint(trained[1], {})[1].restored(trained[1], ema=False).eval()
    pixels = torch.randint(256, (16, 16, 3), generator=seeded(0), dtype=torch.uint8)
    x = pixels.permute(2, 0, 1) / 255
    for stride in (16, 5):
        assert torch.equal(windows.sliding_logits(model, x, 16, stride), model(x[None])[0])
    predicted = windows.predict(model, Image.fromarray(pixels.numpy()))
    assert np.array_equal(predicted, model(x[None])[0].argmax(0))


def test_windows_cover_every_pixel_and_average_where_they_overlap():
    x = torch.rand(3, 11, 23, generator=seeded(0))
    for stride in (8, 3):
        torch.testing.assert_close(windows.sliding_logits(torch.sin, x, 8, stride), x.sin())
    strip = torch.arange(5.0).expand(1, 2, 5)  # windows start at 0, at 2, and flush at 3
    leftmost = windows.sliding_logits(lambda w: w[..., :1].expand_as(w), strip, 2, 2)
    assert leftmost[0, 0].tolist() == [0, 0, 2, 2.5, 3]


def test_resizing_a_few_classes_at_a_time_changes_no_pixel(trained, scenes, monkeypatch):
    model = load_checkpoint(trained[1], {})[1].restored(trained[1], ema=False).eval()
    picture = open_annotated(scenes)["val"].example(1)[0]
    whole = windows.predict(model, picture)
    monkeypatch.setattr(windows, "MAX_VALUES", 1)
    assert len(np.unique(whole)) > 1 and np.array_equal(windows.predict(model, picture), whole)


def test_masks_are_enlarged_as_torch_does_it():
    maps = torch.randn(2, 3, 4, 5)
    expected = torch.nn.functional.interpolate(maps, (64, 35), mode="bilinear")
    assert torch.allclose(enlarged(maps, 64, 35), expected, atol=1e-5)
