from pathlib import Path

import numpy as np
import pytest

from pipeline.models.backbones import fetch_backbone
from pipeline.models.framework import keras
from pipeline.models.network import BACKBONE_LAYER, build_backbone
from serving.errors import UserError
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.training import export_model, fit_model, preprocess_pet_dataset


# The two base transformers take gigabytes. benchmarks/backbone_parity.py checks them.
@pytest.mark.parametrize(
    "backbone", ["efficientnet_b0", "resnet18", "resnet50", "vgg16", "dinov2_small"]
)
def test_named_backbone_classifies_cats_and_dogs(shared, backbone):
    params = make_params({"backbone": backbone, "size": 168})

    assert export_model(params, preprocess_pet_dataset(shared)).validation.is_correct.mean() >= 0.85


def test_fine_tuning_updates_kernels_and_freezes_batch_norm():
    write_color_dataset(Path("data"), red=8, blue=8)
    directory = str(fetch_backbone("resnet18").directory)
    params = make_params({"backbone": directory, "size": 32, "fine_tune": True, "epochs": 3})
    pretrained = build_backbone(params.models["net"], (16, 16, 3)).get_layer(BACKBONE_LAYER)
    dataset = preprocess_dataset()

    fitted = fit_model(params, dataset)

    for original_layer, tuned_layer in zip(
        pretrained.layers, fitted.backbone.get_layer(BACKBONE_LAYER).layers, strict=True
    ):
        pairs = zip(original_layer.get_weights(), tuned_layer.get_weights(), strict=True)
        change = max((np.abs(a - b).max() for a, b in pairs), default=0)
        if isinstance(original_layer, keras.layers.Conv2D):
            assert 0 < change < 2e-4  # fine_tune_rate, not learning_rate
        else:
            assert change == 0
    assert export_model(params, dataset, fitted).validation.is_correct.all()


def test_directory_without_checkpoint_is_rejected_with_expected_files(tmp_path):
    with pytest.raises(
        UserError, match=r"config\.json does not exist: expected model\.safetensors"
    ):
        fetch_backbone(str(tmp_path))


def test_size_that_is_not_multiple_of_patch_size_is_rejected():
    with pytest.raises(UserError, match=r"multiple of 14, got \[100, 100\]"):
        fetch_backbone("dinov2_small").resolve_input_size((100, 100), (224, 224))
