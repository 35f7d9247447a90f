"""Loading of the items: the samples in data/, and the library's unlabelled faces or images."""

import csv
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.artifacts.dataset import MANIFEST_FILE, ManifestEntry
from pipeline.artifacts.labels import LABEL_SEPARATOR, NO_LABELS
from pipeline.datasets.boxes import match_box
from pipeline.datasets.editing import read_editable_samples
from pipeline.datasets.samples import Sample
from pipeline.features.folding import fold_features
from pipeline.params.loading import load_project_params
from pipeline.params.schema import Params
from pipeline.paths import DATA, DATASET, REPORTS
from pipeline.review import ranking
from pipeline.review.file_names import parse_crop_stem
from pipeline.review.items import CLUSTERS_FILE, ClusterAssignment, Item, ItemState, Suggestion
from pipeline.review.layout import DataLayout
from serving.batch.formats import escape_spreadsheet_cell
from serving.batch.library import Library, load_library_files
from serving.batch.source_scanner import SourceImageScanner
from serving.common.dismissals import read_dismissals
from serving.common.embedded_image import EmbeddedImage
from serving.common.files import compute_file_sha256
from serving.common.items import ItemKey, ItemMap, read_records
from serving.common.predictions import Prediction
from serving.common.project import ARTIFACTS, MODEL_FILE, Project
from serving.common.vectors import Vectors, l2_normalize
from serving.engine.face_reader import FaceReader
from serving.engine.inputs import HEAD
from serving.faces.clustering import cluster_faces
from serving.faces.quality import is_usable_face
from serving.faces.weights import resolve_face_config
from serving.media.discovery import InputFile
from serving.predictor import Predictor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewData:
    params: Params
    layout: DataLayout
    has_model: bool
    items: list[Item]  # the library's items first
    embeddings: Vectors  # L2-normalized, one row per library item; no columns without a model


def load_review_data(project: Project, paths: Sequence[Path]) -> ReviewData:
    params = load_project_params(project)
    root = project.root / DATA
    samples = [s for s in read_editable_samples(root, params.preprocess) if not s.problem]
    layout = DataLayout(root, params.preprocess, samples)
    dismissals = read_dismissals(project)
    dismissed_issues = ItemMap((entry.key, None) for entry in dismissals if entry.kind == "issue")
    sample_items = _load_samples(project, samples, params.faces.enabled, dismissed_issues)
    decided_keys = [
        *(entry.key for entry in dismissals if entry.kind == "item"),
        *(key for item in sample_items for key in (item.key, item.sample_key) if key),
    ]
    has_model = (project.root / MODEL_FILE).is_file()
    items: list[Item] = []
    embeddings = np.empty((0, 0), np.float32)
    if paths:
        predictor = Predictor(project.root / MODEL_FILE, is_lazy=True) if has_model else None
        if predictor and bool(predictor.card.faces) != params.faces.enabled:
            predictor = None
        loader = _LibraryLoader(project, params, predictor, _find_files(project, paths))
        items, embeddings = loader.load_items(ItemMap((key, None) for key in decided_keys))
    return ReviewData(params, layout, has_model, items + sample_items, embeddings)


def _find_files(project: Project, paths: Sequence[Path]) -> list[InputFile]:
    """Skip the project's previews and figures, in case a path contains the project."""
    generated = tuple(f"{project.root.resolve() / x}{os.sep}" for x in (DATASET.parent, ARTIFACTS))
    files = SourceImageScanner().find(path.resolve() for path in paths)
    return [file for file in files if not str(file.path).startswith(generated)]


def _load_samples(
    project: Project, samples: Sequence[Sample], has_faces: bool, dismissed_issues: ItemMap[None]
) -> list[Item]:
    entries, issues, items = _read_manifest(project), _read_label_issues(project), []
    manifest_path = project.root / DATASET / MANIFEST_FILE
    manifest_time = manifest_path.stat().st_mtime_ns if entries else 0
    for sample in samples:
        source = project.root / DATA / sample.path
        entry = entries.get((sample.path, sample.label))
        if not (entry and entry.sha256 and source.stat().st_ctime_ns <= manifest_time):
            entry = ManifestEntry(sample.path, sha256=compute_file_sha256(source))
        origin = parse_crop_stem(source.stem) if has_faces else None
        box = (match_box(sample.face_box_text) or entry.box) if has_faces and not origin else None
        key = ItemKey(entry.sha256 or "", box)
        state = ItemState(sample, is_issue_dismissed=key in dismissed_issues)
        cells = escape_spreadsheet_cell(sample.path), escape_spreadsheet_cell(sample.label or "")
        issue = _parse_issue(issues[cells], sample) if cells in issues else None
        score = -issue.confidence if issue else 0
        items.append(Item(origin or key, source, state, key, suggestion=issue, score=score))
    return items


def _read_manifest(project: Project) -> dict[tuple[str, str | None], ManifestEntry]:
    with suppress(FileNotFoundError), (project.root / DATASET / MANIFEST_FILE).open() as lines:
        entries = (ManifestEntry(**json.loads(line)) for line in lines)
        return {(entry.path, entry.label): entry for entry in entries}
    return {}


def _read_label_issues(project: Project) -> dict[tuple[str, str], dict[str, str]]:
    """Return the rows of suspects.csv that disagree, by their path and label cells."""
    path = project.root / REPORTS / "suspects.csv"
    if not path.is_file():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        rows = (row for row in csv.DictReader(file) if row["suggested"] != row["label"])
        return {(row["path"], row["label"]): row for row in rows}


