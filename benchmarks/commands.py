"""The remaining commands, each timed from start to exit against the closest plain alternative."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness.inputs import prepare_large_images, prepare_lfw_images
from benchmarks.harness.paths import CATS_AND_DOGS, DETECTOR, EMBEDDER, LFW
from benchmarks.harness.processes import run_command, start_server
from benchmarks.harness.projects import prepare_model
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.serve import noop_server

type Command = Sequence[object]

_OUTPUT = "output"
_PREDICT_BASELINE = "`predict` on the same input"


def measure_image_commands(settings: RunSettings) -> list[Comparison]:
    model, count = prepare_model("catsdogs"), settings.select_size(48, 16)
    directory = prepare_large_images(count)
    batch, single = ("--model", model, directory), ("--model", model, min(directory.iterdir()))
    output_jobs = {
        f"`predict {option}`, {count} 12 MP images": ("predict", *batch, option, _OUTPUT)
        for option in ("--sort-into", "--annotate")
    }
    explain_job = {"`explain`, one 12 MP image": ("explain", *single, "--output", "saliency.png")}
    return [
        *_compare_commands(
            output_jobs, _PREDICT_BASELINE, ("facecli", "predict", *batch), settings
        ),
        *_compare_commands(
            explain_job, _PREDICT_BASELINE, ("facecli", "predict", *single), settings
        ),
    ]


def measure_face_commands(settings: RunSettings) -> list[Comparison]:
    count, pair = settings.select_size(400, 40), sorted(min(LFW.iterdir()).iterdir())[:2]
    directory, weights = prepare_lfw_images(count), ("--detector", DETECTOR, "--embedder", EMBEDDER)
    predict = ("facecli", "predict", "--model", prepare_model("faces"))
    cluster = {
        f"`cluster`, {count} LFW images": ("cluster", directory, "--into", _OUTPUT, *weights)
    }
    verify = {"`verify`": ("verify", *pair, *weights)}
    return [
        *_compare_commands(cluster, _PREDICT_BASELINE, (*predict, directory), settings),
        *_compare_commands(verify, _PREDICT_BASELINE, (*predict, *pair), settings),
    ]


def measure_data_commands(settings: RunSettings) -> list[Comparison]:
    script = 'mkdir "$1"; cd "$1"; cp -r "$0" data; git init -q; dvc init -q; dvc add -q data'
    comparisons = _compare_commands(
        {"`init`, 800 images": ("init", _OUTPUT, "--data", CATS_AND_DOGS)},
        "cp, git init, dvc init, dvc add",
        ("sh", "-ec", script, CATS_AND_DOGS, _OUTPUT),
        settings,
    )
    names = [path.name for path in sorted(CATS_AND_DOGS.glob("*.jpg"))]
    file_server = (sys.executable, noop_server.__file__, "--directory", CATS_AND_DOGS)
    with start_server(file_server, f"/{names[0]}") as server, TemporaryDirectory() as directory:
        urls = [f"http://127.0.0.1:{server.port}/{name}" for name in names]
        lines = (f"{name[:3]},{url}\n" for name, url in zip(names, urls, strict=True))
        (url_list := Path(directory, "urls.csv")).write_text("label,url\n" + "".join(lines))
        return comparisons + _compare_commands(
            {"`data get`, 800 URLs on loopback": ("data", "get", url_list, "--into", _OUTPUT)},
            "curl --parallel, without validation",
            ("curl", "-sfZ", "--remote-name-all", "--create-dirs", "--output-dir", _OUTPUT, *urls),
            settings,
        )


def measure_info_commands(settings: RunSettings) -> list[Comparison]:
    jobs = {f"`{name}`": name.split() for name in ("recipes", "data list", "doctor")}
    baseline_command = (sys.executable, "-c", "import onnxruntime")
    return _compare_commands(jobs, "importing onnxruntime", baseline_command, settings)


def measure_registry_commands(settings: RunSettings) -> list[Comparison]:
    from mlflow import MlflowClient

    project = prepare_model("small").parents[1]
    with (
        TemporaryDirectory() as directory,
        chdir(shutil.copytree(project, Path(directory, "copy"))),
    ):
        client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
        first_version = client.get_model_version("small", "1")
        client.create_model_version("small", first_version.source, first_version.run_id)
        jobs = {f"`{name}`": name.split() for name in ("compare", "models list", "models show")}
        # The runs are interleaved, so each of these two reverts the other.
        jobs |= {"`models promote`": ["models", "promote", "2"]}
        jobs |= {"`models rollback`": ["models", "rollback"]}
        baseline_command = ("mlflow", "runs", "list", "--experiment-id=1")
        return _compare_commands(jobs, "`mlflow runs list`", baseline_command, settings, Path.cwd())


def _compare_commands(
    jobs: Mapping[str, Command],
    baseline: str,
    baseline_command: Command,
    settings: RunSettings,
    project: Path | None = None,
) -> list[Comparison]:
    """`jobs` holds facecli arguments. Without `project`, no run can use the index."""

    def measure_seconds(command: Command) -> float:
        with TemporaryDirectory() as directory:
            cwd = project or Path(directory)
            return run_command(*command, cwd=cwd, no_proxy="127.0.0.1").seconds

    commands = {baseline: baseline_command} | {job: ("facecli", *a) for job, a in jobs.items()}
    seconds = settings.measure_interleaved(
        {name: partial(measure_seconds, command) for name, command in commands.items()}
    )
    return [Comparison(job, baseline, seconds[job], seconds[baseline], "s") for job in jobs]
