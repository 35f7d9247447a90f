"""A prediction file that appears atomically when complete, and resumes after an interruption.

Predictions are appended to FILE.partial. A checkpoint beside it records how many images and bytes
are committed. Resuming truncates the rest, which can be an incomplete line or image.
"""

import errno
import logging
import os
import pickle
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import IO, BinaryIO, Literal

from serving.batch.checkpoints import CheckpointMismatchError, InputChecksums, OutputCheckpoint
from serving.batch.formats import LineFormatter, OutputFormat
from serving.batch.writers import PredictionWriter, replace_filename
from serving.common.files import (
    compute_cache_key,
    compute_file_sha256,
    lock_exclusively,
    write_atomically,
)
from serving.common.project import Project
from serving.errors import UserError, require_extra
from serving.media import s3
from serving.media.discovery import InputFile

logger = logging.getLogger(__name__)

# How to treat an interrupted job's checkpoint. "auto" resumes if it matches and otherwise restarts;
# "required" raises CheckpointMismatchError instead of restarting; "never" restarts, and is for a
# job whose sorted or annotated files were deleted.
type ResumeMode = Literal["auto", "required", "never"]

_WRITE_BUFFER_BYTES = 1 << 16


class ResumableWriter(PredictionWriter):
    """Appends to the partial file, and saves a checkpoint with each commit."""

    def __init__(
        self,
        name: str,
        stream: BinaryIO,
        formatter: LineFormatter,
        commit_interval_seconds: float,
        checkpoint: OutputCheckpoint,
        checkpoint_path: Path,
        resume_mode: ResumeMode,
    ) -> None:
        super().__init__(name, stream, formatter, commit_interval_seconds)
        self.checkpoint = checkpoint
        self.image_count = self.resumed_count = checkpoint.image_count
        self.status_counts = Counter(checkpoint.status_counts)
        self._checkpoint_path, self._resume_mode = checkpoint_path, resume_mode
        self._input_checksums, self._output_checksum = InputChecksums(), checkpoint.output_checksum

    def skip_completed(self, inputs: Iterable[InputFile]) -> Iterable[InputFile]:
        if not self.resumed_count:
            return inputs
        inputs = iter(inputs)
        with ExitStack() as stack:
            # A restart needs the skipped inputs again, and stdin cannot be read twice.
            spool = stack.enter_context(tempfile.TemporaryFile())
            for input_file in islice(inputs, self.resumed_count):
                pickle.dump(input_file, spool)
                path = s3.format_path(input_file.path)
                self._input_checksums = self._input_checksums.add_file(path)
            try:
                self.checkpoint.validate_inputs(self._input_checksums, self._resume_mode == "auto")
            except CheckpointMismatchError as error:
                _handle_mismatch(error, self._resume_mode)
                self._discard_predictions()
                stack.pop_all()
                return chain(_read_spooled_inputs(spool), inputs)
        logger.info("Resuming after %d images.", self.resumed_count)
        return inputs

    def _discard_predictions(self) -> None:
        self.checkpoint = OutputCheckpoint(settings=self.checkpoint.settings)
        self.checkpoint.save(self._checkpoint_path)
        self._stream.truncate(0)
        self._stream.seek(0)
        self.image_count = self.resumed_count = self._output_checksum = 0
        self._input_checksums = InputChecksums()
        self.status_counts.clear()

    def _append_lines(self, image_path: str, lines: bytes) -> None:
        super()._append_lines(image_path, lines)
        self._input_checksums = self._input_checksums.add_file(image_path)
        self._output_checksum = zlib.crc32(lines, self._output_checksum)

    def _commit_lines(self) -> None:
        _sync_file(self._stream)
        self.checkpoint = OutputCheckpoint(
            settings=self.checkpoint.settings,
            image_count=self.image_count,
            input_checksum=self._input_checksums.paths_and_sizes,
            timestamp_checksum=self._input_checksums.timestamps,
            status_counts=self.status_counts,
            output_size=self._stream.tell(),
            output_checksum=self._output_checksum,
        )
        self.checkpoint.save(self._checkpoint_path)


