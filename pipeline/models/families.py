"""The supported checkpoint families, and the validation of a config.json against them."""

from dataclasses import dataclass, field
from typing import Any, Literal

type Config = dict[str, Any]

# An ONNX file holds at most 2 GiB, which is 537 million float32 values, including the head.
MAX_PARAMETER_COUNT = 450_000_000


@dataclass(frozen=True)
class Family:
    """How the checkpoints of one architecture are loaded, sized and pooled."""

    name: str
    pooling: Literal["average", "class_token"] = "average"
    # The bounds of the automatic input side. None: the checkpoint's own `image_size`.
    side_range: tuple[int, int] | None = None
    is_resizable: bool = True
    # Config values that the Keras implementation assumes. They are also the publisher's defaults.
    required_config: Config = field(default_factory=dict)
    # The publisher's defaults for other keys, which a config.json may omit.
    default_config: Config = field(default_factory=dict)


_BASE_ENCODER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_STANDARD_BLOCK = {"hidden_act": "gelu", "qkv_bias": True}
_VIT_DEFAULTS = _BASE_ENCODER | _NO_DROPOUT | {"layer_norm_eps": 1e-12}
# Small images are enlarged to the smallest side at which the network is still accurate.
_DINO_SIDE_RANGE = (182, 224)

TIMM = Family("timm", side_range=(128, 224))
SIGLIP = Family(
    "siglip",
    required_config={"hidden_act": "gelu_pytorch_tanh", "vision_use_head": True},
    default_config=_BASE_ENCODER | {"layer_norm_eps": 1e-6},
)
_DINOV2 = Family("dinov2", "class_token", _DINO_SIDE_RANGE, required_config=_STANDARD_BLOCK)

# By `model_type`. The fixed-resolution SigLIP 2 checkpoints have the type `siglip`.
TRANSFORMERS_FAMILIES = {
    "deit": Family("deit", "class_token", None, True, _STANDARD_BLOCK, _VIT_DEFAULTS),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": Family("dinov3", "class_token", _DINO_SIDE_RANGE),
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
    "swin": Family(
        "swin_transformer",
        is_resizable=False,
        required_config=_STANDARD_BLOCK | {"use_absolute_embeddings": False},
    ),
    "vit": Family("vit", "class_token", None, True, _STANDARD_BLOCK, _VIT_DEFAULTS),
}
# By the prefix and suffixes of `architecture`. keras-hub also loads EfficientNetV2 and the Edge
# variants of EfficientNet, but its outputs for them do not match timm's.
_TIMM_VARIANTS = {
    "resnet": ("18", "26", "34", "50", "101", "152"),
    "resnetv2_": ("50", "101", "152"),
    "efficientnet_": ("b0", "b1", "b2", "b3", "b4", "b5", "lite0"),
    "mobilenetv3_": ("small_050", "small_100", "large_100"),
    "densenet": ("121", "169", "201"),
    "vgg": ("11", "13", "16", "19"),
    "csp": ("darknet53", "resnet50", "resnext50"),
    "darknet": ("53",),
}
# These do not change the feature map at inference.
_ALLOWED_MODEL_ARGS = ("drop_path_rate", "drop_rate", "global_pool", "num_classes")
TIMM_ARCHITECTURES = [
    prefix + suffix for prefix, suffixes in _TIMM_VARIANTS.items() for suffix in suffixes
]


def resolve_family(config: Config) -> tuple[Family, Config]:
    """Return the family of a config.json, and its vision config with the defaults filled in.

    Raises ValueError if the checkpoint is not supported.
    """
    if "architecture" in config:
        if config["architecture"] not in TIMM_ARCHITECTURES:
            raise _create_unsupported_error("timm architecture", config["architecture"])
        if unsupported_args := sorted(config.get("model_args", {}).keys() - _ALLOWED_MODEL_ARGS):
            raise ValueError(
                f"model_args {unsupported_args} are not supported: "
                f"expected only {', '.join(_ALLOWED_MODEL_ARGS)}"
            )
        return TIMM, config
    if not (family := TRANSFORMERS_FAMILIES.get(config.get("model_type", ""))):
        raise _create_unsupported_error("model_type", config.get("model_type"))
    required_config = family.required_config | {"num_channels": 3}
    config = family.default_config | required_config | config.get("vision_config", config)
    for key, expected in required_config.items():
        if config[key] != expected:
            raise ValueError(f"{key}={config[key]!r} is not supported: expected {expected!r}")
    for key in ("image_size", "patch_size"):
        if not isinstance(config[key], int):
            raise ValueError(f"{key}={config[key]!r} is not supported: expected one integer")
    if (parameter_count := _estimate_parameter_count(config)) > MAX_PARAMETER_COUNT:
        raise ValueError(
            f"about {parameter_count:,} parameters exceed the limit of {MAX_PARAMETER_COUNT:,} "
            "for one ONNX file"
        )
    return family, config


def _estimate_parameter_count(config: Config) -> int:
    """Count the kernels of the transformer blocks, assuming an MLP ratio of 4."""
    if "depths" in config:
        widths = (config["embed_dim"] << stage for stage in range(len(config["depths"])))
        return sum(12 * w * w * depth for w, depth in zip(widths, config["depths"], strict=True))
    return 12 * config["hidden_size"] ** 2 * config["num_hidden_layers"]


def _create_unsupported_error(key: str, value: object) -> ValueError:
    variants = (f"{prefix}{{{','.join(suffixes)}}}" for prefix, suffixes in _TIMM_VARIANTS.items())
    return ValueError(
        f"{key} {value!r} is not supported. Supported Transformers model types: "
        f"{', '.join(TRANSFORMERS_FAMILIES)}. Supported timm architectures: {', '.join(variants)}"
    )
