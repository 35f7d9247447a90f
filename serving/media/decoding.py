"""The image decoder shared by training, `predict` and `serve`."""

import io
import math
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import PIL
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError, features

from serving.common.files import compute_cache_key, compute_file_sha256
from serving.errors import ImageError, ImageTooLargeError
from serving.limits import MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE
from serving.media import repair
from serving.media.color import build_nclx_profile, convert_to_rgb, convert_to_srgb
from serving.media.memory_budget import decode_budget

Pixels = NDArray[np.uint8]
ImageSource = Path | bytes | Pixels
ColorMode = Literal["srgb", "rgb", "luma"]

# An allowlist, because some other Pillow plugins start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM")

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Smaller decodes bypass the memory budget, so they take no lock and never wait for large ones.
_MIN_RESERVED_BYTES = 8 * 1024**2
# A file up to this size is read in one call. Pillow would make a dozen system calls to parse it.
_MAX_PRELOADED_BYTES = 256 * 1024
_HEADER_BYTES = 65_536
_NCLX_BOX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
_OUT_OF_MEMORY_MESSAGE = re.compile(r"out of memory|memory allocation|bad_alloc", re.IGNORECASE)
_DECODER_MODULES = ("color.py", "decoding.py", "repair.py", "resizing.py")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class CorruptImageError(ImageError):
    """Pillow cannot identify or decode the file."""


@dataclass(frozen=True)
class DecodedImage:
    """An upright 8-bit image without metadata, possibly decoded below its full size."""

    image: Image.Image
    full_size: tuple[int, int]  # upright width and height
    profile: bytes | None = None  # the ICC profile, if `image` was not converted to sRGB


@cache
def get_decoder_version() -> str:
    """Return a hash of the libraries and source that determine decoded and resized pixels."""
    codecs = ("jpg", "libjpeg_turbo", "webp", "avif", "libtiff", "littlecms2")
    return compute_cache_key(
        PIL.__version__,
        [features.version(codec) for codec in codecs],
        pillow_heif.__version__,
        pillow_heif.libheif_version(),
        [compute_file_sha256(Path(__file__).with_name(name)) for name in _DECODER_MODULES],
    )


def read_image_file(path: Path) -> bytes:
    """Return the content of an image file, or raise ImageError."""
    try:
        _validate_file(path)
        return path.read_bytes()
    except OSError as error:
        raise ImageError(error.strerror or str(error)) from error
    except MemoryError as error:
        raise ImageTooLargeError("not enough memory to read the file") from error


def preload_small_file(path: Path | str) -> Path | bytes:
    """Return the content of a small image file, and the path of a large one. Raise ImageError."""
    try:
        if _validate_file(path) > _MAX_PRELOADED_BYTES:
            return Path(path)
        with io.FileIO(path) as file:
            return file.readall()
    except (OSError, ValueError) as error:
        raise ImageError(getattr(error, "strerror", None) or str(error)) from error


def validate_file_size(byte_count: int) -> None:
    if byte_count == 0:
        raise ImageError("the file is empty")
    if byte_count > MAX_FILE_BYTES:
        raise ImageTooLargeError(
            f"file size {byte_count:,} bytes exceeds the limit of {MAX_FILE_BYTES >> 20} MiB"
        )


def decode_image(
    source: ImageSource, min_side: float | None = None, max_pixels: int = MAX_PIXELS
) -> DecodedImage:
    """Decode the first frame. With `min_side`, a JPEG is reduced while both sides reach it."""
    with reserve_decoded_image(source, min_side, max_pixels) as decoded:
        return decoded


@contextmanager
def reserve_decoded_image(
    source: ImageSource,
    min_side: float | None = None,
    max_pixels: int = MAX_PIXELS,
    color: ColorMode = "srgb",
) -> Iterator[DecodedImage]:
    """Yield the result of `decode_image`, and hold its memory reservation until exit.

    Conversion to sRGB costs as much as decoding. A caller that keeps only small regions can pass
    `color="rgb"`, and call `convert_to_srgb` on those. "luma" is that image in mode L, which halves
    a JPEG's decoding time. A MemoryError in the block is raised as ImageTooLargeError.
    """
    with ExitStack() as reservation:
        try:
            try:
                decoded = _decode_source(source, min_side, max_pixels, color, reservation)
            except CorruptImageError as error:
                error.__cause__ = error.__context__ = error.__traceback__ = None  # Frees pixels.
                reservation.close()
                if not (repaired := _repair_source(source, max_pixels)):
                    raise
                content, info = repaired
                decoded = _decode_source(content, min_side, max_pixels, color, reservation, info)
            yield decoded
        except MemoryError as error:
            raise ImageTooLargeError("not enough memory to process the image") from error


