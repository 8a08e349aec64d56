import functools
import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxls.data.sources import cifar
from jaxls.data.sources.registry import load_dataset
from jaxls.errors import InputError

RECORDS = {
    name: np.random.default_rng(seed).integers(10, size=(4, 3073), dtype=np.uint8)
    for seed, name in enumerate(cifar.RELEASES["cifar10"].batch_sha1)
}


def patch_release(monkeypatch, name, **changes):
    monkeypatch.setitem(cifar.RELEASES, name, cifar.RELEASES[name]._replace(**changes))


def compute_checksums(records):
    return {name: hashlib.sha1(rows).hexdigest() for name, rows in records.items()}


@pytest.fixture(autouse=True)
def _patch_checksums(monkeypatch):
    patch_release(monkeypatch, "cifar10", batch_sha1=compute_checksums(RECORDS))


def write_batches(directory, encode, suffix=""):
    Path(directory).mkdir(parents=True)
    for name, rows in RECORDS.items():
        Path(directory, name + suffix).write_bytes(encode(rows))
    return Path(directory)


def write_binary(directory="data/cifar-10-batches-bin"):
    return write_batches(directory, np.ndarray.tobytes, ".bin")


def write_archive(directory="data"):
    source = write_binary(f"{directory}/cifar-10-batches-bin")
    with tarfile.open(path := Path(directory, "cifar-10-binary.tar.gz"), "w:gz") as archive:
        archive.add(source, source.name)
    shutil.rmtree(source)
    return path


def pickle_as_python_2(rows):
    def encode_string(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x04M\x00\x0c\x86"
    array += dtype + b"\x89" + encode_string(rows[:, 1:].tobytes()) + b"tb"
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in rows[:, 0]) + b"e"
    return b"\x80\x02}(" + encode_string(b"data") + array + encode_string(b"labels") + labels + b"u."


def make_pickler(protocol, order="C"):
    return lambda rows: pickle.dumps({b"labels": rows[:, 0].tolist(), b"data": rows[:, 1:].copy(order)}, protocol)


def assert_loads(data_dir=None):
    dataset = load_dataset("cifar10", data_dir)
    assert dataset.train.read_inputs().shape == (20, 32, 32, 3)
    assert_array_equal(dataset.train.labels[4:8], RECORDS["data_batch_2"][:, 0])
    assert_array_equal(dataset.test.read_inputs()[:, 2, 5, 1], RECORDS["test_batch"][:, 1 + 1024 + 2 * 32 + 5])


@pytest.mark.parametrize("write_copy", [write_binary, write_archive])
def test_load_cifar_with_a_copy_in_or_at_data_dir_reads_it(write_copy):
    path = write_copy()
    assert_loads()
    assert_loads(str(path))


@pytest.mark.parametrize("encode", [pickle_as_python_2, make_pickler(2), make_pickler(4, "F"), make_pickler(5)])
@pytest.mark.parametrize("directory", ["cifar-10-batches-py", "cifar-10-batches-py-target/cifar-10-batches-py"])
def test_load_cifar_from_a_torchvision_or_keras_directory_reads_the_pickles(encode, directory):
    write_batches(f"data/{directory}", encode)
    assert_loads()


@pytest.mark.parametrize(("directory", "suffix"), [("cifar-100-binary", ".bin"), ("cifar-100-python", "")])
def test_load_cifar_for_cifar100_uses_the_fine_labels(directory, suffix, monkeypatch):
    train, test = np.random.default_rng(0).integers(100, size=(2, 4, 3074), dtype=np.uint8)
    records = {"train": train, "test": test}
    patch_release(monkeypatch, "cifar100", batch_sha1=compute_checksums(records))
    Path("data", directory).mkdir(parents=True)
    for name, rows in records.items():
        fields = {b"coarse_labels": rows[:, 0].tolist(), b"fine_labels": rows[:, 1].tolist(), b"data": rows[:, 2:]}
        Path("data", directory, name + suffix).write_bytes(rows.tobytes() if suffix else pickle.dumps(fields))
    dataset = load_dataset("cifar100")
    assert (len(dataset.class_names), dataset.class_names[26], dataset.class_names[99]) == (100, "crab", "worm")
    assert_array_equal(dataset.train.labels, train[:, 1])
    assert_array_equal(dataset.test.read_inputs(), test[:, 2:].reshape(4, 3, 32, 32).transpose(0, 2, 3, 1))


def test_load_cifar_with_a_malicious_pickle_raises_without_executing_it():
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, ("created",)

    write_batches("data/cifar-10-batches-py", lambda rows: pickle.dumps(MkdirPayload()))
    with pytest.raises(InputError, match=r"data_batch_1 .* refers to .*mkdir"):
        assert_loads()
    assert not Path("created").exists()


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-1000], lambda content: content[:999] + b"?" + content[1000:]]
)
@pytest.mark.parametrize(
    "write_copy",
    [
        lambda: write_binary() / "data_batch_3.bin",
        lambda: write_batches("data/cifar-10-batches-py", make_pickler(4)) / "test_batch",
        write_archive,
    ],
)
def test_load_cifar_with_a_damaged_file_names_and_keeps_it(write_copy, damage):
    path = write_copy()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} is truncated or corrupt"):
        assert_loads()
    assert path.exists()


def test_load_cifar_with_a_missing_batch_names_it():
    (write_binary() / "data_batch_4.bin").unlink()
    with pytest.raises(InputError, match="is missing data_batch_4"):
        assert_loads()


@pytest.fixture
def download_server(monkeypatch):
    """Serves the archive on loopback."""
    archive = write_archive("published")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent.absolute())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(cifar, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        patch_release(monkeypatch, "cifar10", archive_sha256=hashlib.sha256(archive.read_bytes()).hexdigest())
        server.archive = archive
        yield server
        server.shutdown()


def test_load_cifar_without_a_copy_downloads_once_with_a_progress_bar(download_server, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert_loads()
    assert "100%" in capsys.readouterr().err
    assert os.listdir("data") == ["cifar-10-binary.tar.gz"]
    download_server.archive.unlink()
    assert_loads()


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda server: server.archive.write_bytes(server.archive.read_bytes()[:500]), "wrong checksum"),
        (lambda server: server.archive.unlink(), "cannot download"),
        (lambda server: (server.shutdown(), server.server_close()), "cannot download"),
    ],
)
def test_load_cifar_after_a_failed_download_leaves_no_file_and_names_the_destination(
    download_server, inject_fault, message
):
    inject_fault(download_server)
    with pytest.raises(InputError, match=f"{message}.* manually to .*data.cifar-10-binary.tar.gz"):
        assert_loads()
    assert os.listdir("data") == []
