import jax
import pytest


@pytest.fixture(autouse=True)
def _allow_rank_promotion():
    """Flax and Keras rely on it."""
    with jax.numpy_rank_promotion("allow"):
        yield
