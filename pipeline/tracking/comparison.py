"""Comparison of runs by their metrics, their parameters and a paired test."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import mlflow
from mlflow.entities import Run as MlflowRun

from pipeline.evaluation.label_metrics import Jackknife
from pipeline.evaluation.paired_tests import (
    SplitScore,
    compare_scores,
    convert_to_common_metric,
    count_discordant_images,
)
from pipeline.params.schema import Params
from pipeline.tracking.run import CORRECTNESS_FILE, JACKKNIFE_FILE, decode_correctness
from serving.common.files import compute_file_sha256
from serving.common.project import MODEL_FILE, Project
from serving.common.tables import format_accuracy, format_metric
from serving.errors import UserError
from serving.registry import runs as tags
from serving.registry.runs import describe_known_runs, find_run, search_runs
from serving.registry.store import open_existing_store
from serving.registry.versions import RegisteredModel
from serving.runtime.model_card import read_model_card

# On a few images, even 100% against 75% is not significant, so a tie also needs close scores.
_TIE_MARGIN = 0.05


@dataclass(frozen=True)
class PairedTest:
    """The best run against one other. The fields are keys of `--json`."""

    best_run: str
    verdict: Literal["beats", "leads", "ties"]
    metric: str
    gain: float  # the best run's value of `metric` minus this run's
    p_value: float
    validation_images: int
    only_best_correct: int
    only_this_correct: int

    def describe_difference(self) -> str:
        if self.metric == "accuracy":
            return (
                f"of {self.validation_images} validation images, only the first is correct on "
                f"{self.only_best_correct}, and only the second on {self.only_this_correct}"
            )
        return (
            f"on {self.validation_images} validation images, the first has "
            f"{100 * self.gain:.1f} points more mean average precision"
        )


class RunComparison:
    """The runs that `references` name, or else the `max_runs` newest that have a model."""

    def __init__(
        self, project: Project, params: Params, references: Sequence[str], max_runs: int
    ) -> None:
        self._client = open_existing_store(project)
        self._params = params
        self._model = RegisteredModel(self._client, params.name)
        if references:
            runs = map(self._resolve_run, references)
            self.runs = list({run.info.run_id: run for run in runs}.values())
        else:
            exported_runs = search_runs(self._client, params.name, f"tags.{tags.MODEL_ID} != ''")
            self.runs = list(itertools.islice(exported_runs, max_runs))
        if not self.runs:
            raise UserError(f"experiment {params.name} has no run with a model: run `dvc repro`")
        self._notes = self._collect_notes()

    def build_table(self) -> list[list[str]]:
        rows = [["RUN", "VALIDATION", "TEST", "LATENCY", "SIZE", "DATA", "NOTES"]]
        for run in self.runs:
            metrics = run.data.metrics
            rows.append(
                [
                    run.info.run_name,
                    format_accuracy(metrics, "validation"),
                    format_accuracy(metrics, "test"),
                    format_metric(metrics, "latency_ms", "ms"),
                    format_metric(metrics, "size_mb", "MB"),
                    _get_short_data_hash(run),
                    ", ".join(self._notes[run.info.run_id]),
                ]
            )
        return rows

    def build_records(self) -> list[dict[str, Any]]:
        """Return one JSON object per run. The paired test's keys are null for an untested run."""
        tests = {run.info.run_id: asdict(test) for run, test in self._paired_tests}
        no_test = dict.fromkeys(field.name for field in fields(PairedTest))
        return [
            {
                "run": run.info.run_name,
                "run_id": run.info.run_id,
                "data_hash": run.data.tags.get(tags.DATA_HASH),
                "validation_set": run.data.tags.get(tags.VALIDATION_SET),
                "git_commit": run.data.tags.get(tags.COMMIT),
                "notes": self._notes[run.info.run_id],
                **tests.get(run.info.run_id, no_test),
                "metrics": run.data.metrics,
                "params": run.data.params,
            }
            for run in self.runs
        ]

    def build_difference_table(self) -> list[list[str]]:
        """Return a header and one row for each parameter that differs between the runs."""
        keys = sorted({key for run in self.runs for key in run.data.params})
        rows = [[key, *(run.data.params.get(key, "-") for run in self.runs)] for key in keys]
        rows = [row for row in rows if len(set(row[1:])) > 1]
        return [["SETTING", *(run.info.run_name for run in self.runs)], *rows]

    def describe_data_mismatch(self) -> str | None:
        if len({_get_short_data_hash(run) for run in self.runs}) > 1:
            if _has_same_validation_set(self.runs):
                return "These runs used different data (see DATA), but the same validation images."
            return (
                "These runs used different data (see DATA), so their "
                "VALIDATION and TEST scores are not comparable."
            )
        if not _has_same_validation_set(self.runs):
            return (
                "These runs split the same data differently, so their "
                "VALIDATION and TEST scores are not comparable."
            )
        return None

    def describe_paired_tests(self) -> list[str]:
        return [
            f"{test.best_run} {'ties with' if test.verdict == 'ties' else test.verdict} "
            f"{run.info.run_name}: {test.describe_difference()} (p = {test.p_value:.2g})."
            for run, test in self._paired_tests
        ]

    def download_models(self, directory: Path) -> dict[str, Path]:
        """Download each run's logged model into `directory`, and return the files by run name."""
        paths = {}
        for run in self.runs:
            if tags.MODEL_ID not in run.data.tags:
                raise UserError(f"run {run.info.run_name} has no logged model")
            model_directory = mlflow.artifacts.download_artifacts(
                self._client.get_logged_model(run.data.tags[tags.MODEL_ID]).artifact_location,
                dst_path=str(directory / run.info.run_id),
                tracking_uri=self._client.tracking_uri,
            )
            paths[run.info.run_name] = Path(model_directory, MODEL_FILE.name)
        return paths

    @cached_property
    def _paired_tests(self) -> list[tuple[MlflowRun, PairedTest]]:
        """The best run on validation against each other run with the same validation set."""
        # A sweep's parent run has its best trial's metrics, but no per-image results.
        scored_runs = [(run, score) for run in self.runs if (score := self._download_score(run))]
        if not scored_runs:
            return []
        reference_run, _ = max(scored_runs, key=lambda pair: pair[1].value)
        runs, scores = zip(
            *(pair for pair in scored_runs if _has_same_validation_set([reference_run, pair[0]])),
            strict=True,
        )
        (best_run, best_score), *others = sorted(
            zip(runs, convert_to_common_metric(scores), strict=True),
            key=lambda pair: -pair[1].value,
        )
        significance, tests = self._params.select.significance, []
        for run, score in others:
            comparison = compare_scores(best_score, score)
            is_tied = comparison.is_tie(_TIE_MARGIN, significance)
            is_significant = comparison.p_value < significance
            only_best_correct, only_this_correct = count_discordant_images(best_score, score)
            test = PairedTest(
                best_run=best_run.info.run_name,
                verdict="ties" if is_tied else "beats" if is_significant else "leads",
                metric=score.metric,
                gain=comparison.gain,
                p_value=comparison.p_value,
                validation_images=len(score.is_correct),
                only_best_correct=only_best_correct,
                only_this_correct=only_this_correct,
            )
            tests.append((run, test))
        return tests

    def _resolve_run(self, reference: str) -> MlflowRun:
        name, keys = self._params.name, [reference]
        if reference.endswith(".onnx"):
            keys = [compute_file_sha256(Path(reference)), read_model_card(Path(reference)).run_id]
        elif version := self._model.resolve_version(reference):
            keys = [f"models:/{name}/{version.version}"]
        run = next(filter(None, (find_run(self._client, name, key) for key in keys)), None)
        if run is None:
            raise UserError(
                f"{reference}: no such run or version: {self._model.describe_versions()}; "
                f"{describe_known_runs(self._client, name)}"
            )
        return run

    def _collect_notes(self) -> dict[str, list[str]]:
        """Return the versions, aliases, DVC experiments and abnormal status of each run id."""
        versions = self._model.list_versions()
        aliases = self._model.get_aliases() if versions else {}
        notes = {}
        for run in self.runs:
            numbers = [int(entry.version) for entry in versions if entry.run_id == run.info.run_id]
            notes[run.info.run_id] = [
                *(f"version {number}" for number in numbers),
                *(f"@{alias}" for alias, number in aliases.items() if number in numbers),
                *(f"won {name}" for name in run.data.tags.get(tags.SELECTED_BY, "").split()),
                *([] if run.info.status == "FINISHED" else [run.info.status.lower()]),
            ]
        return notes

    def _download_score(self, run: MlflowRun) -> SplitScore | None:
        run_id = run.info.run_id
        names = {artifact.path for artifact in self._client.list_artifacts(run_id)}
        with tempfile.TemporaryDirectory() as directory:
            texts = {
                name: Path(self._client.download_artifacts(run_id, name, directory)).read_text()
                for name in names & {CORRECTNESS_FILE, JACKKNIFE_FILE}
            }
        if CORRECTNESS_FILE not in texts:
            return None
        jackknife_json = texts.get(JACKKNIFE_FILE)
        jackknife = Jackknife.model_validate_json(jackknife_json) if jackknife_json else None
        return SplitScore(decode_correctness(texts[CORRECTNESS_FILE]), jackknife)


def _has_same_validation_set(runs: Sequence[MlflowRun]) -> bool:
    return len({run.data.tags.get(tags.VALIDATION_SET) for run in runs}) == 1


def _get_short_data_hash(run: MlflowRun) -> str:
    return str(run.data.tags.get(tags.DATA_HASH, "-"))[:8]
