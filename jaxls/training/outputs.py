"""Writes the outputs that a run lacks after its last step."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxls.data.batch_plan import BatchPlan
from jaxls.errors import DamagedFileError
from jaxls.evaluation.extra_metrics import MetricFlags, add_extra_metrics
from jaxls.evaluation.final_metrics import compute_final_metrics, compute_predictions
from jaxls.evaluation.label_errors import list_label_errors
from jaxls.evaluation.metrics import compute_scaled_test_values
from jaxls.models.variables import ModelVariables
from jaxls.storage import schema
from jaxls.storage.pending_work import PendingWork
from jaxls.storage.workdir import Workdir
from jaxls.tracking.tracker import EpochRecord
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.network import Network
from jaxls.training.state import TrainState

_NLL_TOLERANCE = 0.02  # relative; enough for another precision


class TrainedModel(NamedTuple):
    """What the loop has just produced."""

    network: Network  # with a frozen backbone, the head alone
    variables: ModelVariables
    merged_variables: ModelVariables  # of the network that takes images
    known_logits: dict[str, np.ndarray]  # by split
    history: list[EpochRecord]
    compile_seconds: float


def write_state_outputs(workdir: Workdir, steps: CompiledSteps, state: TrainState) -> None:
    """Writes the files that need the final state, and not only the model."""
    soft_labels = steps.get_soft_labels(state)
    soft_labels = steps.compute_mean_targets(state) if soft_labels is None else soft_labels
    suspects = list_label_errors(state.margins, steps.network.evaluator, state.eval_variables, steps.network.dataset)
    workdir.write_training_outputs(soft_labels, suspects)


def write_model_outputs(
    workdir: Workdir,
    work: PendingWork,
    network: Network,
    trained: TrainedModel | None,
    plan: BatchPlan,
    metric_flags: MetricFlags,
    *,
    store_probe: bool,
    test_estimate: np.ndarray | None = None,
) -> dict[str, Any]:
    """Writes the model, the predictions and the result, and returns the result.

    Args:
        workdir: The run's.
        work: What it lacks.
        network: The network that takes images.
        trained: The model to write, or `None` to use the stored one.
        plan: For the throughput.
        metric_flags: The extra metrics to add.
        store_probe: Whether to store logits by which `load_run` can tell that the model's code has changed.
        test_estimate: If the model has trained on the test split, the (N, K) logits of models that have not.
    """
    result, legacy_names = work.result, network.template.list_legacy_names()
    is_new = trained is not None
    if trained is None:
        template = ModelVariables.from_model(network.template, network.normalization)
        variables = network.parallel.replicate(workdir.read_variables(template, legacy_names, verify=bool(result)))
        trained = TrainedModel(network, variables, variables, {}, workdir.read_history(), compile_seconds=0)
    arrays = schema.encode_arrays(trained.merged_variables, schema.VARIABLE_KEYS)
    if is_new:
        workdir.write_model_arrays(arrays)
        if result and result["params_sha256"] not in (
            schema.hash_params(arrays),
            schema.hash_params(arrays, legacy_names),
        ):
            result = None  # it describes weights that are lost

    model = (trained.network.evaluator, trained.variables, trained.network.dataset)
    predictions = workdir.read_predictions() if result and not work.needs_predictions else None
    if predictions is None:
        known_logits = trained.known_logits if test_estimate is None else {"test": test_estimate}
        predictions = compute_predictions(*model, known_logits)
        if (ensemble_logits := workdir.read_ensemble_logits()) is not None:
            predictions["test_logits_ensemble"] = ensemble_logits
    if result is None:
        result = compute_final_metrics(*model, predictions) | _compute_timings(trained, plan)
        result |= {"params_sha256": schema.hash_params(arrays), "measures": {}, "metric_settings": {}}
        if test_estimate is not None:
            result["test_source"] = "comparison"
        if not is_new:
            _check_against_history(result, trained.history, workdir)
    if store_probe and "probe_logits" not in result:
        stored_shape = network.dataset.train.input_spec.shape
        result["probe_logits"] = network.evaluator.compute_probe_logits(trained.merged_variables, stored_shape).tolist()
    result, predictions = add_extra_metrics(
        result, predictions, metric_flags, network.evaluator, trained.merged_variables, network.dataset
    )
    test_values, dataset = compute_scaled_test_values(predictions, result), network.dataset
    workdir.write_test_tables(test_values, dataset.test.get_names(), dataset.class_names)
    workdir.write_result(result, predictions)
    return result


def _check_against_history(metrics: dict[str, Any], history: list[EpochRecord], workdir: Workdir) -> None:
    """A model whose result is lost has no checksum, but it must score as the last epoch did."""
    for key in {"validation_nll", "test_nll"} & set(history[-1] if history else ()):
        if not math.isclose(metrics[key], history[-1][key], rel_tol=_NLL_TOLERANCE):
            raise DamagedFileError(f"{workdir.model} is damaged: its {key} is not that in {workdir.metrics}")


def _compute_timings(trained: TrainedModel, plan: BatchPlan) -> dict[str, float]:
    if not (history := trained.history):
        return {}
    warm_epochs, seconds = history[1:] or history, sum(epoch["seconds"] for epoch in history)
    warm_example_count = sum(plan.epoch_step_counts[-len(warm_epochs) :]) * plan.batch_size
    return {
        "images_per_second": warm_example_count / sum(epoch["seconds"] for epoch in warm_epochs),
        "train_seconds": seconds,
        "input_wait_fraction": sum(epoch["input_seconds"] for epoch in history) / seconds,
        "compile_seconds": trained.compile_seconds,
    }
