"""Collection and clustering of the faces of new people in unlabeled images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from serving.batch.deleted_crops import DeletedCrop
from serving.batch.library import Library, load_library_files
from serving.common.dismissals import Dismissal
from serving.common.geometry import Box
from serving.common.items import ItemKey, ItemMap
from serving.common.project import Project
from serving.common.vectors import Vectors
from serving.engine.face_reader import FaceReader
from serving.faces.boxes import get_face_size
from serving.faces.clustering import cluster_faces
from serving.faces.quality import is_usable_face
from serving.media.discovery import InputFile
from serving.predictor import Predictor


class SkipReason(Enum):
    UNDERSIZED = auto()
    LOW_QUALITY = auto()
    KNOWN = auto()  # to the project's model
    DISMISSED = auto()  # in `review`, or by deleting its crop


class Exclusions(NamedTuple):
    """The faces that the user has already dealt with."""

    known: ItemMap[str] = ItemMap(())
    dismissed: ItemMap[Dismissal] = ItemMap(())
    deleted: ItemMap[DeletedCrop] = ItemMap(())
    deleted_group_embeddings: Sequence[Vectors] = ()

    def find_reason(self, key: ItemKey) -> SkipReason | None:
        if key in self.known:
            return SkipReason.KNOWN
        return SkipReason.DISMISSED if key in self.dismissed or key in self.deleted else None


@dataclass(slots=True)
class CollectedFace:
    image_path: Path
    image_size: tuple[int, int]
    box: Box
    roll: float
    cluster_id: int | None = None


class FaceCollection(NamedTuple):
    image_paths: list[Path]
    faces: list[CollectedFace]
    cluster_count: int
    skipped_counts: Counter[SkipReason]


def collect_new_faces(
    library: Library, exclusions: Exclusions, min_size: int, threshold: float, min_faces: int
) -> FaceCollection:
    """Cluster the usable faces of each distinct image, and drop those of excluded people.

    Only faces in a cluster of `min_faces` or more get a `cluster_id`. Cluster 0 is the largest.
    """
    skipped_counts: Counter[SkipReason] = Counter()
    rows, faces = [], []
    for row in library.find_distinct_rows():
        box, image_size = library.boxes[row], library.image_sizes[row]
        assert box
        assert image_size
        if is_usable_face(box, library.qualities[row], min_size):
            rows.append(row)
            faces.append(CollectedFace(library.paths[row], image_size, box, library.rolls[row]))
        else:
            is_undersized = get_face_size(box) < min_size
            skipped_counts[SkipReason.UNDERSIZED if is_undersized else SkipReason.LOW_QUALITY] += 1

    # Excluded faces are clustered too, so that they identify the other faces of their people.
    examples = exclusions.deleted_group_embeddings
    embeddings = np.array([*library.embeddings[rows], *examples], np.float32)
    example_indices = len(library.images) + np.arange(len(examples))
    image_indices = np.concatenate([library.image_indices[rows], example_indices])
    all_clusters = cluster_faces(embeddings, image_indices, threshold).tolist()
    clusters, deleted_clusters = all_clusters[: len(rows)], all_clusters[len(rows) :]
    reasons = [exclusions.find_reason(_get_key(library, row)) for row in rows]
    sizes = Counter(clusters)
    cluster_reasons = dict.fromkeys(deleted_clusters, SkipReason.DISMISSED) | {
        cluster: reason
        for (cluster, reason), count in Counter(zip(clusters, reasons, strict=True)).items()
        if reason and 2 * count > sizes[cluster]
    }
    reasons = [r or cluster_reasons.get(c) for c, r in zip(clusters, reasons, strict=True)]
    skipped_counts.update(filter(None, reasons))

    is_new = [reason is None for reason in reasons]
    faces, clusters = list(compress(faces, is_new)), list(compress(clusters, is_new))
    by_size = [cluster for cluster, size in Counter(clusters).most_common() if size >= min_faces]
    cluster_ids = {cluster: index for index, cluster in enumerate(by_size)}
    for face, cluster in zip(faces, clusters, strict=True):
        face.cluster_id = cluster_ids.get(cluster)
    return FaceCollection(library.image_paths, faces, len(cluster_ids), skipped_counts)


def find_known_faces(
    predictor: Predictor | None, library: Library, reader: FaceReader, project: Project | None
) -> ItemMap[str]:
    """Return the labels that a face model gives to the faces that `reader` put in `library`."""
    if not predictor:
        return ItemMap(())
    if predictor.task.encoder.compute_key() != reader.encoder.compute_key():
        # The model has another backbone, such as an int8 copy, and needs its own embeddings.
        paths = dict.fromkeys(library.paths)
        library = load_library_files(predictor, map(InputFile, paths), project)
    return ItemMap(
        (_get_key(library, row), prediction.label)
        for row, (prediction,) in enumerate(library.predict_items(predictor))
        if prediction.label is not None
    )


def embed_deleted_groups(
    records: Sequence[DeletedCrop], reader: FaceReader, project: Project | None
) -> list[Vectors]:
    """Return the embeddings of the examples in `records` whose source images still exist."""
    examples = [(r.key, Path.from_uri(r.example_uri)) for r in records if r.example_uri]
    files = [InputFile(path) for _, path in examples if path.is_file()]
    if not files:
        return []
    library, keys = load_library_files(reader, files, project), ItemMap(examples)
    rows = range(len(library.boxes))
    return [library.embeddings[row] for row in rows if _get_key(library, row) in keys]


def _get_key(library: Library, row: int) -> ItemKey:
    return ItemKey(library.sha256s[row], library.boxes[row])
