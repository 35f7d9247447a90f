from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import linear_model

from pipeline.evaluation.logistic import CrossValidation, LogisticRegression
from pipeline.features.extractor import load_frozen_extractor
from pipeline.params.candidate import Candidate
from pipeline.sweeps.space import SearchSpace
from serving.errors import UserError
from serving.predictor import Predictor
from tests.support.checkpoints import write_transformer_checkpoint
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.training import MODEL, export_model


def generate_features(class_sizes, width=12, separation=1.0):
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(len(class_sizes)), class_sizes)
    means = separation * rng.normal(size=(len(class_sizes), width))
    return (means[classes] + rng.normal(size=(len(classes), width))).astype("f"), classes


def compute_accuracy(result, classes):
    return np.mean(result.logits.argmax(axis=1) == classes[result.indices])


def test_weights_match_scikit_learn_on_imbalanced_classes():
    features, classes = generate_features([60, 20, 10], separation=0.5)
    settings = CrossValidation(3.0, np.ones(12, "f"), None, None)

    center, kernel, bias = LogisticRegression(3).fit_weights(features, classes, settings)

    # The bias is penalized like any weight, so the oracle gets it as a constant column.
    inputs = np.c_[features - center, np.ones(len(features))]
    oracle = linear_model.LogisticRegression(
        alpha=3.0, class_weight="balanced", fit_intercept=False, tol=1e-8
    )
    expected = oracle.fit(inputs, classes).predict_proba(inputs)
    assert softmax((features - center) @ kernel + bias, axis=1) == pytest.approx(expected, abs=0.01)


def test_duplicates_under_arbitrary_labels_score_near_chance_only_if_grouped():
    originals, labels = generate_features([30, 30], width=200, separation=0)
    features, classes = np.repeat(originals, 4, axis=0), np.repeat(labels, 4)

    grouped, ungrouped = (
        LogisticRegression(2).cross_validate(features, classes, np.arange(240) // size, [200])
        for size in (4, 1)
    )

    assert compute_accuracy(grouped, classes) < 0.7 < 0.95 < compute_accuracy(ungrouped, classes)


@pytest.mark.parametrize(("noise_columns", "expected"), [(slice(4), 0.004), (slice(4, 12), 0.5)])
def test_cross_validation_lowers_variance_share_of_uninformative_backbone(noise_columns, expected):
    features, classes = generate_features([30] * 4)
    features[:, noise_columns] = np.random.default_rng(1).permutation(features[:, noise_columns])
    features[:, 4:] *= 100

    result = LogisticRegression(4).cross_validate(features, classes, np.arange(120), [4, 8])

    variances = (features * result.feature_scales).var(axis=0)
    shares = [variances[:4].sum(), variances[4:].sum()]
    assert shares == pytest.approx([expected, 1 - expected], abs=1e-3)


@pytest.mark.parametrize(("class_sizes", "expected_count"), [([1, 1], 0), ([1, 6, 2], 8)])
def test_only_image_of_class_is_trained_on_but_not_held_out(class_sizes, expected_count):
    features, classes = generate_features(class_sizes, separation=5)
    regression = LogisticRegression(len(class_sizes))

    result = regression.cross_validate(features, classes, np.arange(len(classes)), [12])
    center, kernel, bias = regression.fit_weights(features, classes, result)

    assert len(result.indices) == expected_count
    assert list(((features - center) @ kernel + bias).argmax(axis=1)) == list(classes)


def test_large_dataset_holds_out_one_fold():
    features, classes = generate_features([6000, 6000], width=2)

    result = LogisticRegression(2).cross_validate(features, classes, np.arange(12_000), [2])

    assert list(np.bincount(classes[result.indices])) == [1200, 1200]


def test_concatenation_exports_refitted_model_and_shares_member_caches():
    write_color_dataset(Path("data"), red=20, blue=20)
    members = [write_transformer_checkpoint(Path(name), name) for name in ("vit", "siglip")]
    params = make_params(
        {"backbone": "vit+siglip", "classifier": "logistic", "refit": True, "layers": []}
    )
    dataset = preprocess_dataset(params)

    exported = export_model(params, dataset)

    held_out = {prediction.path for prediction in exported.cross_validation.answers}
    assert held_out == {entry.path for entry in dataset.entries if entry.split != "test"}
    assert exported.refitted_on == 40
    predictions = list(Predictor(MODEL.with_name(exported.shipped_file)).predict(["data"]))
    assert [p.label for p in predictions] == [Path(p.path).parent.name for p in predictions]
    for member in members:
        extractor = load_frozen_extractor(Candidate(backbone=member), dataset)
        extractor.embed(dataset.shards, dataset.get_all_examples().tensors)
        assert (extractor.computed, extractor.reused) == (0, 40)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backbone": "resnet18+resnet5"}, "did you mean resnet50"),
        ({"backbone": "resnet18+"}, "each side of"),
        ({"backbone": "resnet18+embedder"}, "other than embedder"),
        ({"backbone": "resnet18+vgg16", "fine_tune": True}, "is a concatenation"),
        ({"classifier": "logistic"}, "logistic requires a backbone"),
        ({"backbone": "vgg16", "classifier": "logistic", "pooling": "flatten"}, "flatten requires"),
    ],
)
def test_invalid_concatenation_or_logistic_head_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        Candidate(**fields)


def test_sweep_rejects_key_that_logistic_head_ignores():
    candidate = {"backbone": "resnet18", "classifier": "logistic"}
    params = make_params(candidate, sweep={"space": {"size": [64, 96], "learning_rate": [0.1, 1]}})

    with pytest.raises(UserError, match=r"space\.learning_rate: .* classifier to softmax"):
        SearchSpace(params)
