"""`facecli predict` with SFace, compared with OpenCV on the same weights and with face_recognition.

facecli runs in a project without an index, and also names each face.
The peers stop at the embedding. Startup is excluded on both sides.
"""

import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.environments import prepare_peer_python
from benchmarks.harness.inputs import prepare_group_images, prepare_lfw_images
from benchmarks.harness.machine import has_vnni
from benchmarks.harness.paths import DETECTOR, EMBEDDER
from benchmarks.harness.processes import CommandMeasurement, run_command, run_module
from benchmarks.harness.projects import prepare_model, read_metrics
from benchmarks.harness.results import Comparison, RunSettings
from serving.common.parallel import get_cpu_count

_SCRIPTS_DIRECTORY = Path(__file__).parent
_DLIB_VERSION = "20.0.1"
_FACE_RECOGNITION_VERSION = "1.3.0"
_LIMIT_NAME = "limit: decoding and both networks only"


class FaceRate(NamedTuple):
    images_per_second: float
    faces_per_image: float


@dataclass(frozen=True)
class FacePeer:
    name: str
    command: tuple[object, ...]
    directory: Path
    fp32_target: float
    int8_target: float

    def measure_rate(self) -> FaceRate:
        result = run_command(*self.command, self.directory, OPENBLAS_NUM_THREADS="1")
        face_count, rate = map(float, result.stdout.split()[-2:])
        return FaceRate(rate, face_count / len(list(self.directory.iterdir())))


def measure_lfw(settings: RunSettings) -> list[Comparison]:
    # The slower a runner is, the fewer images it needs for a stable rate.
    directory = prepare_lfw_images(settings.select_size(400, 40))
    subset = prepare_lfw_images(settings.select_size(100, 8))
    peers = [
        FacePeer(*_prepare_opencv(per_core=False), subset, 1, 1),
        FacePeer(*_prepare_opencv(per_core=True), directory, 0.95, 2 if has_vnni() else 1.5),
        FacePeer(*_prepare_face_recognition(), subset, 10, 10),
    ]
    return _compare_with_peers("predict, LFW faces", directory, peers, settings)


def measure_group_images(settings: RunSettings) -> list[Comparison]:
    directory, subset = prepare_group_images(settings.select_size(32, 8)), prepare_group_images(4)
    peers = [
        FacePeer(*_prepare_opencv(per_core=False), subset, 2, 2),
        FacePeer(*_prepare_opencv(per_core=True, search_side=1024), directory, 1.3, 2),
        FacePeer(*_prepare_face_recognition(), subset, 10, 10),
    ]
    return _compare_with_peers("predict, 12 MP group images", directory, peers, settings)


def _prepare_opencv(*, per_core: bool, search_side: int = 0) -> tuple[str, tuple[object, ...]]:
    """Return the peer's name and command."""
    opencv_version = version("opencv-python-headless")
    python = prepare_peer_python("opencv", f"opencv-python-headless=={opencv_version}")
    name = f"OpenCV {opencv_version} tutorial loop"
    if per_core:
        name = f"one OpenCV {opencv_version} loop per core"
    if search_side:
        name += f", detecting at {search_side} px"
    script, loop_count = _SCRIPTS_DIRECTORY / "opencv_peer.py", get_cpu_count() if per_core else 1
    return name, (python, script, DETECTOR, EMBEDDER, loop_count, search_side)


def _prepare_face_recognition() -> tuple[str, tuple[object, ...]]:
    """Prefer conda-forge's dlib, which has AVX and BLAS and needs no compilation."""
    conda = bool(shutil.which("micromamba"))
    python = prepare_peer_python(
        "face_recognition",
        f"dlib={_DLIB_VERSION}=cpu*" if conda else f"dlib=={_DLIB_VERSION}",
        f"face_recognition=={_FACE_RECOGNITION_VERSION}",
        "setuptools<80",  # face_recognition_models imports pkg_resources
        conda=conda,
    )
    name = f"face_recognition {_FACE_RECOGNITION_VERSION}, all cores"
    return name, (python, _SCRIPTS_DIRECTORY / "face_recognition_peer.py")


def _compare_with_peers(
    job: str, directory: Path, peers: list[FacePeer], settings: RunSettings
) -> list[Comparison]:
    int8_job = f"{job}, int8"
    models = {job: prepare_model("faces"), int8_job: prepare_model("faces-int8")}
    faces_per_image = _measure_predict_rate(models[job], directory).faces_per_image
    runners = {peer.name: peer.measure_rate for peer in peers}
    for name, model in models.items():
        runners[name] = partial(_measure_predict_rate, model, directory)
        runners[f"{name} limit"] = partial(_measure_limit_rate, model, directory, faces_per_image)
    samples = settings.measure_interleaved(runners)
    face_counts = {name: values[0].faces_per_image for name, values in samples.items()}
    rates = {name: [v.images_per_second for v in values] for name, values in samples.items()}
    comparisons = []
    for name, model in models.items():
        comparisons.append(
            Comparison(name, _LIMIT_NAME, rates[name], rates[f"{name} limit"], "images/s")
        )
        metrics = read_metrics(model.parents[1])
        test_metrics = metrics["test"]
        for peer in peers:
            note = (
                f"{face_counts[name]:.1f} faces/image against {face_counts[peer.name]:.1f}; "
                f"accuracy {test_metrics['accuracy']:.1%}, "
                f"unknown {test_metrics['unknown_rate']:.1%}"
            )
            target = peer.int8_target if name == int8_job else peer.fp32_target
            comparisons.append(
                Comparison(name, peer.name, rates[name], rates[peer.name], "images/s", target, note)
            )
        if name == int8_job:  # Export can reject the quantized model.
            print(f"export.int8: {metrics.get('int8')}")
    return comparisons


def _measure_limit_rate(model: Path, directory: Path, faces_per_image: float) -> FaceRate:
    rate = run_module("limits", "faces", directory, model, faces_per_image).last_number
    return FaceRate(rate, faces_per_image)


def _measure_predict_rate(model: Path, directory: Path) -> FaceRate:
    def run_predict(path: Path) -> CommandMeasurement:
        with tempfile.TemporaryDirectory() as project:
            Path(project, "dvc.yaml").touch()
            options = ("--model", model, "--device=cpu", "--format=jsonl")
            return run_command("facecli", "predict", path, *options, cwd=Path(project))

    paths = sorted(directory.iterdir())
    startup_seconds = run_predict(paths[0]).seconds
    result = run_predict(directory)
    rate = (len(paths) - 1) / (result.seconds - startup_seconds)
    return FaceRate(rate, result.stdout.replace(" ", "").count('"box":[') / len(paths))
