"""A minimal model file whose expected predictions are known analytically."""

import io

import numpy as np
import onnx
from PIL import Image

from serving.runtime.model_card import METADATA_KEY, ModelCard

COLORS = {"red": (230, 10, 10), "green": (10, 230, 10), "blue": (10, 10, 230)}


def write_color_model(path, labels=("red", "green", "blue"), size=16, **card_fields):
    """Write a model that predicts the strongest channel, whose mean is the similarity score."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        colours (uint8[batch, {size}, {size}, 3] images)
            => (float[batch, 3] probabilities, float[batch] familiarity)
            <float max_value = {{255}}, float logit_scale = {{8}}, float[batch, 3] embedding> {{
            floats = Cast<to = 1>(images)
            scaled = Div(floats, max_value)
            embedding = ReduceMean<axes = [1, 2], keepdims = 0>(scaled)
            logits = Mul(embedding, logit_scale)
            probabilities = Softmax(logits)
            familiarity = ReduceMax<axes = [1], keepdims = 0>(embedding)
        }}""")
    fields = {
        "labels": list(labels),
        "height": size,
        "width": size,
        "channels": 3,
        "resize": "stretch",
        "unknown_threshold": 0.3,
        "body_id": "colours",
        "multiply_adds": 3 * size * size,
        "candidate": "colours",
        "run_id": "0" * 32,
        "data_hash": "0" * 32,
    }
    card = ModelCard(**fields | card_fields)
    onnx.helper.set_model_props(model, {METADATA_KEY: card.model_dump_json()})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def encode_solid_image(color, size=(40, 30), format="JPEG"):
    """Encode an image of one color: a name in COLORS, or RGB values."""
    pixels = np.full((size[1], size[0], 3), COLORS.get(color, color), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()
