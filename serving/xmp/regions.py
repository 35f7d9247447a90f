"""Named regions in the Metadata Working Group's (MWG) schema. Microsoft's schema is only read."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from serving.xmp.geometry import Area, is_same_subject
from serving.xmp.packet import (
    Element,
    XmpPacket,
    add_field,
    add_struct,
    find_field,
    get_field_text,
    get_items,
    get_or_add_array,
    mark_struct,
)

_REGIONS = "mwg-rs:Regions"
_REGION_LIST = "mwg-rs:RegionList"
_DIMENSIONS = "mwg-rs:AppliedToDimensions"
# A copy of the name that facecli wrote. If it is missing or differs, a person set the name.
_PREDICTED_NAME = "facecli:PredictedName"


class Region(NamedTuple):
    name: str
    area: Area | None  # None unless it is a valid rectangle
    is_predicted: bool = False
    is_face: bool = True
    applied_size: tuple[float, float] | None = None  # of the image that it was drawn on

    def overlaps_any(self, others: Iterable[Region]) -> bool:
        return any(self.area and x.area and is_same_subject(self.area, x.area) for x in others)


def read_regions(packet: XmpPacket) -> list[Region]:
    """Return the regions that have a name."""
    container = packet.find_property(_REGIONS)
    dimensions = find_field(container, _DIMENSIONS)
    sides = _parse_numbers([get_field_text(dimensions, f"stDim:{side}") for side in "wh"])
    size = (sides[0], sides[1]) if sides and min(sides) > 0 else None
    regions = [
        Region(
            name,
            _parse_area(find_field(item, "mwg-rs:Area"), size),
            _is_predicted(item),
            get_field_text(item, "mwg-rs:Type").lower() in ("", "face"),
            size,
        )
        for item in get_items(find_field(container, _REGION_LIST))
        if (name := _get_name(item))
    ]
    # digiKam writes each face in both schemas.
    names = {region.name for region in regions if not region.is_predicted}
    for item in get_items(find_field(packet.find_property("MP:RegionInfo"), "MPRI:Regions")):
        if (name := get_field_text(item, "MPReg:PersonDisplayName")) and name not in names:
            values = _parse_numbers(get_field_text(item, "MPReg:Rectangle").split(","))
            regions.append(Region(name, _to_area(*values) if len(values) == 4 else None))
    return regions


def replace_predicted_regions(
    packet: XmpPacket, regions: Sequence[Region], stored_size: tuple[int, int]
) -> None:
    """Remove the regions whose predicted name is unchanged, and add `regions`."""
    container = packet.find_property(_REGIONS)
    for item in filter(_is_predicted, get_items(find_field(container, _REGION_LIST))):
        item.getparent().remove(item)
    if not regions:
        return
    if container is None:
        container = packet.add_property(_REGIONS)
    mark_struct(container)
    if find_field(container, _DIMENSIONS) is None:  # Immich ignores regions without it.
        width, height = map(str, stored_size)
        add_struct(
            container, _DIMENSIONS, {"stDim:w": width, "stDim:h": height, "stDim:unit": "pixel"}
        )
    if (region_list := find_field(container, _REGION_LIST)) is None:
        region_list = add_field(container, _REGION_LIST)
    # digiKam stops reading at the first region without a name.
    first_unnamed = next((item for item in get_items(region_list) if not _get_name(item)), None)
    for region in regions:
        item = _add_region(get_or_add_array(region_list), region)
        if first_unnamed is not None:
            first_unnamed.addprevious(item)


def _add_region(array: Element, region: Region) -> Element:
    item = add_struct(array, "rdf:li", {"mwg-rs:Name": region.name, "mwg-rs:Type": "Face"})
    if region.area:
        left, top, right, bottom = region.area
        values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        fields = {
            f"stArea:{key}": f"{value:.6f}" for key, value in zip("xywh", values, strict=True)
        }
        add_struct(item, "mwg-rs:Area", fields | {"stArea:unit": "normalized"})
    if region.is_predicted:
        add_struct(item, "mwg-rs:Extensions", {_PREDICTED_NAME: region.name})
    return item


def _get_name(item: Element) -> str:
    return get_field_text(item, "mwg-rs:Name")


def _is_predicted(item: Element) -> bool:
    predicted_name = get_field_text(find_field(item, "mwg-rs:Extensions"), _PREDICTED_NAME)
    return bool(predicted_name) and predicted_name == _get_name(item)


def _parse_area(struct: Element | None, size: tuple[float, float] | None) -> Area | None:
    if not (values := _parse_numbers([get_field_text(struct, f"stArea:{k}") for k in "xywh"])):
        return None
    if size and get_field_text(struct, "stArea:unit") == "pixel":
        values = [value / side for value, side in zip(values, size * 2, strict=True)]
    center_x, center_y, width, height = values
    return _to_area(center_x - width / 2, center_y - height / 2, width, height)


def _to_area(x: float, y: float, width: float, height: float) -> Area | None:
    """Clip a rectangle to the image. Return None if nothing remains."""
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, 1), min(y + height, 1)
    return (left, top, right, bottom) if left < right and top < bottom else None


def _parse_numbers(texts: list[str]) -> list[float]:
    """Return no numbers unless all are valid."""
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []
