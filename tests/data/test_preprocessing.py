import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxls.data.preprocessing import ImagePreprocessor, Normalization

IMAGE = np.arange(8 * 10, dtype=np.uint8).reshape(8, 10, 1)
KEYS = jax.random.split(jax.random.key(0), 1000)


@pytest.mark.parametrize(("flipped", "row_shift", "column_shift"), [(False, 0, 0), (False, 2, -1), (True, -2, 2)])
@pytest.mark.parametrize(("padding", "mode"), [("reflect", "reflect"), ("zeros", "constant")])
def test_crop_with_a_shift_equals_a_crop_of_the_padded_image(flipped, row_shift, column_shift, padding, mode):
    padded = np.pad(IMAGE[:, ::-1] if flipped else IMAGE, ((2, 2), (2, 2), (0, 0)), mode)
    crop = ImagePreprocessor((8, 10), padding=padding).crop
    assert_array_equal(
        jax.jit(crop)(IMAGE, flipped, row_shift, column_shift), padded[2 - row_shift :][:8, 2 - column_shift :][:, :10]
    )


def augment_images(epoch, size=(8, 10), **options):
    preprocessor = ImagePreprocessor(size, **options)

    def augment(key):
        return preprocessor.augment(jax.numpy.asarray(IMAGE), preprocessor.sample_augmentation(key, epoch, IMAGE.shape))

    return np.asarray(jax.jit(jax.vmap(augment))(KEYS))


def test_augment_with_flip_samples_once_and_then_alternates():
    first, second = (augment_images(epoch, flip=True, shift=0) for epoch in (0, 1))
    assert 0.4 < (first == IMAGE).all((1, 2, 3)).mean() < 0.6
    assert_array_equal(second, first[:, :, ::-1])


def test_augment_with_shift_covers_its_range_and_changes_each_epoch():
    first, second = (augment_images(epoch, flip=False, shift=0.25)[:, 4, 4, 0] for epoch in (0, 1))
    assert set(first) == set(IMAGE[2:7, 2:7].ravel())
    assert (first != second).mean() > 0.9


def test_augment_of_a_larger_image_covers_exactly_the_in_bounds_crops():
    assert_array_equal(ImagePreprocessor((4, 6)).crop(jax.numpy.asarray(IMAGE)), IMAGE[2:6, 2:8])
    crops = {crop.tobytes() for crop in augment_images(0, size=(4, 6))}
    assert crops == {IMAGE[top : top + 4, left : left + 6].tobytes() for top in range(5) for left in range(5)}


@pytest.mark.parametrize(("scale", "shape"), [(0.5, (8, 4)), (0.75, (12, 7)), (0.99, (16, 9)), (0.01, (1, 1))])
def test_resize_at_any_scale_matches_bilinear_interpolation(scale, shape):
    images = np.random.default_rng(0).normal(size=(2, 16, 9, 3)).astype(np.float32)
    expected = jax.image.resize(images, (2, *shape, 3), "linear", antialias=False)
    assert_allclose(ImagePreprocessor(images.shape[1:3]).resize(jax.numpy.asarray(images), scale), expected, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_normalization_of_vectors_replaces_nan_with_zero(transform):
    normalization = Normalization(np.float32([1, 2]), np.float32([2, 4]))
    normalized = transform(normalization.apply)(np.array([[np.nan, 6], [5, np.nan]]))
    assert (normalized.tolist(), normalized.dtype) == ([[0, 1], [2, 0]], np.float32)
