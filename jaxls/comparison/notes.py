"""States how a summary's figures came about, and their limits. Method specs are in backticks."""

from jaxls.comparison.results import MethodSummary, Summary
from jaxls.evaluation.metrics import METRICS


def format_notes(summary: Summary) -> list[str]:
    """Returns paragraphs on the selected candidates, on label noise, and on intervals that ignore the test set."""
    rows = summary["methods"]
    if summary["tuned"]:
        notes = [_describe_tuning(summary)]
    else:
        notes = [_describe_selection(row) for row in rows if len(row["candidates"]) > 1]
    if names := ", ".join(f"`{row['method']}`" for row in rows if row["rate_is_at_edge"]):
        notes.append(f"The best rate lies at the edge of the grid for {names}; a wider --learning_rate may do better.")
    if summary["test_groups"] and summary["test_groups"] < summary["test_examples"]:
        notes.append(
            f"The {summary['test_examples']:,} test examples are in {summary['test_groups']:,} groups of related ones. "
            "The intervals resample whole groups."
        )
    if summary["noisy_held_out"]:
        notes.append(
            "The test labels come from the same source as the training labels, and may be as noisy. "
            "If so, these metrics show agreement with those labels, not with the ground truth."
        )
    if summary["noisy_validation"]:
        notes.append(
            "The validation labels have the same noise as the training labels. "
            "Candidates were chosen on them, and temperatures were cross-fitted on the test split."
        )
    if titles := [METRICS[name].title for name, info in summary["measures"].items() if not info["counts_test_set"]]:
        notes.append(f"These intervals count the seeds only, not the finite data: {'; '.join(titles)}.")
    return notes


def _describe_tuning(summary: Summary) -> str:
    if summary["folds"] == 1:
        return "Each method's learning rate, and any strength that was left open, were chosen on validation data."
    return (
        f"Every example was tested once, in {summary['folds']} folds. Each fold chose its own rate and strength "
        "without its test examples; those shown did best over all folds."
    )


def _describe_selection(row: MethodSummary) -> str:
    if all(candidate["validation_accuracy"] is None for candidate in row["candidates"]):
        return f"No candidate of `{row['entry']}` has validation metrics; `{row['method']}` is shown."
    return f"`{row['method']}` was chosen from `{row['entry']}` on the validation split."
