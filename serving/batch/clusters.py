"""The output of clustering: one directory of face crops per cluster, and a table of sources."""

import csv
import io
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path

from serving.batch.deleted_crops import parse_crop_box
from serving.batch.face_collection import CollectedFace, FaceCollection
from serving.batch.face_crops import encode_face_crops
from serving.batch.formats import encode_utf8, escape_spreadsheet_cell
from serving.batch.output_directory import OutputDirectory
from serving.common.file_names import truncate_name
from serving.common.files import compute_cache_key
from serving.common.items import ItemKey, ItemMap
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.predictions import BOX_COORDINATES
from serving.common.progress import track_progress
from serving.errors import ImageError

logger = logging.getLogger(__name__)

SOURCES_FILE = "sources.csv"

# The source that manifests store for SOURCES_FILE, which has no source image. It never exists.
_PLACEHOLDER_SOURCE = ".all photos"


def write_clusters(output_directory: OutputDirectory, collection: FaceCollection) -> Path:
    """Write a crop of each clustered face and the table of sources. Return the table's path."""
    for image_path in collection.image_paths:
        output_directory.mark_processed(image_path)
    # A cluster directory that remains after this contains user files, so its name is not reused.
    output_directory.remove_stale_files()
    # A crop that the user has moved is not written again, or it would have two labels.
    moved_crops = ItemMap(
        (ItemKey(compute_cache_key(entry.source), parse_crop_box(entry)), entry)
        for entry in output_directory.list_entries()
        if entry.is_moved
    )
    faces = [
        face
        for face in collection.faces
        if face.cluster_id is not None
        and ItemKey(compute_cache_key(str(face.image_path.resolve())), face.box) not in moved_crops
    ]
    cluster_ids = sorted({face.cluster_id for face in faces if face.cluster_id is not None})
    unused_names = _generate_unused_names(output_directory.path, len(cluster_ids))
    directory_names: dict[int | None, str] = dict(zip(cluster_ids, unused_names, strict=True))
    faces_by_image = (list(group) for _, group in groupby(faces, key=lambda face: face.image_path))
    with track_progress("Cropping faces", len(faces)) as advance:
        for crops in map_in_order(_encode_crops, faces_by_image, get_cpu_count()):
            for face, jpeg in crops:
                name = f"{directory_names[face.cluster_id]}/{_get_crop_name(face)}"
                write = partial(Path.write_bytes, data=jpeg)
                output_directory.write_file(name, face.image_path, _format_box(face), write)
                advance(1)
    return _write_sources(output_directory, collection.faces)


def _generate_unused_names(directory: Path, name_count: int) -> Iterator[str]:
    digit_count = max(3, len(str(name_count)))
    names = (f"group_{number:0{digit_count}}" for number in count(1))
    return islice((name for name in names if not os.path.lexists(directory / name)), name_count)


def _format_box(face: CollectedFace) -> str:
    return " ".join(map(str, face.box))


def _get_crop_name(face: CollectedFace) -> str:
    """Return a name that is unique across clusters, so that their directories can be merged."""
    face_hash = compute_cache_key(str(face.image_path.resolve()), face.box)[:8]
    return f"{truncate_name(face.image_path.stem.lstrip('.'), 160)}-{face_hash}.jpg"


def _encode_crops(faces: list[CollectedFace]) -> list[tuple[CollectedFace, bytes]]:
    """Return a JPEG crop of each of `faces`, which are all in one image."""
    path, full_size = faces[0].image_path, faces[0].image_size
    boxes, rolls = [face.box for face in faces], [face.roll for face in faces]
    try:
        return list(zip(faces, encode_face_crops(path, full_size, boxes, rolls=rolls), strict=True))
    except ImageError as error:  # The file was modified after detection.
        logger.warning("%s: %s", path, error)
        return []


def _write_sources(output_directory: OutputDirectory, faces: Sequence[CollectedFace]) -> Path:
    """List every crop, including those of previous runs, then the unclustered faces."""
    placeholder = output_directory.path / _PLACEHOLDER_SOURCE
    rows = sorted(
        [entry.path, entry.source, *entry.version.split()]
        for entry in output_directory.list_entries()
        if entry.source != str(placeholder)
    )
    rows += [
        ["", str(face.image_path.resolve()), *map(str, face.box)]
        for face in faces
        if face.cluster_id is None
    ]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["crop", "source", *BOX_COORDINATES])
    writer.writerows(map(escape_spreadsheet_cell, row) for row in rows)
    content = encode_utf8(buffer.getvalue())
    write = partial(Path.write_bytes, data=content)
    name = output_directory.write_file(SOURCES_FILE, placeholder, compute_cache_key(content), write)
    return output_directory.path / name
