"""Device and precision selection for end-to-end training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

from pipeline.models.framework import GPUS, keras, read_onednn_cpu_flags, tf
from pipeline.params.candidate import Candidate
from pipeline.params.layers import Conv, Residual

logger = logging.getLogger(__name__)

_MIN_FLOAT16_CAPABILITY = (7, 0)
_MIN_BFLOAT16_CAPABILITY = (8, 0)
# BatchNorm needs more than one image per device.
_MIN_REPLICA_BATCH_SIZE = 2


@contextmanager
def use_training_devices(candidate: Candidate, image_count: int) -> Iterator[None]:
    """Mirror models that are built in this context on every GPU, in the candidate's precision."""
    devices = tf.config.list_logical_devices("GPU" if GPUS else "CPU")
    devices = devices[: max(1, min(candidate.batch_size, image_count) // _MIN_REPLICA_BATCH_SIZE)]
    device_type, precision = devices[0].device_type, select_training_precision(candidate)
    description = f"{len(devices)} {device_type}s" if len(devices) > 1 else f"the {device_type}"
    logger.info("Training on %s, in %s.", description, precision)
    keras.config.set_dtype_policy(precision)
    try:
        with _get_mirrored_strategy(*devices).scope() if len(devices) > 1 else nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy("float32")


@cache
def _get_mirrored_strategy(*devices: tf.config.LogicalDevice) -> tf.distribute.Strategy:
    """Create the strategy once: a second one would reuse the first one's all-reduce keys."""
    return tf.distribute.MirroredStrategy(list(devices))


def select_training_precision(
    candidate: Candidate,
    gpus: Sequence[tf.config.PhysicalDevice] = GPUS,
    cpu_info_path: Path = Path("/proc/cpuinfo"),
) -> str:
    """Return the Keras dtype policy for `candidate.precision`."""
    if candidate.precision != "auto":
        return candidate.precision
    if not gpus:
        has_conv = any(isinstance(layer, Conv | Residual) for layer in candidate.layers)
        # Emulated bfloat16 is far slower than float32.
        has_bfloat16 = "avx512_bf16" in read_onednn_cpu_flags(cpu_info_path)
        return "mixed_bfloat16" if has_conv and has_bfloat16 else "float32"
    gpu_details = map(tf.config.experimental.get_device_details, gpus)
    capability = min(details.get("compute_capability", (0, 0)) for details in gpu_details)
    if capability >= _MIN_BFLOAT16_CAPABILITY:
        return "mixed_bfloat16"
    return "mixed_float16" if capability >= _MIN_FLOAT16_CAPABILITY else "float32"
