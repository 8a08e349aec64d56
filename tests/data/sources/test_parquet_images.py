import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.errors import InputError

FEATURES = {"img": {"_type": "Image"}, "kind": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}


def encode_image(level):
    Image.new("L", (4, 4), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shard(name, levels, labels=None, encode=encode_image):
    columns = {
        "img": [{"bytes": encode(level), "path": f"{level}.png"} for level in levels],
        "kind": labels or [level % 2 for level in levels],
    }
    Path("set/data").mkdir(parents=True, exist_ok=True)
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": FEATURES}})})
    pq.write_table(table, f"set/data/{name}.parquet", row_group_size=3)


@pytest.mark.parametrize("name", ["set", "set.zip"])
def test_load_parquet_shards_reads_images_class_names_and_splits(name):
    write_shard("train-00000-of-00002-1a2b", range(7))
    write_shard("train-00001-of-00002-9f8e", range(7, 12), [1, -1, 1, 0, 1])
    write_shard("validation-00000-of-00001", range(20, 24))
    write_shard("test-00000-of-00001", range(30, 32), [-1, -1])
    shutil.make_archive("set", "zip", "set")
    dataset = load_dataset(name)
    assert (find_input_kind(name), dataset.class_names) == ("image", ("zebra", "ant"))
    for split, levels in ((dataset.train, [*range(8), 9, 10, 11]), (dataset.test, [20, 21, 22, 23])):
        assert split.read_inputs()[:, 0, 0, 0].tolist() == levels
        assert split.labels.tolist() == [level % 2 for level in levels]
        assert split.get_names() == [f"{level}.png" for level in levels]


def test_load_parquet_with_plain_bytes_and_string_labels_reads_them():
    pq.write_table(pa.table({"photo": list(map(encode_image, range(10))), "pet": ["cat", "dog"] * 5}), "set.parquet")
    dataset = load_dataset("set.parquet")
    assert dataset.class_names == ("cat", "dog")
    assert dataset.test.get_names() == list(map(str, dataset.test.read_inputs()[:, 0, 0, 0]))


def test_load_parquet_with_a_damaged_image_names_its_row():
    write_shard("train", range(7), encode=lambda level: b"text" if level == 4 else encode_image(level))
    with pytest.raises(InputError, match=r"cannot read 1 of the images.* row 4 of set/data/train\.parquet"):
        load_dataset("set")
