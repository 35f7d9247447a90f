"""Merging of predictions into a sidecar, without overriding what a person set or removed."""

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from serving.common.files import write_atomically
from serving.common.geometry import Box
from serving.common.predictions import Prediction
from serving.xmp.history import (
    COPIED_NAME,
    FACE_HISTORY,
    OBJECT_HISTORY,
    REMOVED_PREFIX,
    format_history_entries,
    format_region_history,
    get_history_values,
    read_region_history,
)
from serving.xmp.metadata import ImageMetadata
from serving.xmp.regions import Region, read_regions, replace_predicted_regions

_FLAT_KEYWORDS = "dc:subject"
_LIGHTROOM_KEYWORDS = "lr:hierarchicalSubject"
_DIGIKAM_KEYWORDS = "digiKam:TagsList"
_PEOPLE_CATEGORY = "People"


def write_sidecar(metadata: ImageMetadata, predictions: Sequence[Prediction]) -> bool:
    """Write one image's accepted labels to its sidecar. Return whether the file changed."""
    packet = metadata.sidecar
    original_content = packet.serialize()
    is_face_model = bool(predictions[0].box) or predictions[0].status == "no_face"
    history_name = FACE_HISTORY if is_face_model else OBJECT_HISTORY
    paths: list[tuple[str, ...]]
    if is_face_model:
        faces = [(p.label, p.box) for p in predictions if p.label and p.box]
        names, new_history = _merge_regions(metadata, faces)
        paths = [(_PEOPLE_CATEGORY, name) for name in names]
    else:
        paths, new_history = [(p.label,) for p in predictions if p.label], []
    confirmed_names = [r.name for r in metadata.select_regions() if not r.is_predicted]
    # Immich reads only the first array that it finds, so creating digiKam's would hide the others.
    properties = [_FLAT_KEYWORDS, _LIGHTROOM_KEYWORDS]
    if packet.get_strings(_DIGIKAM_KEYWORDS) or metadata.embedded.get_strings(_DIGIKAM_KEYWORDS):
        properties.append(_DIGIKAM_KEYWORDS)
    for name, current in [(name, _get_keywords(metadata, name)) for name in properties]:
        predicted = [_format_keyword(name, path) for path in paths]
        confirmed = [_format_keyword(name, (_PEOPLE_CATEGORY, n)) for n in confirmed_names]
        added = get_history_values(packet, name, history_name)
        removed = get_history_values(packet, REMOVED_PREFIX + name, history_name)
        removed |= added.difference(current)
        kept = [k for k in current if k in predicted or k in confirmed or k not in added]
        new = [k for k in predicted if k not in current and k not in removed]
        if new or kept != current:
            packet.set_strings(name, kept + new)
        added = added.union(new).intersection(predicted) - removed
        new_history += format_history_entries(name, added)
        new_history += format_history_entries(REMOVED_PREFIX + name, removed)
    if set(new_history) != set(packet.get_strings(history_name)):
        packet.set_strings(history_name, new_history)
    if (content := packet.serialize()) == original_content:
        return False
    _replace_file(metadata.sidecar_path.resolve(), content)
    return True


def _replace_file(path: Path, content: bytes) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the sidecar is read-only")
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # The sidecar can be the only copy of a person's edits.
        if path.exists():
            shutil.copymode(path, temporary_path)


def _merge_regions(
    metadata: ImageMetadata, faces: Sequence[tuple[str, Box]]
) -> tuple[list[str], list[str]]:
    """Return the predicted names that the sidecar now has, and their history entries."""
    current, embedded = read_regions(metadata.sidecar), read_regions(metadata.embedded)
    confirmed = [region for region in current + embedded if not region.is_predicted]
    previous = [region for region in current if region.is_predicted]
    # A person edited or deleted these predictions, or another program rewrote or embedded them.
    replaceable_names = {r.name for r in previous} - {r.name for r in confirmed}
    retained = [r for r in read_region_history(metadata.sidecar) if r.name not in replaceable_names]
    excluded_names = {region.name.casefold() for region in retained + confirmed}
    candidates = (Region(name, metadata.geometry.to_area(box), True) for name, box in faces)
    regions = [
        region
        for region in candidates
        if region.name.casefold() not in excluded_names and not region.overlaps_any(confirmed)
    ]
    copied_names = get_history_values(metadata.sidecar, COPIED_NAME)
    if _list_boxes(metadata, previous) != _list_boxes(metadata, regions):
        # Photo managers let the sidecar's regions hide the embedded ones.
        kept = [region for region in current if not region.is_predicted]
        copies = [
            region
            for region in metadata.select_regions()
            if region.is_face
            and not (region in current or region.overlaps_any(kept) or metadata.is_stale(region))
        ]
        copied_names.update(region.name for region in copies)
        replace_predicted_regions(metadata.sidecar, copies + regions, metadata.geometry.stored_size)
    history = format_region_history(retained + regions)
    return [r.name for r in regions], history + format_history_entries(COPIED_NAME, copied_names)


def _list_boxes(metadata: ImageMetadata, regions: list[Region]) -> list[tuple[str, Box | None]]:
    return [(name, area and metadata.geometry.to_box(area)) for name, area, *_ in regions]


def _get_keywords(metadata: ImageMetadata, name: str) -> list[str]:
    """Return a keyword array or, for a new one, the keywords that it would otherwise hide."""
    sidecar, embedded = metadata.sidecar, metadata.embedded
    if keywords := sidecar.get_strings(name):
        return keywords
    if sidecar.find_property(name) is not None:
        return []
    keywords = embedded.get_strings(name)
    if name == _FLAT_KEYWORDS:
        return keywords or metadata.iptc_keywords
    if name == _LIGHTROOM_KEYWORDS and not keywords:
        return _get_keywords(metadata, _FLAT_KEYWORDS)
    return keywords


def _format_keyword(name: str, path: Sequence[str]) -> str:
    if name == _LIGHTROOM_KEYWORDS:
        return "|".join(part.replace("|", "/") for part in path)
    if name == _DIGIKAM_KEYWORDS:
        return "/".join(part.replace("/", "\\") for part in path)
    return path[-1]
