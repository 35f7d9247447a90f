"""A candidate's Keras network: a backbone (images to embeddings) and a head (to logits).

If features are cached, the backbone is the frozen pretrained model alone and `layers` belong to
the head. Otherwise the backbone is everything before the output layer.
"""

import zipfile
from pathlib import Path

import numpy as np

from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE
from pipeline.models.augmentation import Augmentation
from pipeline.models.backbones import PretrainedBackbone, TrainedBackbone, fetch_backbone
from pipeline.models.custom_layers import Resize, Standardize
from pipeline.models.families import SIGLIP
from pipeline.models.framework import keras
from pipeline.models.hidden_layers import apply_layers
from pipeline.models.loading import load_pretrained_model
from pipeline.params.candidate import Augment, Candidate
from serving.errors import UserError

BACKBONE_LAYER = "backbone"
STANDARDIZE_LAYER = "standardize"
OUTPUT_LAYER = "output"

_SCALE_AND_OFFSET = {"centred": (2 / 255, -1.0), "unit": (1 / 255, 0.0), "raw": (1.0, 0.0)}
# Scales cosines to usable logits, for when there is no validation split to calibrate on.
COSINE_SCALE = 20.0


def build_backbone(candidate: Candidate, shape: tuple[int, int, int]) -> keras.Model:
    """Build the model from uint8 images of `shape` to embeddings."""
    images = keras.Input(shape, dtype="uint8")
    embeddings = _embed_pixels(keras.ops.cast(images, "float32"), candidate)
    return keras.Model(images, embeddings, name="encoder")


def build_head(candidate: Candidate, embedding_width: int, class_count: int) -> keras.Model:
    """Build the model from embeddings to logits and to the features of the similarity score."""
    embeddings = keras.Input((embedding_width,))
    features = x = apply_layers(embeddings, candidate.layers if candidate.caches_features else [])
    is_prototypes = candidate.classifier == "prototypes"
    is_linear_probe = candidate.backbone is not None and not candidate.layers
    if is_prototypes:
        x = keras.layers.UnitNormalization()(x) * COSINE_SCALE
    elif is_linear_probe and candidate.caches_features:
        x = Standardize(name=STANDARDIZE_LAYER)(x)
    is_sigmoid = candidate.classifier == "sigmoid"
    if is_sigmoid and class_count != 2:
        raise UserError(f"classifier: sigmoid requires 2 classes, got {class_count}: use softmax")
    logits = keras.layers.Dense(
        1 if is_sigmoid else class_count,
        use_bias=not is_prototypes,
        # Random weights would add noise to a probe, and to a pretrained backbone's gradients.
        kernel_initializer="zeros" if is_linear_probe else "glorot_uniform",
        dtype="float32",
        name=OUTPUT_LAYER,
    )(x)
    if is_sigmoid:
        # softmax([0, z])[1] equals sigmoid(z), so later stages need no special case.
        logits = keras.ops.pad(logits, [[0, 0], [1, 0]])
    return keras.Model(embeddings, [logits, keras.layers.Identity()(features)], name="head")


def set_linear_weights(
    head: keras.Model, center: np.ndarray, kernel: np.ndarray, bias: np.ndarray
) -> None:
    """Make a linear probe compute `(embeddings - center) @ kernel + bias`."""
    head.get_layer(STANDARDIZE_LAYER).set_weights([center, np.ones((), np.float32)])
    head.get_layer(OUTPUT_LAYER).set_weights([kernel, bias])


def save_weights(model: keras.Model, path: Path) -> None:
    # `model.save_weights` would make keras-hub's DINOv2 resample its position embeddings.
    np.savez(path, *model.get_weights())


def read_weights(path: Path) -> list[np.ndarray]:
    with np.load(path) as archive:
        return list(archive.values())


