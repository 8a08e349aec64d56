"""Compares the test log-loss of a default comparison's best/ with that of untuned scikit-learn models, on real tables.

usage: python -m benchmarks.tables DIRECTORY

DIRECTORY is a clone of the GitHub repository jbrownlee/Datasets, which holds copies of these public tables.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxls

# The index of each table's label column.
TABLES = {
    "adult-all": -1,
    "phoneme": -1,
    "german": -1,
    "pima-indians-diabetes": -1,
    "mammography": -1,
    "winequality-red": -1,
    "abalone": 0,
    "ionosphere": -1,
    "breast-cancer": -1,
    "haberman": -1,
}
_TRAIN_FRACTION, _MAX_TRAIN_SIZE = 0.75, 8000


def split_table(path: Path, label_index: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the training and test rows of a table without a header. The labels are in the column `label`."""
    table = pd.read_csv(path, header=None, na_values="?").add_prefix("column_")
    table = table.rename(columns={table.columns[label_index]: "label"}).astype({"label": str})
    table = table.iloc[np.random.RandomState(0).permutation(len(table))]
    train_size = min(_MAX_TRAIN_SIZE, int(_TRAIN_FRACTION * len(table)))
    return table[:train_size], table[train_size:]


def score_peers(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """Returns the test log-loss of each peer, which has its default settings and the usual preprocessing."""
    scaler = make_column_transformer(
        (
            make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    peers = {
        "logistic_regression": make_pipeline(scaler, LogisticRegression(max_iter=1000)),
        "gradient_boosting": HistGradientBoostingClassifier(random_state=0),
    }
    features = pd.concat([train, test]).drop(columns="label")
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    losses = {}
    for name, peer in peers.items():
        probabilities = peer.fit(features[: len(train)], train["label"]).predict_proba(features[len(train) :])
        losses[name] = log_loss(test["label"], probabilities, labels=peer.classes_)
    return losses


def score_comparison(train: pd.DataFrame, test: pd.DataFrame, directory: Path) -> dict[str, Any]:
    """Runs or reopens a default comparison on `train` alone, and returns the log-loss of its best/ on `test`."""
    directory.mkdir(parents=True, exist_ok=True)
    train.to_csv(path := directory / "train.csv", index=False)
    command = [sys.executable, "-m", "jaxls.compare", f"--dataset={path}", f"--workdir={directory / 'comparison'}"]
    start_time = time.perf_counter()
    with (directory / "log.txt").open("w") as log:
        subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=True)
    seconds = time.perf_counter() - start_time
    run = jaxls.load_run(directory / "comparison")
    labels = list(map(run.class_names.index, test["label"]))
    probabilities = run(test.drop(columns="label"))
    settings = {name: run.description.settings[name] for name in ("model", "smoothing", "learning_rate")}
    return {"jaxls": log_loss(labels, probabilities, labels=range(len(run.class_names))), "seconds": seconds} | settings


def main() -> None:
    """Prints a line for each table, and writes results.json."""
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="a clone of jbrownlee/Datasets")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-tables"), help="the output directory")
    options = parser.parse_args()
    paths = {name: options.directory / f"{name}.csv" for name in options.tables}
    if missing_paths := [str(path) for path in paths.values() if not path.is_file()]:
        parser.error(f"no such files: {', '.join(missing_paths)}")
    results = {}
    for name, path in paths.items():
        train, test = split_table(path, TABLES[name])
        peer_losses, result = score_peers(train, test), score_comparison(train, test, options.out / name)
        excess = result["jaxls"] / min(peer_losses.values()) - 1
        results[name] = {"train_size": len(train), "test_size": len(test), **peer_losses, **result, "excess": excess}
        losses = ", ".join(f"{key} {results[name][key]:.3f}" for key in (*peer_losses, "jaxls"))
        print(
            f"{name}, {len(train):,} rows: {losses} ({result['model']}, {result['smoothing']}), {excess:+.1%}",
            flush=True,
        )
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    excesses = [result["excess"] for result in results.values()]
    print(
        f"Log-loss over the better peer's: {statistics.fmean(excesses):+.1%} on average, {max(excesses):+.1%} at worst"
    )


if __name__ == "__main__":
    main()
