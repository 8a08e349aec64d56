import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from jaxls.data.label_files import read_labels, read_labels_by_file
from jaxls.errors import InputError

CLASS_NAMES = ("cat", "dog", "اسب")


@pytest.mark.parametrize(
    "content",
    [
        b"2\n0\n1\n0",
        b"3\n1\n2\n1\n",
        b"\xef\xbb\xbf2\r\n0\r\n1\r\n0\r\n\r\n",
        b"label\n2\n0\n1\n0\n",
        b"2.000e+00\n0.000e+00\n1.000e+00\n0.000e+00\n",
        "۲\n۰\n۱\n۰\n".encode(),
        'class,\n"اسب",\ncat ,\n dog,\ncat,\n'.encode(),
        "اسب\r\ncat\r\ndog\r\ncat\r\n".encode("utf-16"),
    ],
)
def test_read_labels_from_text_in_any_format_gives_the_same_indices(content):
    Path("labels.txt").write_bytes(content)
    assert read_labels("labels.txt", 4, CLASS_NAMES).tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    "array",
    [
        np.uint8([2, 0, 1, 0]),
        np.array([[2], [0], [1], [0]]),
        np.eye(3)[[2, 0, 1, 0]],
        np.take(CLASS_NAMES, [2, 0, 1, 0]),
    ],
)
def test_read_labels_from_an_array_in_any_format_gives_the_same_indices(array):
    np.save("labels.npy", array)
    assert read_labels("labels.npy", 4, CLASS_NAMES).tolist() == [2, 0, 1, 0]


def test_read_labels_with_numeric_class_names_reads_numbers_as_names():
    Path("labels.txt").write_text("1\n2\n")
    assert read_labels("labels.txt", 2, ("1", "2", "5")).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 labels for 4"),
        (b"0\n1\n2\n0\n1\n", "5 labels for 4"),
        (b"0\n1\n2\n3\n", "label 3, but there are 3 classes"),
        (b"1\n2\n1\n2\n", "may be 0- or 1-based"),
        (b"0\n1\n2\n-1\n", "'-1'"),
        (b"cat\ndgo\ncat\ndog\n", "did you mean 'dog'"),
        (b"label\ndgo\ncat\ncat\ndog\n", "did you mean 'dog'"),
        (b"0,2\n1,0\n2,1\n3,0\n", "one label on each line"),
        ("кошка\n".encode("cp1251"), "Unicode text"),
        (None, "cannot read labels.txt"),
    ],
)
def test_read_labels_from_an_invalid_or_ambiguous_file_raises(content, message):
    if content is not None:
        Path("labels.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labels("labels.txt", 4, CLASS_NAMES)


FILE_NAMES = ["train/cat/1.jpg", "train/cat/é.jpg", "train/dog/1.jpg", "train/dog/2.jpg", "test/dog/2.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "train/cat/é.jpg,dog\ntrain/dog/2.jpg,cat\n",
        "file;label\r\n2.jpg;cat;\r\ne\u0301.jpg;dog;\r\n",
        "Corrections\n\nclass\timage\n0\t2\n1\tcat/é\n",
        ",file,label\n2,é.jpg,dog\n1,2.jpg,cat\n",
        "0,1\né.jpg,dog\n2.jpg,cat\n",
        "C:\\photos\\train\\cat\\é.jpg, dog\n./train/dog/2.jpg, cat",
        ",example,label,likeliest_other\n0,dog/2.jpg,cat,dog\n1,é.jpg,dog,cat\n",
    ],
)
def test_read_labels_by_file_from_any_table_format_matches_file_names(text):
    Path("labels.csv").write_text(text, encoding="utf-8-sig", newline="")
    assert read_labels_by_file("labels.csv", FILE_NAMES, 4, CLASS_NAMES) == {1: 1, 3: 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\ndog\ncat\ndog", "must name each label's file, as in 'train/cat/1.jpg,cat'"),
        ("1.jpg,cat", "1.jpg .matches train/cat/1.jpg and train/dog/1.jpg"),
        ("3.jpg,cat\n2.jpg,dog", "3.jpg .matches no image"),
        ("2.jpg,cat\ndog/2.jpg,dog", "has two labels"),
        ("9.jpg,Dog\n2.jpg,cat", "did you mean 'dog'"),
        ("1,2\n2,1", "the file column of labels.csv is ambiguous"),
        ("2.jpg,cat,dog", "exactly one must have the header 'label'"),
        ("é.jpg,cat\n2.jpg,", "a row without a label"),
        ("é.jpg,dgo\n2.jpg,cat", "did you mean 'dog'"),
    ],
)
def test_read_labels_by_file_from_an_invalid_or_ambiguous_table_raises(text, message):
    Path("labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_labels_by_file("labels.csv", FILE_NAMES, 4, CLASS_NAMES)


def test_read_labels_by_file_with_numeric_class_names_never_reads_indices():
    file_names, class_names = ["01/1.png", "05/5.png", "10/7.png"], ("01", "05", "10")
    Path("labels.csv").write_text("label,id\n5,7\n1,5")
    assert read_labels_by_file("labels.csv", file_names, 3, class_names) == {2: 1, 1: 0}
    Path("labels.csv").write_text("label,id\n0,7\n1,5")
    with pytest.raises(InputError, match="unknown class '0'"):
        read_labels_by_file("labels.csv", file_names, 3, class_names)


@pytest.mark.parametrize("is_zip", [False, True])
def test_read_labels_from_a_pytorch_file_gives_the_conversion(is_zip):
    Path("human.pt").write_bytes(content := pickle.dumps({"worse_label": [2, 0, 1, 0]}, 2))
    if is_zip:
        with zipfile.ZipFile("human.pt", "w") as archive:
            archive.writestr("archive/data.pkl", content)
    with pytest.raises(InputError, match=r"is a PyTorch or pickle file.*torch\.load\('human\.pt'"):
        read_labels("human.pt", 4, CLASS_NAMES)
