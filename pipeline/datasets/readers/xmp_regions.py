"""Labels from the named face regions that photo managers store in XMP metadata."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.datasets.samples import Sample, normalize_label
from serving.common.progress import track_progress
from serving.xmp.metadata import ImageMetadata, MetadataReader
from serving.xmp.packet import XmpError
from serving.xmp.regions import Region

# The share of a directory's images that must show one person for it to be that person's directory.
_MIN_OWNER_SHARE = 0.9


@dataclass
class RegionSamples:
    """One sample per named face, with its upright box in `face_box_text`."""

    confirmed: list[Sample] = field(default_factory=list)  # a person set the name
    invalid: list[Sample] = field(default_factory=list)
    predicted_count: int = 0  # of the names that `predict --xmp` set


def read_region_samples(root: Path, image_paths: Sequence[Path]) -> RegionSamples:
    samples, reader = RegionSamples(), MetadataReader()
    with track_progress("Reading face regions", len(image_paths)) as advance:
        for source in image_paths:
            advance(1)
            path = source.relative_to(root).as_posix()
            try:
                metadata = reader.read(source)
            except XmpError as error:
                samples.invalid.append(Sample(path, source, problem=str(error)))
                continue
            for region in filter(lambda region: region.is_face, metadata.select_regions()):
                if metadata.is_prediction(region):
                    samples.predicted_count += 1
                else:
                    sample = _to_sample(path, source, region, metadata)
                    (samples.invalid if sample.problem else samples.confirmed).append(sample)
    return samples


def has_matching_paths(region_samples: Sequence[Sample], path_samples: Sequence[Sample]) -> bool:
    """Return whether most images with regions are already filed under one of their names."""
    path_words = {s.path: _split_words(s.label) for s in path_samples if s.label}
    matched_paths = {
        sample.path
        for sample in region_samples
        if (words := path_words.get(sample.path)) and words <= _split_words(sample.label or "")
    }
    return 2 * len(matched_paths) > len({sample.path for sample in region_samples})


def has_one_person_per_path_label(
    region_samples: Sequence[Sample], path_samples: Sequence[Sample]
) -> bool:
    """Return whether the paths group the images by person, as mum/ does for "Ada Lovelace"."""
    path_labels = {sample.path: sample.label for sample in path_samples if sample.label}
    if len(set(path_labels.values())) < 2:
        return False
    image_counts = Counter(map(path_labels.get, {sample.path for sample in region_samples}))
    faces = {(sample.path, sample.label) for sample in region_samples}
    name_counts = Counter((path_labels.get(path), name) for path, name in faces)
    labels_by_owner = defaultdict(list)
    for (label, name), count in name_counts.items():
        if label and count >= _MIN_OWNER_SHARE * image_counts[label]:
            labels_by_owner[name].append(label)
    owned_labels = {labels[0] for labels in labels_by_owner.values() if len(labels) == 1}
    owned_count = sum(image_counts[label] for label in owned_labels)
    return 2 * len(owned_labels) > len(image_counts) and 2 * owned_count > image_counts.total()


def _to_sample(path: str, source: Path, region: Region, metadata: ImageMetadata) -> Sample:
    label = normalize_label(region.name)
    box = metadata.geometry.to_box(region.area) if region.area else None
    if not box or box[0] >= box[2] or box[1] >= box[3]:
        return Sample(path, source, problem=f"the region of {label!r} has no valid rectangle")
    if (size := region.applied_size) and metadata.is_stale(region):
        problem = (
            f"the region of {label!r} is for a {size[0]:g}x{size[1]:g} image: "
            "the image was cropped or rotated since"
        )
        return Sample(path, source, problem=problem)
    return Sample(path, source, label, face_box_text=",".join(map(str, box)))


def _split_words(label: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", label.casefold()))
