from collections import Counter

from toys import class_folders

from robustvit.data.source import DataSource


def test_a_limit_is_a_seeded_sample_across_the_classes(tmp_path):
    images = DataSource(class_folders(tmp_path / "d", *"abcd", each=10)).open()
    assert Counter(images.sample(8, 0).targets.tolist()) == dict.fromkeys(range(4), 2)
    assert images.sample(8, 0).names == images.sample(8, 0).names != images.sample(8, 1).names
    assert set(images.sample(8, 0).names) < set(images.sample(12, 0).names)