def _embed_pixels(x: keras.KerasTensor, candidate: Candidate) -> keras.KerasTensor:
    """Apply the backbone's layers to float pixels in the range 0 to 255."""
    shape = x.shape[1:]
    backbone = fetch_backbone(candidate.backbone) if candidate.backbone else None
    size = backbone.resolve_input_size(candidate.size, shape[:2]) if backbone else candidate.size
    if size and size != shape[:2]:
        x = Resize(shape, size)(x)
    if candidate.augment != Augment():
        x = Augmentation(candidate.augment, candidate.seed)(x)
    match backbone:
        case TrainedBackbone():
            x = _apply_trained_backbone(x, backbone, candidate)
        case PretrainedBackbone():
            x = _apply_pretrained_backbone(x, backbone, candidate)
        case None:
            x = keras.layers.Rescaling(*_SCALE_AND_OFFSET[candidate.scaling])(x)
    return apply_layers(x, [] if candidate.caches_features else candidate.layers)


def _apply_trained_backbone(
    x: keras.KerasTensor, backbone: TrainedBackbone, candidate: Candidate
) -> keras.KerasTensor:
    """Apply all hidden layers of a model that facecli trained, without its augmentation."""
    record, weights_path = backbone.record, backbone.directory / BACKBONE_WEIGHTS_FILE
    if candidate.backbone_output:
        raise UserError(
            "backbone_output: must be null for a model that facecli trained, "
            f"got {candidate.backbone_output!r}"
        )
    if x.shape[-1] > record.input_shape[2]:
        raise UserError(
            f"backbone: {backbone.directory} was trained on 1 channel, got {x.shape[-1]}: "
            "set preprocess.grey"
        )
    if x.shape[-1] < record.input_shape[2]:
        x = keras.layers.Concatenate()([x, x, x])
    pixels = keras.Input(record.input_shape)
    # With neither `augment` nor `fine_tune`, the hidden layers would move to the head.
    overrides = {"augment": Augment(), "fine_tune": record.candidate.backbone is not None}
    source_candidate = record.candidate.model_copy(update=overrides)
    model = keras.Model(pixels, _embed_pixels(pixels, source_candidate), name=BACKBONE_LAYER)
    try:
        model.set_weights(read_weights(weights_path))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{weights_path} is corrupt or does not match its training record: "
            "run `dvc checkout --force`, or copy the directory again"
        ) from error
    _set_trainable(model, candidate.fine_tune)
    return model(x)


def _apply_pretrained_backbone(
    x: keras.KerasTensor, backbone: PretrainedBackbone, candidate: Candidate
) -> keras.KerasTensor:
    if x.shape[-1] == 1:
        x = keras.layers.Concatenate()([x, x, x])
    std = np.array(backbone.std)
    scale, offset = 1 / (255 * std), -np.array(backbone.mean) / std
    pixels = keras.layers.Rescaling(scale.tolist(), offset.tolist())(x)
    model = _truncate_model(load_pretrained_model(backbone, pixels.shape[1:]), candidate)
    _set_trainable(model, candidate.fine_tune)
    features = model(pixels)
    if backbone.family is SIGLIP and features.ndim == 3:
        # keras-hub declares one token too many: SigLIP has no class token.
        token_count = (pixels.shape[1] // backbone.config["patch_size"]) ** 2
        features = keras.ops.reshape(features, (-1, token_count, features.shape[-1]))
    if candidate.pooling == "flatten" or features.ndim == 2:
        return features
    if features.ndim == 4:
        return keras.layers.GlobalAveragePooling2D()(features)
    if backbone.family.pooling == "class_token":
        return features[:, 0]
    return keras.layers.GlobalAveragePooling1D()(features)


def _truncate_model(model: keras.Model, candidate: Candidate) -> keras.Model:
    """Return `model` up to the layer `candidate.backbone_output`, or all of it."""
    output = model.output
    if layer_name := candidate.backbone_output:
        layer_names = [layer.name for layer in model.layers]
        if layer_name not in layer_names:
            raise UserError(
                f"backbone_output: {candidate.backbone} has no layer {layer_name}: "
                f"use one of {', '.join(layer_names[1:])}"
            )
        # The DINO encoders also output every block's features, after their main output.
        output = keras.tree.flatten(model.get_layer(layer_name).output)[0]
    return keras.Model(model.inputs[0], output, name=BACKBONE_LAYER)


def _set_trainable(model: keras.Model, is_trainable: bool) -> None:
    model.trainable = is_trainable
    # Small batches of new images would corrupt the statistics that the weights depend on.
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
