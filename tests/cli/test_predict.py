import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from numpy.testing import assert_allclose
from PIL import Image

import jaxls
from jaxls import predict
from jaxls.cli.command import run_command
from jaxls.errors import InputError
from jaxls.evaluation.metrics import log_probabilities
from jaxls.main import main

CLASS_NAMES = ["=red", "green", "آبی"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Returns a directory of images of mixed sizes, with a run in .run/ that crops them."""
    root = tmp_path_factory.mktemp("photos")
    for split, seed in (("train", 0), ("test", 1)):
        for index, (pixels, label) in enumerate(zip(*tiny.make_images_and_labels(60, seed, side=12), strict=True)):
            (directory := root / split / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((12 + index % 5, 14)).save(directory / f"{index}.png")
    flags = ["--model=tiny:Net", "--image_size=6", "--resize=8", "--batch_size=24", "--validation_fraction=0.2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLS_DATA_DIR", str(root / ".data"))
        assert run_command(main, [*flags, "--epochs=4", f"--dataset={root}", f"--workdir={root}/.run"]) == 0
    return root


def test_predict_on_the_test_split_matches_the_stored_accuracy_and_nll(image_directory, capsys):
    assert (
        run_command(predict.main, [f"--workdir={image_directory}/.run", "--format=csv", f"{image_directory}/test"]) == 0
    )
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    result = json.loads((image_directory / ".run/result.json").read_text())
    assert {row["class"] for row in rows} == {"'=red", "green", "آبی"}
    ranks = [
        [row[f"class{rank}"].lstrip("'") for rank in ("", "_2", "_3")].index(Path(row["image"]).parent.name)
        for row in rows
    ]
    assert np.mean(np.equal(ranks, 0)) == result["test_accuracy"]
    label_probabilities = [
        float(row["probability" + ("", "_2", "_3")[rank]]) for row, rank in zip(rows, ranks, strict=True)
    ]
    assert -np.log(label_probabilities).mean() == pytest.approx(result["test_nll_scaled"], rel=1e-3)


def test_predict_prints_a_table_or_writes_a_new_csv_file(image_directory, capsys):
    arguments = [f"--workdir={image_directory}/.run", "--top=1", f"{image_directory}/test/green/1.png"]
    assert run_command(predict.main, arguments) == 0
    assert capsys.readouterr().out.split()[:4] == ["image", "class", "probability", arguments[-1]]
    assert run_command(predict.main, [*arguments, "--csv=out.csv"]) == 0
    assert Path("out.csv").read_text(encoding="utf-8-sig").startswith("image,class,probability\n")
    assert run_command(predict.main, [*arguments, "--csv=out.csv"]) == 2


def test_predictor_on_paths_images_and_arrays_gives_the_same_probabilities(image_directory):
    predictor, path = jaxls.load_run(image_directory / ".run"), image_directory / "test/green/1.png"
    assert predictor.class_names == CLASS_NAMES
    with Image.open(path) as image:
        pixels = np.asarray(image)
        for inputs in (path, [image], [pixels], pixels[None], pixels.transpose(2, 0, 1)[None] / 255):
            assert_allclose(predictor(inputs), predictor([str(path)]), atol=1e-6)
    with pytest.raises(InputError, match="one image"):
        predictor(pixels)


def test_predictor_on_a_list_an_archive_and_parquet_matches_the_files(image_directory):
    predictor = jaxls.load_run(image_directory / ".run")
    paths = sorted(shutil.copytree(image_directory / "test/green", Path("new/test_images")).iterdir())
    shutil.copytree(image_directory / "train/green", "new/train_images")
    Path("new/test.csv").write_text("id\n" + "".join(f"{path.stem}\n" for path in paths))
    pq.write_table(pa.table({"image": [{"bytes": path.read_bytes(), "path": None} for path in paths]}), "new.parquet")
    for name in ("new/test.csv", "new.parquet", shutil.make_archive("new", "zip", "new/test_images")):
        assert_allclose(predictor(name), predictor(paths), atol=1e-6)


def test_predictor_on_test_arrays_matches_the_stored_accuracy(reference_run):
    images, labels = tiny.make_images_and_labels(101, seed=1)
    accuracy = np.mean(jaxls.load_run(reference_run)(images).argmax(1) == labels)
    assert accuracy == tiny.read_run(reference_run)[0]["test_accuracy"]


def test_predictor_gives_an_image_the_same_logits_alone_and_in_any_chunk(reference_run, monkeypatch):
    monkeypatch.setattr("jaxls.inference.image_inputs._MAX_CHUNK_PIXELS", 1)
    predictor, images = jaxls.load_run(reference_run), tiny.make_images_and_labels(101, seed=1)[0]
    expected = np.load(reference_run / "predictions.npz")["test_logits"]
    for count in (1, 17):
        assert_allclose(predictor.compute_logits(list(images[:count])), expected[:count], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workdir=RUN", "a run and at least one input are required"),
        ("--workdir=RUN missing", "no such image or directory: missing"),
        ("--workdir=. a.png", "holds no run"),
        ("--workdir=RUN .", "cannot read 2 of the images: a.png"),
    ],
)
def test_predict_with_invalid_input_prints_one_line(reference_run, arguments, message, capsys):
    for name in ("a.png", "b.jpg"):
        Path(name).write_text("not an image")
    assert run_command(predict.main, arguments.replace("RUN", str(reference_run)).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_predictor_of_a_10_bit_run_scales_a_dark_image_by_the_training_range():
    images, labels = tiny.make_images_and_labels(48)
    images = images[..., 0] // np.uint16(1 + 9 * (labels == 0)[:, None, None]) * 4  # class 0 stays under 256
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        (directory := Path("scans", "test" if index < 3 else "train", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    arguments = ["--dataset=scans", "--model=tiny:GrayNet", "--batch_size=24", "--epochs=2", "--workdir=run"]
    assert run_command(main, arguments) == 0
    predictor = jaxls.load_run("run")
    expected = np.exp(log_probabilities(np.load("run/predictions.npz")["test_logits"][:1], predictor.temperature))
    with Image.open("scans/test/0/0.png") as image:
        for inputs in ("scans/test/0/0.png", image, images[:1], [images[0]]):
            assert_allclose(predictor(inputs), expected, atol=1e-5)
