"""Previews for the upload page. Browsers cannot decode every format, or orient every one."""

import base64
import io

from serving.errors import ImageError
from serving.http.schemas import ImagePreview
from serving.media.decoding import decode_image

_MAX_LONG_SIDE = 2560


def render_preview(content: bytes, max_pixels: int) -> ImagePreview | None:
    """Decode `content` as inference does, and encode it as a JPEG. Return None if unreadable."""
    try:
        decoded = decode_image(content, _MAX_LONG_SIDE / 2, max_pixels)
    except ImageError:
        return None
    decoded.image.thumbnail((_MAX_LONG_SIDE, _MAX_LONG_SIDE))
    buffer = io.BytesIO()
    decoded.image.save(buffer, "JPEG", quality=85)
    data_url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return ImagePreview(data_url=data_url, full_size=decoded.full_size)
