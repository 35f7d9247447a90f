"""The rate of each stage alone, which bounds the rate of the whole engine."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from serving.common.parallel import get_cpu_count
from serving.engine.classification import ClassificationTask
from serving.engine.inputs import ImageInput
from serving.engine.scheduler import Scheduler
from serving.faces.alignment import estimate_alignment, extract_crop
from serving.faces.detection import DEFAULT_CONFIDENCE
from serving.faces.detector_graph import build_detector_graph
from serving.faces.tiles import plan_tiles
from serving.faces.yunet import decode_detections
from serving.media.decoding import decode_image
from serving.media.resizing import load_tensor
from serving.predictor import Predictor
from serving.runtime.batching import Tensor, Tensors
from serving.runtime.model_card import DETECTOR_FILE, INPUT, ModelCard
from serving.runtime.providers import Provider


class NullRunner:
    """A model that costs nothing."""

    def __init__(self, label_count: int) -> None:
        self._label_count = label_count

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        return [np.zeros((len(rows), self._label_count), "f4"), np.zeros(len(rows), "f4")]


def measure_rate[Item](process: Callable[[Sequence[Item]], object], items: Sequence[Item]) -> float:
    """Return items/s, after an untimed warm-up on the first quarter of `items`."""
    process(items[: len(items) // 4])
    start_time = time.perf_counter()
    process(items)
    return len(items) / (time.perf_counter() - start_time)


def measure_decode_rate(card: ModelCard, paths: Sequence[Path]) -> float:
    """Decode and resize in one process per core, and discard the pixels."""
    with multiprocessing.get_context("spawn").Pool(get_cpu_count()) as pool:
        chunk_size = max(1, len(paths) // (16 * get_cpu_count()))
        return measure_rate(
            partial(pool.map, partial(_decode_file, card), chunksize=chunk_size), paths
        )


def measure_staged_rate(card: ModelCard, paths: Sequence[Path]) -> float:
    """Run the staged mode with a model that costs nothing."""
    scheduler, runner = Scheduler(mode="staged"), NullRunner(len(card.labels))
    task = ClassificationTask.create(card)
    inputs = [ImageInput(str(path)) for path in paths]
    return measure_rate(lambda batch: list(scheduler.map(task, runner, batch)), inputs)


def measure_network_rate(predictor: Predictor, network: str, row: Tensor) -> float:
    """Run one network on full batches, including the transfers."""
    run = partial(predictor.engine.run, network)
    with ThreadPoolExecutor(4) as pool:
        return 64 * measure_rate(lambda rows: list(pool.map(run, rows)), [[row] * 64] * 80)


def measure_face_loop_rate(predictor: Predictor, paths: Sequence[Path]) -> float:
    """Detect and embed one image and one face at a time, with plain fp32 sessions."""
    (provider, *_) = predictor.engine.device.accelerators or [Provider()]
    detector = provider.open_session(build_detector_graph(predictor.path.with_name(DETECTOR_FILE)))
    embedder = provider.open_session(predictor.content)

    def identify_faces(batch: Sequence[Path]) -> None:
        for path in batch:
            decoded = decode_image(path)
            (size, _) = plan_tiles(*decoded.image.size)
            pixels = np.asarray(decoded.image.crop((0, 0, *size)))[None]
            outputs = [output[0] for output in detector.run(None, {"rgb_pixels": pixels})]
            for face in decode_detections(outputs, size, DEFAULT_CONFIDENCE):
                crop = extract_crop(decoded, estimate_alignment(face.landmarks))
                embedder.run(None, {INPUT: crop[None]})

    return measure_rate(identify_faces, paths)


def _decode_file(card: ModelCard, path: Path) -> None:
    load_tensor(path, card.shape, card.resize, crop=card.crop)
