"""LFW faces by index, images composed from them, and a face model built without training."""

import io
import shutil

import numpy as np
import onnx
from onnx import compose, numpy_helper
from PIL import Image, ImageFilter

from serving.common.files import compute_file_sha256
from serving.common.vectors import l2_normalize
from serving.faces.boxes import select_primary_face
from serving.faces.embedder import build_embedder_graph
from serving.runtime.model_card import DETECTOR_FILE, METADATA_KEY, FaceSettings, ModelCard
from serving.runtime.model_parts import compute_body_id

# This region of an LFW image shows its subject alone. The face is about 2/3 of its height.
PORTRAIT_BOX = (50, 35, 200, 215)


class LfwImages:
    def __init__(self, shared):
        self._directories = sorted((shared / "data/lfw").iterdir())
        self.strangers = sorted((shared / "data/lfw_strangers").iterdir())

    def get_path(self, person, index):
        return sorted(self._directories[person].iterdir())[index]

    def crop_portrait(self, person, index, height=180):
        with Image.open(self.get_path(person, index)) as image:
            return image.resize((height * 5 // 6, height), Image.Resampling.BICUBIC, PORTRAIT_BOX)

    def compose_row(self, *subjects):
        """Return portraits side by side, 150 pixels each, from (person, index) pairs."""
        placements = [((150 * i, 0), self.crop_portrait(*pair)) for i, pair in enumerate(subjects)]
        return compose_image((150 * len(subjects), 180), placements)


def compose_image(size, placements):
    canvas = Image.new("RGB", size, (120, 130, 140))
    for corner, image in placements:
        canvas.paste(image, corner)
    return canvas


def blur_image(image):
    return image.filter(ImageFilter.GaussianBlur(6))


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92, **options)
    return buffer.getvalue()


def write_image(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encode_jpeg(content))
    return path


def get_center(box):
    return complex(box[0] + box[2], box[1] + box[3]) / 2


def embed_primary_face(reader, path):
    faces = reader.read(path)
    return faces.embeddings[select_primary_face(faces.boxes, faces.image_size)]


def write_face_model(directory, weights, enrolled):
    """Write a nearest-prototype model. `enrolled` maps each name to a list of embeddings."""
    backbone = build_embedder_graph(weights.embedder)
    head = onnx.parser.parse_model(f"""
        <ir_version: {backbone.ir_version}, opset_import: ["" : 18]>
        head (float[batch, 128] embedding)
            => (float[batch, {len(enrolled)}] probabilities, float[batch] familiarity)
            <float scale = {{20}}, int64[1] class_axis = {{1}}> {{
            cosines = MatMul(embedding, prototypes)
            logits = Mul(cosines, scale)
            probabilities = Softmax(logits)
            familiarity = ReduceMax<keepdims = 0>(cosines, class_axis)
        }}""")
    prototypes = l2_normalize(np.stack([np.sum(rows, axis=0) for rows in enrolled.values()]))
    head.graph.initializer.append(numpy_helper.from_array(prototypes.T.copy(), "prototypes"))
    model = compose.merge_models(backbone, head, [("embedding", "embedding")])
    model.graph.value_info.extend(head.graph.input)
    card = ModelCard(
        labels=list(enrolled),
        height=112,
        width=112,
        channels=3,
        resize="stretch",
        unknown_threshold=0.42,
        faces=FaceSettings(
            detector_sha256=compute_file_sha256(weights.detector), confidence=0.7, min_size=32
        ),
        body_id=compute_body_id(backbone.SerializeToString()),
        multiply_adds=570_000_000,
        candidate="embedder",
        run_id="0" * 32,
        data_hash="0" * 32,
    )
    onnx.helper.set_model_props(model, {METADATA_KEY: card.model_dump_json()})
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(model, directory / "model.onnx")
    shutil.copyfile(weights.detector, directory / DETECTOR_FILE)
    return directory / "model.onnx"
