import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxls.config import Config
from jaxls.data.batch_plan import BatchConfig, make_batch_plan
from jaxls.data.pruning import create_pruning_state, record_epoch, select_examples

LABELS = np.repeat([0, 1, 2], [1900, 1900, 200])
MARGINS = np.random.default_rng(0).normal(size=4000).astype(np.float32)


def make_plan(keep_fractions, epochs=2, **flags):
    config = Config(batch_size=20, epochs=epochs, keep_fractions=keep_fractions, **flags)
    return make_batch_plan(config.select(BatchConfig), len(LABELS), 32, 1, small_microbatches=False)


def make_state(margins):
    return create_pruning_state(4000)._replace(recent_margins=margins, visit_counts=np.ones(4000, np.int32))


def select_mask(state, seed=0, epoch=1):
    order = select_examples(state, LABELS, make_plan("0.4"), seed, epoch).order
    assert sorted(order) == list(range(4000))
    return np.isin(np.arange(4000), order[:1600])


@pytest.mark.parametrize(
    ("keep_fractions", "epochs", "expected"),
    [("1,0.5", 4, (200, 200, 100, 100)), ("1,0.57,0.29", 3, (200, 114, 58)), ("1,0.0001", 1, (1,))],
)
def test_make_batch_plan_spreads_keep_fractions_over_the_epochs(keep_fractions, epochs, expected):
    plan = make_plan(keep_fractions, epochs)
    assert (plan.epoch_step_counts, plan.total_steps, plan.period_count) == (expected, sum(expected), epochs)


def test_batch_plan_with_pruning_locates_steps_and_periods():
    plan = make_plan("1,0.5,0.25", 3)
    assert list(map(plan.locate_step, (199, 200, 349, 350))) == [(0, 199), (1, 0), (2, 49), (3, 0)]
    assert list(map(plan.get_period_end, (199, 200, 349))) == [200, 300, 350]
    plan = make_plan("1,0.5,0.25", 3, period_steps=120)
    assert (plan.period_count, plan.get_period_end(200), plan.get_period_end(240)) == (3, 240, 360)


def test_select_examples_keeps_most_small_margins_and_some_large_ones():
    is_kept, ranks = select_mask(make_state(MARGINS)), MARGINS.argsort().argsort()
    assert is_kept[ranks < 400].mean() > 0.9
    assert 0 < is_kept[ranks >= 3600].mean() < 0.1


def test_select_examples_with_a_small_easy_class_keeps_its_proportion():
    is_kept = select_mask(make_state(MARGINS + 100 * (LABELS == 2)))
    assert_allclose([is_kept[label == LABELS].mean() for label in range(3)], 0.4, atol=0.05)


def test_select_examples_prefers_examples_without_a_visit():
    state = make_state(MARGINS - 100)
    state.visit_counts[::10], state.recent_margins[::10] = 0, 0
    assert select_mask(state)[::10].mean() > 0.9


def test_select_examples_ends_the_epoch_with_uniformly_sampled_batches():
    order = select_examples(make_state(MARGINS), LABELS, make_plan("0.4"), 0, 1).order
    assert MARGINS[order[:100]].mean() < -0.5
    assert abs(MARGINS[order[1500:1600]].mean()) < 0.25


def test_select_examples_weights_an_example_by_its_probability_of_being_kept():
    weights = select_examples(make_state(MARGINS), LABELS, make_plan("0.4"), 0, 1).weights
    is_kept, ranks = select_mask(make_state(MARGINS)), MARGINS.argsort().argsort()
    for is_in_range in (ranks < 400, abs(ranks - 1600) < 200):
        assert_allclose(np.median(weights[is_in_range]), is_kept[is_in_range].mean() ** -0.5, rtol=0.1)
    assert (select_examples(make_state(MARGINS), LABELS, make_plan("1,0.4"), 0, 0).weights == 1).all()


def test_select_examples_depends_on_the_seed_and_the_epoch_alone():
    state = make_state(MARGINS)
    assert_array_equal(select_mask(state), select_mask(state))
    assert (select_mask(state) != select_mask(state, seed=2**32 - 1)).mean() > 0.1
    assert (select_mask(state) != select_mask(state, epoch=0)).mean() > 0.1


def test_record_epoch_counts_a_skipped_examples_last_margin_in_its_mean():
    """The examples have visits in every epoch, in the first two, in the last at half weight, and in none."""
    state = create_pruning_state(4)
    for margins, weights in [
        ([1, 1, 0, 0], [1, 1, 0, 0]),
        ([4, 4, 0, 0], [1, 1, 0, 0]),
        ([4, 0, -2, 0], [1, 0, 0.5, 0]),
    ]:
        state = record_epoch(state, state.margin_totals + np.float32([np.multiply(margins, weights), weights]).T)
    assert_array_equal(state.recent_margins, [4, 4, -2, 0])
    assert_array_equal(state.visit_counts, [3, 2, 1, 0])
    assert_array_equal(state.margin_totals, [[9, 3], [9, 3], [-1, 0.5], [0, 0]])
    assert [leaf.dtype for leaf in state] == [leaf.dtype for leaf in create_pruning_state(4)]
