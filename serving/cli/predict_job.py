"""One run of `facecli predict`. The modules that only an option needs are imported lazily."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from serving.batch.checkpoints import CheckpointMismatchError
from serving.batch.formats import OutputFormat, create_formatter
from serving.batch.manifest import OutputManifest
from serving.batch.source_scanner import SourceImageScanner
from serving.batch.writers import PredictionWriter, is_file_output, open_stream_writer
from serving.cli.inputs import StreamingInputs, find_inputs
from serving.cli.outputs import resolve_format
from serving.common.predictions import Prediction
from serving.common.progress import track_progress
from serving.common.project import Project
from serving.errors import UserError, require_extra
from serving.media import s3
from serving.media.discovery import InputFile
from serving.predictor import Predictor
from serving.runtime.providers import DeviceName

logger = logging.getLogger(__name__)

type _Results = Iterator[list[Prediction]]

_PROGRESS_INTERVAL_SECONDS = 0.1


@dataclass
class _InFlightCounter:
    """Counts the inputs that the predictor has consumed and the results that it has produced."""

    input_count: int = 0
    result_count: int = 0

    def count_inputs(self, inputs: Iterable[InputFile]) -> Iterator[InputFile]:
        for input_file in inputs:
            self.input_count += 1
            yield input_file

    def count_results(self, results: _Results) -> _Results:
        for predictions in results:
            self.result_count += 1
            yield predictions

    def is_idle(self) -> bool:
        """Return whether the next result depends on an input that has not been read yet."""
        return self.result_count == self.input_count


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    project: Project
    paths: list[Path]
    model: str | None
    output_format: OutputFormat | None
    output: Path | None
    resume: bool
    sort_directory: Path | None
    copy: bool
    annotation_directory: Path | None
    xmp: bool
    device: DeviceName
    unknown: bool
    min_confidence: float | None
    cache: bool
    ray_address: str | None

    def run(self) -> int:
        """Return the number of unreadable images, even before a resume, and unwritten sidecars."""
        try:
            return self._predict_inputs()
        except CheckpointMismatchError as error:
            raise UserError(f"--resume: {error}: omit --resume to restart the job") from error

    @property
    def _output_directories(self) -> list[Path]:
        return [path for path in (self.sort_directory, self.annotation_directory) if path]

    def _predict_inputs(self) -> int:
        self._check_output_directories()
        output_format = resolve_format(self.output, self.output_format, self.resume)
        manifests = {path: OutputManifest(path) for path in self._output_directories}
        scanner = SourceImageScanner(manifests=list(manifests.values()))
        allow_s3 = bool(self.ray_address) and not (manifests or self.xmp)
        inputs, input_count = find_inputs(self.paths, scanner, allow_s3)
        is_input_idle = inputs.is_idle if isinstance(inputs, StreamingInputs) else lambda: False
        device = "cpu" if self.ray_address else self.device  # The driver only validates the model.
        predictor = Predictor.load(
            self.model, device, unknown=self.unknown, min_confidence=self.min_confidence
        )
        with ExitStack() as stack:
            if self.ray_address:
                with require_extra("ray"):
                    from serving.batch.distributed.driver import connect_cluster
                cluster = stack.enter_context(
                    connect_cluster(self.ray_address, predictor, self.device)
                )
                inputs = list(inputs)
                input_count = len(inputs)
                predict_files, device_description = cluster.predict_files, cluster.description
            else:
                predict_files = partial(
                    predictor.predict_files,
                    index_project=self.project if self.cache else None,
                    update_index=bool(self.sort_directory),
                    is_input_idle=is_input_idle,
                )
                device_description = predictor.engine.description
            writer = stack.enter_context(self._open_writer(output_format, predictor, manifests))
            counter = _InFlightCounter()
            results = predict_files(counter.count_inputs(writer.skip_completed(inputs)))
            stack.enter_context(closing(results))  # type: ignore[type-var]
            results = self._write_output_directories(
                counter.count_results(results),
                manifests,
                stack,
                is_input_idle=lambda: counter.is_idle() and is_input_idle(),
            )
            sidecars = None
            if self.xmp:
                from serving.batch.sidecars import SidecarWriter

                sidecars = SidecarWriter()
                results = sidecars.write_results(results)
            logger.info("Model %s on %s.", self.model or predictor.path, device_description)
            start_time, resumed_count = time.perf_counter(), writer.image_count
            _write_results(results, writer, input_count)
        self._log_summary(writer, resumed_count, time.perf_counter() - start_time)
        if sidecars:
            logger.info("Created or updated %d XMP sidecars.", sidecars.written_count)
        if not self.ray_address and predictor.engine.description != device_description:
            logger.info("The model ran on %s.", predictor.engine.description)
        for note in scanner.format_notes():
            logger.info("%s", note)
        return writer.status_counts["error"] + (sidecars.error_count if sidecars else 0)

    def _check_output_directories(self) -> None:
        if self.copy and not self.sort_directory:
            raise UserError("--copy requires --sort-into DIR")
        directories = self._output_directories
        for directory in filter(s3.is_s3, directories):
            raise UserError(
                "--sort-into and --annotate require a local directory, "
                f"got {s3.format_path(directory)}"
            )
        if len({directory.resolve() for directory in directories}) < len(directories):
            raise UserError(
                f"--sort-into and --annotate require different directories, got {directories[0]} "
                "for both"
            )

    def _open_writer(
        self,
        output_format: OutputFormat,
        predictor: Predictor,
        manifests: dict[Path, OutputManifest],
    ) -> AbstractContextManager[PredictionWriter]:
        formatter = create_formatter(output_format, predictor.card.labels)
        if not (self.output and is_file_output(self.output)):
            return open_stream_writer(self.output, formatter)
        from serving.batch.resumable_writer import ResumeMode, open_resumable_writer

        options: dict[str, object] = {
            "--unknown": self.unknown,
            "--min-confidence": self.min_confidence,
            "--sort-into": self.sort_directory and str(self.sort_directory),
            "--copy": self.copy,
            "--annotate": self.annotation_directory and str(self.annotation_directory),
        }
        if self.xmp:
            options["--xmp"] = True
        resume_mode: ResumeMode = "auto"
        if self.resume:
            resume_mode = "required"
        elif any(
            not manifest.entries or manifest.find_missing_entries()
            for manifest in manifests.values()
        ):
            resume_mode = "never"  # Resuming would not recreate the files of completed images.
        return open_resumable_writer(
            self.project,
            self.output,
            output_format,
            formatter,
            predictor.path,
            options,
            resume_mode,
        )

    def _write_output_directories(
        self,
        results: _Results,
        manifests: dict[Path, OutputManifest],
        stack: ExitStack,
        is_input_idle: Callable[[], bool],
    ) -> _Results:
        """Wrap `results` in the generators that sort and annotate."""
        if not manifests:
            return results
        from serving.batch.output_directory import OutputDirectory, open_output_directory

        def open_directory(path: Path, option: str) -> OutputDirectory:
            return stack.enter_context(open_output_directory(manifests[path], option, self.paths))

        if self.sort_directory:
            from serving.batch.sorting import sort_into_directory

            directory = open_directory(self.sort_directory, "--sort-into")
            results = sort_into_directory(directory, results, self.copy)
        if self.annotation_directory:
            from serving.batch.annotation import write_annotations

            directory = open_directory(self.annotation_directory, "--annotate")
            results = write_annotations(directory, results, is_input_idle)
        return results

    def _log_summary(self, writer: PredictionWriter, resumed_count: int, seconds: float) -> None:
        logger.info(
            "Processed %d images in %.1f s%s: %s.",
            writer.image_count - resumed_count,
            seconds,
            f", resumed after {resumed_count}" if resumed_count else "",
            ", ".join(f"{count} {status}" for status, count in writer.status_counts.most_common()),
        )
        if self.sort_directory:
            file_kind = "copies" if self.copy else "symlinks"
            logger.info("Sorted %s into %s.", file_kind, self.sort_directory)
        if self.annotation_directory:
            logger.info("Wrote annotated copies to %s.", self.annotation_directory)


def _write_results(results: _Results, writer: PredictionWriter, input_count: int | None) -> None:
    is_streaming = input_count is None  # The producer of stdin may wait for each result.
    reported_count, next_report_time = writer.image_count, 0.0
    # A progress bar would interleave with predictions that are printed to the terminal.
    with track_progress(
        "Predicting", input_count, done=reported_count, show=not writer.is_terminal
    ) as advance:
        for predictions in results:
            writer.write(predictions, flush=is_streaming)
            if (now := time.monotonic()) > next_report_time:
                advance(writer.image_count - reported_count)
                reported_count = writer.image_count
                next_report_time = now + _PROGRESS_INTERVAL_SECONDS
