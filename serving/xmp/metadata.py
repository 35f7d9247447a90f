"""The metadata of an image file: its orientation, its embedded XMP packet and its sidecar."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, IptcImagePlugin

from serving.limits import MAX_METADATA_BYTES
from serving.media.decoding import FORMATS, configure_pillow, get_orientation
from serving.media.discovery import IMAGE_SUFFIXES
from serving.xmp.geometry import ImageGeometry
from serving.xmp.history import COPIED_NAME, get_history_values, read_region_history
from serving.xmp.packet import XmpError, XmpPacket
from serving.xmp.regions import Region, read_regions

_SUFFIX = ".xmp"
_IPTC_KEYWORDS = (2, 25)


@dataclass(frozen=True)
class ImageMetadata:
    geometry: ImageGeometry
    embedded: XmpPacket
    iptc_keywords: list[str]
    sidecar: XmpPacket  # empty if there is none
    sidecar_path: Path  # where to write `sidecar`

    def select_regions(self) -> list[Region]:
        """Return the sidecar's regions and, if a person named none of them, the embedded ones."""
        regions = read_regions(self.sidecar)
        copied_names = get_history_values(self.sidecar, COPIED_NAME)
        if not all(region.is_predicted or region.name in copied_names for region in regions):
            return regions
        # A copied region that the sidecar now lacks was deleted by a person.
        embedded = [r for r in read_regions(self.embedded) if r.name not in copied_names]
        # A copy is outdated if a person has renamed its face in the image since.
        return embedded + [r for r in regions if r.is_predicted or not r.overlaps_any(embedded)]

    def is_prediction(self, region: Region) -> bool:
        """Return whether facecli gave this face this name, even if the region lost its marker."""
        history = (r for r in read_region_history(self.sidecar) if r.name == region.name)
        return region.is_predicted or region.overlaps_any(history)

    def is_stale(self, region: Region) -> bool:
        """Return whether the image was cropped or rotated after `region` was drawn."""
        return bool(
            region.applied_size and not self.geometry.has_aspect_ratio(*region.applied_size)
        )


class MetadataReader:
    """Finds `a.jpg.xmp`, as digiKam and Immich name a sidecar, or else Adobe's `a.xmp`."""

    def __init__(self) -> None:
        self._list_by_stem = lru_cache(maxsize=64)(_list_by_stem)

    def read(self, image_path: Path) -> ImageMetadata:
        """Raise XmpError if the image or its sidecar is unreadable."""
        try:
            sidecar, sidecar_path = self._read_sidecar(image_path)
        except OSError as error:
            raise XmpError(f"{error.filename}: {error.strerror}") from error
        return ImageMetadata(*_read_embedded(image_path), sidecar, sidecar_path)

    def _read_sidecar(self, image_path: Path) -> tuple[XmpPacket, Path]:
        default_path = image_path.with_name(image_path.name + _SUFFIX)
        paths_by_stem = self._list_by_stem(image_path.parent)
        for path in (default_path, *paths_by_stem.get(image_path.name, ())):
            if _is_sidecar(path) and os.path.lexists(path):
                return _parse_sidecar(path), path
        siblings = [path for path in paths_by_stem.get(image_path.stem, ()) if path != image_path]
        if not (path := next(filter(_is_sidecar, siblings), None)):
            return XmpPacket(), default_path
        packet = _parse_sidecar(path)
        owner_suffix = packet.get_text("photoshop:SidecarForExtension").lower()
        if len(siblings) == 1 or f".{owner_suffix}" == image_path.suffix.lower():
            return packet, path
        if any(sibling.suffix.lower() in IMAGE_SUFFIXES for sibling in siblings):
            return XmpPacket(), default_path  # It may describe a different picture.
        # It belongs to a RAW file or video of the same shot. The image's sidecar starts as a copy.
        return packet, default_path


def _list_by_stem(directory: Path) -> dict[str, list[Path]]:
    paths_by_stem = defaultdict(list)
    for path in sorted(directory.iterdir()):
        paths_by_stem[path.stem].append(path)
    return paths_by_stem


def _is_sidecar(path: Path) -> bool:
    return path.suffix.lower() == _SUFFIX


def _parse_sidecar(path: Path) -> XmpPacket:
    try:
        if not path.is_file():
            raise XmpError("not a regular file")
        with path.open("rb") as file:
            return XmpPacket(file.read(MAX_METADATA_BYTES + 1))
    except XmpError as error:
        raise XmpError(f"{path.name}: {error}") from error


def _read_embedded(path: Path) -> tuple[ImageGeometry, XmpPacket, list[str]]:
    if not path.is_file():
        raise XmpError("not a regular file")
    configure_pillow()
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.format == "PNG":
                image.load()  # Its metadata may follow the pixels.
            orientation = _read_orientation(image)
            width, height = image.size
            # These two plugins report the upright size.
            is_swapped = orientation >= 5 and image.format in ("HEIF", "TIFF")
            geometry = ImageGeometry((height, width) if is_swapped else image.size, orientation)
            content, keywords = image.info.get("xmp") or b"", _read_iptc_keywords(image)
    except Exception as error:  # Pillow's plugins raise many types on corrupt files.
        raise XmpError(f"cannot read the image's metadata: {error}") from error
    with suppress(XmpError):  # Photo managers ignore a corrupt embedded packet too.
        packet = XmpPacket((content.encode() if isinstance(content, str) else content).strip(b"\0"))
        return geometry, packet, keywords
    return geometry, XmpPacket(), keywords


def _read_orientation(image: Image.Image) -> int:
    if image.format == "HEIF":
        # libheif applies these and ignores the EXIF tag. pillow-heif has no public accessor.
        return _compose_transformations(image._heif_file[image.tell()]._c_image.transformations)  # type: ignore[attr-defined]
    orientation = get_orientation(image)
    return orientation if orientation in range(1, 9) else 1


def _compose_transformations(transformations: Iterable[tuple[Any, ...]]) -> int:
    """Return the EXIF orientation that equals a sequence of HEIF rotations and reflections."""
    is_transposed = is_x_flipped = is_y_flipped = False
    for name, value, *_ in transformations:
        if name == "imir":
            is_x_flipped, is_y_flipped = is_x_flipped ^ (value == 1), is_y_flipped ^ (value == 0)
        elif name == "irot":
            for _ in range(value // 90):  # counterclockwise
                is_transposed = not is_transposed
                is_x_flipped, is_y_flipped = is_y_flipped, not is_x_flipped
    return 4 * is_transposed + ((1, 2), (4, 3))[is_y_flipped][is_x_flipped]


def _read_iptc_keywords(image: Image.Image) -> list[str]:
    values = (IptcImagePlugin.getiptcinfo(image) or {}).get(_IPTC_KEYWORDS) or []  # type: ignore[arg-type]
    values = values if isinstance(values, list) else [values]
    return list(filter(str.isprintable, map(_decode_iptc_text, filter(None, values))))


def _decode_iptc_text(content: bytes) -> str:
    """Programs write UTF-8 or Windows-1252, often without declaring which."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
