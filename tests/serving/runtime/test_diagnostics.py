import importlib.metadata
import re
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from serving.predictor import Predictor
from serving.runtime.diagnostics import (
    RUNTIME_CUDA_PLATFORMS,
    TENSORFLOW_CUDA_PLATFORMS,
    EnvironmentReport,
    ProbeResult,
    diagnose_problems,
)
from serving.runtime.nvidia import Driver
from tests.support.color_model import write_color_model
from tests.support.environment import BIN, REPOSITORY, run_command

LINUX, WINDOWS, LINUX_ARM, MACOS = "Linux x86_64", "Windows AMD64", "Linux aarch64", "Darwin arm64"
SYS_PLATFORMS = {"Linux": "linux", "Windows": "win32", "Darwin": "darwin"}
CPU_WHEEL, GPU_WHEEL = {"onnxruntime": "1.32.0"}, {"onnxruntime-gpu": "1.32.0"}
CUDNN_12, CUDNN_13 = {"nvidia-cudnn-cu12": "9"}, {"nvidia-cudnn-cu13": "9"}
DRIVER_12, DRIVER_13 = Driver(12, 1), Driver(13, 1)
CPU, CUDA = ProbeResult("cpu"), ProbeResult("cuda")


@pytest.mark.parametrize(
    "report",
    [
        EnvironmentReport(LINUX, GPU_WHEEL, None, 13, CPU, CPU),
        EnvironmentReport(LINUX, GPU_WHEEL | CUDNN_13, DRIVER_13, 13, CUDA),
        EnvironmentReport(LINUX, GPU_WHEEL | CUDNN_12, DRIVER_13, 12, CUDA, CUDA),
        EnvironmentReport(WINDOWS, GPU_WHEEL | CUDNN_13, DRIVER_13, 13, CUDA, CPU),
        EnvironmentReport(LINUX_ARM, CPU_WHEEL, DRIVER_13, None, CPU, CPU),
    ],
)
def test_diagnose_problems_accepts_best_available_installation(report):
    assert diagnose_problems(report) == []


@pytest.mark.parametrize(
    ("fields", "expected_pattern"),
    [
        ((LINUX, GPU_WHEEL | CPU_WHEEL, None, None, CPU), r"overwrite.*`pip install \.`"),
        ((LINUX, GPU_WHEEL | CUDNN_12 | CUDNN_13, DRIVER_13, 13, CUDA), "cu13 overwrite"),
        ((LINUX, GPU_WHEEL, Driver(13, 0), 13, CPU, CPU), "reports 0 GPUs"),
        ((LINUX, GPU_WHEEL, Driver(11, 1), 13, CPU, CPU), "CUDA 11, the minimum is 12"),
        ((LINUX, CPU_WHEEL, DRIVER_13, None, CPU), "no CUDA support.*cuda13"),
        (
            (LINUX, GPU_WHEEL | CUDNN_13, DRIVER_12, 13, CPU),
            "CUDA 13.*-y nvidia-cudnn-cu13.*cuda12-serve",
        ),
        ((LINUX, GPU_WHEEL, DRIVER_13, 13, CPU), "are missing.*cuda13"),
        ((LINUX, GPU_WHEEL, DRIVER_13, 13, CPU, CUDA), "are missing.*train,cuda12]"),
        ((WINDOWS, GPU_WHEEL, DRIVER_13, 13, CPU, CPU), 'are missing.*train,cuda13]"'),
        ((LINUX, GPU_WHEEL | CUDNN_13, DRIVER_13, 13, CPU), "free memory"),
        (
            (LINUX, GPU_WHEEL | CUDNN_13, DRIVER_13, 13, CUDA, CPU),
            "TensorFlow.*-y nvidia-cudnn-cu13.*cuda12]",
        ),
    ],
)
def test_diagnose_problems_reports_specific_fix(fields, expected_pattern):
    (problem,) = diagnose_problems(EnvironmentReport(*fields))

    assert re.search(expected_pattern, problem)


@pytest.mark.parametrize("platform_name", [LINUX, WINDOWS, LINUX_ARM, MACOS])
def test_cuda_platforms_match_the_markers_of_the_extras(platform_name):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    system, machine = platform_name.split()
    environment = {"sys_platform": SYS_PLATFORMS[system], "platform_machine": machine}

    def is_installed(package, extra):
        requirements = map(Requirement, project["optional-dependencies"][extra])
        return any(
            item.name == package and item.marker.evaluate(environment) for item in requirements
        )

    for extra in ("cuda12-serve", "cuda13"):
        assert is_installed("onnxruntime-gpu", extra) == (platform_name in RUNTIME_CUDA_PLATFORMS)
    assert is_installed("tensorflow", "cuda12") == (platform_name in TENSORFLOW_CUDA_PLATFORMS)


def test_doctor_reports_the_devices_that_run(tmp_path):
    model = write_color_model(tmp_path / "model.onnx")
    engine = Predictor(model).engine

    # The exit status depends on this machine's drivers.
    command = [BIN / "facecli", "doctor", "--model", model]
    output = subprocess.run(command, capture_output=True, text=True).stdout

    assert re.search(rf"facecli +{importlib.metadata.version('facecli')}", output)
    assert re.search(rf"Inference device +{engine.device.name}", output)
    assert re.search(r"Training device +(cpu|cuda)", output)
    assert re.search(rf"Model device +{re.escape(engine.description)}", output)


def test_doctor_reports_libraries_that_fail_to_import(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('partially uninstalled')")
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('incompatible numpy')")

    output = run_command("facecli", "doctor", env={"PYTHONPATH": str(tmp_path)}, expect=1).stdout

    assert "none (partially uninstalled)" in output
    assert "none (exit status 1: AttributeError: incompatible numpy)" in output
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in output
    assert "pip uninstall -y tensorflow" in output
