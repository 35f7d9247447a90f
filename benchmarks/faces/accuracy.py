"""Measure the face accuracy figures of docs/faces.md, with YuNet and SFace."""

import json
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import numpy as np
import typer
from PIL import Image

from benchmarks.faces import hard_faces
from benchmarks.faces.embeddings import analyze_images, stack_primary_embeddings
from benchmarks.faces.protocols import (
    CALIBRATION_FOLD_COUNT,
    ENROLLMENT_SIZE,
    FOLD_COUNT,
    GALLERY_SIZE,
    FittedGallery,
    compute_pairwise_scores,
    draw_galleries,
    score_clustering,
    score_pairs,
)
from benchmarks.harness.inputs import copy_labeled_images
from benchmarks.harness.paths import EMBEDDER, GROUP_IMAGES, LFW, LFW_IMPOSTORS
from benchmarks.harness.processes import run_command
from benchmarks.harness.projects import FACE_OPTIONS, read_metrics, train_project
from serving.common.geometry import Box
from serving.common.vectors import l2_normalize
from serving.faces.boxes import select_primary_face
from serving.faces.clustering import cluster_faces
from serving.faces.weights import SFACE_THRESHOLDS

app = typer.Typer(help=__doc__, rich_markup_mode=None, add_completion=False)
app.command("rotated")(hard_faces.measure_rotation)
app.command("low-quality")(hard_faces.measure_false_clusters)
app.command("rejections")(hard_faces.measure_false_rejections)
app.command("overhead")(hard_faces.measure_overhead)


@app.command("pairs")
def measure_verification(lfw_directory: Path) -> None:
    """Score LFW's pairs.txt, each fold at the threshold that is best on the other nine."""
    pairs = score_pairs(lfw_directory, EMBEDDER)
    by_threshold = np.array([pairs.mark_correct(t).mean(axis=1) for t in np.arange(0, 1, 0.001)])
    accuracies = [
        by_threshold[np.delete(by_threshold, fold, axis=1).mean(axis=1).argmax(), fold]
        for fold in range(FOLD_COUNT)
    ]
    standard_error = np.std(accuracies, ddof=1) / np.sqrt(FOLD_COUNT)
    print(f"ten-fold accuracy {np.mean(accuracies):.2%}, standard error {standard_error:.2%}")
    print(f"{(~pairs.has_faces).sum()} pairs have an image with no face, and count as errors")
    threshold, held_out = SFACE_THRESHOLDS.verify, slice(CALIBRATION_FOLD_COUNT, None)
    impostor_similarities = pairs.similarities[held_out][~pairs.is_same_person[held_out]]
    print(
        f"held-out folds at {threshold}: "
        f"accuracy {pairs.mark_correct(threshold)[held_out].mean():.2%}, "
        f"false accept rate {(impostor_similarities >= threshold).mean():.2%}"
    )


@app.command("identify")
def measure_identification(
    people: int = GALLERY_SIZE, images: int = ENROLLMENT_SIZE, source: Path = LFW, draws: int = 20
) -> None:
    """Enroll random images, fit the gallery as export does, and score all other images."""
    analyzed = analyze_images(sorted(source.glob("*/*")))
    impostors = stack_primary_embeddings(analyze_images(sorted(LFW_IMPOSTORS.iterdir())).values())
    results = defaultdict(list)
    for draw in draw_galleries(analyzed, people, images, draws):
        fitted = FittedGallery.from_enrolled(draw.enrolled)
        predicted = fitted.identify_faces(draw.probes)
        is_correct = predicted == draw.probe_classes
        results["probe images"].append(len(draw.probes))
        results["prototypes"].append(len(fitted.gallery.prototypes))
        results["lowest threshold"].append(fitted.thresholds.min())
        results["highest threshold"].append(fitted.thresholds.max())
        results["named correctly"].append(is_correct.mean())
        results["named incorrectly"].append(((predicted >= 0) & ~is_correct).mean())
        results["impostors named"].append((fitted.identify_faces(impostors) >= 0).mean())
    for name, values in results.items():
        _print_range(name, values)


@app.command("pipeline")
def measure_pipeline(
    people: int = GALLERY_SIZE,
    images: int = ENROLLMENT_SIZE,
    source: Path = LFW,
    seed: int = 0,
    int8: bool = False,
) -> None:
    """Score one identification draw through `facecli init`, `dvc repro` and `facecli predict`."""
    rng = Random(seed)
    directories = rng.sample(sorted(source.iterdir()), people)
    enrolled = {path for d in directories for path in rng.sample(sorted(d.iterdir()), images)}
    probes = {path for directory in directories for path in directory.iterdir()} - enrolled
    with tempfile.TemporaryDirectory() as temporary_directory:
        data, probe_directory = (Path(temporary_directory, name) for name in ("data", "probes"))
        copy_labeled_images(enrolled, data)
        copy_labeled_images(probes, probe_directory)
        options = (f"--data={data}", *FACE_OPTIONS, f"--set=export.int8={json.dumps(int8)}")
        project = train_project("faces-identification", options)
        labels = _predict_primary_labels(project, probe_directory)
    correct_count = sum(label == path.parent.name for path, label in labels.items())
    incorrect_count = sum(label not in (path.parent.name, None) for path, label in labels.items())
    impostor_labels = _predict_primary_labels(project, LFW_IMPOSTORS).values()
    false_accept_count = sum(label is not None for label in impostor_labels)
    metrics = read_metrics(project)
    print(f"threshold {metrics['unknown_threshold']:.3f}; int8: {metrics.get('int8', 'off')}")
    print(f"{correct_count / len(labels):.2%} of {len(labels)} probe images named correctly")
    print(f"{incorrect_count} named incorrectly")
    print(f"{false_accept_count} of {len(impostor_labels)} impostors named")


