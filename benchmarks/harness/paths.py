"""Locations of the benchmarks' source data and working files."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# Generated inputs, projects and peer environments. It is safe to delete.
WORK_DIRECTORY = Path(os.environ.get("FACECLI_BENCH_DIR", REPOSITORY / "build/bench")).absolute()
SMALL_RECIPE = Path(__file__).with_name("small.yaml")

_SHARED = REPOSITORY.parent / "shared"
DETECTOR = _SHARED / "models/face_detection_yunet_2023mar.onnx"
EMBEDDER = _SHARED / "models/face_recognition_sface_2021dec.onnx"
CATS_AND_DOGS = _SHARED / "data/cats_vs_dogs"
CIFAR = _SHARED / "data/cifar10_sample"
FACESCRUB = _SHARED / "data/facescrub/images"
GROUP_IMAGES = _SHARED / "data/group_photos"
LFW = _SHARED / "data/lfw"
LFW_IMPOSTORS = _SHARED / "data/lfw_strangers"
MNIST = _SHARED / "data/mnist"
VOC = _SHARED / "data/VOC2007"
