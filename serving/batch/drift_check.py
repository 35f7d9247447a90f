"""`facecli drift`: a stream of files against the reference in a model file, in bounded memory."""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any

from serving.common.progress import track_progress
from serving.engine import drift
from serving.engine.inputs import to_image_input
from serving.errors import ImageError, UserError
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from serving.runtime.model_reference import parse_training_reference

logger = logging.getLogger(__name__)

_MAX_LISTED_IMAGES = 10


def check_drift(
    predictor: Predictor, files: Iterable[InputFile], file_count: int | None
) -> dict[str, Any]:
    """Return the result of `--json`. The tests use a uniform sample of the images."""
    reference = load_drift_reference(predictor)
    rng = random.Random(0)
    reservoir: list[drift.Observation] = []
    most_distant: list[tuple[float, str]] = []
    class_counts: Counter[int] = Counter()
    confidence_sum, count = 0.0, 0
    for count, (path, observation) in enumerate(observe_files(predictor, files, file_count), 1):
        class_counts[observation.class_index] += 1
        confidence_sum += observation.confidence
        distance = float(reference.compute_distances(observation.sketch[None])[0])
        most_distant = heapq.nlargest(_MAX_LISTED_IMAGES, [*most_distant, (distance, path)])
        if count <= drift.MAX_SAMPLE_SIZE:
            reservoir.append(observation)
        elif (index := rng.randrange(count)) < drift.MAX_SAMPLE_SIZE:
            reservoir[index] = observation
    if count < drift.MIN_SAMPLE_SIZE:
        raise UserError(
            f"found {count} usable image(s), but a drift test requires {drift.MIN_SAMPLE_SIZE}"
        )

    report = drift.detect_drift(reference, drift.DriftSample.from_observations(reservoir))
    reference_counts, labels = Counter(reference.classes.tolist()), predictor.card.labels
    label_mix: list[dict[str, Any]] = [
        {
            "label": None if index == drift.UNKNOWN_CLASS else labels[index],
            "reference": round(reference_counts[index] / reference_counts.total(), 4),
            "new": round(class_counts[index] / count, 4),
        }
        for index in sorted(reference_counts | class_counts)
    ]
    return {
        "drift": bool(report.drifted_signals),
        "drifted_signals": report.drifted_signals,
        "p_values": report.p_values,
        "false_alarm_rate": drift.FALSE_ALARM_RATE,
        "images": count,
        "reference_images": reference_counts.total(),
        "label_mix": sorted(label_mix, key=lambda row: -abs(row["new"] - row["reference"])),
        "mean_confidence": {
            "reference": round(float(reference.confidences.mean()), 4),
            "new": round(confidence_sum / count, 4),
        },
        "most_distant": [{"path": path, "distance": round(d, 4)} for d, path in most_distant],
    }


def load_drift_reference(predictor: Predictor) -> drift.DriftSample:
    reference = parse_training_reference(predictor.content, predictor.path)
    if reference is None:
        raise UserError(
            f"{predictor.path}: has no drift reference, because an older facecli exported it: "
            "export it again with `dvc repro --force`"
        )
    if reference.drift is None:
        raise UserError(
            f"{predictor.path}: has no drift reference, which requires {drift.MIN_SAMPLE_SIZE} "
            "held-out images: add images, and export it again with `dvc repro`"
        )
    return drift.DriftSample.from_reference(reference.drift)


def observe_files(
    predictor: Predictor, files: Iterable[InputFile], file_count: int | None
) -> Iterator[tuple[str, drift.Observation]]:
    inputs, pending_inputs = tee(map(to_image_input, files))
    with track_progress("Embedding", file_count) as advance:
        for outcome, image in zip(predictor.analyze_images(pending_inputs), inputs, strict=True):
            advance(1)
            if isinstance(outcome, ImageError):
                logger.warning("Skipped: %s (%s)", image.name, outcome)
            elif observation := drift.observe_image(outcome, predictor.task.rule):
                yield image.name, observation
