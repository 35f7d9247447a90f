"""The output image of `explain`: the model's input beside its heat map."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from serving.common.console import escape_control_characters
from serving.common.files import write_atomically
from serving.errors import UserError
from serving.media.decoding import FORMATS, Pixels, decode_image
from serving.media.fonts import select_font
from serving.media.resizing import compute_crop_box, resize_to_tensor
from serving.runtime.model_card import ModelCard
from serving.saliency.occlusion import SaliencyMap, upsample_grid

PANEL_SIZE = 448
MARGIN = 12

_POSITIVE_COLOR, _NEGATIVE_COLOR = (226, 38, 20), (20, 110, 235)
_MIN_PANEL_WIDTH = 200
_CAPTION_HEIGHT, _FONT_SIZE = 54, 16
# A lower bound of the normalization factor, so that noise is not amplified to full saturation.
_MIN_PEAK_SALIENCY = 0.005
_EXIF_SOFTWARE = "facecli explain"
_OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg")


def load_model_view(path: Path, card: ModelCard, tensor: Pixels) -> Image.Image:
    """Return the region of the image that `tensor` covers, at panel size and undistorted."""
    if card.faces:
        return Image.fromarray(tensor).resize((PANEL_SIZE, PANEL_SIZE))
    image = decode_image(path, 2 * PANEL_SIZE).image
    image = image.crop(compute_crop_box(card.crop, image.size)) if card.crop else image
    size = image.size if card.resize == "stretch" else (card.width, card.height)
    width, height = (max(1, round(side * PANEL_SIZE / max(size))) for side in size)
    return Image.fromarray(resize_to_tensor(image, (height, width, 3), card.resize))


def render_side_by_side(
    view: Image.Image, saliency: SaliencyMap, title: str, label: str
) -> Image.Image:
    peak = max(float(np.abs(saliency).max()), _MIN_PEAK_SALIENCY)
    intensity = upsample_grid(saliency, view.size)[..., None] / peak
    # The background is grayscale, so that all color represents saliency.
    background = 70 + 0.7 * np.asarray(view.convert("L"))[..., None]
    alpha = 0.75 * np.abs(intensity).clip(0, 1)
    colors = np.where(intensity > 0, _POSITIVE_COLOR, _NEGATIVE_COLOR)
    heat_map = background * (1 - alpha) + colors * alpha

    column_width = max(view.width, _MIN_PANEL_WIDTH) + MARGIN
    canvas_size = MARGIN + 2 * column_width, MARGIN + view.height + _CAPTION_HEIGHT
    canvas = Image.new("RGB", canvas_size, "white")
    canvas.paste(view, (MARGIN, MARGIN))
    canvas.paste(Image.fromarray(heat_map.astype(np.uint8)), (MARGIN + column_width, MARGIN))
    captions = (title, "black"), (format_legend(label), "dimgray")
    for line_index, (caption, color) in enumerate(captions):
        text, font = select_font(escape_control_characters(caption), _FONT_SIZE)
        position = MARGIN, MARGIN + view.height + 6 + line_index * (_FONT_SIZE + 6)
        ImageDraw.Draw(canvas).text(position, text, color, font)
    return canvas


def format_legend(label: str) -> str:
    return f"Red raises the score of {label}; blue lowers it."


def check_output_path(path: Path) -> None:
    """Reject an unsupported suffix, and any existing file other than a previous heat map."""
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise UserError(f"{path}: expected one of the suffixes {', '.join(_OUTPUT_SUFFIXES)}")
    with suppress(OSError), Image.open(path, formats=FORMATS) as existing_image:
        if existing_image.getexif().get(ExifTags.Base.Software) == _EXIF_SOFTWARE:
            return
    if path.exists():
        raise UserError(f"{path}: exists and is not a heat map: choose another output path")


def save_image(image: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _EXIF_SOFTWARE
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, exif=exif, quality=90, compress_level=1)
