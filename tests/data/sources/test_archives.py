import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from jaxls.data.sources import archives
from jaxls.data.sources.registry import find_input_kind, load_dataset
from jaxls.errors import InputError


def write_zip(members, name="set.zip"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return name


def write_tar(name, content=b"", **attributes):
    member = tarfile.TarInfo(name)
    for attribute, value in {"size": len(content), **attributes}.items():
        setattr(member, attribute, value)
    with tarfile.open("set.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return "set.tar.gz"


def list_entries():
    return sorted(path.parent for path in Path("data/decoded/archives").glob("*/files"))


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_load_archive_matches_the_directory(archive_format, write_images):
    write_images("train/cat", "train/گربه", "test/cat")
    os.link("photos/train/cat/0.png", "photos/train/cat/5.png")
    Path("photos/train/cat/6.png").symlink_to("1.png")
    name = shutil.make_archive("set", archive_format, ".", "photos")
    assert find_input_kind(name) == "image"
    assert load_dataset(name).compute_fingerprints() == load_dataset("photos").compute_fingerprints()


def test_load_archive_with_backslashes_and_macos_metadata_reads_the_classes(write_images):
    write_images("cat", "dog")
    members = {"\\".join(path.parts): path.read_bytes() for path in Path("photos").rglob("*.png")}
    assert load_dataset(write_zip(members | {"__MACOSX/photos/cat/._0.png": b""})).class_names == ("cat", "dog")


def test_load_archive_of_tables_reads_vectors_and_names_the_archive_in_notes():
    name = write_zip({"train.csv": "x,kind\n" + "1,a\n2,b\n" * 5, "test.csv": "x\n1\n"})
    assert find_input_kind(name) == "vector"
    assert "Ignored unlabeled split: set.zip/test.csv" in load_dataset(name).notes


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: write_zip({"../../../../../escaped": b""}), "points outside the archive"),
        (lambda: write_tar("../../../../../escaped"), "points outside the archive"),
        (lambda: write_tar(os.path.abspath("escaped")), "points outside the archive"),
        (lambda: write_tar("link", type=tarfile.SYMTYPE, linkname=os.path.abspath("set.tar.gz")), "has the link"),
        (lambda: write_zip({"zeros": bytes(10**6)}), "unpacks to over"),
        (lambda: write_tar("zeros", bytes(10**6)), "unpacks to over"),
    ],
)
def test_load_archive_that_is_unsafe_raises_and_leaves_nothing(write, message, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(InputError, match=message):
        load_dataset(write())
    assert (list_entries(), Path("escaped").exists()) == ([], False)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_load_archive_that_is_truncated_raises(archive_format, write_images):
    write_images("cat", "dog", count=20)
    path = Path(shutil.make_archive("set", archive_format, "photos"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 // 512 * 512 + 100])
    with pytest.raises(InputError, match="truncated or corrupt"):
        load_dataset(str(path))


@pytest.mark.parametrize("replacement", [b"", b"?" * 512])
def test_load_tar_with_a_missing_or_damaged_header_raises(replacement, write_images):
    write_images("cat", "dog")
    path = Path(shutil.make_archive("set", "tar", "photos"))
    with tarfile.open(path) as archive:
        offset, content = archive.getmembers()[-1].offset, path.read_bytes()
    path.write_bytes(content[:offset] + (replacement and replacement + content[offset + 512 :]))
    with pytest.raises(InputError, match="no end marker"):
        load_dataset(str(path))


def test_load_archive_past_the_cache_size_evicts_only_entries_of_finished_processes(monkeypatch):
    monkeypatch.setenv("JAXLS_CACHE_GB", "0")
    names = [write_zip({"train.csv": "x,label\n" + "1,a\n2,b\n" * 5}, f"{index}.zip") for index in range(3)]
    for name in names[:2]:
        load_dataset(name)
    assert len(list_entries()) == 2
    monkeypatch.setattr("psutil.pid_exists", lambda pid: False)
    load_dataset(names[2])
    assert len(list_entries()) == 1
