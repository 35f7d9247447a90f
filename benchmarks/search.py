"""`search` of an indexed library, timed from start to exit."""

import hashlib
import io
import time
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.harness.inputs import cache_directory, sample_evenly
from benchmarks.harness.paths import CATS_AND_DOGS, LFW, WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import prepare_model
from benchmarks.harness.results import Comparison, RunSettings
from serving.batch.library import load_library
from serving.common.project import STAGES_FILE, Project
from serving.index.locations import FileLocator
from serving.index.store import IndexedImage, open_index
from serving.predictor import Predictor

_SOURCE_COUNT = 200
_TARGET_SECONDS = 2


def measure_search(settings: RunSettings) -> list[Comparison]:
    count = settings.select_size(50_000, 2 * _SOURCE_COUNT)
    runners = {}
    for name, directory in (
        ("faces", prepare_face_library(count)),
        ("catsdogs", _prepare_pets(count)),
    ):
        predictor = Predictor(prepare_model(name))
        project = _prepare_index(predictor, directory)
        command = ("facecli", "search", directory, "--model", predictor.path)
        queries = {"--label": predictor.card.labels[0], "--like": min(directory.glob("000/*"))}
        for option, value in queries.items():
            job = f"`search {option}`, {count:,} images, {name}"
            runners[job] = partial(run_command, *command, option, value, cwd=project.root)
    return [
        Comparison(
            job,
            "the target",
            [run.seconds for run in runs],
            [_TARGET_SECONDS],
            "s",
            target=1,
            note=f"{len(runs[0].stdout.splitlines()):,} matches",
        )
        for job, runs in settings.measure_interleaved(runners).items()
    ]


def _write_library(source_directory: Path, directory: Path, count: int) -> None:
    """Repeat small JPEGs, with trailing bytes that make each file's content hash distinct."""
    contents = []
    for source in sample_evenly(source_directory.rglob("*.jpg"), _SOURCE_COUNT):
        Image.open(source).convert("RGB").resize((160, 160)).save(buffer := io.BytesIO(), "JPEG")
        contents.append(buffer.getvalue())
    for index in range(count):
        group_index, source_index = divmod(index, _SOURCE_COUNT)
        (subdirectory := directory / f"{group_index:03}").mkdir(exist_ok=True)
        (subdirectory / f"{index:06}.jpg").write_bytes(contents[source_index] + b"%d" % index)
    time.sleep(2)  # The index reads a file again until it is this old.


prepare_face_library = cache_directory("library-faces")(partial(_write_library, LFW))
_prepare_pets = cache_directory("library-pets")(partial(_write_library, CATS_AND_DOGS))


def _prepare_index(predictor: Predictor, directory: Path) -> Project:
    """Embed the first subdirectory, and store its results for the others, which repeat it."""
    project = Project(WORK_DIRECTORY / "search" / directory.name)
    project.root.mkdir(parents=True, exist_ok=True)
    (project.root / STAGES_FILE).touch()
    images = load_library(predictor, [directory / "000"], project).images
    locator = FileLocator()
    with open_index(project, predictor.task.encoder.compute_key()) as index:
        for subdirectory in directory.iterdir():
            paths = sorted(subdirectory.iterdir())
            locations = [locator.locate(str(path)) for path in paths]
            if not all(index.find_files(locations)):
                hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
                files = list(zip(locations, hashes, strict=True))
                index.add_entries(files, list(map(IndexedImage, hashes, images, strict=True)))
    return project
