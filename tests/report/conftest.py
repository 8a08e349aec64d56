import numpy as np
import pytest

from jaxls.comparison.results import ComparisonResults, Run, SoftLabels
from jaxls.evaluation.calibration import fit_temperature
from jaxls.evaluation.metrics import compute_metrics


def create_run(method, seed, margin, logit_scale, num_classes, num_examples, has_validation):
    """Returns a synthetic run. A larger `margin` lowers its error, and `logit_scale` changes only its calibration."""
    shared_generator, run_generator = np.random.default_rng(0), np.random.default_rng([seed, *method.encode()])
    labels = shared_generator.permutation(2 * num_examples) % num_classes
    shape = (2 * num_examples, num_classes)
    noise = 0.9 * shared_generator.normal(size=shape) + 0.436 * run_generator.normal(size=shape)
    one_hot_labels = labels[:, None] == np.arange(num_classes)[None]
    logits = (logit_scale * margin * (margin * one_hot_labels + noise)).astype(np.float32)
    (test_logits, validation_logits), (test_labels, validation_labels) = np.split(logits, 2), np.split(labels, 2)

    result = {f"test_{key}": value for key, value in compute_metrics(test_logits, test_labels).items()}
    result |= {"images_per_second": run_generator.uniform(9e4, 1e5), "train_seconds": 4.2}
    result["test_accuracy_pgd"] = run_generator.random() / 9
    if has_validation:
        validation_metrics = compute_metrics(validation_logits, validation_labels)
        result |= {f"validation_{key}": value for key, value in validation_metrics.items()}
        result["temperature"] = fit_temperature(validation_logits[:500], validation_labels[:500])
        scaled_metrics = compute_metrics(test_logits / result["temperature"], test_labels)
        result |= {"test_ece_scaled": scaled_metrics["ece"], "test_nll_scaled": scaled_metrics["nll"]}
    split = "validation" if has_validation else "test"
    history = [
        {"epoch": epoch, "train_loss": 2 / epoch + 1 - logit_scale, "train_nll": 2 / epoch, "train_accuracy": epoch / 8}
        | {f"{split}_nll": result["test_nll"] + 8 / epoch**0.2 - 5.27, f"{split}_accuracy": 0.9 - 0.5 / epoch}
        for epoch in range(1, 9)
    ]
    predictions = {"test_logits": test_logits, "test_labels": test_labels}
    predictions |= {"features": test_logits[:1000], "feature_labels": test_labels[:1000]}

    def read_soft_labels(class_indices):
        one_hot = np.eye(len(class_indices))
        if not method.startswith("ols"):
            return SoftLabels(0.9 * one_hot + 0.1 / num_classes if method.startswith("uniform") else one_hot, {})
        learned = run_generator.dirichlet(np.full(len(class_indices), 0.5), len(class_indices))
        by_epoch = {epoch - 1: learned / epoch + (1 - 1 / epoch) * one_hot for epoch in range(2, 10)}
        return SoftLabels(by_epoch[8], by_epoch)

    return Run(method, seed, result, history, lambda: predictions, read_soft_labels)


def create_comparison(
    methods, num_seeds=3, num_classes=10, num_examples=1000, has_validation=True, diverged=(), **fields
):
    """`methods` maps a spec to (margin, logit_scale), or an entry to such a mapping for its candidates."""
    entries = {
        entry: [
            Run(method, seed, None, [], None, None)
            if (method, seed) in diverged
            else create_run(method, seed, *parameters, num_classes, num_examples, has_validation)
            for method, parameters in (candidates if isinstance(candidates, dict) else {entry: candidates}).items()
            for seed in range(num_seeds)
        ]
        for entry, candidates in methods.items()
    }
    defaults = {
        "class_names": [f"class {index}" for index in range(num_classes)],
        "title": "speednet on cifar10",
        "flags": "--seeds=3\n--methods=hard\n",
        "hardware": "1 × CPU",
    }
    return ComparisonResults(entries, **defaults | fields)


@pytest.fixture
def make_comparison():
    return create_comparison
