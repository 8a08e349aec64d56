import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxls.data.tabular.reading import read_table
from jaxls.errors import InputError

CLEAN = "size,note,kind\n1,é,cat\n2,,dog\n3,x,cat\n4,x,dog\n"
EXPECTED = {"size": ["1", "2", "3", "4"], "note": ["é", "", "x", "x"], "kind": ["cat", "dog", "cat", "dog"]}


def read_cells(content, name="table.csv", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(Path(name), **options)
    return {column: table.get_cells(column) for column in table.columns}


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "|"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Pets, by size\n\n" + CLEAN.replace(",", ";"),
        "Pets,,\nExported,2024-01-31,\n,,\n" + CLEAN,
        "\n" + CLEAN.replace("dog\n", "dog\n\n,,\n  \n"),
        "".join(f",{line},\n" for line in CLEAN.splitlines()),
        CLEAN.replace("cat\n", "cat,\n"),
        CLEAN.replace(",", " , ").replace("dog", '"dog"'),
        CLEAN.replace("3,x", "size,note,kind\n3,x"),
        "# " + CLEAN,
    ],
)
def test_read_table_as_people_save_it_gives_the_clean_cells(content, preview):
    assert read_cells(content, preview=preview) == EXPECTED


def test_read_table_that_is_compressed_gives_the_clean_cells():
    assert read_cells(gzip.compress(CLEAN.encode()), "table.csv.gz") == EXPECTED


def test_read_table_with_other_delimiters_and_line_breaks_in_cells_keeps_them():
    assert read_cells('tags,kind\na;b,cat\nc;d,"big,\ndog"\n') == {"tags": ["a;b", "c;d"], "kind": ["cat", "big,\ndog"]}


@pytest.mark.parametrize("content", ["1.5,cat\n2.5,dog\n3.5,cat\n", "a.png  cat\nb.png dog\nc.png fox\n"])
def test_read_table_without_a_header_keeps_the_first_row(content):
    cells = read_cells(content)
    assert (list(cells), cells["2"][:2]) == (["1", "2"], ["cat", "dog"])


def test_read_table_with_numeric_column_names_finds_the_header():
    assert list(read_cells("400,402,kind\n" + "1,2,cat\n3,4,dog\n" * 2)) == ["400", "402", "kind"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "5,5,x,cat\n", "line 6 of table.csv has 4 cells, but the table has 3 columns"),
        (CLEAN.replace("dog", '"dog', 1), "line 3 of table.csv has a misplaced or unclosed quote"),
        (CLEAN.encode("cp1252"), "line 2 of table.csv is not Unicode text"),
    ],
)
def test_read_table_that_is_ambiguous_names_the_line(content, message):
    with pytest.raises(InputError, match=message):
        read_cells(content)


def test_read_table_from_a_truncated_parquet_file_raises():
    pq.write_table(pa.table(EXPECTED), "table.parquet")
    with pytest.raises(InputError, match=r"cannot read table\.parquet"):
        read_cells(Path("table.parquet").read_bytes()[:-20], "table.parquet")


def test_read_table_that_unpacks_past_the_limit_raises(monkeypatch):
    monkeypatch.setattr("jaxls.data.tabular.table._get_max_bytes", lambda: 10_000)
    Path("table.csv.gz").write_bytes(gzip.compress(CLEAN.encode() * 1000))
    pq.write_table(pa.table({"zeros": [0] * 10_000}), "table.parquet")
    for name in ("table.csv.gz", "table.parquet"):
        with pytest.raises(InputError, match="the limit for this machine's memory"):
            read_table(Path(name))
