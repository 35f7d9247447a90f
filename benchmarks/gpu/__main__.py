"""Check that a GPU agrees with the CPU, and then measure it beside peers and each stage's limit.

Prints a Markdown table. Exits with status 1 if the GPU and the CPU disagree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.gpu import stages
from benchmarks.gpu.server import measure_server_rate
from benchmarks.harness.inputs import prepare_large_images
from benchmarks.harness.paths import CATS_AND_DOGS, LFW
from benchmarks.harness.results import Comparison
from benchmarks.harness.tables import render_table
from serving.common.parallel import get_cpu_count
from serving.engine.inputs import BACKBONE, CLASSIFIER, DETECTOR
from serving.errors import UserError
from serving.media.discovery import ImageScanner, InputFile
from serving.predictor import Predictor
from serving.runtime.fp16 import MAX_ERROR

_UNIT = "images/s"
_CHECKED_IMAGE_COUNT = 160
# A probability moves by several times the error of the embedding behind it.
_MAX_CONFIDENCE_ERROR = 3 * MAX_ERROR


def list_images(directory: Path, count: int) -> list[Path]:
    """Return `count` paths, repeating the directory's images as needed."""
    files = ImageScanner().find([directory])
    return list(islice(cycle(file.path for file in files), count))


def measure_predict_rate(predictor: Predictor, paths: Sequence[Path]) -> float:
    files = list(map(InputFile, paths))
    return stages.measure_rate(lambda batch: list(predictor.predict_files(batch)), files)


def check_agreement(predictor: Predictor, directory: Path) -> bool:
    """Compare the predictions with the CPU's, once the fp16 check has finished."""
    paths = list_images(directory, _CHECKED_IMAGE_COUNT)
    list(predictor.predict(paths))
    actual = list(predictor.predict(paths))
    expected = list(Predictor(predictor.path, "cpu").predict(paths))
    # An unreadable image has the same prediction on each device, which is not agreement.
    if failed := next((p for p in (*expected, *actual) if p.status == "error"), None):
        raise UserError(f"{failed.path}: {failed.error}")
    pairs = list(zip(actual, expected, strict=False))
    equal_count = sum((a.path, a.label) == (b.path, b.label) for a, b in pairs)
    error = max(abs((a.confidence or 0) - (b.confidence or 0)) for a, b in pairs)
    print(
        f"{predictor.path} on {predictor.engine.description}: {equal_count} of {len(expected)} "
        f"labels equal the CPU's; maximum confidence error {error:.4f}",
        flush=True,
    )
    # A prediction that lies on a threshold may fall on either side of it.
    is_equal = len(actual) == len(expected) and equal_count >= 0.99 * len(expected)
    return is_equal and error <= _MAX_CONFIDENCE_ERROR


def measure_torch_rates(python: Path, paths: Sequence[Path]) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w") as path_list:
        print(*paths, sep="\n", file=path_list, flush=True)
        command = [python, Path(__file__).with_name("torch_peer.py"), path_list.name]
        return json.loads(subprocess.check_output(command))


def compare_classifier(
    predictor: Predictor, name: str, paths: list[Path], torch_python: Path | None
) -> Iterator[Comparison]:
    rate = [measure_predict_rate(predictor, paths)]
    compare = partial(Comparison, f"predict, {name}", samples=rate, unit=_UNIT)
    for peer, peer_rate in measure_torch_rates(torch_python, paths).items() if torch_python else ():
        yield compare(peer, baseline_samples=[peer_rate], target=2)
    decode_rate = [stages.measure_decode_rate(predictor.card, paths)]
    yield compare("limit: decoding on all cores", baseline_samples=decode_rate)
    staged_rate = [stages.measure_staged_rate(predictor.card, paths)]
    job = f"staged mode with a free model, {name}"
    yield Comparison(job, "limit: decoding on all cores", staged_rate, decode_rate, _UNIT, 0.9)
    if name.startswith("small"):
        row = np.zeros(predictor.card.shape, np.uint8)
        network_rate = stages.measure_network_rate(predictor, CLASSIFIER, row)
        yield compare("limit: the network alone", baseline_samples=[network_rate])
    yield compare_server(predictor, name, paths, rate)


def compare_faces(predictor: Predictor, paths: list[Path]) -> Iterator[Comparison]:
    rate = [measure_predict_rate(predictor, paths)]
    compare = partial(Comparison, "predict, LFW faces", samples=rate, unit=_UNIT)
    loop_rate = stages.measure_face_loop_rate(predictor, paths[:400])
    yield compare("a loop over onnxruntime sessions", baseline_samples=[loop_rate], target=10)
    for network, shape in ((DETECTOR, (256, 256, 3)), (BACKBONE, predictor.card.shape)):
        network_rate = stages.measure_network_rate(predictor, network, np.zeros(shape, np.uint8))
        yield compare(f"limit: the {network} alone", baseline_samples=[network_rate])
    yield compare_server(predictor, "LFW faces", paths, rate)


def compare_server(
    predictor: Predictor, name: str, paths: list[Path], predict_rate: list[float]
) -> Comparison:
    rate = measure_server_rate(predictor.path, predictor.engine.device.name, paths)
    return Comparison(f"serve, {name}", "`predict`", [rate], predict_rate, _UNIT, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("model", type=Path, help="an EfficientNet-B0 model for 224 px images")
    parser.add_argument("face_model", type=Path, help="a face model")
    parser.add_argument("--torch-python", type=Path, help="an interpreter that has torchvision")
    parser.add_argument("--device", default="cuda", help="cpu tests the benchmark itself")
    parser.add_argument("--images-per-core", type=int, default=800, help="default: 800")
    arguments = parser.parse_args()
    count = arguments.images_per_core * get_cpu_count()
    classifier = Predictor(arguments.model, arguments.device)
    recognizer = Predictor(arguments.face_model, arguments.device)
    if not all([check_agreement(classifier, CATS_AND_DOGS), check_agreement(recognizer, LFW)]):
        sys.exit("The GPU's predictions differ from the CPU's.")
    image_sets = {
        "small JPEGs": list_images(CATS_AND_DOGS, count),
        "12 MP JPEGs": list_images(prepare_large_images(16), max(16, count // 12)),
    }
    jobs = [compare_faces(recognizer, list_images(LFW, count))]
    jobs += [
        compare_classifier(classifier, name, paths, arguments.torch_python)
        for name, paths in image_sets.items()
    ]
    comparisons = []
    try:
        for comparison in chain.from_iterable(jobs):
            comparisons.append(comparison)
    finally:  # A failed or interrupted run keeps its completed rows.
        print(render_table(comparisons))


if __name__ == "__main__":
    main()
