"""Load a timm or Transformers checkpoint into its keras-hub architecture."""

import importlib
import io
import math
import re
from collections.abc import Callable
from contextlib import redirect_stdout

import numpy as np
from safetensors import SafetensorError, safe_open

from pipeline.models.backbones import WEIGHTS_FILE, PretrainedBackbone
from pipeline.models.families import SIGLIP, TIMM, Config
from pipeline.models.framework import keras
from serving.errors import UserError, format_error

# A checkpoint with a task head prefixes its backbone's keys, and one without does not.
_KEY_PREFIX = re.compile(r"^(vit|deit|swin|dinov2|dinov2_with_registers|dinov3_vit|vision_model)\.")
_PYTORCH_BICUBIC_COEFFICIENT = -0.75


def load_pretrained_model(backbone: PretrainedBackbone, shape: tuple[int, ...]) -> keras.Model:
    """Build the Keras model for images of `shape`, with the checkpoint's weights."""
    import keras_hub  # Slow to import, and a network that is trained from scratch does not need it.

    try:
        if backbone.family is TIMM:
            with redirect_stdout(io.StringIO()):  # The MobileNet converter prints every layer.
                return keras_hub.models.Backbone.from_preset(str(backbone.directory))
        with safe_open(backbone.directory / WEIGHTS_FILE, "np") as file:
            reader = _WeightReader(file)
            if backbone.family is SIGLIP:
                return _load_siglip(backbone.config, shape, reader)
            return _load_transformer(backbone, shape, reader)
    except (ValueError, KeyError, OSError, SafetensorError) as error:
        raise UserError(
            f"backbone {backbone.name}: failed to load {WEIGHTS_FILE}: {format_error(error)}"
        ) from error


def resize_position_embeddings(table: np.ndarray, token_count: int) -> np.ndarray:
    """Resize a [tokens, width] table as Transformers' `interpolate_pos_encoding` does.

    The leading rows that are not part of the square grid, such as a class token's, are kept.
    """
    source_side = math.isqrt(len(table))
    prefix_count = len(table) - source_side**2
    weights = _compute_bicubic_matrix(source_side, math.isqrt(token_count - prefix_count))
    grid = table[prefix_count:].reshape(source_side, source_side, -1)
    resized = np.einsum("ay,bx,yxc->abc", weights, weights, grid, optimize=True)
    return np.concatenate([table[:prefix_count], resized.reshape(-1, table.shape[1])])


def _compute_bicubic_matrix(input_length: int, output_length: int) -> np.ndarray:
    """Return PyTorch's bicubic interpolation. TensorFlow and Pillow use another coefficient."""
    centers = (np.arange(output_length)[:, None] + 0.5) * input_length / output_length - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    x, a = np.abs(taps - centers), _PYTORCH_BICUBIC_COEFFICIENT
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((output_length, input_length), np.float32)
    np.add.at(matrix, (np.arange(output_length)[:, None], taps.clip(0, input_length - 1)), weights)
    return matrix


class _WeightReader:
    """The loader interface of keras-hub's converters, with key prefixes and sizes adapted."""

    def __init__(self, file: safe_open) -> None:
        self._file = file
        self._keys = {_KEY_PREFIX.sub("", key): key for key in file.keys()}  # noqa: SIM118

    def get_tensor(self, hf_weight_key: str) -> np.ndarray:
        key = self._keys[_KEY_PREFIX.sub("", hf_weight_key)]
        return self._file.get_tensor(key).astype(np.float32, copy=False)

    def port_weight(
        self,
        keras_variable: keras.Variable,
        hf_weight_key: str,
        hook_fn: Callable[[np.ndarray, list[int]], np.ndarray] = lambda tensor, _: tensor,
    ) -> None:
        shape = list(keras_variable.shape)
        tensor = hook_fn(self.get_tensor(hf_weight_key), shape)
        if "position_embedding" in hf_weight_key and list(tensor.shape) != shape:
            table = tensor.reshape(-1, shape[-1])
            tensor = resize_position_embeddings(table, shape[-2]).reshape(shape)
        keras_variable.assign(tensor)


def _load_transformer(
    backbone: PretrainedBackbone, shape: tuple[int, ...], reader: _WeightReader
) -> keras.Model:
    family, config = backbone.family, backbone.config
    converter = importlib.import_module(f"keras_hub.src.utils.transformers.convert_{family.name}")
    options = converter.convert_backbone_config(config) | {"image_shape": shape}
    if family.name == "vit":  # Its converter ignores this key.
        options["layer_norm_epsilon"] = config["layer_norm_eps"]
    model = converter.backbone_cls(**options)
    converter.convert_weights(model, reader, config)
    return model


def _load_siglip(config: Config, shape: tuple[int, ...], reader: _WeightReader) -> keras.Model:
    """Load the vision tower, for which keras-hub has an architecture but no converter."""
    from keras_hub.models import SigLIPVisionEncoder

    def assign_dense(layer: keras.Layer, weight: np.ndarray, bias: np.ndarray) -> None:
        layer.kernel.assign(weight.T.reshape(layer.kernel.shape))
        layer.bias.assign(bias.reshape(layer.bias.shape))

    def read_parameters(key: str) -> list[np.ndarray]:
        return [reader.get_tensor(f"{key}.weight"), reader.get_tensor(f"{key}.bias")]

    def port_mlp(mlp: keras.Layer, key: str) -> None:
        assign_dense(mlp.fc1, *read_parameters(f"{key}.fc1"))
        assign_dense(mlp.fc2, *read_parameters(f"{key}.fc2"))

    model = SigLIPVisionEncoder(
        patch_size=config["patch_size"],
        hidden_dim=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        intermediate_dim=config["intermediate_size"],
        layer_norm_epsilon=config["layer_norm_eps"],
        image_shape=shape,
    )
    kernel, bias = read_parameters("embeddings.patch_embedding")
    model.embedding.patch_embedding.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    reader.port_weight(
        model.embedding.position_embedding.embeddings, "embeddings.position_embedding.weight"
    )
    for index, block in enumerate(model.encoder_layers):
        prefix, attention = f"encoder.layers.{index}", block.self_attn
        block.layer_norm1.set_weights(read_parameters(f"{prefix}.layer_norm1"))
        assign_dense(attention.query_dense, *read_parameters(f"{prefix}.self_attn.q_proj"))
        assign_dense(attention.key_dense, *read_parameters(f"{prefix}.self_attn.k_proj"))
        assign_dense(attention.value_dense, *read_parameters(f"{prefix}.self_attn.v_proj"))
        assign_dense(attention.output_dense, *read_parameters(f"{prefix}.self_attn.out_proj"))
        block.layer_norm2.set_weights(read_parameters(f"{prefix}.layer_norm2"))
        port_mlp(block.mlp, f"{prefix}.mlp")
    model.post_layer_norm.set_weights(read_parameters("post_layernorm"))

    head, attention = model.head, model.head.attention
    reader.port_weight(head.probe, "head.probe")
    for projection, weight, bias in zip(
        (attention.query_dense, attention.key_dense, attention.value_dense),
        np.split(reader.get_tensor("head.attention.in_proj_weight"), 3),
        np.split(reader.get_tensor("head.attention.in_proj_bias"), 3),
        strict=True,
    ):
        assign_dense(projection, weight, bias)
    assign_dense(attention.output_dense, *read_parameters("head.attention.out_proj"))
    head.layer_norm.set_weights(read_parameters("head.layernorm"))
    port_mlp(head.mlp, "head.mlp")
    return model
