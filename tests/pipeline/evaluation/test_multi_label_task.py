import numpy as np
import pytest
from scipy.special import expit
from sklearn import linear_model, metrics

from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.labels import IGNORED
from pipeline.artifacts.scores import LabelOutputs, ScoredPrediction, SplitPredictions
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.evaluation.label_metrics import compute_average_precisions, estimate_standard_error
from pipeline.evaluation.logistic import CrossValidation, LogisticRegression
from pipeline.evaluation.paired_tests import compare_scores
from pipeline.evaluation.selection import select_candidate
from pipeline.evaluation.tasks import MULTI_LABEL
from pipeline.params.candidate import Candidate
from pipeline.params.schema import Select
from serving.errors import UserError


def generate_outputs(count, seed=0):
    """Return the true logits of four labels with different frequencies, and sampled targets."""
    rng = np.random.default_rng(seed)
    logits = rng.normal([0, -1, -3, -4], 2.5, (count, 4)).astype(np.float32)
    return logits, (rng.random(logits.shape) < expit(logits)).astype(np.int8)


def create_predictions(probabilities, targets):
    outputs = LabelOutputs(
        labels=list("abcd"), thresholds=[0.5] * 4, probabilities=probabilities, targets=targets
    )
    answers = [ScoredPrediction(str(index), "", "", 1, False) for index in range(len(targets))]
    return SplitPredictions(answers=answers, label_outputs=outputs)


def test_metrics_match_scikit_learn_with_tied_scores_after_storage():
    logits, targets = generate_outputs(500)
    probabilities = expit(logits).round(1)
    stored = create_predictions(probabilities, targets).model_dump_json()

    result = MULTI_LABEL.compute_metrics(SplitPredictions.model_validate_json(stored))

    expected = metrics.average_precision_score(targets, probabilities)
    assert result["mean_average_precision"] == pytest.approx(expected, abs=1e-6)
    for average in ("macro", "micro"):
        expected = metrics.f1_score(targets, probabilities >= 0.5, average=average)
        assert result[f"{average}_f1"] == pytest.approx(expected, abs=1e-6)


def test_average_precision_omits_ignored_targets_and_constant_labels():
    logits, targets = generate_outputs(300)
    targets[::3, 0], targets[:, 1], targets[:, 2] = IGNORED, 0, 1

    (values,) = compute_average_precisions(logits, targets)

    rows = targets[:, 0] != IGNORED
    expected = metrics.average_precision_score(targets[rows, 0], logits[rows, 0])
    assert values[0] == pytest.approx(expected)
    assert np.isnan(values).tolist() == [False, True, True, False]


def test_standard_error_matches_the_spread_over_new_samples():
    samples = [create_predictions(*generate_outputs(400, seed)) for seed in range(100)]

    jackknives = [MULTI_LABEL.summarize_predictions(sample).jackknife for sample in samples]
    errors = [estimate_standard_error(jackknife.replicates, 400) for jackknife in jackknives]

    spread = np.std([MULTI_LABEL.compute_score(sample) for sample in samples])
    assert np.mean(errors) == pytest.approx(spread, rel=0.2)


def test_paired_test_rejects_equally_good_models_at_its_significance_level():
    p_values = []
    for seed in range(200):
        logits, targets = generate_outputs(200, seed)
        noise = np.random.default_rng([seed, 1]).normal(size=(2, *logits.shape))
        model, baseline = (create_predictions(logits + values, targets) for values in noise)
        p_values.append(MULTI_LABEL.compare(model, baseline).p_value)

    assert 0.01 <= np.mean(np.array(p_values) < 0.05) <= 0.09


def test_paired_test_holds_its_significance_level_with_one_image_per_label():
    targets, p_values = np.eye(60, 10, dtype=np.int8), []
    for noise in np.random.default_rng(0).normal(size=(200, 2, *targets.shape)):
        model, baseline = (create_predictions(2 * targets + values, targets) for values in noise)
        p_values.append(MULTI_LABEL.compare(model, baseline).p_value)

    assert 0.01 <= np.mean(np.array(p_values) < 0.05) <= 0.09


