"""States a summary's conclusions in sentences. Method specs are in backticks, because they contain commas."""

from collections.abc import Sequence

from jaxls.comparison.formatting import format_bound, format_difference, format_interval, format_value
from jaxls.comparison.results import MethodSummary, MetricSummary, Summary
from jaxls.comparison.statistics import BETTER, EQUIVALENT, MORE_SEEDS, UNDETECTABLE, WORSE
from jaxls.evaluation.metrics import METRICS

_MAX_LISTED_METHODS = 3
_METRIC_NOUNS = {"error": "error", "balanced_error": "balanced error", "nll_scaled": "calibrated NLL"}
_CALIBRATION_PREFIXES = {"ece": "Calibration error is", "ece_scaled": "After temperature scaling it is"}
_FINDING_PREFIXES = {
    WORSE: "It is worse for",
    BETTER: "It is better for",
    EQUIVALENT: "It is equivalent for",
    UNDETECTABLE: "No detectable difference for",
    None: "There is no interval for",
}


def recommend_method(summary: Summary) -> MethodSummary | None:
    """Returns the best row among those that beat the baseline on the summary's metric, or else the baseline's.

    The result is `None` if nothing could be compared, and is never a method that diverged.
    """
    if (metric_name := summary["metric"]) not in summary["measures"]:
        return None
    baseline, alternatives = summary["methods"][0], _list_alternatives(summary)
    if better := _filter_by_finding(alternatives, metric_name, BETTER):
        return better[0]
    has_findings = any(_get_stats(row, metric_name)["finding"] for row in alternatives)
    return baseline if has_findings and not baseline["diverged_seeds"] else None


def format_verdict(summary: Summary) -> list[str]:
    """Returns paragraphs on the summary's metric, the model, calibration and divergence. The first recommends."""
    if summary["metric"] not in summary["measures"]:
        return ["Every run diverged. Lower the learning rate and try again."]
    paragraphs = (
        *_describe_metric(summary),
        _describe_shared_groups(summary),
        _describe_rate(summary),
        _describe_model(summary),
        _describe_best(summary),
        *_describe_calibration(summary),
        _describe_divergence(summary),
    )
    return [text for text in paragraphs if text]


def _describe_metric(summary: Summary) -> list[str]:
    baseline, alternatives, metric = summary["methods"][0], _list_alternatives(summary), summary["metric"]
    name, value, noun = _format_name(baseline), _format_mean(baseline, metric), _METRIC_NOUNS[metric]
    lowest = ""
    if alternatives:
        best = alternatives[0]
        lowest = f"{_format_name(best)} has the lowest mean {noun} of the others, {_format_mean(best, metric)}."
    if _get_stats(baseline, metric)["mean"] is None:
        return [f"The baseline {name} diverged, so nothing could be compared. Put another method first.", lowest]
    if not alternatives:
        reason = "No other method finished every seed" if len(summary["methods"]) > 1 else "It is the only method"
        return [f"{name} has a test {noun} of {value}. {reason}, so none is compared."]
    better, worse, equivalent, undecided = (
        _filter_by_finding(alternatives, metric, each) for each in (BETTER, WORSE, EQUIVALENT, UNDETECTABLE)
    )
    if not (better or worse or equivalent or undecided):
        headline = "One seed cannot separate a difference from noise. Run more: five is a good start."
        if summary["test_groups"] == 1:
            headline = "The test examples are all of one group, which cannot separate a difference from noise."
        return [headline, f"{name} has a test {noun} of {value}. {lowest}"]
    details = [_describe_equivalence(equivalent, name, metric)] if equivalent else []
    details += [f"The {noun} is higher than with {name} for {_format_names(worse, metric)}."] if worse else []
    if better:
        best, *others = better
        if others:
            names = _format_names(others, metric)
            details.insert(0, f"The {noun} is also lower for {names}; the data may not tell the best apart.")
        if undecided:
            remedy = _get_stats(undecided[0], metric)["would_help"]
            details.append(
                f"There is no detectable difference for {_format_names(undecided)}; {remedy} would help most."
            )
        headline = (
            f"Use {_format_name(best)}: its test {noun} is {_format_mean(best, metric)}, against {value} for {name}."
        )
        return [headline, " ".join([f"That is {_describe_difference(best, metric)}.", *details])]
    if not undecided:
        recommendation = "" if baseline["diverged_seeds"] else f"Keep {name}. "
        verb = "improves on" if equivalent else "matches"
        return [f"{recommendation}No method {verb} the baseline's test {noun} of {value}.", " ".join(details)]
    names = _format_names(undecided, metric)
    headline = f"There is no detectable difference in test {noun} between {name} ({value}) and {names}."
    return [headline, " ".join([_format_advice(undecided[0], metric), *details])]


def _describe_equivalence(rows: Sequence[MethodSummary], baseline_name: str, metric_name: str) -> str:
    bound = format_bound(METRICS[metric_name], [_get_stats(row, metric_name) for row in rows])
    return f"{_format_names(rows)} {'is' if len(rows) == 1 else 'are'} equivalent to {baseline_name} within {bound}."


def _describe_shared_groups(summary: Summary) -> str:
    if not (counts := summary["shared_group_examples"]):
        return ""
    examples = _join_with_and([f"{count:,} {name}" for name, count in counts.items()])
    effect = "The test metrics may be better than those on new groups"
    if "test" not in counts:
        effect = "Tuning and calibration may favor a model that memorizes"
    return (
        f"Your splits share groups: {examples} examples have a copy or a member of their group in training. {effect}. "
        "Given the data as one split, jaxls keeps each group together."
    )


