"""Inspection of the installed packages and working devices, with a fix for each mismatch."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

from serving.errors import format_error
from serving.runtime.nvidia import Driver, find_driver

CPU_RUNTIME = "onnxruntime"
GPU_RUNTIME = "onnxruntime-gpu"
# The platforms on which the CUDA extras in pyproject.toml install anything.
RUNTIME_CUDA_PLATFORMS = ("Linux x86_64", "Windows AMD64")
TENSORFLOW_CUDA_PLATFORMS = ("Linux x86_64",)

_CUDNN_PACKAGES = {12: "nvidia-cudnn-cu12", 13: "nvidia-cudnn-cu13"}
_REPORTED_PACKAGES = (
    "facecli",
    CPU_RUNTIME,
    GPU_RUNTIME,
    *_CUDNN_PACKAGES.values(),
    "mlflow",
    "dvc",
    "tensorflow",
)
_MIN_CUDA_VERSION = 12
_TENSORFLOW_TIMEOUT_SECONDS = 300
# A convolution, because cuDNN is not loaded until one runs.
_TENSORFLOW_PROBE = """
import tensorflow as tf
output = tf.nn.conv2d(tf.ones((1, 2, 2, 1)), tf.ones((1, 1, 1, 1)), 1, "SAME")
output.numpy()
print("cuda" if "GPU" in output.device else "cpu")
"""


class ProbeResult(NamedTuple):
    device: str | None  # "cuda" or "cpu"; None if the probe failed
    reason: str | None = None  # why the device is not "cuda"


@dataclass(frozen=True)
class EnvironmentReport:
    platform: str
    packages: dict[str, str]
    driver: Driver | None
    runtime_cuda_version: int | None  # the major CUDA version that onnxruntime was built for
    runtime: ProbeResult
    tensorflow: ProbeResult | None = None  # None if it is not installed


def inspect_environment() -> EnvironmentReport:
    platform_name = f"{platform.system()} {platform.machine()}"
    packages = _get_package_versions()
    tensorflow = _probe_tensorflow(platform_name) if "tensorflow" in packages else None
    cuda_version, runtime = _probe_runtime()
    return EnvironmentReport(
        platform_name, packages, find_driver(), cuda_version, runtime, tensorflow
    )


def diagnose_problems(report: EnvironmentReport) -> list[str]:
    """Return each problem with its fix. The absence of a GPU is not a problem."""
    problems = _diagnose_package_conflicts(report)
    if not problems and (problem := _diagnose_runtime(report)):
        problems.append(problem)
    if problem := _diagnose_tensorflow(report):
        problems.append(problem)
    return problems


def select_cuda_extra(report: EnvironmentReport) -> str | None:
    """Return the extra that suits the platform, the driver and TensorFlow, if there is one."""
    if report.driver is None or report.platform not in RUNTIME_CUDA_PLATFORMS:
        return None
    if report.tensorflow and report.platform in TENSORFLOW_CUDA_PLATFORMS:
        return "cuda12"
    return "cuda13" if report.driver.cuda >= 13 else "cuda12-serve"


def _diagnose_package_conflicts(report: EnvironmentReport) -> list[str]:
    return [
        f"{' and '.join(pair)} overwrite each other: {_format_install_hint(report, *pair)}"
        for pair in ((CPU_RUNTIME, GPU_RUNTIME), tuple(_CUDNN_PACKAGES.values()))
        if all(name in report.packages for name in pair)
    ]


def _diagnose_runtime(report: EnvironmentReport) -> str | None:
    driver, cuda_version = report.driver, report.runtime_cuda_version
    install_hint = _format_install_hint(report)
    reinstall_hint = _format_install_hint(report, CPU_RUNTIME, GPU_RUNTIME)
    if report.runtime.device is None:
        return f"onnxruntime failed to run a graph: {reinstall_hint}"
    if report.runtime.device == "cuda" or driver is None or not select_cuda_extra(report):
        return None
    if driver.gpus == 0:
        return "the driver reports 0 GPUs: check `nvidia-smi`, CUDA_VISIBLE_DEVICES and --gpus"
    if driver.cuda < _MIN_CUDA_VERSION:
        return (
            f"the driver supports CUDA {driver.cuda}, the minimum is {_MIN_CUDA_VERSION}: update it"
        )
    if cuda_version is None:
        return f"the installed onnxruntime has no CUDA support: {reinstall_hint}"
    if cuda_version > driver.cuda:
        return (
            f"onnxruntime requires CUDA {cuda_version}, the driver supports CUDA {driver.cuda}: "
            f"update the driver, or {install_hint}"
        )
    if _CUDNN_PACKAGES.get(cuda_version) not in report.packages:
        return f"the CUDA {cuda_version} libraries are missing: {install_hint}"
    return f"CUDA initialization failed: check `nvidia-smi` for free memory, or {reinstall_hint}"


def _diagnose_tensorflow(report: EnvironmentReport) -> str | None:
    if report.tensorflow is None:
        return None
    if report.tensorflow.device is None:
        return f"TensorFlow failed to run a graph: {_format_install_hint(report, 'tensorflow')}"
    driver = report.driver
    has_usable_gpu = driver and driver.gpus and driver.cuda >= _MIN_CUDA_VERSION
    is_supported = report.platform in TENSORFLOW_CUDA_PLATFORMS
    if report.tensorflow.device == "cpu" and has_usable_gpu and is_supported:
        return f"TensorFlow does not use the GPU: {_format_install_hint(report)}"
    return None


def _format_install_hint(report: EnvironmentReport, *packages_to_remove: str) -> str:
    cuda_extra = select_cuda_extra(report)
    extras = ",".join(filter(None, ["train" if report.tensorflow else None, cuda_extra]))
    # cmd.exe does not recognize single quotes.
    target = f'".[{extras}]"' if extras else "."
    removals = list(packages_to_remove)
    if cuda_extra:
        conflicting_cudnn = _CUDNN_PACKAGES[12 if cuda_extra == "cuda13" else 13]
        if conflicting_cudnn in report.packages and conflicting_cudnn not in removals:
            removals.append(conflicting_cudnn)
    uninstall = f"`pip uninstall -y {' '.join(removals)}`, then " if removals else ""
    return f"run {uninstall}`pip install {target}` in the facecli source directory"


def _probe_runtime() -> tuple[int | None, ProbeResult]:
    """Return onnxruntime's major CUDA version, and the device that runs a graph."""
    try:
        # Imported here, so that a broken installation is reported instead of raised.
        import onnxruntime

        from serving.runtime.providers import Provider, run_test_graph, select_device

        device = select_device("auto")
        run_test_graph(Provider())
    except Exception as error:
        return None, ProbeResult(None, format_error(error))
    version = getattr(onnxruntime, "cuda_version", None)
    major_version = int(version.split(".")[0]) if version else None
    return major_version, ProbeResult(device.name, device.fallback_reason)


def _probe_tensorflow(platform_name: str) -> ProbeResult:
    """Run TensorFlow in a subprocess: it can abort, and its CUDA libraries affect onnxruntime."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", _TENSORFLOW_PROBE],
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
            capture_output=True,
            errors="replace",
            timeout=_TENSORFLOW_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return ProbeResult(None, f"timed out after {_TENSORFLOW_TIMEOUT_SECONDS} s")
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        return ProbeResult(None, f"exit status {result.returncode}: {last_line}")
    is_supported = platform_name in TENSORFLOW_CUDA_PLATFORMS
    reason = None if is_supported else f"no CUDA support on {platform_name}"
    return ProbeResult(result.stdout.split()[-1], reason)


def _get_package_versions() -> dict[str, str]:
    return {
        name: distribution.version
        for name in _REPORTED_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    }