def _decode_source(
    source: ImageSource,
    min_side: float | None,
    max_pixels: int,
    color: ColorMode,
    reservation: ExitStack,
    extra_info: Mapping[str, bytes | str] | None = None,
) -> DecodedImage:
    configure_pillow()
    required_bytes = 0
    try:
        with _open_image(source) as image:
            width, height = image.size
            _validate_dimensions(width, height, max_pixels)
            if min_side is not None:
                image.draft("L" if color == "luma" else None, (math.ceil(min_side),) * 2)
            required_bytes = _estimate_peak_bytes(image, width * height)
            if required_bytes >= _MIN_RESERVED_BYTES:
                reservation.enter_context(decode_budget.reserve(required_bytes))
            nclx_profile = _read_nclx_profile(image)
            image.load()
            if extra_info:
                image.info.update(extra_info.items())
            # Read after `load`, because the TIFF plugin applies the orientation itself.
            orientation = get_orientation(image)
            profile = image.info.get("icc_profile") or nclx_profile
            if image.mode == "CMYK":
                converted, profile = convert_to_srgb(image, profile), None
            else:
                converted = image if color == "luma" else convert_to_rgb(image)
            if color == "luma" and converted.mode != "L":
                converted = convert_to_rgb(converted).convert("L")
        # A plain image shares the pixels, without the plugin's buffers and its reliance on `info`.
        converted = converted._new(converted.im)
        del image
        if color == "srgb" and profile:
            converted, profile = convert_to_srgb(converted, profile, in_place=True), None
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            converted = converted.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    except ImageError:
        raise
    except Exception as error:  # Pillow's plugins raise many types on corrupt files.
        raise _translate_error(error, source, max_pixels, required_bytes) from error
    converted.info = {}  # Pillow would copy some entries, such as the comment, to saved files.
    full_size = (height, width) if 5 <= orientation <= 8 else (width, height)
    return DecodedImage(converted, full_size, profile)


@cache
def configure_pillow() -> None:
    # Pillow's check also covers the frames and tiles in a file. It raises at twice this value.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    # glibc serves blocks of up to 32 MiB from per-thread arenas, which retain them after `free`.
    Image.core.set_block_size(64 * 1024**2)
    # The remaining warnings concern the size or corrupt EXIF of images that decode correctly.
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _validate_file(path: Path | str) -> int:
    """Return the file's size in bytes."""
    status = os.stat(path)  # noqa: PTH116 (avoids building a Path for every image)
    if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would block indefinitely.
        raise ImageError("not a regular file")
    validate_file_size(status.st_size)
    return status.st_size


