"""The checkpoint of a partial prediction file, and the checks that permit resuming from it."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from serving.errors import UserError

_READ_BLOCK_BYTES = 1 << 20


class CheckpointMismatchError(UserError):
    """The checkpoint is corrupt, or belongs to a different job."""


class InputChecksums(NamedTuple):
    """Running CRC-32 checksums of a sequence of input files."""

    paths_and_sizes: int = 0
    # Separate, because timestamps change when the inputs are copied to another machine.
    timestamps: int = 0

    def add_file(self, path: str) -> InputChecksums:
        try:
            status = os.stat(path)  # noqa: PTH116 (avoids building a Path for every image)
            size, timestamps = status.st_size, b"%d %d " % (status.st_mtime_ns, status.st_ctime_ns)
        except OSError, ValueError:
            size, timestamps = None, b""
        return InputChecksums(
            zlib.crc32(os.fsencode(f"{path}\0{size}\0"), self.paths_and_sizes),
            zlib.crc32(timestamps, self.timestamps),
        )


class OutputCheckpoint(BaseModel):
    """The state of a job at its last commit. The aliases are the keys stored on disk."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    settings: dict[str, str]
    image_count: int = Field(0, alias="photos")
    input_checksum: int = Field(0, alias="photos_checksum")
    timestamp_checksum: int | None = None  # absent in checkpoints from facecli 0.1.0
    status_counts: dict[str, int] = Field({}, alias="statuses")
    output_size: int = Field(0, alias="size")
    output_checksum: int = Field(0, alias="checksum")  # of the first `output_size` bytes

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise CheckpointMismatchError(f"checkpoint {path} is corrupt ({reason})") from None

    def save(self, path: Path) -> None:
        # A fixed name, unlike `write_atomically`'s: a resumed job overwrites what a kill left.
        temporary_path = path.with_suffix(".next")
        try:
            with temporary_path.open("wb") as file:
                file.write(self.model_dump_json().encode())
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def validate_settings(self, settings: dict[str, str]) -> None:
        changes = [
            f"{key} changed from {self.settings.get(key)} to {value}"
            for key, value in settings.items()
            if self.settings.get(key) != value
        ]
        if changes:
            raise CheckpointMismatchError(" and ".join(changes))

    def validate_output(self, partial_path: Path) -> None:
        checksum, remaining_bytes = 0, self.output_size
        with partial_path.open("rb") as file:
            while block := file.read(min(remaining_bytes, _READ_BLOCK_BYTES)):
                checksum = zlib.crc32(block, checksum)
                remaining_bytes -= len(block)
        if remaining_bytes or checksum != self.output_checksum:
            raise CheckpointMismatchError(
                f"{partial_path} was modified or truncated: its first {self.output_size} bytes "
                "do not match the checkpoint"
            )

    def validate_inputs(self, checksums: InputChecksums, compare_timestamps: bool) -> None:
        """Compare `checksums` of the first `image_count` inputs with the stored ones."""
        if checksums.paths_and_sizes != self.input_checksum:
            raise CheckpointMismatchError(
                f"the first {self.image_count} images differ from the checkpoint "
                "in path, order or size"
            )
        if compare_timestamps and self.timestamp_checksum not in (None, checksums.timestamps):
            raise CheckpointMismatchError(
                f"timestamps of the first {self.image_count} images differ from the checkpoint"
            )
