"""Select an embedder's thresholds on LFW people that `benchmarks.faces.accuracy` does not score."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.faces.embeddings import AnalyzedImage, analyze_images, stack_primary_embeddings
from benchmarks.faces.protocols import (
    CALIBRATION_FOLD_COUNT,
    ENROLLMENT_SIZE,
    GALLERY_SIZE,
    draw_galleries,
    list_test_people,
    read_pairs,
    score_clustering,
    score_pairs,
)
from benchmarks.harness.paths import EMBEDDER

type ImagesByPath = dict[Path, AnalyzedImage]

# In descending order, so that ties select the stricter threshold.
_CANDIDATES = [value / 100 for value in range(80, 9, -1)]
_DRAW_COUNT = 20
# Half the default `export.stranger_rate`, as a margin for galleries that differ from these.
_MAX_FALSE_ACCEPT_RATE = 0.005


def list_calibration_images(lfw_directory: Path) -> tuple[list[Path], list[Path]]:
    """Return all images of the people who can be enrolled, and one image of each impostor."""
    held_out = list_test_people()
    enrollable = []
    for directory in sorted(lfw_directory.iterdir()):
        paths = sorted(directory.glob("*.jpg"))
        if directory.name not in held_out and len(paths) >= ENROLLMENT_SIZE:
            enrollable += paths
    excluded = held_out | {path.parent.name for path in enrollable}
    # Images from pairs.txt are already in the embedding cache.
    by_person = {path.parent.name: path for pair in read_pairs(lfw_directory) for path in pair}
    return enrollable, [path for person, path in by_person.items() if person not in excluded]


def select_verify_threshold(lfw_directory: Path, embedder: Path) -> float:
    """Maximize accuracy on the calibration folds of pairs.txt."""
    pairs = score_pairs(lfw_directory, embedder)
    return max(_CANDIDATES, key=lambda t: pairs.mark_correct(t)[:CALIBRATION_FOLD_COUNT].sum())


def select_min_unknown_threshold(enrollable: ImagesByPath, impostors: ImagesByPath) -> float:
    """Return the lowest threshold whose mean false accept rate is within the limit."""
    embeddings = stack_primary_embeddings(impostors.values())
    galleries = draw_galleries(enrollable, GALLERY_SIZE, ENROLLMENT_SIZE, _DRAW_COUNT)
    scores = np.array([g.compute_similarities(embeddings).max(axis=1) for g in galleries])
    return min(t for t in _CANDIDATES if (scores >= t).mean() <= _MAX_FALSE_ACCEPT_RATE)


def select_cluster_threshold(images: ImagesByPath, lower_bound: float) -> float:
    """Maximize pairwise F1, over the thresholds up to 0.25 above `lower_bound`."""

    def compute_f1(threshold: float) -> float:
        precision, recall = score_clustering(images, threshold)
        return 2 * precision * recall / (precision + recall)

    return max((t for t in _CANDIDATES if 0 <= t - lower_bound <= 0.25), key=compute_f1)


def print_thresholds(
    lfw_directory: Annotated[Path, typer.Argument(help="All of funneled LFW, with pairs.txt.")],
    embedder: Path = EMBEDDER,
) -> None:
    """Print the `faces` keys of params.yaml for the embedder."""
    enrollable, impostors = (
        analyze_images(paths, embedder) for paths in list_calibration_images(lfw_directory)
    )
    person_count = len({path.parent for path in enrollable})
    print(f"# {len(enrollable)} images of {person_count} people, and {len(impostors)} impostors")
    verify_threshold = select_verify_threshold(lfw_directory, embedder)
    print(f"verify_threshold: {verify_threshold}")
    print(f"min_unknown_threshold: {select_min_unknown_threshold(enrollable, impostors)}")
    cluster_threshold = select_cluster_threshold(enrollable | impostors, verify_threshold)
    print(f"cluster_threshold: {cluster_threshold}")


if __name__ == "__main__":
    typer.run(print_thresholds)