def test_paired_test_uses_exact_match_if_all_images_have_the_same_labels():
    targets, is_correct = np.ones((12, 4), np.int8), np.ones(12, bool)
    model = MULTI_LABEL.summarize_outputs(is_correct, targets, targets)
    baseline = MULTI_LABEL.summarize_outputs(~is_correct, 1 - targets, targets)

    assert compare_scores(model, baseline).p_value == pytest.approx(0.5**12)


def test_calibration_recovers_each_label_and_thresholds_generalize():
    logits, targets = generate_outputs(6000)
    distorted = logits * np.float32([2, 3, 2, 1.5]) + np.float32([1, -2, 4, 0])

    calibration = MULTI_LABEL.fit_calibration(distorted[:3000], targets[:3000])
    fitted, new = np.split(expit(calibration.apply(distorted)), 2)

    assert np.abs(new - expit(logits[3000:])).mean(axis=0).max() < 0.02
    thresholds = MULTI_LABEL.fit_label_thresholds(fitted, targets[:3000], None)
    for column, threshold in enumerate(thresholds):
        precision, recall, _ = metrics.precision_recall_curve(
            targets[3000:, column], new[:, column]
        )
        best_f1 = (2 * precision * recall / (precision + recall).clip(1e-9)).max()
        assert (
            metrics.f1_score(targets[3000:, column], new[:, column] >= threshold) > best_f1 - 0.02
        )
    strict = MULTI_LABEL.fit_label_thresholds(fitted, targets[:3000], 0.9)
    assert metrics.precision_score(targets[3000:], new >= strict, average="micro") > 0.88


def test_thresholds_default_without_held_out_images():
    logits, targets = generate_outputs(0)

    assert MULTI_LABEL.fit_label_thresholds(logits, targets, None) == [0.5] * 4
    assert MULTI_LABEL.compute_metrics(create_predictions(logits, targets))["images"] == 0


def test_logistic_regression_matches_scikit_learn_per_label():
    features, targets = generate_outputs(400)
    targets[::4, 0] = IGNORED
    settings = CrossValidation(0.003, np.ones(4, np.float32), np.arange(0), np.empty(0))

    center, kernel, bias = LogisticRegression(4, task=MULTI_LABEL).fit_weights(
        features, targets, settings
    )

    probabilities = expit((features - center) @ kernel + bias)
    for column, y in enumerate(targets.T):
        oracle = linear_model.LogisticRegression(alpha=0.003).fit(features[y >= 0], y[y >= 0])
        assert probabilities[:, column] == pytest.approx(
            oracle.predict_proba(features)[:, 1], abs=0.03
        )


def test_tensorflow_loss_matches_numpy():
    logits, targets = generate_outputs(50)
    targets[::3, 1] = IGNORED

    losses, is_correct = MULTI_LABEL.score_tensors(logits, targets, 0)

    assert losses.numpy() == pytest.approx(MULTI_LABEL.compute_losses(logits, targets)[0], abs=1e-5)
    assert is_correct.numpy().tolist() == MULTI_LABEL.check_logits(logits, targets).tolist()


@pytest.mark.parametrize(("noise", "expected_winner"), [(0.02, "small"), (2, "large")])
def test_selection_uses_mean_average_precision(noise, expected_winner):
    logits, targets = generate_outputs(500)
    noisy = logits + np.random.default_rng(1).normal(0, noise, logits.shape)
    records = [
        ExportRecord(
            trained=TrainingRecord(name=name, candidate=Candidate(), run_id="", git_commit=None),
            multiply_adds=cost,
            validation=create_predictions(expit(values), targets),
        )
        for name, cost, values in (("small", 1, noisy), ("large", 2, logits))
    ]

    assert select_candidate(records, Select()).winner == expected_winner


def test_chance_level_is_detected():
    logits, targets = generate_outputs(100)

    def describe(values):
        return MULTI_LABEL.describe_chance_level([create_predictions(expit(values), targets)], {})

    assert describe(logits) is None
    assert "no better than chance" in describe(logits[::-1])


def test_prototypes_are_rejected():
    with pytest.raises(UserError, match="use logistic or sigmoid"):
        MULTI_LABEL.adapt_candidate(Candidate(backbone="resnet18", classifier="prototypes"))
