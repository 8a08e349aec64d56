import gzip
from pathlib import Path

import openpyxl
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
        (CLEAN.replace("é", "кошка").encode("cp1251"), "line 2 of table.csv is not Unicode text"),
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


def test_read_table_in_windows_1252_gives_the_clean_cells():
    assert read_cells(CLEAN.encode("cp1252")) == EXPECTED


def test_read_table_from_a_spreadsheet_takes_the_largest_sheet():
    workbook = openpyxl.Workbook()
    workbook.active.append(["About these data"])
    sheet = workbook.create_sheet("data")
    for row in [["Pets"], [], list(EXPECTED), [1, "é", "cat"], [2.0, None, "dog"], [3, "x", "cat"], [4, "x", "dog"]]:
        sheet.append(row)
    workbook.save("saved.xlsx")
    assert read_cells(Path("saved.xlsx").read_bytes(), "table.xlsx") == EXPECTED
    with pytest.raises(InputError, match=r"cannot read table\.xlsx"):
        read_cells(CLEAN, "table.xlsx")


def test_read_table_counts_the_rows_that_it_skips():
    Path("table.csv").write_text("Pets\n" + CLEAN + ",,\n" + CLEAN)
    expected = "Rows skipped in table.csv: 1 above the table, 1 empty, 1 repeating the header"
    assert read_table(Path("table.csv")).notes == (expected,)


@pytest.mark.parametrize("last_note", ['"so it begins', '5 inch"'])
def test_read_table_with_stray_quotes_keeps_every_row_or_names_the_line(last_note):
    notes = ["a", '"so it begins', "b", "c", last_note, "d"]
    text = "size,note,kind\n" + "".join(f"{row},{note},cat\n" for row, note in enumerate(notes))
    assert read_cells(text.replace(",", "\t"))["note"] == notes
    with pytest.raises(InputError, match=r"line 3 of table\.csv has a misplaced or unclosed quote"):
        read_cells(text)


def test_read_table_from_r_has_row_names():
    cells = read_cells('"size" "kind"\n"1" 0.5 "cat"\n"2" 1.5 "big dog"\n')
    assert cells == {"Unnamed: 0": ["1", "2"], "size": ["0.5", "1.5"], "kind": ["cat", "big dog"]}


def test_read_table_with_doubled_tabs_keeps_the_columns():
    assert read_cells("1\t2\t0\n3\t\t4\t1\n5\t\t0\n")["2"] == ["2", "4", ""]


@pytest.mark.parametrize("first_row", ["1.5,teal,cat", "1.5,teal,fox"])
def test_read_table_whose_first_row_has_a_rare_value_has_no_header(first_row):
    assert read_cells(first_row + "\n1,red,cat\n2,red,dog" * 3)["2"][0] == "teal"


def test_read_table_from_json_lines_takes_nan_and_mixed_types():
    content = '{"a": NaN, "b": 1}\n\n{"a": 0.5, "b": "x", "c": true}\n'
    assert read_cells(content, "table.jsonl") == {"a": ["", "0.5"], "b": ["1", "x"], "c": ["", "true"]}
    with pytest.raises(InputError, match=r"line 4 of table\.jsonl is not a JSON object"):
        read_cells(content + "[1]", "table.jsonl")
