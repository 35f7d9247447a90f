"""Every supported family converts, and any other is rejected before its weights are fetched.

benchmarks/backbone_parity.py compares the weight mappings with the publishers' implementations.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from pipeline.features.extractor import compute_extractor_id
from pipeline.models import conversion
from pipeline.models.backbones import fetch_backbone
from pipeline.models.conversion import convert_backbone
from pipeline.models.families import TIMM_ARCHITECTURES, TRANSFORMERS_FAMILIES
from pipeline.models.graphs import count_multiply_adds
from pipeline.models.loading import resize_position_embeddings
from pipeline.models.network import BACKBONE_LAYER, build_backbone
from pipeline.params.candidate import Candidate
from serving.errors import UserError
from serving.runtime.fp16 import convert_to_fp16
from serving.runtime.session import Session
from tests.support.checkpoints import ENCODER_CONFIG, write_config, write_transformer_checkpoint
from tests.support.images import make_params, preprocess_dataset, write_color_dataset
from tests.support.training import export_model, fit_model

SHAPE = (32, 32, 3)
IMAGES = np.random.default_rng(0).integers(0, 256, (3, *SHAPE), np.uint8)
CHECKPOINT = Path("checkpoint")
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "drop_path_rate": 0}
DINO_CONFIG = ENCODER_CONFIG | NO_DROPOUT | {"layerscale_value": 1, "num_register_tokens": 2}
DINOV2_CONFIG = DINO_CONFIG | {
    "model_type": "dinov2_with_registers",
    "mlp_ratio": 4,
    "use_swiglu_ffn": True,
}
DINOV3_CONFIG = (
    DINO_CONFIG
    | {"model_type": "dinov3_vit", "rope_theta": 100, "hidden_act": "gelu", "layer_norm_eps": 1e-5}
    | {"use_gated_mlp": False, "attention_dropout": 0}
    | {f"{name}_bias": True for name in ("query", "key", "value", "proj", "mlp")}
)
SWIN_CONFIG = (
    NO_DROPOUT
    | {"model_type": "swin", "image_size": 32, "patch_size": 4, "embed_dim": 8, "mlp_ratio": 4}
    | {"depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
)


def convert_and_compare(backbone):
    """Assert that the ONNX graph matches Keras, and return the graph."""
    model = convert_backbone(backbone)
    actual = Session(model.SerializeToString(), "cpu").run(IMAGES)[0]
    expected = np.asarray(backbone(IMAGES))
    assert actual.shape == (len(IMAGES), *backbone.output_shape[1:])
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected).max()
    assert {node.domain for node in model.graph.node} == {""}
    return model


@pytest.mark.parametrize(
    ("model_type", "key_prefix"), [("vit", ""), ("deit", "deit."), ("siglip", "vision_model.")]
)
def test_transformer_converts_at_non_native_size_with_fused_layer_norm(model_type, key_prefix):
    name = write_transformer_checkpoint(CHECKPOINT, model_type, key_prefix)
    backbone = build_backbone(Candidate(backbone=name, size=24), SHAPE)

    model = convert_and_compare(backbone)

    operators = Counter(node.op_type for node in model.graph.node)
    assert operators["LayerNormalization"] == (4 if model_type == "siglip" else 3)
    assert not operators["Einsum"]
    half_precision = Session(convert_to_fp16(model.SerializeToString()), "cpu").run(IMAGES)[0]
    np.testing.assert_allclose(half_precision, backbone(IMAGES), atol=0.02)


@pytest.mark.parametrize(
    "config",
    [
        DINOV2_CONFIG,
        DINOV3_CONFIG,
        SWIN_CONFIG,
        {"architecture": "mobilenetv3_small_050"},
        {"architecture": "densenet121"},
        {"architecture": "cspresnext50"},
    ],
    ids=lambda config: config.get("model_type", config.get("architecture")),
)
def test_family_converts_with_initial_weights(config, monkeypatch):
    library, module = "timm", config.get("architecture", "")
    if "model_type" in config:
        library, module = "transformers", TRANSFORMERS_FAMILIES[config["model_type"]].name
    module = {"mob": "mobilenet", "den": "densenet", "csp": "cspnet"}.get(module[:3], module)
    converter = f"keras_hub.src.utils.{library}.convert_{module}"
    monkeypatch.setattr(f"{converter}.convert_weights", lambda *_: None)
    name = write_config(CHECKPOINT, config)
    save_file({}, CHECKPOINT / "model.safetensors")

    convert_and_compare(build_backbone(Candidate(backbone=name, size=32), SHAPE))


def test_keras_hub_has_config_for_every_listed_timm_architecture():
    from keras_hub.src.utils.timm.preset_loader import TimmPresetLoader

    for architecture in TIMM_ARCHITECTURES:
        config = {"architecture": architecture}
        assert TimmPresetLoader("", config).converter.convert_backbone_config(config)


def test_siglip_fine_tunes_and_exports():
    write_color_dataset(Path("data"), red=8, blue=8)
    name = write_transformer_checkpoint(CHECKPOINT, "siglip")
    params = make_params({"backbone": name, "fine_tune": True, "epochs": 20, "learning_rate": 0.1})
    dataset = preprocess_dataset()
    pretrained = build_backbone(params.models["net"], (16, 16, 3)).get_layer(BACKBONE_LAYER)

    fitted = fit_model(params, dataset)

    original, tuned = (
        model.get_layer("embedding").position_embedding.embeddings.numpy()
        for model in (pretrained, fitted.backbone.get_layer(BACKBONE_LAYER))
    )
    assert (original != tuned).any()
    assert export_model(params, dataset, fitted).validation.is_correct.all()


@pytest.mark.parametrize(("pooling", "width"), [("average", 16), ("flatten", 16 * 16)])
def test_siglip_pools_tokens_of_intermediate_layer(pooling, width):
    name = write_transformer_checkpoint(CHECKPOINT, "siglip")
    candidate = Candidate(backbone=name, backbone_output="encoder_block_0", pooling=pooling)

    backbone = build_backbone(candidate, SHAPE)

    assert backbone.output_shape[1] == backbone(IMAGES).shape[1] == width


@pytest.mark.parametrize(
    ("config", "size", "message"),
    [
        ({"architecture": "mobilenetv4_conv_small"}, None, r"siglip.*swin.*mobilenetv3_\{small"),
        ({"architecture": "resnet18", "model_args": {"in_chans": 1}}, None, "model_args"),
        ({"architecture": "efficientnetv2_rw_t"}, None, "'efficientnetv2_rw_t' is not supported"),
        ({"model_type": "siglip2"}, None, "model_type 'siglip2' is not supported"),
        ({}, None, "model_type None is not supported"),
        ({"model_type": "vit", "hidden_act": "relu"}, None, "'relu' .* expected 'gelu'"),
        ({"model_type": "vit", "image_size": [224, 112]}, None, "expected one integer"),
        ({"model_type": "vit", "hidden_size": 1280, "num_hidden_layers": 32}, None, "450,000,000"),
        ({"model_type": "vit"}, 100, r"multiple of 16, got \[100, 100\]"),
        (SWIN_CONFIG, 64, r"training size 32, got \[64, 64\]"),
    ],
)
def test_unsupported_checkpoint_is_rejected_before_weights_download(
    config, size, message, monkeypatch
):
    write_config(CHECKPOINT, config)
    requested_files = []

    def download_file(_repository, filename, *_):
        requested_files.append(filename)
        return CHECKPOINT / filename

    monkeypatch.setattr("pipeline.models.backbones.download_hub_file", download_file)

    with pytest.raises(UserError, match=message):
        compute_extractor_id(Candidate(backbone="hf://owner/model", size=size), SHAPE)
    assert requested_files[0] == "config.json"
    assert "model.safetensors" not in requested_files


def test_siglip2_base_uses_native_size_and_symmetric_scaling():
    backbone = fetch_backbone("siglip2_base")

    assert backbone.resolve_input_size(None, (32, 32)) == (224, 224)
    assert backbone.mean == backbone.std == [0.5] * 3


def test_truncated_weights_file_is_rejected_by_name():
    name = write_transformer_checkpoint(CHECKPOINT, "vit")
    path = CHECKPOINT / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])

    with pytest.raises(UserError, match=r"failed to load model\.safetensors"):
        build_backbone(Candidate(backbone=name), SHAPE)


@pytest.mark.parametrize("side", [3, 7])
def test_position_embedding_resize_matches_opencv_bicubic(side):
    import cv2

    table = np.random.default_rng(0).normal(size=(2 + 5 * 5, 4)).astype("f")

    actual = resize_position_embeddings(table, 2 + side * side)

    grid = cv2.resize(table[2:].reshape(5, 5, 4), (side, side), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(actual, [*table[:2], *grid.reshape(-1, 4)], atol=1e-4)


def test_large_weights_bypass_tf2onnx_and_are_counted(monkeypatch):
    convert_function, converted_sizes = conversion.convert_function, []

    def record_size(*arguments):
        model = convert_function(*arguments)
        converted_sizes.append(model.ByteSize())
        return model

    monkeypatch.setattr(conversion, "convert_function", record_size)

    model = convert_and_compare(build_backbone(Candidate(layers=[{"dense": 100}]), SHAPE))

    onnx.checker.check_model(model, full_check=True)
    assert converted_sizes[0] < 10_000 < 4 * 32 * 32 * 3 * 100 < model.ByteSize()
    assert count_multiply_adds(model) == 32 * 32 * 3 * 100
