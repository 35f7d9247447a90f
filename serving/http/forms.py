"""In-memory multipart parsing. Starlette's parser spools to disk and accepts truncated bodies."""

import io
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from serving.limits import MAX_IMAGES_PER_REQUEST

_MAX_PARTS = 1000  # files and ignored non-file fields together


class Upload(NamedTuple):
    name: str
    content: bytes


class FormParser:
    """Call `write` with each chunk of a multipart body, then `get_uploads`."""

    def __init__(self, content_type: str) -> None:
        self._uploads: list[Upload] = []
        self._part_count = 0
        self._is_complete = False
        self._header = bytearray()
        self._filename: bytes | None = None  # of the current part; None for a non-file field
        self._content = io.BytesIO()
        try:
            self._parser = MultipartParser(
                parse_options_header(content_type)[1][b"boundary"],
                {
                    "on_header_field": self._on_header_text,
                    "on_header_value": self._on_header_text,
                    "on_header_end": self._on_header_end,
                    "on_part_data": self._on_part_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except KeyError, ValueError:
            message = f"Content-Type {content_type!r} has no valid boundary parameter"
            raise HTTPException(400, message) from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError:
            message = f"malformed multipart body in part {self._part_count + 1}"
            raise HTTPException(400, message) from None

    def get_uploads(self) -> list[Upload]:
        if not self._is_complete:
            raise HTTPException(
                400, f"multipart body has no closing boundary after {self._part_count} parts"
            )
        if not self._uploads:
            raise HTTPException(
                400,
                f"none of the {self._part_count} multipart fields is a file: "
                "expected at least one, as in `curl -F file=@a.jpg`",
            )
        return self._uploads

    def close(self) -> None:
        """Break the callbacks' reference cycle, which would delay freeing the uploads."""
        del self._parser

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        # The name and the value are concatenated. Only the parameters after the value are used.
        if self._header.lower().startswith(b"content-disposition"):
            self._filename = parse_options_header(bytes(self._header))[1].get(b"filename")
        self._header.clear()

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._filename is not None:
            self._content.write(memoryview(data)[start:end])

    def _on_part_end(self) -> None:
        if self._filename is not None:
            name = self._filename.decode(errors="replace")
            self._uploads.append(Upload(name, self._content.getvalue()))
        self._filename, self._content = None, io.BytesIO()
        self._part_count += 1
        if len(self._uploads) > MAX_IMAGES_PER_REQUEST or self._part_count > _MAX_PARTS:
            raise HTTPException(
                413,
                f"multipart body with at least {len(self._uploads)} files in {self._part_count} "
                f"parts exceeds the limit of {MAX_IMAGES_PER_REQUEST} files or {_MAX_PARTS} parts",
            )

    def _on_end(self) -> None:
        self._is_complete = True
