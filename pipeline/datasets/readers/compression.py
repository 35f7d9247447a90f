"""Transparent decompression of gzip, bzip2 and xz files."""

import bz2
import gzip
import io
import lzma
import zlib
from pathlib import Path

# The exceptions that the decompressors raise on a corrupt file. bz2 raises a plain OSError.
DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError)


def open_decompressed(path: Path) -> io.BufferedIOBase:
    """Select the codec by signature, because browsers decompress a .gz file and keep its name."""
    with path.open("rb") as file:
        signature = file.read(6)
    if signature.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if signature.startswith(b"BZh"):
        return bz2.open(path)
    if signature == b"\xfd7zXZ\0":
        return lzma.open(path)
    return path.open("rb")
