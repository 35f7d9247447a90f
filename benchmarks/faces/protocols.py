"""The verification, identification and clustering protocols, on cached embeddings."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import pair_confusion_matrix

from benchmarks.faces.embeddings import AnalyzedImage, analyze_images, stack_primary_embeddings
from benchmarks.harness.paths import CATS_AND_DOGS, FACESCRUB, LFW, LFW_IMPOSTORS, VOC
from pipeline.export.thresholds import compute_person_thresholds
from pipeline.models.prototypes import Gallery, build_gallery
from pipeline.params.schema import Export
from serving.common.vectors import Vectors, l2_normalize
from serving.faces.clustering import cluster_faces
from serving.faces.weights import SFACE_THRESHOLDS

FOLD_COUNT = 10
# The folds of pairs.txt share no person. The first five select the threshold of `verify`.
CALIBRATION_FOLD_COUNT = 5
GALLERY_SIZE = 106
ENROLLMENT_SIZE = 6


class ScoredPairs(NamedTuple):
    """Each array has one row per fold and one column per pair."""

    similarities: NDArray[np.float32]
    is_same_person: NDArray[np.bool_]
    has_faces: NDArray[np.bool_]

    def mark_correct(self, threshold: float) -> NDArray[np.bool_]:
        """Return a mask of correct decisions. A pair with a missing face is incorrect."""
        return ((self.similarities >= threshold) == self.is_same_person) & self.has_faces


class GalleryDraw(NamedTuple):
    """One random draw of enrolled people, and their remaining images as probes."""

    enrolled: Vectors  # shape (people, images, dimensions)
    probes: Vectors
    probe_classes: NDArray[np.intp]

    def compute_similarities(self, embeddings: Vectors) -> Vectors:
        """Return the similarity to each person's mean."""
        return embeddings @ l2_normalize(self.enrolled.sum(axis=1)).T


class FittedGallery(NamedTuple):
    gallery: Gallery
    thresholds: NDArray[np.float64]
    people: NDArray[np.intp]  # those with a usable face

    @classmethod
    def from_enrolled(cls, enrolled: Vectors) -> Self:
        """Fit as export does, to embeddings of shape (people, images, dimensions)."""
        has_face = enrolled.any(axis=2)
        people = np.flatnonzero(has_face.any(axis=1))
        faces, classes = enrolled[has_face], np.nonzero(has_face[people])[0]
        min_threshold = SFACE_THRESHOLDS.min_unknown
        gallery = build_gallery(faces, classes, len(people), min_threshold)
        thresholds = compute_person_thresholds(
            gallery, faces, classes, Export().stranger_rate, min_threshold
        )
        return cls(gallery, thresholds, people)

    def identify_faces(self, embeddings: Vectors) -> NDArray[np.intp]:
        """Return the index of each face's person, or -1 for unknown."""
        scores = self.gallery.compute_scores(embeddings)
        classes = scores.argmax(axis=1)
        return np.where(scores.max(axis=1) >= self.thresholds[classes], self.people[classes], -1)


def get_person_name(lfw_image: Path) -> str:
    return lfw_image.stem.rpartition("_")[0]


def read_pairs(lfw_directory: Path) -> list[tuple[Path, Path]]:
    def get_path(person: str, number: str) -> Path:
        return lfw_directory / person / f"{person}_{int(number):04}.jpg"

    rows = map(str.split, (lfw_directory / "pairs.txt").read_text().splitlines()[1:])
    # A row is `person number number` or `person number other_person number`.
    return [
        (get_path(row[0], row[1]), get_path(row[0] if len(row) == 3 else row[2], row[-1]))
        for row in rows
    ]


