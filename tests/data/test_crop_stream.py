import contextlib
import itertools
import json
import multiprocessing
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jaxls.data.batch_plan import BatchConfig, make_batch_plan
from jaxls.data.crop_stream import CropStream, WorkerCounts, select_worker_counts, shuffle_ids
from jaxls.data.loader import DataLoader
from jaxls.data.preprocessing import ImagePreprocessor
from jaxls.data.pruning import create_pruning_state
from jaxls.data.sampler import BatchSampler
from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError
from jaxls.runtime.data_parallel import DataParallel

THREADS = WorkerCounts(0, 2)


@pytest.fixture
def photos():
    """Writes 48 training and 6 test JPEGs. Red identifies the image, green the class, and blue is a gradient."""
    for index in range(54):
        path = Path("photos", "train" if index < 48 else "val", f"class{index % 2}", f"{index:02}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.empty((40, 50 + index % 3, 3), np.uint8)
        pixels[..., :2], pixels[..., 2] = (20 + 4 * index, 60 + 130 * (index % 2)), 4 * np.arange(pixels.shape[1])
        Image.fromarray(pixels).save(path, quality=100, subsampling=0)


def create_stream(batch_indices):
    train = load_dataset("photos", side=8, crop="random_resized").train
    plan = make_batch_plan(BatchConfig(24, 1, 24, 2, None, "1"), train.size, 6, 1, small_microbatches=False)
    return CropStream(train.store, train.rows, plan, (6, 6), batch_indices), train


def test_crop_stream_yields_each_epoch_in_shuffled_order_with_new_crops(photos):
    stream, train = create_stream(np.arange(24))
    epochs = np.reshape(list(stream.iterate_batches(3, range(4), THREADS)), (2, 48, 6, 6, 3))
    first, second = (crops[np.argsort(shuffle_ids(48, 3, epoch))] for epoch, crops in enumerate(epochs))
    for crops in (first, second):
        np.testing.assert_allclose(crops[..., 0].mean((1, 2)), train.read_inputs()[..., 0].mean((1, 2)), atol=1.5)
    assert (first != second).any((1, 2, 3)).mean() > 0.9
    assert not list(Path("data").rglob("*.npy"))


def test_crop_stream_after_resume_in_worker_processes_yields_the_same_crops(photos):
    expected = np.array(list(create_stream(np.arange(24))[0].iterate_batches(3, range(4), THREADS)))
    # The second host of two, with mixing partners.
    indices = np.array([np.arange(6, 24), np.arange(5, 23)])
    assert_array_equal(
        list(create_stream(indices)[0].iterate_batches(3, range(1, 4), WorkerCounts(2, 2))), expected[1:, indices]
    )
    assert not multiprocessing.active_children()


def test_loader_with_pruning_streams_the_crops_of_one_epochs_selection(photos):
    train = create_stream(np.arange(24))[1]
    plan = make_batch_plan(BatchConfig(12, 1, 12, 3, None, "1", "0.5"), train.size, 6, 1, small_microbatches=False)
    loader = DataLoader(train, BatchSampler(plan, 3, ImagePreprocessor((6, 6))), DataParallel(jax.devices()[:1]), None)
    chunks = list(loader.iterate_chunks(3, 2, create_pruning_state(train.size)))
    assert [chunk.end_step for chunk in chunks] == [3, 4]
    crops = np.reshape([chunk.streamed_inputs for chunk in chunks], (24, 6, 6, 3))
    expected = train.read_inputs(np.asarray(chunks[0].epoch_data.order)[:24])
    np.testing.assert_allclose(crops[..., 0].mean((1, 2)), expected[..., 0].mean((1, 2)), atol=1.5)


def test_crop_stream_with_deleted_file_names_it(photos):
    stream, train = create_stream(np.arange(24))
    Path("photos/train/class1/07.jpg").unlink()
    with pytest.raises(InputError, match=r"07\.jpg any more \(No such file"):
        list(stream.iterate_batches(0, range(4), THREADS))
    with pytest.raises(InputError, match=r"07\.jpg any more"):
        train.read_inputs()


@pytest.mark.parametrize(("core_count", "expected"), [(1, (0, 1)), (8, (0, 8)), (44, (11, 4)), (360, (32, 4))])
def test_select_worker_counts_uses_processes_only_on_large_hosts(core_count, expected):
    assert select_worker_counts(core_count) == expected


def test_load_dataset_with_random_crops_checks_every_file_and_drops_duplicates(photos):
    Path("photos/train/class0/copy.jpg").write_bytes(Path("photos/val/class0/48.jpg").read_bytes())
    dataset = load_dataset("photos", side=8, crop="random_resized")
    assert (dataset.train.size, dataset.test.size) == (48, 6)
    assert_array_equal(dataset.test.read_inputs(), load_dataset("photos", side=8).test.read_inputs())
    Path("photos/train/class0/truncated.jpg").write_bytes(Path("photos/val/class0/48.jpg").read_bytes()[:-300])
    with pytest.raises(InputError, match=r"cannot read 1 of the images.*truncated\.jpg"):
        load_dataset("photos", side=8, crop="random_resized")


def test_load_dataset_with_random_crops_of_arrays_raises():
    with pytest.raises(InputError, match="requires a --dataset of image files"):
        load_dataset("digits", crop="random_resized")


@pytest.mark.slow
def test_main_with_imagenet_recipe_learns_and_resumes_exactly(photos, monkeypatch):
    from jaxls.main import main

    recipe = Path(__file__).parents[2] / "experiments" / "paper" / "imagenet.flags"
    flags = [f"--flagfile={recipe}", "--dataset=photos", "--model=tiny:Net", "--resize=8", "--image_size=6"]
    flags += ["--batch_size=16", "--epochs=4", "--checkpoint_seconds=1000"]
    main([*flags, "--workdir=reference"])
    iterate_chunks = DataLoader.iterate_chunks

    def stop_in_second_epoch(*arguments):
        with contextlib.closing(iterate_chunks(*arguments)) as chunks:
            yield from itertools.islice(chunks, 4)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DataLoader, "iterate_chunks", stop_in_second_epoch)
        main([*flags, "--workdir=resumed", "--checkpoint_seconds=0"])
    assert Path("resumed/checkpoints/4").exists()
    main([*flags, "--workdir=resumed"])
    expected, result = (json.loads(Path(name, "result.json").read_text()) for name in ("reference", "resumed"))
    assert (result["params_sha256"], result["test_accuracy"]) == (expected["params_sha256"], 1)
