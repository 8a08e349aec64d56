import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxls
from jaxls.errors import InputError

PROBS = np.array([[0.6, 0.3, 0.1], [0.8, 0.1, 0.1], [0.5, 0.4, 0.1]], np.float32)


@pytest.mark.parametrize(
    "content",
    [
        b"6;3;1\n8;1;1\n5;4;1\n",
        b"6\t3\t1\t\r\n8\t1\t1\t\r\n5\t4\t1\t\r\n",
        b"6,\t3,\t1 # cat; mostly\n8,\t1,\t1 # dog; too\n5,\t4,\t1\n",
        b"6,3,1,\n8,1,1,\n5,4,1,\n,,,\n",
        b"sep=;\n0,6;0,3;0,1\n0,8;0,1;0,1\n0,5;0,4;0,1\n",
        b"Our prior,,\n\n# from a survey\n6,3,1\n8,1,1\n5,4,1",
        "6\t3\t1\r8\t1\t1\r5\t4\t1".encode("utf-16"),
    ],
)
def test_prior_file_in_any_spreadsheet_dialect_gives_the_same_matrix(content, tmp_path):
    (tmp_path / "prior.csv").write_bytes(content)
    method = jaxls.prior("prior.csv")
    assert_allclose(method.soft_labels(method.init(3)), PROBS, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,dog\n1,2", "'cat' is not a number"),
        ("1,200;300", "thousands or decimals"),
        ("0,7\n0,3", "cells or decimals"),
        ("#DIV/0!,0.5\n0.3,0.7", "'#DIV/0!' is not a number"),
        ("1,,2", "'' is not a number"),
        ("1,2\n3", "from 1 to 2 cells"),
        ("", "no numbers"),
    ],
)
def test_prior_file_with_ambiguous_or_malformed_table_raises(content, message, tmp_path):
    (tmp_path / "prior.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        jaxls.prior("prior.csv")
