"""Ranking of a sweep's trials, on the validation split only."""

from collections.abc import Sequence

from pipeline.evaluation.metrics import compute_accuracy_interval
from pipeline.evaluation.paired_tests import compare_scores, convert_to_common_metric
from pipeline.sweeps.search import TrialOutcome
from pipeline.sweeps.space import TrialValues
from pipeline.tracking.run_metadata import format_param
from serving.common.tables import format_interval, format_score


def rank_outcomes(outcomes: Sequence[TrialOutcome]) -> list[TrialOutcome]:
    """Return the finished trials, best first."""
    return sorted(
        (outcome for outcome in outcomes if outcome.state == "finished"),
        key=lambda outcome: -outcome.score,
    )


def build_table(outcomes: Sequence[TrialOutcome]) -> list[list[str]]:
    keys = list(outcomes[0].settings)
    rows = [["TRIAL", *keys, "VALIDATION", "LOSS", "PARAMETERS", "SECONDS"]]
    for outcome in rank_outcomes(outcomes) + [
        outcome for outcome in outcomes if outcome.state != "finished"
    ]:
        results: list[str] = [outcome.state]
        if outcome.state == "finished":
            interval = compute_accuracy_interval(outcome.answers.count("1"), len(outcome.answers))
            results = [format_interval(outcome.accuracy, *interval), f"{outcome.loss:.3f}"]
            if outcome.mean_average_precision is not None:
                results[0] = format_trial_score(outcome)
            results += [f"{outcome.parameters:,}", f"{outcome.seconds:.1f}"]
        values = [format_param(outcome.settings.get(key)) for key in keys]
        rows.append([str(outcome.number), *values, *results])
    return rows


def describe_best_trial(ranked: Sequence[TrialOutcome], significance: float) -> str:
    best = ranked[0]
    best_score, *others = convert_to_common_metric([outcome.split_score for outcome in ranked])
    tie_count = sum(compare_scores(best_score, score).p_value >= significance for score in others)
    text = f"The best is trial {best.number}: {format_trial_values(best.settings)}."
    if best.mean_average_precision is not None and not best_score.jackknife:
        return text  # An outcome has no replicates, and exact matches do not decide the rank.
    if tie_count:
        return (
            f"{text} On {len(best.answers)} validation images, a paired test finds no significant "
            f"difference from {tie_count} of the {len(others)} others that finished."
        )
    return (
        f"{text} A paired test finds it significantly better than all other finished trials."
        if others
        else text
    )


def format_trial_score(outcome: TrialOutcome) -> str:
    return format_score(outcome.accuracy, outcome.mean_average_precision)


def format_trial_values(settings: TrialValues) -> str:
    return " ".join(f"{key}={format_param(value)}" for key, value in settings.items())