@app.command("cluster")
def measure_clustering(source: Path = LFW, draws: int = 5) -> None:
    """Cluster all images, then random halves of them."""
    analyzed = analyze_images(sorted(source.glob("*/*")))
    precision, recall = score_clustering(analyzed, SFACE_THRESHOLDS.cluster)
    print(f"{len(analyzed)} images: pairwise precision {precision:.4f}, recall {recall:.4f}")
    items = list(analyzed.items())
    halves = (dict(Random(seed).sample(items, len(items) // 2)) for seed in range(draws))
    scores = np.array([score_clustering(half, SFACE_THRESHOLDS.cluster) for half in halves])
    _print_range("precision on random halves", scores[:, 0])
    _print_range("recall on random halves", scores[:, 1])


@app.command("cluster-scale")
def measure_clustering_scale(face_count: int) -> None:
    """Cluster synthetic embeddings: a fifth are singletons, and other sizes follow Zipf's law."""
    rng, singleton_count = np.random.default_rng(0), face_count // 5
    weights = 1 / np.arange(1, face_count // 20 + 1)
    recurring = rng.choice(len(weights), face_count - singleton_count, p=weights / weights.sum())
    identities = rng.permutation([*recurring, *(len(weights) + np.arange(singleton_count))])
    vectors = rng.standard_normal((identities.max() + 1, 128), np.float32)[identities]
    vectors = l2_normalize(vectors + 0.75 * rng.standard_normal(vectors.shape, np.float32))
    start_time = time.perf_counter()
    clusters = cluster_faces(vectors, np.arange(face_count), SFACE_THRESHOLDS.cluster)
    seconds = time.perf_counter() - start_time
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    precision, recall = compute_pairwise_scores(identities, clusters)
    print(f"{len(set(identities))} identities, {clusters.max() + 1} clusters")
    print(f"{seconds:.0f} s, peak process memory {peak_mb:.0f} MB")
    print(f"pairwise precision {precision:.4f}, recall {recall:.4f}")


@app.command("detect")
def measure_detection() -> None:
    """Match boxes by IoU and by center, because dlib's are square and YuNet's are taller."""
    analyzed = analyze_images(sorted(GROUP_IMAGES.glob("*.jpg")))
    ious, center_match_count = [], 0
    for image in ElementTree.parse(GROUP_IMAGES / "boxes.xml").iter("image"):
        detected = analyzed[GROUP_IMAGES / image.attrib["file"]].boxes
        for box in image.iter("box"):
            x, y, width, height = (int(box.attrib[k]) for k in ("left", "top", "width", "height"))
            expected = (x, y, x + width, y + height)
            ious.append(max((_compute_iou(expected, actual) for actual in detected), default=0))
            center_match_count += any(
                _contains_center(expected, actual) and _contains_center(actual, expected)
                for actual in detected
            )
    detected_count = sum(len(image.boxes) for image in analyzed.values())
    print(f"{len(ious)} reference boxes, {detected_count} detections")
    print(f"{center_match_count} match by center")
    print(f"{sum(iou >= 0.5 for iou in ious)} reach an IoU of 0.5; minimum {min(ious):.2f}")


def _predict_primary_labels(project: Path, directory: Path) -> dict[Path, str | None]:
    """Return the label of each image's primary face, which is selected without its true label."""
    output = project / "build/predictions.jsonl"
    output.unlink(missing_ok=True)
    run_command("facecli", "predict", directory, "--output", output, cwd=project)
    predictions_by_path = defaultdict(list)
    for prediction in map(json.loads, output.read_text().splitlines()):
        predictions_by_path[Path(prediction["path"])].append(prediction)
    labels = dict.fromkeys(predictions_by_path)
    for path, predictions in predictions_by_path.items():
        if boxes := [prediction["box"] for prediction in predictions if prediction["box"]]:
            with Image.open(path) as image:
                labels[path] = predictions[select_primary_face(boxes, image.size)]["label"]
    return labels


def _print_range(name: str, values: Sequence[float] | np.ndarray) -> None:
    print(f"{name}: mean {np.mean(values):.4f}, min {min(values):.4f}, max {max(values):.4f}")


def _compute_iou(a: Box, b: Box) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    intersection = max(0, width) * max(0, height)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection / (areas - intersection)


def _contains_center(box: Box, other: Box) -> bool:
    center_x, center_y = (other[0] + other[2]) / 2, (other[1] + other[3]) / 2
    return box[0] < center_x < box[2] and box[1] < center_y < box[3]


if __name__ == "__main__":
    app()
