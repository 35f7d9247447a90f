"""Select the candidate to ship, without the test split."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist

from pydantic import BaseModel

from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.scores import SplitPredictions
from pipeline.artifacts.training_record import StageRecord
from pipeline.evaluation.tasks import get_task
from pipeline.params.schema import Select
from serving.errors import UserError

_CROSS_VALIDATION = "cross-validation"


class SelectionResult(BaseModel):
    winner: str
    best: str  # the candidate with the highest held-out score, within the latency limit
    tied: list[str]
    reason: str
    too_slow: list[str] = []  # above select.max_latency_ms


class SelectionRecord(StageRecord):
    """The select stage's output. The field names are the stored JSON keys."""

    verdict: SelectionResult
    test: SplitPredictions
    chance_warning: str | None = None  # set if the winner is no better than chance


def get_held_out_predictions(
    candidates: Sequence[ExportRecord],
) -> tuple[str, dict[str, SplitPredictions]]:
    """Return the name of the largest sample that all trained candidates share, and its results."""
    validation = {record.name: record.validation for record in candidates if record.validation}
    out_of_fold = {
        record.name: record.cross_validation for record in candidates if record.cross_validation
    }
    if out_of_fold.keys() == validation.keys():
        return _CROSS_VALIDATION, out_of_fold
    return "validation", validation


def select_candidate(candidates: Sequence[ExportRecord], config: Select) -> SelectionResult:
    """Select the candidate with the fewest multiply-adds among those that tie with the best."""
    sample_name, predictions = get_held_out_predictions(candidates)
    # In ascending order of cost, so that `max` and `tied[0]` prefer the cheaper candidate.
    trained = sorted(
        (record for record in candidates if record.name in predictions),
        key=lambda record: (record.multiply_adds, record.name),
    )
    limit = config.max_latency_ms or math.inf
    too_slow = [record.name for record in trained if record.latency_ms > limit]
    eligible = {
        record.name: predictions[record.name] for record in trained if record.name not in too_slow
    }
    if not eligible:
        fastest = min(trained, key=lambda record: record.latency_ms)
        raise UserError(
            f"select.max_latency_ms is {limit:g}, but the fastest candidate, {fastest.name}, takes "
            f"{fastest.latency_ms:.3g} ms: raise the limit, or add a smaller candidate"
        )
    task = get_task(predictions[trained[0].name])
    best = max(eligible, key=lambda name: task.compute_score(eligible[name]))
    image_count = len(eligible[best].answers)
    tied = [name for name in eligible if _is_tie(eligible[name], eligible[best], config)]
    winner, largest = tied[0], list(eligible)[-1]
    if len(eligible) == 1:
        reason = "it is the only candidate" + ("" if too_slow else " that was trained")
    elif not image_count:
        reason = "it has the fewest multiply-adds, and the validation split is empty"
    elif winner == best:
        reason = (
            f"it has the highest {sample_name} {task.score_name}, "
            "and no cheaper candidate ties with it"
        )
    else:
        reason = f"it ties with {best} on {sample_name}, and has fewer multiply-adds"
    if sample_name == _CROSS_VALIDATION and winner != largest:
        # Among frozen backbones the largest is usually the most accurate, and on a few dozen
        # images a cheaper one often matches it by chance.
        non_inferior = (
            name for name in tied if _is_non_inferior(eligible[name], eligible[largest], config)
        )
        if (replacement := next(non_inferior, largest)) != winner:
            reason = (
                f"{image_count} held-out images are too few to show that the cheaper "
                f"{winner} is as accurate"
            )
            winner = replacement
    if too_slow:
        reason = f"within select.max_latency_ms ({limit:g}), {reason}"
    return SelectionResult(winner=winner, best=best, tied=tied, reason=reason, too_slow=too_slow)


def _is_tie(candidate: SplitPredictions, best: SplitPredictions, config: Select) -> bool:
    """Return whether the loss in score is both within the tie margin and not significant."""
    if candidate is best or not best.answers:
        return True
    return get_task(best).compare(best, candidate).is_tie(config.tie_margin, config.significance)


def _is_non_inferior(
    candidate: SplitPredictions, reference: SplitPredictions, config: Select
) -> bool:
    """Return whether the upper confidence bound of the loss in score is within the tie margin."""
    loss, standard_error, _ = get_task(reference).compare(reference, candidate)
    return loss - NormalDist().inv_cdf(config.significance) * standard_error <= config.tie_margin


def describe_latency_costs(candidates: Sequence[ExportRecord]) -> list[str]:
    """Describe each step from one candidate to the next that is both slower and more accurate."""
    _, predictions = get_held_out_predictions(candidates)
    frontier: list[tuple[ExportRecord, float]] = []
    for record in sorted(candidates, key=lambda record: record.latency_ms):
        if (held_out := predictions.get(record.name)) and held_out.answers:
            points = 100 * get_task(held_out).compute_score(held_out)
            if not frontier or points > frontier[-1][1]:
                frontier.append((record, points))
    sentences = []
    for (faster, faster_points), (slower, slower_points) in pairwise(frontier):
        gain, cost_ms = slower_points - faster_points, slower.latency_ms - faster.latency_ms
        sentences.append(
            f"{slower.name} gains {gain:.1f} points over {faster.name} for {cost_ms:,.1f} ms more "
            f"per image: {cost_ms / gain:,.1f} ms per point."
        )
    return sentences
