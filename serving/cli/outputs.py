"""Validation of `--output` and selection of its format."""

import codecs
import os
from pathlib import Path

from serving.batch.formats import OutputFormat
from serving.batch.writers import is_file_output
from serving.errors import UserError
from serving.media import s3
from serving.media.discovery import IMAGE_SUFFIXES

_FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "table",
    "": "table",
}


def resolve_format(
    output: Path | None, requested_format: OutputFormat | None, resume: bool
) -> OutputFormat:
    """Return the output format. Raise UserError if the options are incompatible."""
    suffix = output.suffix.lower() if output else ""
    if output:
        _check_output(output, has_format=bool(requested_format) or suffix in _FORMAT_BY_SUFFIX)
    output_format = requested_format or _FORMAT_BY_SUFFIX.get(suffix, "table")
    if (resume or output_format == "parquet") and not is_file_output(output):
        option = "--resume" if resume else "--format parquet"
        raise UserError(f"{option} requires --output FILE, got the stream {output or 'stdout'}")
    return output_format


def _check_output(output: Path, has_format: bool) -> None:
    option = f"--output {s3.format_path(output)}"
    # `--output images/*`, with the output name omitted, would overwrite an image or a video.
    is_media_or_model = output.suffix.lower() in IMAGE_SUFFIXES | {".onnx"}
    if is_media_or_model or output.is_dir() or _is_binary_file(output):
        raise UserError(
            f"{option}: expected a prediction file such as predictions.csv, "
            "got a directory, an image or a binary file"
        )
    if is_file_output(output) and not has_format:
        suffixes = ", ".join(filter(None, _FORMAT_BY_SUFFIX))
        raise UserError(f"{option}: unknown suffix: use one of {suffixes}, or pass --format")


def _is_binary_file(output: Path) -> bool:
    """Return whether `output` is an existing file that is neither text nor Parquet."""
    if not (is_file_output(output) and os.access(output, os.R_OK)):
        return False
    with output.open("rb") as file:
        header = file.read(1024)
    # PowerShell's `>` writes text as UTF-16.
    return b"\0" in header and not header.startswith((b"PAR1", codecs.BOM_UTF16_LE))
