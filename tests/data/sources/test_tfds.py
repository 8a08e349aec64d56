"""The datasets here are prepared by TFDS itself, from scikit-learn's handwritten digits and sample photos."""

import importlib.util
import shutil
import socket
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError

tfds = pytest.importorskip("tensorflow_datasets")

DIGITS = load_digits()
PIXELS = (DIGITS.images * 15).astype(np.uint8)
CLASS_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@pytest.fixture(autouse=True)
def _block_network(monkeypatch):
    """Blocks every connection, and fails the test even if TFDS caught the error."""
    attempts = []

    def block_connection(*arguments, **options):
        attempts.append(arguments)
        raise OSError("this test has no network")

    def get_local_backend(path):
        return block_connection(path) if "://" in str(path) or str(path).startswith("/gs/") else backend.fget(path)

    path_type = type(tfds.core.Path("."))
    backend = path_type._backend
    monkeypatch.setattr(path_type, "_backend", property(get_local_backend))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(socket, "getaddrinfo", block_connection)
    monkeypatch.setattr(socket.socket, "connect", block_connection)
    yield
    assert not attempts


def make_examples(ids, labeled=True):
    return [{"image": Image.fromarray(PIXELS[i]), "label": DIGITS.target[i] if labeled else -1} for i in ids]


def make_builder(splits, dataset_name="handwriting", channels=1, **features):
    features = features or {
        "image": tfds.features.Image(shape=(None, None, channels)),
        "label": tfds.features.ClassLabel(names=CLASS_NAMES),
    }

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = dataset_name
        VERSION = tfds.core.Version("3.0.1")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, download_manager):
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples):
            yield from enumerate(examples)

    return Builder


def prepare_splits(splits, **options):
    make_builder(splits, **options)(data_dir="data", file_format="array_record").download_and_prepare()


def assert_has_examples(split, ids):
    """Ignores the order, because TFDS shuffles the examples."""
    actual = sorted(zip(map(np.ndarray.tobytes, split.read_inputs()), split.labels, strict=True))
    assert actual == sorted((PIXELS[i].tobytes(), DIGITS.target[i]) for i in ids)


def test_load_tfds_when_prepared_reads_offline_and_decodes_once(monkeypatch):
    prepare_splits(
        {
            "train": make_examples(range(60)),
            "validation": make_examples(range(60, 70)),
            "test": make_examples(range(70, 90)),
        }
    )
    dataset = load_dataset("tfds:handwriting")
    assert (dataset.class_names, dataset.train.input_spec.shape) == (CLASS_NAMES, (8, 8, 1))
    assert_has_examples(dataset.train, range(60))
    assert_has_examples(dataset.validation, range(60, 70))
    assert_has_examples(dataset.test, range(70, 90))
    monkeypatch.setattr("jaxls.data.sources.tfds.read_image", None)
    assert load_dataset("tfds:handwriting:3.0.1").compute_fingerprints() == dataset.compute_fingerprints()


def test_load_tfds_when_prepared_again_invalidates_the_cache():
    for ids in (range(10), range(10, 20)):
        shutil.rmtree("data/handwriting", ignore_errors=True)
        prepare_splits({"train": make_examples(ids), "test": make_examples([30])})
        assert_has_examples(load_dataset("tfds:handwriting").train, ids)


def test_load_tfds_with_withheld_test_labels_holds_out_training_data():
    prepare_splits(
        {"train": make_examples(range(50)), "test": make_examples(range(50, 57), labeled=False)}, dataset_name="mnist"
    )
    dataset = load_dataset("tfds:mnist")
    assert (dataset.train.size, dataset.test.size, dataset.notes) == (40, 10, ("Ignored splits: test (unlabeled)",))


@pytest.mark.parametrize("name", ["validation", "val"])
@pytest.mark.parametrize(
    "extra_splits", [{}, {"test": make_examples(range(70, 75), labeled=False)}], ids=["alone", "unlabeled_test"]
)
def test_load_tfds_without_a_labeled_test_split_uses_the_validation_split(name, extra_splits):
    prepare_splits({"train": make_examples(range(60)), name: make_examples(range(60, 70))} | extra_splits)
    dataset = load_dataset("tfds:handwriting")
    assert_has_examples(dataset.train, range(60))
    assert_has_examples(dataset.test, range(60, 70))
    assert (dataset.validation, dataset.flip_by_default) == (None, False)


def test_load_tfds_with_mixed_sizes_and_a_palette_gives_rgb_at_one_size():
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    palette = photo.resize((32, 32)).quantize()
    train = [{"image": photo.resize((side, 50)), "label": label} for label, side in enumerate((40, 70))]
    prepare_splits({"train": train, "test": [{"image": palette, "label": 1}]}, channels=3)
    dataset = load_dataset("tfds:handwriting", side=32)
    assert dataset.train.read_inputs().shape == (2, 32, 32, 3)
    assert_array_equal(dataset.test.read_inputs(0), palette.convert("RGB"))


def test_load_tfds_when_unprepared_prepares_it_only_with_tensorflow(monkeypatch):
    builder, find_spec = (
        make_builder({"train": make_examples(range(20)), "test": make_examples([20])}),
        importlib.util.find_spec,
    )
    monkeypatch.setitem(tfds.core.registered._DATASET_REGISTRY, "handwriting", builder)
    installed = {"tensorflow": None}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: installed.get(name, find_spec(name, *rest)))
    with pytest.raises(InputError, match=r"not in .*handwriting.*\[tfds-prepare\]"):
        load_dataset("tfds:handwriting")
    installed["tensorflow"] = True
    assert_has_examples(load_dataset("tfds:handwriting").train, range(20))


@pytest.mark.parametrize("name", ["handwriting", "mnist"])
def test_load_tfds_with_tfrecord_files_suggests_another_data_dir(name):
    prepare_splits({"train": make_examples(range(5))}, dataset_name=name)
    info = tfds.core.Path(f"data/{name}/3.0.1/dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(InputError, match="TFRecord files; choose another --data_dir"):
        load_dataset(f"tfds:{name}")


def test_load_tfds_with_a_truncated_shard_raises():
    prepare_splits({"train": make_examples(range(5))})
    (shard,) = tfds.core.Path("data/handwriting/3.0.1").glob("*.array_record-*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"3\.0\.1 is truncated or corrupt"):
        load_dataset("tfds:handwriting")


def test_load_tfds_without_an_image_feature_raises():
    prepare_splits({"train": [{"label": 0}]}, label=tfds.features.ClassLabel(names=CLASS_NAMES))
    with pytest.raises(InputError, match="not for image classification"):
        load_dataset("tfds:handwriting")


def test_load_tfds_with_an_unknown_name_suggests_the_closest_in_one_line():
    with pytest.raises(InputError, match=r"\A.*not found.*Did you mean.*fashion_mnist.*\Z"):
        load_dataset("tfds:fashon_mnist")


def test_load_tfds_without_the_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"\[tfds\]"):
        load_dataset("tfds:mnist")