def _validate_dimensions(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ImageTooLargeError(
            f"image size {width}x{height} exceeds the limit of {max_pixels / 1e6:g} megapixels"
        )
    if max(width, height) > MAX_SIDE:
        raise ImageTooLargeError(
            f"image size {width}x{height} exceeds the limit of {MAX_SIDE:,} pixels per side"
        )


def _open_image(source: ImageSource) -> Image.Image:
    if isinstance(source, np.ndarray):
        has_image_shape = source.ndim >= 2 and source.shape[2:] in ((), (1,), (3,), (4,))
        if source.dtype != np.uint8 or not has_image_shape or source.size == 0:
            raise ImageError(
                f"an array must be uint8 [height, width, 3], not {source.dtype} {source.shape}"
            )
        return Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if isinstance(source, Path):
        source = preload_small_file(source)
    if isinstance(source, Path):
        return Image.open(source, formats=FORMATS)
    validate_file_size(len(source))
    return Image.open(io.BytesIO(source), formats=FORMATS)


def _estimate_peak_bytes(image: Image.Image, full_pixel_count: int) -> int:
    """Estimate the peak from the number of simultaneous copies, at 4 bytes per pixel each."""
    if image.format in ("WEBP", "AVIF", "HEIF") or image.mode.startswith(("I", "F")):
        copy_count = 4
    else:
        copy_count = 3 if image.mode != "RGBA" and image.has_transparency_data else 2
    # libjpeg buffers a progressive file's 16-bit coefficients at full size, even under `draft`.
    coefficient_count = full_pixel_count * len(image.mode) if "progressive" in image.info else 0
    return 4 * copy_count * image.width * image.height + 2 * coefficient_count


def _read_nclx_profile(image: Image.Image) -> bytes | None:
    if nclx := image.format == "HEIF" and image.info.get("nclx_profile"):
        return build_nclx_profile(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "AVIF" and (file := getattr(image, "fp", None)):
        file.seek(0)  # Pillow's AVIF plugin does not expose the box.
        if box := _NCLX_BOX.search(file.read(_HEADER_BYTES)):
            return build_nclx_profile(ord(box[1]), ord(box[2]))
    return None


def get_orientation(image: Image.Image) -> int:
    if not image.info and image.format != "TIFF":
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers ignore corrupt EXIF too.
        return 1


def _translate_error(
    error: Exception, source: ImageSource, max_pixels: int, required_bytes: int
) -> ImageError:
    if isinstance(error, Image.DecompressionBombError):
        return ImageTooLargeError(
            f"image size exceeds the limit of {max_pixels / 1e6:g} megapixels"
        )
    if isinstance(error, OSError) and error.strerror:
        return ImageError(error.strerror)
    # libjpeg and libwebp report a failed allocation as invalid data, so the allocation is retried.
    if (
        isinstance(error, MemoryError)
        or _OUT_OF_MEMORY_MESSAGE.search(str(error))
        or not _can_allocate(required_bytes or _estimate_webp_canvas_bytes(source))
    ):
        estimate = f" (about {required_bytes >> 20:,} MiB)" if required_bytes >> 20 else ""
        return ImageTooLargeError(f"not enough memory to decode the image{estimate}")
    if isinstance(error, UnidentifiedImageError):
        return CorruptImageError("not an image, or in a format that is not supported")
    return CorruptImageError(f"corrupt image: {error}")


def _can_allocate(byte_count: int) -> bool:
    try:
        np.empty(byte_count, np.uint8)  # Address space only: no page is written.
    except MemoryError:
        return False
    return True


def _estimate_webp_canvas_bytes(source: ImageSource) -> int:
    """Return 0 for other formats. libwebp allocates two canvases before Pillow reports a size."""
    header = _read_prefix(source, 30)
    match header[8:16]:
        case b"WEBPVP8X":
            start, bit_count, stride = 24, 24, 24
        case b"WEBPVP8L":
            start, bit_count, stride = 21, 14, 14
        case b"WEBPVP8 ":
            start, bit_count, stride = 26, 14, 16
        case _:
            return 0
    bits, modulus = int.from_bytes(header[start:], "little"), 2**bit_count
    return 8 * min(MAX_PIXELS, (bits % modulus + 1) * ((bits >> stride) % modulus + 1))


def _read_prefix(source: ImageSource, byte_count: int) -> bytes:
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return file.read(byte_count)
        except OSError, ValueError:
            return b""
    return source[:byte_count] if isinstance(source, bytes) else b""


def _repair_source(
    source: ImageSource, max_pixels: int
) -> tuple[bytes, Mapping[str, bytes | str]] | None:
    """Return repaired content and `Image.info` entries, or None if no repair applies."""
    signatures = (repair.JPEG_SIGNATURE, repair.PNG_SIGNATURE)
    if not _read_prefix(source, 8).startswith(signatures):
        return None
    content = read_image_file(source) if isinstance(source, Path) else bytes(source)
    if content.startswith(repair.PNG_SIGNATURE):
        stripped, info = repair.strip_png_metadata(content)
        return (stripped, info) if stripped != content else None
    if not (trimmed := repair.trim_jpeg(content)):
        return None
    terminated = trimmed + repair.JPEG_END_MARKER
    padded = trimmed + repair.JPEG_FILLER + repair.JPEG_END_MARKER
    if _compute_histogram(terminated, max_pixels) != _compute_histogram(padded, max_pixels):
        return None
    return terminated, {}


def _compute_histogram(content: bytes, max_pixels: int) -> list[int]:
    with ExitStack() as reservation:
        return _decode_source(content, None, max_pixels, "rgb", reservation).image.histogram()
