"""Repair of JPEG and PNG files whose pixel data is intact but which Pillow rejects."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from serving.limits import MAX_METADATA_BYTES

JPEG_SIGNATURE = b"\xff\xd8\xff"
JPEG_END_MARKER = b"\xff\xd9"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# libjpeg skips these bytes after a complete scan, and decodes them as pixels after a truncated one.
# The restart markers cover a file that was truncated at the end of a restart interval.
JPEG_FILLER = b"".join(bytes([*range(37, 255, 7), 0xFF, 0xD0 + index]) for index in range(8))

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_MP4_HEADER = re.compile(rb"\0\0\0.ftyp", re.DOTALL)
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_SCAN_MARKER = 0xDA
_COEFFICIENT_COUNT = 64

_PNG_RENDERING_CHUNKS = (b"tRNS", b"eXIf")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# The text keywords from which Pillow reads the orientation.
_PNG_ORIENTATION_KEYWORDS = ("XML:com.adobe.xmp", "Raw profile type exif")


def trim_jpeg(content: bytes) -> bytes | None:
    """Return `content` up to the end of its final scan, or None if that scan is absent.

    The final scan itself may be truncated. Decoding with and without `JPEG_FILLER` detects that.
    """
    position, component_count = 2, 0
    final_coefficients: set[tuple[int, int]] = set()
    with suppress(IndexError, ValueError):  # A truncated segment header.
        while marker := _JPEG_MARKER.search(content, position):
            start = marker.end()
            position = start + int.from_bytes(content[start : start + 2])
            if marker[0][1] in _FRAME_MARKERS:
                component_count = content[start + 7]
            elif marker[0][1] == _SCAN_MARKER:
                *components, first, last, approximation = content[start + 3 : position]
                if approximation & 0x0F == 0:  # The scan supplies the least significant bit.
                    indices = range(first, min(last + 1, _COEFFICIENT_COUNT))
                    final_coefficients.update((c, i) for c in components[:8:2] for i in indices)
                if len(final_coefficients) == _COEFFICIENT_COUNT * component_count:
                    return content[: _find_scan_end(content, position)].rstrip(b"\xff")
    return None


def strip_png_metadata(content: bytes) -> tuple[bytes, dict[str, bytes | str]]:
    """Return a PNG without its metadata, and the `Image.info` entries that affect its pixels.

    As in libpng, an ancillary chunk with an invalid checksum is discarded.
    """
    stripped = bytearray(PNG_SIGNATURE)
    info: dict[str, bytes | str] = {}
    for chunk_type, chunk in _iterate_png_chunks(content):
        if chunk_type[:1].isupper():  # A critical chunk.
            stripped += chunk
        elif zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            continue
        elif chunk_type in _PNG_RENDERING_CHUNKS:
            stripped += chunk
        elif chunk_type == b"iCCP" or chunk_type in _PNG_TEXT_CHUNKS:
            keyword, _, payload = bytes(chunk[8:-4]).partition(b"\0")
            key = keyword.decode("latin-1")
            if chunk_type == b"iCCP" and "icc_profile" not in info:
                info["icc_profile"] = _decompress_metadata(payload[1:])
            elif key in _PNG_ORIENTATION_KEYWORDS and key not in info:
                info[key] = _parse_png_text(chunk_type, payload).decode(errors="replace")
    return bytes(stripped), {key: value for key, value in info.items() if value}


def _find_scan_end(content: bytes, start: int) -> int:
    marker = _JPEG_MARKER.search(content, start)
    end = marker.start() if marker else len(content)
    video = _MP4_HEADER.search(content, start, end)
    return video.start() if video else end


def _iterate_png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position, chunk_type = len(PNG_SIGNATURE), b""
    while position + 8 <= len(content) and chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", content, position)
        yield chunk_type, memoryview(content)[position : position + length + 12]
        position += length + 12


def _parse_png_text(chunk_type: bytes, payload: bytes) -> bytes:
    if chunk_type == b"zTXt":
        return _decompress_metadata(payload[1:])
    if chunk_type == b"iTXt":
        text = payload[2:].split(b"\0", 2)[-1]
        return _decompress_metadata(text) if payload[:1] == b"\1" else text
    return payload


def _decompress_metadata(compressed: bytes) -> bytes:
    """Return no bytes if the stream is corrupt or exceeds `MAX_METADATA_BYTES`."""
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(compressed, MAX_METADATA_BYTES)
    except zlib.error:
        return b""
    return content if decompressor.eof else b""
