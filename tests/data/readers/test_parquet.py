import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import picture

from robustvit import RobustvitError
from robustvit.data.labels.classes import model_labels, placeholders
from robustvit.data.source import DataSource


def write_parquet(path, files, labels, names=None, **columns):
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    table = pa.table({"img": images, "label": labels, **columns})
    if names:
        features = {column: {"names": names} for column in ("label", *columns)}
        table = table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
    path.parent.mkdir(exist_ok=True, parents=True)
    pq.write_table(table, path, row_group_size=2)


def test_parquet_shards_give_their_images_and_named_labels(tmp_path):
    files = [picture(tmp_path / f"{n}.png", n) for n in range(5)]
    write_parquet(
        tmp_path / "hub/data/test-00000-of-00002.parquet", files[:3], [1, 0, 1], ["dog", "cat"]
    )
    write_parquet(
        tmp_path / "hub/data/test-00001-of-00002.parquet", files[3:], [0, 0], ["dog", "cat"]
    )
    write_parquet(
        tmp_path / "hub/data/train-0.parquet", files[:2], [0, 1], ["dog", "cat"], noisy=[1, 1]
    )
    images = DataSource(tmp_path / "hub").open()
    assert [images.read(i) for i in range(5)] == [file.read_bytes() for file in files]
    assert model_labels(images, ("cat", "dog"), "m").tolist() == [0, 1, 0, 1, 1]
    assert model_labels(images, placeholders(2), "m").tolist() == [1, 0, 1, 0, 0]
    assert DataSource(tmp_path / "hub", label_column="noisy").open("train").targets.tolist() == [
        1,
        1,
    ]
    with pytest.raises(RobustvitError, match="did you mean noisy"):
        DataSource(tmp_path / "hub", label_column="noisey").open("train")
