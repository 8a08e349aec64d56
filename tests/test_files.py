import csv
import io
import os

import numpy as np
import pytest

from jaxls import files
from jaxls.errors import InputError


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\tx", "-cat.jpg"])
def test_format_csv_with_a_formula_escapes_it(text):
    assert list(csv.reader(io.StringIO(files.format_csv([[text]])))) == [[f"'{text}"]]


def test_write_csv_with_plain_cells_adds_only_a_byte_order_mark():
    files.write_csv(path := files.resolve_path("a.csv"), [["گربه", "a=b", "a,b", "-1.5", -1e-5]])
    assert path.read_bytes() == '\ufeffگربه,a=b,"a,b",-1.5,-1e-05\n'.encode()


def test_write_json_on_failure_keeps_the_old_file(monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("disk full")

    files.write_json(path := files.resolve_path("a.json"), {"epoch": 1})
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        files.write_json(path, {"epoch": 2})
    assert files.read_json(path) == {"epoch": 1}


def test_read_json_of_a_truncated_file_names_it():
    files.write_bytes(path := files.resolve_path("a.json"), b'{"epo')
    with pytest.raises(InputError, match=r"a\.json is damaged"):
        files.read_json(path)


def test_write_arrays_with_one_or_several_arrays_round_trips():
    files.write_arrays(path := files.resolve_path("a"), np.arange(2))
    assert files.read_arrays(path).tolist() == [0, 1]
    files.write_arrays(path, {"ids": np.arange(2)})
    assert {name: array.tolist() for name, array in files.read_arrays(path).items()} == {"ids": [0, 1]}
