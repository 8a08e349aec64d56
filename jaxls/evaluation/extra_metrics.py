"""The metrics that flags may add to a complete run. Each is stored with the settings that it was computed with."""

from collections.abc import Mapping
from typing import Any

from jaxls import files
from jaxls.data.dataset import Dataset
from jaxls.data.prepare import read_votes
from jaxls.evaluation.attacks import ATTACKS, AttackConfig, compute_attacked_accuracy
from jaxls.evaluation.evaluator import Evaluator
from jaxls.evaluation.metrics import METRICS, Predictions, reduce_metrics
from jaxls.evaluation.per_example import compute_per_example_metrics
from jaxls.evaluation.scores import compute_vote_cross_entropy
from jaxls.evaluation.tta import compute_tta_logits
from jaxls.models.variables import ModelVariables

_TTA_KEY, _VOTES_KEY = METRICS["error_tta"].key, METRICS["human_cross_entropy"].key
_ATTACK_KEYS = {"fgsm": METRICS["error_fgsm"].key, "pgd": METRICS["error_pgd"].key}
_ATTACK_FLAGS = {
    "fgsm": ("attack_epsilon", "attack_examples"),
    "pgd": ("attack_epsilon", "attack_examples", "attack_steps", "attack_step_size"),
}

type MetricFlags = Mapping[str, Any]  # the flags that ask for extra metrics, by name
type MetricSettings = dict[str, dict[str, Any]]  # by the metric's key


def list_metric_settings(flags: MetricFlags) -> MetricSettings:
    settings: MetricSettings = {
        key: {} for key, flag in ((_TTA_KEY, "tta"), (_VOTES_KEY, "human_votes")) if flags.get(flag)
    }
    return settings | {
        _ATTACK_KEYS[attack]: {name: flags[name] for name in _ATTACK_FLAGS[attack]} for attack in _list_attacks(flags)
    }


def list_pending_metrics(flags: MetricFlags, result: Mapping[str, Any] | None) -> MetricSettings:
    """Returns the metrics that `flags` ask for and that `result` lacks, or has with other settings or votes."""
    requested, stored = list_metric_settings(flags), result["metric_settings"] if result else {}
    if _VOTES_KEY in requested:
        requested[_VOTES_KEY] = {"votes_checksum": files.compute_checksum(files.resolve_path(flags["human_votes"]))}
    return {key: settings for key, settings in requested.items() if stored.get(key) != settings}


def merge_metric_flags(stored: MetricFlags, new: MetricFlags) -> dict[str, Any]:
    """Returns the flags that ask for the metrics of both."""
    attacks = sorted({*_list_attacks(stored), *_list_attacks(new)})
    return {**stored, **new} | ({"attacks": ",".join(attacks)} if attacks else {})


def add_extra_metrics(
    result: dict[str, Any],
    predictions: Predictions,
    flags: MetricFlags,
    evaluator: Evaluator,
    variables: ModelVariables,
    dataset: Dataset,
) -> tuple[dict[str, Any], Predictions]:
    """Returns `result` and `predictions` with the pending metrics. A replaced value moves to `replaced_metrics`.

    `evaluator`, `variables` and `dataset` are those of the whole network, which takes images.
    """
    pending, stored = list_pending_metrics(flags, result), result["metric_settings"]
    logits = predictions["test_logits"]
    values: dict[str, float] = {}
    if _TTA_KEY in pending | stored and "test_logits_tta" not in predictions:
        predictions = predictions | {"test_logits_tta": compute_tta_logits(evaluator, variables, dataset.test, logits)}
    if _TTA_KEY in pending:
        values |= reduce_metrics(
            compute_per_example_metrics(predictions["test_logits_tta"], dataset.test.labels), "tta"
        )
    if _VOTES_KEY in pending:
        values[_VOTES_KEY] = compute_vote_cross_entropy(logits, read_votes(flags["human_votes"], dataset))
    for attack, key in _ATTACK_KEYS.items():
        if key in pending:
            config = AttackConfig(flags["attack_epsilon"], flags["attack_steps"], flags["attack_step_size"])
            sample = dataset.test.stratified_split(flags["attack_examples"])[0]
            values[key] = compute_attacked_accuracy(ATTACKS[attack], config, evaluator, variables, sample)
    if replaced := [{key: result[key], **stored[key]} for key in pending if key in stored]:
        result = result | {"replaced_metrics": result.get("replaced_metrics", []) + replaced}
    records = {"metric_settings": stored | pending, "measures": merge_metric_flags(result["measures"], flags)}
    return result | values | records, predictions


def _list_attacks(flags: MetricFlags) -> list[str]:
    return list(filter(None, flags.get("attacks", "").split(",")))