@contextmanager
def open_resumable_writer(
    project: Project,
    output: Path,
    output_format: OutputFormat,
    formatter: LineFormatter,
    model_path: Path,
    options: dict[str, object],
    resume_mode: ResumeMode = "auto",
    commit_interval_seconds: float = 1.0,
) -> Iterator[ResumableWriter]:
    """Open a local file or an S3 object, and publish it if the block succeeds.

    A checkpoint matches only if `output_format`, the model, `options` and the version are equal.
    """
    name = s3.format_path(output)
    # The keys are stored in checkpoints.
    settings = {key: ascii(value) for key, value in (options | {"--format": output_format}).items()}
    settings["the model"] = compute_file_sha256(model_path)
    settings["facecli's version"] = version("facecli")
    if output_format == "parquet":
        with require_extra("ray"):
            from serving.batch.parquet import write_parquet
    with ExitStack() as stack:
        try:
            final_path = _prepare_local_path(project, output)
            partial_path = final_path.with_name(f"{final_path.name}.partial")
            checkpoint_path = final_path.with_name(f".{final_path.name}.checkpoint")
            stack.enter_context(_lock_output(final_path, name))
            checkpoint = _open_checkpoint(partial_path, checkpoint_path, settings, resume_mode)
            stream = stack.enter_context(_open_for_append(partial_path, checkpoint.output_size))
            _copy_permissions(final_path, partial_path)
        except OSError as error:
            raise replace_filename(error, name) from error
        writer = ResumableWriter(
            name,
            stream,
            formatter,
            commit_interval_seconds,
            checkpoint,
            checkpoint_path,
            resume_mode,
        )
        stack.callback(_finalize_checkpoint, writer, partial_path, checkpoint_path)
        yield writer
        try:
            _sync_file(stream)
            stream.close()
            if output_format == "parquet":
                with (
                    write_atomically(final_path) as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    _copy_permissions(final_path, temporary_path)
                    write_parquet(partial_path, file)
                    _sync_file(file)
            if s3.is_s3(output):
                s3.upload_file(final_path if output_format == "parquet" else partial_path, output)
                final_path.unlink(missing_ok=True)
            elif output_format != "parquet":
                partial_path.replace(final_path)
            partial_path.unlink(missing_ok=True)
        except OSError as error:
            raise replace_filename(error, name) from error


def _prepare_local_path(project: Project, output: Path) -> Path:
    """Return the resolved output path or, for an S3 object, its local staging path."""
    if s3.is_s3(output):
        s3.check_bucket(output)
        return project.get_state_directory("uploads") / compute_cache_key(output.parts)
    path = output.resolve()
    # A rename would silently replace a read-only file.
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "the file is read-only")
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _lock_output(path: Path, name: str) -> Iterator[None]:
    lock_path = path.with_name(f".{path.name}.lock")
    lock_path.touch()  # filelock would report some unwritable directories as locked.
    with lock_exclusively(lock_path, f"{name}: locked by another running job"):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_path.unlink()


def _open_checkpoint(
    partial_path: Path, checkpoint_path: Path, settings: dict[str, str], resume_mode: ResumeMode
) -> OutputCheckpoint:
    """Return the interrupted job's checkpoint if it can be resumed, or else save an empty one."""
    if os.path.lexists(partial_path):
        if not checkpoint_path.exists():  # The checkpoint is always created first.
            raise UserError(
                f"{partial_path}: exists without its checkpoint {checkpoint_path.name}: "
                "move or delete it"
            )
        if resume_mode == "never":
            logger.info("Restarting the interrupted job: its generated files are missing.")
        else:
            try:
                checkpoint = OutputCheckpoint.load(checkpoint_path)
                checkpoint.validate_settings(settings)
                checkpoint.validate_output(partial_path)
            except CheckpointMismatchError as error:
                _handle_mismatch(error, resume_mode)
            else:
                return checkpoint
        partial_path.unlink()
    elif resume_mode == "required":
        logger.info("No checkpoint to resume from: starting at the first image.")
    checkpoint = OutputCheckpoint(settings=settings)
    checkpoint.save(checkpoint_path)
    return checkpoint


def _handle_mismatch(error: CheckpointMismatchError, resume_mode: ResumeMode) -> None:
    if resume_mode == "required":
        raise error
    logger.info("Restarting the interrupted job: %s.", error)


def _finalize_checkpoint(
    writer: ResumableWriter, partial_path: Path, checkpoint_path: Path
) -> None:
    """Delete the checkpoint if there is nothing to resume; otherwise log where the output is."""
    image_count = writer.checkpoint.image_count
    if not (image_count and partial_path.exists()):
        partial_path.unlink(missing_ok=True)
        checkpoint_path.unlink(missing_ok=True)
    elif image_count > writer.resumed_count:
        logger.info(
            "Interrupted with %d images saved in %s. Rerun the same command to resume.",
            image_count,
            partial_path,
        )


def _read_spooled_inputs(spool: IO[bytes]) -> Iterator[InputFile]:
    with spool, suppress(EOFError):
        spool.seek(0)
        while True:
            yield pickle.load(spool)


@contextmanager
def _open_for_append(path: Path, offset: int) -> Iterator[BinaryIO]:
    """Open `path` for appending, truncated to `offset` bytes."""
    stream = path.open("ab", _WRITE_BUFFER_BYTES)
    try:
        stream.truncate(offset)
        stream.seek(offset)
        yield stream
    finally:
        with suppress(OSError):  # On a full disk, this would mask the original error.
            stream.close()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Keep a private output private when it is replaced."""
    with suppress(FileNotFoundError, PermissionError):
        shutil.copymode(source, destination)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
