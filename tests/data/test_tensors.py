import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.sources.arrays import load_arrays
from jaxls.data.tensors import convert_to_array
from jaxls.errors import InputError

VECTORS = np.arange(40, dtype=np.float32).reshape(20, 2)


class MockTensor:
    """Like a PyTorch tensor, it refuses conversion while it has gradients or is in bfloat16."""

    def __init__(self, values, *, requires_grad=True, is_bfloat16=True):
        self.values, self.requires_grad, self.is_bfloat16 = values, requires_grad, is_bfloat16

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.is_bfloat16:
            raise RuntimeError("Can't call numpy() on this tensor")
        return self.values

    def detach(self):
        return MockTensor(self.values, requires_grad=False, is_bfloat16=self.is_bfloat16)

    def float(self):
        return MockTensor(self.values, requires_grad=self.requires_grad, is_bfloat16=False)

    def cpu(self):
        return self

    def is_floating_point(self):
        return True

    def element_size(self):
        return 2 if self.is_bfloat16 else 4


@pytest.mark.parametrize(
    "values", [MockTensor(VECTORS), list(map(MockTensor, VECTORS)), VECTORS.astype(ml_dtypes.bfloat16)]
)
def test_tensors_in_bfloat16_or_with_gradients_become_float32(values):
    dataset = load_arrays({"x_train": values, "y_train": np.arange(20) % 2})
    assert_array_equal(dataset.merge_test().train.read_inputs(), VECTORS, strict=True)


def test_values_that_are_not_an_array_raise():
    with pytest.raises(InputError, match="x_train cannot be converted"):
        convert_to_array([[1], [1, 2]], "x_train")
