"""Tiny Transformers checkpoints with random weights, in the publishers' key layout."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, MLP_WIDTH, PATCH_SIZE, IMAGE_SIZE = 16, 64, 4, 16
ENCODER_CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": PATCH_SIZE,
    "image_size": IMAGE_SIZE,
}
_PATCH_COUNT = (IMAGE_SIZE // PATCH_SIZE) ** 2
_PATCH_KERNEL, _SQUARE, _NORM = (WIDTH, 3, PATCH_SIZE, PATCH_SIZE), (WIDTH, WIDTH), (WIDTH,)


def write_config(directory, config):
    """Write the JSON files of a checkpoint, and return the backbone name."""
    scaling = {"mean": [0.5] * 3, "std": [0.5] * 3}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": scaling}))
    preprocessor = {f"image_{key}": value for key, value in scaling.items()}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return str(directory)


def write_transformer_checkpoint(directory, model_type, key_prefix="", weight_scale=0.3):
    """Write a `vit`, `deit` or `siglip` checkpoint, and return the backbone name."""
    is_siglip = model_type == "siglip"
    layers, shapes = _get_siglip_shapes() if is_siglip else _get_vit_shapes(model_type)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {
        key_prefix + key: rng.normal(0, weight_scale, shape).astype("f")
        for key, shape in shapes.items()
    }
    config = {"vision_config": ENCODER_CONFIG} if is_siglip else ENCODER_CONFIG
    backbone_name = write_config(directory, config | {"model_type": model_type})
    save_file(tensors, directory / "model.safetensors")
    return backbone_name


def _get_vit_shapes(model_type):
    """Return the weight shapes of the layers that have a bias, and the other tensors' shapes."""
    block = {f"attention.attention.{name}": _SQUARE for name in ("query", "key", "value")} | {
        "attention.output.dense": _SQUARE,
        "intermediate.dense": (MLP_WIDTH, WIDTH),
        "output.dense": (WIDTH, MLP_WIDTH),
        "layernorm_before": _NORM,
        "layernorm_after": _NORM,
    }
    layers = {f"encoder.layer.0.{name}": shape for name, shape in block.items()}
    layers |= {"embeddings.patch_embeddings.projection": _PATCH_KERNEL, "layernorm": _NORM}
    tokens = ["cls_token", "distillation_token"] if model_type == "deit" else ["cls_token"]
    shapes = {f"embeddings.{token}": (1, 1, WIDTH) for token in tokens}
    shapes["embeddings.position_embeddings"] = (1, _PATCH_COUNT + len(tokens), WIDTH)
    return layers, shapes


def _get_siglip_shapes():
    mlp = {"mlp.fc1": (MLP_WIDTH, WIDTH), "mlp.fc2": (WIDTH, MLP_WIDTH)}
    block = {f"self_attn.{name}_proj": _SQUARE for name in ("q", "k", "v", "out")}
    block |= mlp | {"layer_norm1": _NORM, "layer_norm2": _NORM}
    head = mlp | {"attention.out_proj": _SQUARE, "layernorm": _NORM}
    layers = {f"encoder.layers.0.{name}": shape for name, shape in block.items()}
    layers |= {f"head.{name}": shape for name, shape in head.items()}
    layers |= {"embeddings.patch_embedding": _PATCH_KERNEL, "post_layernorm": _NORM}
    return layers, {
        "embeddings.position_embedding.weight": (_PATCH_COUNT, WIDTH),
        "head.probe": (1, 1, WIDTH),
        "head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "head.attention.in_proj_bias": (3 * WIDTH,),
    }
