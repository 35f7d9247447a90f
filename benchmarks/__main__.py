"""Run speed benchmarks, and update their tables in docs/performance.md."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks import commands, review, search
from benchmarks.faces import speed as faces
from benchmarks.harness.machine import describe_machine
from benchmarks.harness.paths import REPOSITORY, WORK_DIRECTORY
from benchmarks.harness.results import Comparison, RunSettings
from benchmarks.harness.tables import render_table, update_page
from benchmarks.predict import speed as predict
from benchmarks.serve import endpoints
from benchmarks.serve import speed as serve
from benchmarks.training import fit, preprocess, repro, sweep

PAGE = REPOSITORY / "docs/performance.md"
BENCHMARKS: dict[str, Callable[[RunSettings], list[Comparison]]] = {
    "predict-large": predict.measure_large_images,
    "predict-small": predict.measure_small_images,
    "predict-tiny": predict.measure_tiny_images,
    "predict-startup": predict.measure_startup,
    "predict-scale": predict.measure_scaling,
    "faces-lfw": faces.measure_lfw,
    "faces-groups": faces.measure_group_images,
    **{f"serve-{name}": partial(serve.measure_workload, w) for name, w in serve.WORKLOADS.items()},
    "serve-endpoints": endpoints.measure_endpoints,
    "commands-images": commands.measure_image_commands,
    "commands-faces": commands.measure_face_commands,
    "commands-data": commands.measure_data_commands,
    "commands-info": commands.measure_info_commands,
    "commands-registry": commands.measure_registry_commands,
    "search": search.measure_search,
    "review": review.measure_review,
    "preprocess": preprocess.measure_preprocess,
    "train": fit.measure_training,
    "repro-first": repro.measure_first_run,
    "repro-second": repro.measure_second_run,
    "sweep": sweep.measure_sweep,
}


def select_benchmarks(patterns: Sequence[str]) -> list[str]:
    """Expand names, and groups such as `faces`, to benchmark names. No pattern selects all."""
    names = []
    for pattern in patterns:
        matches = [name for name in BENCHMARKS if pattern in (name, name.partition("-")[0])]
        if not matches:
            raise ValueError(f"unknown benchmark {pattern!r}: expected {', '.join(BENCHMARKS)}")
        names += matches
    return list(dict.fromkeys(names or BENCHMARKS))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names_help = f"a benchmark or its first word; default: all of {', '.join(BENCHMARKS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names_help)
    parser.add_argument("--repeats", type=int, default=3, help="samples per row; default: 3")
    smoke_help = "run once on small inputs, and leave the page unchanged"
    parser.add_argument("--smoke", action="store_true", help=smoke_help)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    try:
        names = select_benchmarks(arguments.names)
    except ValueError as error:
        parser.error(str(error))
    settings = RunSettings(1 if arguments.smoke else arguments.repeats, arguments.smoke)
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    failed_names = []
    for name in names:
        start_time = time.perf_counter()
        try:
            comparisons = BENCHMARKS[name](settings)
        except SystemExit as error:  # A command failed. The other benchmarks can still run.
            print(f"{name} failed: {error}", file=sys.stderr)
            failed_names.append(name)
            continue
        seconds = time.perf_counter() - start_time
        print(f"{name} ({seconds:.0f} s)\n{render_table(comparisons)}", flush=True)
        if not settings.is_smoke_test:
            page = update_page(PAGE.read_text("utf-8"), name, describe_machine(), comparisons)
            PAGE.write_text(page, "utf-8")
    if failed_names:
        sys.exit(f"failed benchmarks: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
