"""Selection of the samples that the `preprocess` parameters request."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from pipeline.datasets.samples import MISSING_IMAGE, Sample, normalize_label
from pipeline.params.preprocess import Preprocess
from serving.common.files import compute_cache_key
from serving.common.parallel import get_cpu_count, map_in_order
from serving.errors import ImageError, UserError
from serving.media.decoding import reserve_decoded_image

# The difference between channels that JPEG compression can leave in a grayscale image.
_MAX_GRAYSCALE_DIFFERENCE = 2
_COLOR_CHECK_SIDE = 16
_IMAGES_PER_TASK = 16


def select_subset(samples: list[Sample], config: Preprocess) -> tuple[list[Sample], list[str]]:
    """Return the selected samples in order, including unusable ones, and notes on the rest."""
    notes = []
    excluded_counts = {}
    for key, apply_filter in _FILTERS.items():
        if getattr(config, key) != Preprocess.model_fields[key].default:
            initial_count = _count_usable(samples)
            samples = list(apply_filter(samples, config))
            excluded_counts[key] = initial_count - _count_usable(samples)
            if initial_count and not _count_usable(samples):
                raise UserError(
                    f"preprocess.{key}={getattr(config, key)} excludes all {initial_count} images"
                )
    if any(excluded_counts.values()):
        counts = ", ".join(f"{count} by {key}" for key, count in excluded_counts.items() if count)
        notes.append(f"Images excluded by the preprocess parameters: {counts}.")
    present = [sample for sample in samples if sample.problem != MISSING_IMAGE]
    if missing_count := len(samples) - len(present):
        notes.append(f"{missing_count} listed images are missing from the data.")
    return present, notes


def resolve_class_names(
    names: Sequence[str] | None, labels: set[str], key: str = "classes"
) -> list[str]:
    """Return the label for each name (`ada lovelace` matches Ada_Lovelace), or all for None."""
    if names is None:
        return sorted(labels)
    labels_by_key = {_get_match_key(label): label for label in sorted(labels)}
    resolved = []
    for name in names:
        label = name if name in labels else labels_by_key.get(_get_match_key(name))
        if label is None:
            suggestions = difflib.get_close_matches(name, labels, n=1)
            hint = (
                f"did you mean {suggestions[0]}?"
                if suggestions
                else f"its classes include {', '.join(sorted(labels)[:5])}"
            )
            raise UserError(f"{key}: the data has no class {name!r}: {hint}")
        resolved.append(label)
    return resolved


def _filter_included_classes(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    return _keep_labels(samples, set(resolve_class_names(config.classes, _list_labels(samples))))


def _drop_excluded_classes(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    labels = _list_labels(samples)
    return _keep_labels(samples, labels - {*resolve_class_names(config.exclude, labels, "exclude")})


def _drop_small_classes(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    sizes = Counter(label for s in samples if not s.problem for label in s.label_names)
    return _keep_labels(samples, {label for label in sizes if sizes[label] >= config.min_per_class})


def _list_labels(samples: list[Sample]) -> set[str]:
    return {label for sample in samples for label in sample.label_names}


def _keep_labels(samples: list[Sample], labels: set[str]) -> Iterator[Sample]:
    """Drop the images of other classes. A multi-label image only loses the other labels."""
    for sample in samples:
        if sample.labels is not None:
            yield sample.with_labels(labels & {*sample.labels}, labels & {*sample.ignored_labels})
        elif not sample.label or sample.label in labels:
            yield sample


def _subsample_large_classes(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    """Sample by a hash of the file name, which is stable when images are added or moved.

    A multi-label image is kept, with all its labels, if it is selected for any of them.
    """
    strata = defaultdict(list)
    for index, sample in enumerate(samples):
        if not sample.problem:
            sort_key = compute_cache_key(config.seed, sample.path.rpartition("/")[2])
            for label in sample.label_names or ("",):
                strata[label, sample.split].append((sort_key, index))
    selected = {i for keys in strata.values() for _, i in sorted(keys)[: config.max_per_class]}
    return (sample for index, sample in enumerate(samples) if sample.problem or index in selected)


def _drop_grayscale_images(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    """Stop decoding once enough color images are found to fill `config.quota`."""
    batches = map_in_order(
        _filter_color_images, batched(samples, _IMAGES_PER_TASK), get_cpu_count()
    )
    color_count = 0
    for batch_count, color_samples in enumerate(batches, 1):
        yield from color_samples
        color_count += _count_usable(color_samples)
        if config.quota and color_count >= config.quota:
            yield from samples[batch_count * _IMAGES_PER_TASK :]
            return


def _apply_quota(samples: list[Sample], config: Preprocess) -> Iterator[Sample]:
    usable_count = 0
    for sample in samples:
        if usable_count == config.quota:
            return
        usable_count += not sample.problem
        yield sample


_FILTERS = {
    "classes": _filter_included_classes,
    "exclude": _drop_excluded_classes,
    "min_per_class": _drop_small_classes,
    "max_per_class": _subsample_large_classes,
    "colour_only": _drop_grayscale_images,
    "quota": _apply_quota,
}


def _filter_color_images(samples: Sequence[Sample]) -> list[Sample]:
    selected = []
    for sample in samples:
        try:
            if sample.problem or _has_color(sample):
                selected.append(sample)
        except ImageError as error:
            selected.append(replace(sample, problem=str(error)))
    return selected


def _has_color(sample: Sample) -> bool:
    with reserve_decoded_image(sample.source, _COLOR_CHECK_SIDE) as decoded:
        differences = np.diff(np.asarray(decoded.image, np.int16))
        return bool(np.abs(differences).max() > _MAX_GRAYSCALE_DIFFERENCE)


def _count_usable(samples: list[Sample]) -> int:
    return sum(not sample.problem for sample in samples)


def _get_match_key(name: str) -> str:
    """Ignore case, underscores and leading zeros: YAML parses an unquoted 007 as 7."""
    unpadded = name.lstrip("0") if name.isdigit() else name
    return normalize_label(unpadded).casefold().replace("_", " ")
