"""The names of the files that `review` adds to data/.

A name identifies its source by content hash and box, so data/ alone tells which library items are
labelled. It has only digits, which every layout accepts, and nothing of the source's own name.
"""

import re

from serving.common.items import HASH_PREFIX_LENGTH, ItemKey

_HASH_DIGITS, _COORDINATE_DIGITS = 20, 5
_STEM = re.compile(rf"(\d{{{_HASH_DIGITS}}})" + rf"(\d{{{_COORDINATE_DIGITS}}})" * 4 + r"\Z")


def format_stem(key: ItemKey) -> str:
    limit = 10**_COORDINATE_DIGITS - 1
    coordinates = (f"{min(max(x, 0), limit):0{_COORDINATE_DIGITS}}" for x in key.box or ())
    return f"{int(key.sha256[:HASH_PREFIX_LENGTH], 16):0{_HASH_DIGITS}}{''.join(coordinates)}"


def parse_crop_stem(stem: str) -> ItemKey | None:
    """Return the face that a crop was made from. A whole image is identified by its content."""
    if not (match := _STEM.search(stem)):
        return None
    number, x1, y1, x2, y2 = map(int, match.groups())
    return ItemKey(f"{number:0{HASH_PREFIX_LENGTH}x}", (x1, y1, x2, y2))
