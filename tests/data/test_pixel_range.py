import pytest

from jaxls.data.pixel_range import fit_pixel_range


@pytest.mark.parametrize(
    ("min_value", "max_value", "expected"),
    [(0, 1, (0, 1)), (3, 4000, (0, 4095)), (29_000, 31_000, (29_000, 31_000)), (-1000, 900, (-1000, 900))],
)
def test_fit_pixel_range_returns_the_bit_depth_unless_values_are_offset(min_value, max_value, expected):
    assert fit_pixel_range(min_value, max_value) == expected
