"""Square crops around faces, as training images and as thumbnails."""

import io
from collections.abc import Sequence

from PIL import Image

from serving.common.geometry import Box
from serving.faces.boxes import get_face_size
from serving.media.decoding import ImageSource, reserve_decoded_image

# The ratio of a crop's side to the face size. The margin lets training detect the face again.
_CROP_SCALE = 1.8
_MAX_CROP_SIDE = 384


def encode_face_crops(
    source: ImageSource,
    full_size: tuple[int, int],
    boxes: Sequence[Box],
    max_side: int = _MAX_CROP_SIDE,
    rolls: Sequence[float] | None = None,
) -> list[bytes]:
    """Return a JPEG without metadata for each of `boxes`. Raise `ImageError`.

    With `rolls`, each crop is rotated by the quarter turns that bring it closest to upright.
    """
    min_crop_side = _CROP_SCALE * min(map(get_face_size, boxes))
    crops = []
    with reserve_decoded_image(source, min(full_size) * max_side / 2 / min_crop_side) as decoded:
        scale = max(decoded.image.size) / max(decoded.full_size)
        for box, roll in zip(boxes, rolls or [0] * len(boxes), strict=True):
            x, y = (box[0] + box[2]) * scale / 2, (box[1] + box[3]) * scale / 2
            radius = _CROP_SCALE * get_face_size(box) * scale / 2
            # Padded at the border rather than clipped, because training selects the central face.
            crop = decoded.image.crop(
                (round(x - radius), round(y - radius), round(x + radius), round(y + radius))
            )
            crop.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
            buffer = io.BytesIO()
            crop.rotate(90 * round(roll / 90), expand=True).save(buffer, "JPEG", quality=95)
            crops.append(buffer.getvalue())
    return crops