def _parse_issue(row: dict[str, str], sample: Sample) -> Suggestion:
    text = row["suggested"]
    if escape_spreadsheet_cell(text[1:]) == text:
        text = text[1:]
    labels = [text]
    if sample.labels is not None:
        labels = [] if text == NO_LABELS else text.split(f"{LABEL_SEPARATOR} ")
    return Suggestion(tuple(labels), float(row["score"]))


class _LibraryLoader:
    """Faces are clustered with the project's embedder, whichever network the model uses."""

    def __init__(
        self, project: Project, params: Params, predictor: Predictor | None, files: list[InputFile]
    ) -> None:
        self._project, self._predictor, self._files = project, predictor, files
        self._faces = resolve_face_config(project) if params.faces.enabled else None

    def load_items(self, decided: ItemMap[None]) -> tuple[list[Item], Vectors]:
        library, model_library = self._load_libraries()
        rows = [
            row
            for row in library.find_distinct_rows()
            if self._is_usable(library, row)
            and ItemKey(library.sha256s[row], library.boxes[row]) not in decided
        ]
        if not rows:
            return [], np.empty((0, 0), np.float32)
        records = read_records(self._project.root / CLUSTERS_FILE, ClusterAssignment)
        assignments = ItemMap((record.key, record.cluster) for record in records)
        items = []
        for row in rows:
            key = ItemKey(library.sha256s[row], library.boxes[row])
            state = ItemState(manual_cluster=next(iter(assignments.find_values(key)), None))
            size, roll = library.image_sizes[row], float(library.rolls[row])
            items.append(Item(key, library.paths[row], state, image_size=size, roll=roll))
        embeddings = fold_features(library.embeddings[rows])
        # A backbone's embeddings share a large mean, which would dominate their similarities.
        embeddings = l2_normalize(embeddings - (0 if self._faces else embeddings.mean(axis=0)))
        if self._predictor and len(model_library.image_indices):
            _add_predictions(items, embeddings, model_library, self._predictor)
        if embeddings.size:
            self._add_clusters(items, embeddings, library.image_indices[rows])
        return items, embeddings

    def _load_libraries(self) -> tuple[Library, Library]:
        """Return the library to display, and the one with the model's embeddings."""
        predictor, config = self._predictor, self._faces
        reader = config and FaceReader(config.detector, config.embedder, "auto", config.confidence)
        if not (model := reader or predictor):
            library = _hash_images(self._files)
        else:
            library = load_library_files(model, self._files, self._project)
        if (
            reader
            and predictor
            and reader.encoder.compute_key() != predictor.task.encoder.compute_key()
        ):
            return library, load_library_files(predictor, self._files, self._project)
        return library, library

    def _is_usable(self, library: Library, row: int) -> bool:
        box, config = library.boxes[row], self._faces
        return not (box and config) or is_usable_face(box, library.qualities[row], config.min_size)

    def _add_clusters(
        self, items: Sequence[Item], embeddings: Vectors, image_indices: ranking.Indices
    ) -> None:
        rows = [i for i, x in enumerate(items) if not (x.suggestion and x.suggestion.is_accepted)]
        if not rows:
            return
        logger.info("Clustering %d items.", len(rows))
        vectors = embeddings[rows]
        if self._faces:
            clusters = cluster_faces(vectors, image_indices[rows], self._faces.thresholds.cluster)
        else:
            clusters = ranking.cluster_objects(vectors)
        sizes, scores = np.bincount(clusters), ranking.compute_typicality(vectors, clusters)
        for row, cluster, score in zip(rows, clusters.tolist(), scores.tolist(), strict=True):
            items[row].cluster = str(cluster + 1) if sizes[cluster] > 1 else None
            items[row].score = score


def _hash_images(files: Sequence[InputFile]) -> Library:
    """List the images of an object project that has no model to embed them."""
    library = Library([], [], [], [])
    image = EmbeddedImage(None, (None,), np.empty((1, 0), np.float32), [1.0], [0.0])
    for file in files:
        try:
            if not file.error and file.path.is_file():
                library.image_hashes.append(compute_file_sha256(file.path))
                library.image_paths.append(file.path)
                library.images.append(image)
        except OSError as error:
            logger.warning("%s: %s", file.path, error.strerror)
    return library


def _add_predictions(
    items: Sequence[Item], embeddings: Vectors, library: Library, predictor: Predictor
) -> None:
    """Set each item's suggestion, score and priority. `library` has the model's embeddings."""

    def compute_uncertainties(batch: Vectors) -> np.ndarray:
        probabilities, similarities = predictor.head_engine.run(HEAD, batch)
        return ranking.compute_uncertainties(predictor.card, probabilities, similarities)

    uncertainties = library.map_embeddings(compute_uncertainties).tolist()
    keys = map(ItemKey, library.sha256s, library.boxes, strict=True)
    rows = ItemMap(zip(keys, range(len(uncertainties)), strict=True))
    predictions = library.predict_items(predictor)
    item_uncertainties = np.full(len(items), -np.inf)
    for index, item in enumerate(items):
        for row in rows.find_values(item.key)[:1]:
            item.suggestion = _to_suggestion(predictions[row])
            item_uncertainties[index], item.score = uncertainties[row], -uncertainties[row]
    minimum = ranking.MIN_FACE_UNCERTAINTY if predictor.card.faces else 0
    queue = ranking.select_informative_rows(embeddings, item_uncertainties, minimum)
    for priority, index in enumerate(queue):
        items[index].priority = priority


def _to_suggestion(predictions: Sequence[Prediction]) -> Suggestion | None:
    if labels := sorted(prediction.label for prediction in predictions if prediction.label):
        return Suggestion(tuple(labels), predictions[-1].confidence or 0)
    top = predictions[0].top
    return Suggestion((top[0].label,), top[0].confidence, is_accepted=False) if top else None
