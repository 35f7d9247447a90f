import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from pipeline.artifacts.scores import ScoredPrediction, SplitPredictions
from pipeline.evaluation.operating_point import compute_precision_curve, fit_confidence_threshold


def create_predictions(confidences, is_correct):
    return SplitPredictions(
        answers=[
            ScoredPrediction("", "a", "a" if correct else "b", confidence, False, 1.0)
            for confidence, correct in zip(confidences, is_correct, strict=True)
        ]
    )


def draw_overconfident_sample(rng, count):
    confidences = rng.beta(5, 1, count).round(3)  # Rounding forces ties.
    return confidences, rng.random(count) < 1 - 2 * (1 - confidences) ** 2 - 0.002


def test_precision_curve_matches_sklearn():
    confidences, is_correct = draw_overconfident_sample(np.random.default_rng(0), 500)

    curve = compute_precision_curve(create_predictions(confidences, is_correct))

    precisions, _, thresholds = precision_recall_curve(is_correct, confidences)
    np.testing.assert_allclose(curve.thresholds, thresholds[::-1])
    np.testing.assert_allclose(1 - curve.error_counts / curve.accepted_counts, precisions[-2::-1])


def test_threshold_reaches_target_precision_on_fresh_samples():
    rng = np.random.default_rng(0)
    fresh_confidences, fresh_correct = draw_overconfident_sample(rng, 100_000)

    samples = (create_predictions(*draw_overconfident_sample(rng, 600)) for _ in range(20))
    thresholds = [fit_confidence_threshold(sample, 0.99).threshold for sample in samples]

    precisions = [fresh_correct[fresh_confidences >= value].mean() for value in thresholds]
    assert np.mean(precisions) == pytest.approx(0.99, abs=0.004)


@pytest.mark.parametrize(
    ("confidences", "is_correct", "expected"),
    [([], [], 0.99), ([0.6, 0.7], [True, True], 0.99), ([0.995, 0.7], [False, True], 0.9951)],
)
def test_too_few_images_fall_back_to_calibrated_confidence(confidences, is_correct, expected):
    predictions = create_predictions(confidences, is_correct)

    assert fit_confidence_threshold(predictions, 0.99) == (expected, False)
