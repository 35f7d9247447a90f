"""TensorFlow and Keras, configured for speed and quiet logs. Import them from here.

This is the only module whose import changes process-wide settings. TensorFlow and Keras read their
environment variables once, when they are loaded, so no later call could apply them.
"""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = [
    "GPUS",
    "keras",
    "read_onednn_cpu_flags",
    "retain_freed_memory",
    "tf",
    "use_true_float32",
]

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
# Keras imports these if they are installed, for unused features: a third of its import time.
_OPTIONAL_KERAS_IMPORTS = ("cv2", "matplotlib", "pandas", "sklearn")


@contextmanager
def use_true_float32() -> Iterator[None]:
    """Compute float32 operations with the full 23-bit mantissa. Build and call the model inside.

    From the A100 on, TensorFlow rounds the inputs of convolutions and matrix products to TF32's 10
    bits by default. Operations are placed on the CPU, so that no cuDNN plan that was autotuned with
    TF32 is reused. TF32 is also disabled, for an operation that soft placement moves to the GPU.
    """
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with tf.device("/CPU:0"):
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def read_onednn_cpu_flags(cpu_info_path: Path = Path("/proc/cpuinfo")) -> set[str]:
    """Return the CPU's feature flags on Linux, or an empty set without oneDNN to use them."""
    is_available = os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1" and cpu_info_path.exists()
    return set(cpu_info_path.read_text().split()) if is_available else set()


def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks for the rest of the process, at the cost of a higher peak.

    By default it unmaps each large tensor, so every training step would page-fault it in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TOP_PAD, 64 << 20)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard file descriptor 2: TensorFlow's C++ code logs before it reads the log level."""
    sys.stderr.flush()
    stderr_descriptor = os.dup(2)
    with open(os.devnull, "w") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_descriptor, 2)
        os.close(stderr_descriptor)


@contextmanager
def _block_imports(packages: Iterable[str]) -> Iterator[None]:
    """Make importing `packages` raise ImportError, by setting their `sys.modules` entry to None."""
    blocked_packages = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_packages))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in blocked_packages:
            del sys.modules[name]


os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Disabled by default on AMD CPUs, where the speedup is as large as on Intel CPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Leave GPU memory for onnxruntime.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

with _suppress_stderr(), _block_imports(_OPTIONAL_KERAS_IMPORTS):
    import keras
    import tensorflow as tf

    GPUS = tf.config.list_physical_devices("GPU")

tf.get_logger().setLevel("ERROR")
# Keras mistakes the `mask` argument of Swin's attention, which is applied, for a lost Keras mask.
warnings.filterwarnings("ignore", r"Layer 'attn' \(of type WindowAttention\) was passed an input")
