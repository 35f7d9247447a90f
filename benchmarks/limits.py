"""Upper bounds on throughput: only the unavoidable work, in one process per core.

python -m benchmarks.limits decode DIRECTORY SIDE
python -m benchmarks.limits classify DIRECTORY MODEL
python -m benchmarks.limits faces DIRECTORY MODEL FACES_PER_IMAGE

Prints the rate in images/s, excluding model loading. Imports are local, because `decode` is also
timed from start to exit.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from itertools import batched
from pathlib import Path

from PIL import Image

type Worker = Callable[[list[Path]], None]

_FACE_SEARCH_SIZE = (1000, 750)


def create_decode_worker(side_text: str) -> Worker:
    """Decode and resize as preprocess does, without hashing or writing."""
    side = int(side_text)

    def decode_images(paths: list[Path]) -> None:
        for path in paths:
            image = Image.open(path)
            image.draft(None, (side * 3 // 2,) * 2)
            image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC).tobytes()

    return decode_images


def create_classify_worker(model: str) -> Worker:
    """Decode at reduced size and run the model, without producing predictions."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    _, height, width, _ = session.get_inputs()[0].shape
    batch_size = 32 if height <= 64 else 1  # the fastest for each of the two benchmark models

    def decode_image(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft("RGB", (width, height))
        return np.asarray(image.convert("RGB").resize((width, height)))

    def classify_images(paths: list[Path]) -> None:
        for batch in batched(map(decode_image, paths), batch_size):
            session.run(None, {"images": np.stack(batch)})

    return classify_images


def create_face_worker(model: str, faces_per_image: str) -> Worker:
    """Decode, run YuNet once per image and SFace once per face, without aligning or matching."""
    import numpy as np

    from serving.engine.inputs import BACKBONE, DETECTOR
    from serving.faces.alignment import CROP_SHAPE
    from serving.faces.tiles import plan_tiles
    from serving.predictor import Predictor

    engine = Predictor(Path(model), "cpu").engine

    def process_images(paths: list[Path]) -> None:
        for path in paths:
            image = Image.open(path)
            image.draft("RGB", _FACE_SEARCH_SIZE)
            tile_size, _ = plan_tiles(*image.size)
            engine.run(DETECTOR, np.asarray(image.crop((0, 0, *tile_size)))[None])
        face_count = round(float(faces_per_image) * len(paths))
        engine.run(BACKBONE, [np.zeros(CROP_SHAPE, np.uint8)] * face_count)

    return process_images


_WORKER_FACTORIES: dict[str, Callable[..., Worker]] = {
    "decode": create_decode_worker,
    "classify": create_classify_worker,
    "faces": create_face_worker,
}


def measure_core_rate(kind: str, arguments: list[str], paths: list[Path]) -> float:
    worker = _WORKER_FACTORIES[kind](*arguments)
    start_time = time.perf_counter()
    worker(paths)
    return len(paths) / (time.perf_counter() - start_time)


def main() -> None:
    kind, directory, *arguments = sys.argv[1:]
    paths, core_count = sorted(Path(directory).rglob("*.*")), os.process_cpu_count() or 1
    tasks = [(kind, arguments, paths[core::core_count]) for core in range(core_count)]
    with multiprocessing.get_context("fork").Pool(core_count) as pool:
        print(sum(pool.starmap(measure_core_rate, tasks, chunksize=1)))


if __name__ == "__main__":
    main()
