import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxls.data.vector_encoding import find_embedding_columns, fit_encoding

GENERATOR = np.random.default_rng(0)
EMBEDDINGS = (GENERATOR.normal(size=(200, 96)) * GENERATOR.uniform(0.5, 2, 96)).astype(np.float32)


def encode(vectors, **options):
    vectors = np.float32(vectors).reshape(len(vectors), -1)
    return fit_encoding(vectors, **options).fit_normalization(vectors).apply(vectors)


def test_encoding_does_not_depend_on_units():
    assert_allclose(encode(EMBEDDINGS[:, :3] * [1, 1e6, 1e-6]), encode(EMBEDDINGS[:, :3]), atol=1e-4)


@pytest.mark.parametrize("piecewise", [False, True])
def test_outlier_leaves_the_other_values_apart(piecewise):
    ages = GENERATOR.normal(50, 10, 300)
    expected = encode(ages, piecewise=piecewise)[1:].std()
    assert encode(np.r_[99999, ages[1:]], piecewise=piecewise)[1:].std() == pytest.approx(expected, rel=0.05)


def test_one_hot_feature_is_unscaled():
    assert_allclose(np.ptp(encode(np.arange(500) == 0)), 1)


def test_missing_constant_and_empty_values_give_zeros():
    features = encode([[np.nan, 5, np.nan], [1, 5, np.nan], [2, 5, np.nan], [4, 5, np.nan]])
    assert not features[0].any()
    assert not features[:, -2:].any()


def test_encoding_for_a_users_module_keeps_the_number_of_features():
    assert encode(EMBEDDINGS[:, :5], piecewise=False).shape == (200, 5)


def test_fold_with_fewer_distinct_values_keeps_the_number_of_features():
    vectors = np.float32([[row % 7, row] for row in range(40)])
    encoding = fit_encoding(vectors)
    for rows in (vectors[:2], vectors[:4], vectors):
        features = encoding.fit_normalization(rows).apply(vectors)
        assert (features.shape, np.isfinite(features).all()) == ((40, encoding.feature_count), True)


def test_embedding_shares_one_scale_and_other_columns_do_not():
    assert fit_encoding(EMBEDDINGS) is None
    with_income = np.column_stack([EMBEDDINGS, 1e4 * EMBEDDINGS[:, 0]])
    assert find_embedding_columns(with_income).tolist() == [True] * 96 + [False]
    assert not find_embedding_columns(EMBEDDINGS * np.logspace(-3, 3, 96)).any()
