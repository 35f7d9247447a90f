"""JPEG images for the page, from the decoder that training uses."""

import io

from PIL import ImageDraw

from pipeline.review.items import Item
from serving.batch.face_crops import encode_face_crops
from serving.media.decoding import reserve_decoded_image

_THUMBNAIL_SIDE = 224
_PREVIEW_SIDE = 1600
_BOX_COLOR = "#ffd400"


def render_thumbnail(item: Item) -> bytes:
    """Return the item's face, or its whole image. Raise `ImageError`."""
    if not (box := (item.sample_key or item.key).box):
        return _render_image(item, _THUMBNAIL_SIDE)
    if not (size := item.image_size):
        with reserve_decoded_image(item.source, 1) as decoded:
            size = decoded.full_size
    return encode_face_crops(item.source, size, [box], _THUMBNAIL_SIDE, [item.roll])[0]


def render_preview(item: Item) -> bytes:
    """Return the whole image, with the item's face outlined. Raise `ImageError`."""
    return _render_image(item, _PREVIEW_SIDE)


def _render_image(item: Item, max_side: int) -> bytes:
    buffer = io.BytesIO()
    with reserve_decoded_image(item.source, max_side / 2) as decoded:
        image = decoded.image
        image.thumbnail((max_side, max_side))
        if box := (item.sample_key or item.key).box:
            scale = max(image.size) / max(decoded.full_size)
            outline = [value * scale for value in box]
            width = 1 + max(image.size) // 400
            ImageDraw.Draw(image).rectangle(outline, outline=_BOX_COLOR, width=width)
        image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
