"""`facecli doctor`"""

import platform
from typing import Annotated

import typer

from serving.common.console import escape_control_characters

_EXIT_PROBLEMS_FOUND = 1


def doctor(
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE|URI", help="Also load this model, and report its device."),
    ] = None,
) -> None:
    """Report the installed packages, the devices that work, and a fix for each problem."""
    from serving.runtime.diagnostics import diagnose_problems, inspect_environment

    report = inspect_environment()
    _print_row("Python", f"{platform.python_version()} on {report.platform}")
    for name, version in report.packages.items():
        _print_row(name, version)
    driver = report.driver
    _print_row("NVIDIA driver", f"CUDA {driver.cuda}; GPUs: {driver.gpus}" if driver else "none")
    if report.runtime_cuda_version:
        _print_row("Runtime built for", f"CUDA {report.runtime_cuda_version}")
    for label, probe in (
        ("Inference device", report.runtime),
        ("Training device", report.tensorflow),
    ):
        if probe:
            reason = f" ({probe.reason})" if probe.reason else ""
            _print_row(label, f"{probe.device or 'none'}{reason}")
    problems = diagnose_problems(report)
    for problem in problems:
        _print_row("Problem", problem)
    if model and report.runtime.device:
        from serving.predictor import Predictor

        _print_row("Model device", Predictor.load(model).engine.description)
    if problems:
        raise typer.Exit(_EXIT_PROBLEMS_FOUND)
    print("No problems found.")


def _print_row(label: str, value: str) -> None:
    print(escape_control_characters(f"{label:<18} {value}"))
