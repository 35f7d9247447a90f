"""A description of the machine that a benchmark runs on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from serving.common.parallel import get_cpu_count

# In order of preference. bfloat16 speeds up training, and VNNI speeds up int8 inference.
_INSTRUCTION_SETS = {"avx512_bf16": "AVX-512 bf16", "avx512_vnni": "AVX-512 VNNI", "avx2": "AVX2"}
_LIBRARIES = ("pillow", "tensorflow", "keras", "dvc", "mlflow")


def describe_machine() -> str:
    """Include the CPU family, because a virtual machine's model name is often generic."""
    import onnxruntime

    cpu = _read_cpu_info()
    versions = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    return (
        f"{get_cpu_count()} cores of {cpu.get('model name')}, family {cpu.get('cpu family')} "
        f"({get_instruction_set()}). Python {platform.python_version()}, "
        f"onnxruntime {onnxruntime.__version__}, {versions}."
    )


def get_instruction_set() -> str:
    flags = _read_cpu_flags()
    names = (name for flag, name in _INSTRUCTION_SETS.items() if flag in flags)
    return next(names, platform.machine())


def has_vnni() -> bool:
    return not _read_cpu_flags().isdisjoint({"avx512_vnni", "avx_vnni"})


def _read_cpu_flags() -> set[str]:
    return set(_read_cpu_info().get("flags", "").split())


def _read_cpu_info() -> dict[str, str]:
    return dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
