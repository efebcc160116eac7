import torch
import torch.nn.functional as F
from toys import Then, clean, digit_folders, hard_model, held_out_digits, right

from robustvit.data.labels.classes import imagenet_classes


def test_the_first_of_1001_outputs_is_a_background_unless_the_labels_say_otherwise(tmp_path):
    x, y = held_out_digits(40)
    shifted, plain = (
        Then(hard_model(), lambda z, n=n: F.pad(z, (n, 991 - n), value=-99)) for n in (1, 0)
    )
    folder, expected = (
        digit_folders(tmp_path / "d", range(1300, 1340), imagenet_classes()),
        right(hard_model(), x, y),
    )
    assert clean(shifted, folder, size=8, channels=1).correct == expected
    assert clean(shifted, (x, y)).correct == clean(plain, (x, y)).correct == expected
    assert torch.equal(shifted(x).argmax(1), plain(x).argmax(1) + 1)
