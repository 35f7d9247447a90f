"""`review` of a large library: start-up, and the time from a key press to the updated page."""

import hashlib
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.harness.paths import WORK_DIRECTORY
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import FACE_OPTIONS
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.search import prepare_face_library
from pipeline.repository import build_environment
from serving.batch.library import load_library
from serving.common.project import Project
from serving.common.vectors import l2_normalize
from serving.engine.face_reader import FaceReader
from serving.faces.quality import is_usable_face
from serving.faces.weights import resolve_face_config
from serving.index.locations import FileLocator
from serving.index.store import IndexedImage, open_index

_FACES_PER_PERSON = 25
# It gives two faces of one person a cosine similarity of about 0.7, as SFace does on LFW.
_NOISE_NORM = 0.65
_TARGET_START_SECONDS = 60
_TARGET_ACTION_SECONDS = 0.5
_TIMEOUT_MILLISECONDS = 600_000
# The keys of each action. Only the last one is timed.
_ACTIONS = {
    "next cluster": ("j",),
    "previous cluster": ("k",),
    "next page": (".",),
    "split": ("s",),
    "list similar clusters": ("m",),
    "merge": ("Enter",),
    "name the largest cluster": ("n", "a", "Enter"),
    "undo": ("u",),
}


def measure_review(settings: RunSettings) -> list[Comparison]:
    count = settings.select_size(50_000, 400)
    library = prepare_face_library(count)
    project = _prepare_project(library)
    seconds, cpu_seconds = defaultdict(list), defaultdict(list)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        for _ in range(settings.repeat_count):
            start_time = time.perf_counter()
            with _start_review(project, library) as (url, server):
                page.goto(url)
                _wait_until_idle(page)
                seconds["start"].append(time.perf_counter() - start_time)
                cpu_seconds["start"].append(sum(server.cpu_times()[:2]))
                for name, keys in _ACTIONS.items():
                    page.wait_for_selector("#save-state:text-is('Saved')")
                    page.wait_for_load_state("networkidle")
                    for key in keys:
                        start_time, start_cpu = time.perf_counter(), sum(server.cpu_times()[:2])
                        page.keyboard.press(key)
                        _wait_until_idle(page)
                    seconds[name].append(time.perf_counter() - start_time)
                    cpu_seconds[name].append(sum(server.cpu_times()[:2]) - start_cpu)
    return [
        Comparison(
            f"`review`, {count:,} faces: {name}",
            "the target",
            samples,
            [_TARGET_START_SECONDS if name == "start" else _TARGET_ACTION_SECONDS],
            "s",
            target=1,
            note=f"server CPU {np.median(cpu_seconds[name]):.2f} s",
        )
        for name, samples in seconds.items()
    ]


def _wait_until_idle(page: Page) -> None:
    page.evaluate("""async () => {
        while (document.body.ariaBusy !== "false") await new Promise(requestAnimationFrame);
    }""")


@contextmanager
def _start_review(project: Project, library: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = ["facecli", "review", str(library), "--port=0"]
    with subprocess.Popen(
        command, cwd=project.root, env=build_environment(), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            matches = (re.search(r"http://\S+", line) for line in process.stderr)
            yield next(filter(None, matches))[0], psutil.Process(process.pid)
        finally:
            process.terminate()


def _prepare_project(library: Path) -> Project:
    """Index one face per file, with synthetic embeddings whose cluster sizes follow Zipf's law."""
    project = Project(WORK_DIRECTORY / "review")
    shutil.rmtree(project.root, ignore_errors=True)
    run_command("facecli", "init", project.root, *FACE_OPTIONS)
    config = resolve_face_config(project)
    reader = FaceReader(config.detector, config.embedder, confidence=config.confidence)
    paths, locator, rng = sorted(library.glob("*/*")), FileLocator(), np.random.default_rng(0)
    template = next(
        image
        for image in load_library(reader, paths[:20], None).images
        if len(image.boxes) == 1
        and is_usable_face(image.boxes[0], image.qualities[0], config.min_size)
    )
    weights = 1 / np.arange(1, len(paths) // _FACES_PER_PERSON + 1)
    people = rng.choice(len(weights), len(paths), p=weights / weights.sum())
    centers, noise = (
        l2_normalize(rng.standard_normal((count, template.embeddings.shape[1]), np.float32))
        for count in (len(weights), len(paths))
    )
    embeddings = l2_normalize(centers[people] + _NOISE_NORM * noise)
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    images = (replace(template, embeddings=row[None]) for row in embeddings)
    with open_index(project, reader.encoder.compute_key()) as index:
        files = [(locator.locate(str(path)), x) for path, x in zip(paths, hashes, strict=True)]
        index.add_entries(files, list(map(IndexedImage, hashes, images, strict=True)))
    return project
