"""The NVIDIA driver, asked directly. onnxruntime's own lists name CUDA even with no GPU."""

import ctypes
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Driver:
    cuda: int  # the newest major version of CUDA that it runs
    gpus: int


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, gpus = ctypes.c_int(0), ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))  # 1000 * major + 10 * minor
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(gpus))
    return Driver(version.value // 1000, gpus.value)
