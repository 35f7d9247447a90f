"""Small synthetic images, and datasets packed from them."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.artifacts.dataset import Dataset
from pipeline.datasets.preprocessing.packing import pack_dataset
from pipeline.params.loading import validate_params
from serving.common.project import Project
from tests.support.color_model import COLORS

TINY_NETWORK = {
    "layers": [{"conv": 8, "batch_norm": True}, {"pool": 2}, {"global_pool": "average"}],
    "epochs": 8,
    "batch_size": 8,
    "learning_rate": 0.02,
}


def generate_image(seed, color=(128, 128, 128), size=(48, 40)):
    """Return smooth noise around `color`. Different seeds are not near duplicates."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    coarse_pixels = rng.normal(0, 45, (5, 5, 3)) + 0.6 * np.array(COLORS.get(color, color)) + 50
    coarse_image = Image.fromarray(coarse_pixels.clip(0, 255).astype(np.uint8))
    return coarse_image.resize(size, Image.Resampling.BICUBIC)


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def write_color_dataset(root, start=0, **counts):
    for color, count in counts.items():
        for number in range(start, start + count):
            save_image(generate_image((color, number), color), root / color / f"{number}.png")
    return root


def make_params(candidate=None, **sections):
    content = {"preprocess": {"size": 16}, "models": {"net": candidate or TINY_NETWORK}}
    return validate_params(content | sections, "params.yaml")


def preprocess_dataset(params=None, data=Path("data")):
    """Pack `data` into build/dataset in the working directory."""
    project = Project.find()
    pack_dataset(
        project,
        data,
        Path("build/dataset"),
        Path("splits.json"),
        params or make_params(),
        "test-data",
    )
    return Dataset(project)
