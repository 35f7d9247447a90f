"""The record, in a sidecar, of what facecli wrote to it: an array of `key=value` strings.

It is a property of its own, so it survives a program that rewrites the regions or keywords.
"""

from collections.abc import Iterable
from contextlib import suppress

from serving.xmp.packet import XmpPacket
from serving.xmp.regions import Region

FACE_HISTORY = "facecli:AddedByFaceModel"
OBJECT_HISTORY = "facecli:AddedByObjectModel"
# The keys. That of an added keyword is the name of its array.
REMOVED_PREFIX = "removed:"  # before an array's name: an added keyword that a person removed
COPIED_NAME = "copied"  # the name of an embedded region that was copied to the sidecar
_PREDICTED_REGION = "region"  # left,top,right,bottom,name


def get_history_values(packet: XmpPacket, key: str, history_name: str = FACE_HISTORY) -> set[str]:
    entries = (entry.partition("=") for entry in packet.get_strings(history_name))
    return {value for entry_key, _, value in entries if entry_key == key}


def format_history_entries(key: str, values: Iterable[str]) -> list[str]:
    return [f"{key}={value}" for value in sorted(values)]


def read_region_history(packet: XmpPacket) -> list[Region]:
    """Return the predicted regions, including those that a person has edited or deleted since."""
    regions = []
    for value in get_history_values(packet, _PREDICTED_REGION):
        with suppress(ValueError):
            left, top, right, bottom, name = value.split(",", 4)
            regions.append(Region(name, (float(left), float(top), float(right), float(bottom))))
    return regions


def format_region_history(regions: Iterable[Region]) -> list[str]:
    values = {",".join([*(f"{x:.3f}" for x in area), name]) for name, area, *_ in regions if area}
    return format_history_entries(_PREDICTED_REGION, values)