def list_calibration_people(lfw_directory: Path) -> list[Path]:
    """Return the directories of the people who are in no gallery, impostor set or held-out fold."""
    pairs = read_pairs(lfw_directory)
    held_out_pairs = pairs[len(pairs) * CALIBRATION_FOLD_COUNT // FOLD_COUNT :]
    held_out = list_test_people() | {path.parent.name for pair in held_out_pairs for path in pair}
    return sorted(d for d in lfw_directory.iterdir() if d.is_dir() and d.name not in held_out)


def list_test_people() -> set[str]:
    """Return the names of the people in the identification and clustering results."""
    enrolled = {path.name for path in (*LFW.iterdir(), *FACESCRUB.iterdir())}
    return enrolled | {get_person_name(path) for path in LFW_IMPOSTORS.iterdir()}


def split_pets() -> tuple[list[Path], list[Path]]:
    """Return the calibration half and the test half of the cats and dogs."""
    paths = sorted(CATS_AND_DOGS.glob("*.jpg"))
    return paths[0::2], paths[1::2]


def list_voc_images(label: str, without: str | None = None) -> list[Path]:
    """Return the PASCAL VOC images that show `label`, and nothing of the class `without`."""

    def read_ids(name: str) -> set[str]:
        rows = map(
            str.split, (VOC / f"ImageSets/Main/{name}_trainval.txt").read_text().splitlines()
        )
        return {image_id for image_id, flag in rows if flag != "-1"}

    ids = read_ids(label) - (read_ids(without) if without else set())
    return sorted(path for path in (VOC / "JPEGImages").iterdir() if path.stem in ids)


def score_pairs(lfw_directory: Path, embedder: Path) -> ScoredPairs:
    pairs = read_pairs(lfw_directory)
    images = analyze_images((path for pair in pairs for path in pair), embedder)
    first, second = (
        stack_primary_embeddings(images[path] for path in side) for side in zip(*pairs, strict=True)
    )
    columns = (
        (first * second).sum(axis=1),
        np.array([a.parent == b.parent for a, b in pairs]),
        first.any(axis=1) & second.any(axis=1),
    )
    return ScoredPairs(*(column.reshape(FOLD_COUNT, -1) for column in columns))


def draw_galleries(
    images: Mapping[Path, AnalyzedImage], gallery_size: int, enrollment_size: int, draw_count: int
) -> Iterator[GalleryDraw]:
    """Yield seeded draws of people and of their enrollment images. A directory is a person."""
    embeddings = stack_primary_embeddings(images.values())
    people = np.unique([path.parent.name for path in images], return_inverse=True)[1]
    for seed in range(draw_count):
        rng = np.random.default_rng(seed)
        selected = rng.choice(people.max() + 1, gallery_size, replace=False)
        shuffled = [embeddings[rng.permutation(np.flatnonzero(people == p))] for p in selected]
        probes = [rows[enrollment_size:] for rows in shuffled]
        yield GalleryDraw(
            enrolled=np.stack([rows[:enrollment_size] for rows in shuffled]),
            probes=np.concatenate(probes),
            probe_classes=np.repeat(range(gallery_size), [len(rows) for rows in probes]),
        )


def score_clustering(images: Mapping[Path, AnalyzedImage], threshold: float) -> tuple[float, float]:
    """Cluster all faces, bystanders included, and score each image's primary face."""
    faces = [
        (image_index, face_index, image.embeddings[face_index])
        for image_index, image in enumerate(images.values())
        for face_index in np.flatnonzero(image.is_usable).tolist()
    ]
    image_indices, _, embeddings = zip(*faces, strict=True)
    clusters = cluster_faces(np.stack(embeddings), np.array(image_indices), threshold)
    cluster_by_face = {face[:2]: cluster for face, cluster in zip(faces, clusters, strict=True)}
    # An image with no usable face is a singleton cluster, which lowers recall.
    predicted = [
        cluster_by_face.get((index, image.primary_index), -1 - index)
        for index, image in enumerate(images.values())
    ]
    return compute_pairwise_scores([path.parent.name for path in images], predicted)


def compute_pairwise_scores(
    identities: ArrayLike, clusters: Sequence[int] | NDArray[np.intp]
) -> tuple[float, float]:
    """Return the precision and recall over all pairs of faces."""
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(
        identities, clusters
    )
    return (
        true_positives / (true_positives + false_positives),
        true_positives / (true_positives + false_negatives),
    )
