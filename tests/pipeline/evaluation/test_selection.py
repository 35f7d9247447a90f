import math

import numpy as np
import pytest

from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.evaluation.metrics import (
    compute_accuracy_interval,
    compute_metrics,
)
from pipeline.evaluation.paired_tests import SplitScore, compare_scores
from pipeline.evaluation.selection import (
    describe_latency_costs,
    select_candidate,
)
from pipeline.evaluation.tasks import SINGLE_LABEL
from pipeline.params.candidate import Candidate
from pipeline.params.schema import Select
from serving.errors import UserError


def make_record(name, multiply_adds, error_count, image_count=100):
    predictions = [
        ScoredPrediction("", "a", "b" if n < (error_count or 0) else "a", 1, False)
        for n in range(image_count)
    ]
    return ExportRecord(
        trained=TrainingRecord(name=name, candidate=Candidate(), run_id="", git_commit=None),
        multiply_adds=multiply_adds,
        latency_ms=multiply_adds / 10,
        validation=None if error_count is None else SplitPredictions(answers=predictions),
    )


@pytest.mark.parametrize(
    ("error_count", "config", "expected_winner"),
    [
        (1, {}, "small"),
        (2, {}, "medium"),
        (1, {"tie_margin": 0}, "large"),
        (4, {"tie_margin": 0.05}, "small"),
        (5, {"tie_margin": 0.05}, "medium"),
        (30, {"max_latency_ms": 15}, "small"),
    ],
)
def test_selection_picks_cheapest_candidate_that_ties_with_best(
    error_count, config, expected_winner
):
    candidates = [
        make_record("large", 300, error_count=0),
        make_record("medium", 200, error_count=1),
        make_record("small", 100, error_count=error_count),
        make_record("skipped", 0, error_count=None),
    ]

    assert select_candidate(candidates, Select(**config)).winner == expected_winner


def test_large_accuracy_difference_on_few_images_is_not_a_tie():
    candidates = [
        make_record("large", 300, 0, image_count=16),
        make_record("small", 100, 4, image_count=16),
    ]

    assert select_candidate(candidates, Select()).winner == "large"


def test_latency_limit_below_every_candidate_names_the_fastest():
    candidates = [make_record("large", 300, 0), make_record("small", 100, 4)]

    with pytest.raises(UserError, match="is 5, but the fastest candidate, small, takes 10 ms"):
        select_candidate(candidates, Select(max_latency_ms=5))


def test_selection_uses_cross_validation_only_if_every_trained_candidate_has_it():
    large, small = make_record("large", 300, 0), make_record("small", 100, 0)
    small.cross_validation = make_record("", 0, 50, image_count=500).validation
    assert select_candidate([large, small], Select()).winner == "small"

    large.cross_validation = make_record("", 0, 5, image_count=500).validation
    assert select_candidate([large, small, make_record("x", 0, None)], Select()).winner == "large"


@pytest.mark.parametrize(
    ("image_count", "large_errors", "small_errors", "expected_winner"),
    [(12, 0, 0, "large"), (40, 10, 10, "large"), (40, 20, 10, "small"), (600, 5, 7, "small")],
)
def test_cheaper_cross_validated_candidate_needs_enough_images(
    image_count, large_errors, small_errors, expected_winner
):
    candidates = [
        make_record("large", 300, large_errors, image_count),
        make_record("small", 100, small_errors, image_count),
    ]
    for record in candidates:
        record.cross_validation = record.validation

    assert select_candidate(candidates, Select()).winner == expected_winner


def test_latency_costs_omit_candidate_that_is_slower_and_less_accurate():
    candidates = [
        make_record("large", 900, 6),
        make_record("medium", 200, 11),
        make_record("small", 100, 10),
    ]

    assert describe_latency_costs(candidates) == [
        "large gains 4.0 points over small for 80.0 ms more per image: 20.0 ms per point."
    ]


@pytest.mark.parametrize(
    ("labels", "predicted_labels", "group_size", "is_chance_level"),
    [
        ("abc" * 30, "aab" * 30, 1, True),
        ("a" * 90 + "b" * 10, "a" * 100, 1, True),  # 90%, from the class sizes alone
        ("ab" * 50, "ab" * 35 + "ba" * 15, 1, False),
        ("aaaaabbbbb" * 10, "aaaaabbbbb" * 7 + "bbbbbaaaaa" * 3, 5, True),  # 14 of 20 groups
        ("ab" * 2, "ab" * 2, 1, False),  # too few to test
    ],
)
def test_chance_level_accounts_for_class_sizes_and_duplicates(
    labels, predicted_labels, group_size, is_chance_level
):
    predictions = [
        ScoredPrediction(str(index), label, predicted_label, 1, False)
        for index, (label, predicted_label) in enumerate(zip(labels, predicted_labels, strict=True))
    ]
    groups = {str(index): f"group{index // group_size}" for index in range(len(labels))}

    warning = SINGLE_LABEL.describe_chance_level([SplitPredictions(answers=predictions)], groups)

    assert bool(warning) == is_chance_level


@pytest.mark.parametrize(("wins", "losses"), [(0, 3), (5, 0), (12, 7), (40, 41)])
def test_mcnemar_p_value_equals_binomial_tail_of_discordant_pairs(wins, losses):
    candidate_correct = np.repeat([True, False, True, False], [wins, losses, 50, 9])
    baseline_correct = np.repeat([False, True, True, False], [wins, losses, 50, 9])

    pair_count = wins + losses
    expected = sum(math.comb(pair_count, k) for k in range(wins, pair_count + 1)) / 2**pair_count
    comparison = compare_scores(SplitScore(candidate_correct), SplitScore(baseline_correct))
    assert comparison.p_value == pytest.approx(expected)


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 5), (38, 40), (1000, 1000)])
def test_accuracy_interval_matches_wilson_formula(correct_count, image_count):
    # The bounds are the roots of (accuracy - p)^2 = z^2 p (1 - p) / n.
    accuracy, factor = correct_count / image_count, 1.959964**2 / image_count
    expected = sorted(np.roots([1 + factor, -2 * accuracy - factor, accuracy**2]))

    assert compute_accuracy_interval(correct_count, image_count) == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_accuracy_counts_image_without_face_as_error():
    predictions = [
        ScoredPrediction("1", "a", "a", 0.9, True),
        ScoredPrediction("2", "a", None, 0, False),
    ]

    assert compute_metrics(SplitPredictions(answers=predictions))["accuracy"] == 0.5