def _describe_model(summary: Summary) -> str:
    scores, model = summary["model_scores"], summary["model"]
    if model not in scores:
        return ""
    others = _join_with_and([f"{score:.3f} for `{name}`" for name, score in scores.items() if name != model] or [""])
    text = f"The model is `{model}`: its calibrated NLL on validation data is {scores[model]:.3f}"
    text += f", against {others}." if others else ", and the other diverged."
    if (count := summary["fold_models"].count(model)) < summary["folds"]:
        text += f" Each fold was tested with its own choice, which was `{model}` in {count} of {summary['folds']}."
    return text


def _describe_rate(summary: Summary) -> str:
    if summary["tuned"] or (rate := summary["methods"][0]["learning_rate"]) is None:
        return ""
    return (
        f"This holds at the learning rate {rate:g} only, and another may reverse it; --tune gives each method its own."
    )


def _describe_best(summary: Summary) -> str:
    if not (best := summary["best"]):
        return ""
    data = "all the examples" if best["trains_on_test_examples"] else "all the training examples"
    source = "cross-validated" if summary["folds"] > 1 else "test"
    correction = ", corrected for having chosen the method" if best["is_corrected_for_selection"] else ""
    estimate = "estimate" if "test" in summary["shared_group_examples"] else "unbiased estimate"
    return (
        f"The model in best/ is `{best['method']}` at rate {best['learning_rate']:g}, trained on {data}. "
        f"The {estimate} of its error is {best['estimated_error']:.2%}: the {source} error{correction}."
        + " It comes from models with less training data, so best/ may do slightly better."
        * best["trains_on_test_examples"]
    )


def _format_advice(row: MethodSummary, metric_name: str) -> str:
    stats = _get_stats(row, metric_name)
    if stats["seeds_needed"]:
        advice = f"More seeds would help: if that gap is real, about {stats['seeds_needed']} in all could show it."
    elif stats["would_help"] == MORE_SEEDS:
        advice = "More seeds would narrow the interval most, though a gap this small may need more test data too."
    else:
        advice = "More test data would narrow the interval; more seeds would do little."
    return f"{_format_name(row)} has {_describe_difference(row, metric_name)}. {advice}"


def _describe_calibration(summary: Summary) -> list[str]:
    baseline, alternatives = summary["methods"][0], _list_alternatives(summary)
    if _get_stats(baseline)["mean"] is None:
        return []
    recommended = recommend_method(summary)
    paragraphs: list[str] = []
    for metric_name, metric_prefix in _CALIBRATION_PREFIXES.items():
        if metric_name not in summary["measures"]:
            break
        # A long list is truncated, so the recommended method comes first, and then the largest differences.
        sorted_rows = sorted(
            alternatives,
            key=lambda row: (row is not recommended, -abs(_get_stats(row, metric_name)["difference"] or 0)),
        )
        sentences = [f"{metric_prefix} {_format_mean(baseline, metric_name)} for {_format_name(baseline)}."]
        for finding, prefix in _FINDING_PREFIXES.items():
            if rows := _filter_by_finding(sorted_rows, metric_name, finding):
                sentences.append(f"{prefix} {_format_names(rows, metric_name)}.")
        paragraphs.append(" ".join(sentences))
    return paragraphs


def _describe_divergence(summary: Summary) -> str:
    diverged = [
        f"`{candidate['method']}` ({len(candidate['diverged_seeds'])} of {len(summary['seeds'])} seeds)"
        for row in summary["methods"]
        for candidate in ([row] if row["fold_choices"] else row["candidates"])
        if candidate["diverged_seeds"]
    ]
    if not diverged:
        return ""
    return f"Diverged, and so not recommended: {_join_with_and(diverged)}. Means cover only the seeds that finished."


def _describe_difference(row: MethodSummary, metric_name: str) -> str:
    metric, stats = METRICS[metric_name], _get_stats(row, metric_name)
    difference, interval = format_difference(metric, stats["difference"]), format_interval(metric, stats)
    return f"a difference of {difference}{' points' * metric.is_fraction} (95% interval {interval})"


def _list_alternatives(summary: Summary) -> list[MethodSummary]:
    """Returns the methods other than the baseline that finished every seed, best first."""
    rows = [row for row in summary["methods"][1:] if not row["diverged_seeds"]]
    return sorted(rows, key=lambda row: _get_stats(row, summary["metric"])["mean"])


def _filter_by_finding(rows: Sequence[MethodSummary], metric_name: str, finding: str | None) -> list[MethodSummary]:
    return [row for row in rows if _get_stats(row, metric_name)["finding"] == finding]


def _get_stats(row: MethodSummary, metric_name: str = "error") -> MetricSummary:
    return row["measures"][metric_name]


def _format_mean(row: MethodSummary, metric_name: str = "error") -> str:
    return format_value(METRICS[metric_name], _get_stats(row, metric_name)["mean"])


def _format_name(row: MethodSummary) -> str:
    return f"`{row['method']}`"


def _format_names(rows: Sequence[MethodSummary], metric_name: str | None = None) -> str:
    names = [_format_name(row) + (f" ({_format_mean(row, metric_name)})" if metric_name else "") for row in rows]
    if len(names) > _MAX_LISTED_METHODS:
        names[_MAX_LISTED_METHODS - 1 :] = [f"{len(names) - _MAX_LISTED_METHODS + 1} others"]
    return _join_with_and(names)


def _join_with_and(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
