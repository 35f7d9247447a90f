"""Check that an exported file reproduces the outputs of the Keras model."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from serving.common.parallel import get_cpu_count
from serving.errors import UserError, format_error
from serving.media.decoding import Pixels
from serving.runtime.model_card import PROBABILITIES, SIMILARITY
from serving.runtime.session import Session

PARITY_IMAGE_COUNT = 16
TOLERANCE = 2e-3
# A converter is unlikely to have hard-coded a dimension of 7 by chance.
_BATCH_SIZES = (1, 7)


def check_parity(path: Path, images: Pixels, expected_outputs: Mapping[str, np.ndarray]) -> float:
    """Return the maximum absolute error. Raise `UserError` if it exceeds `TOLERANCE`."""
    session = Session(path, "cpu", thread_count=get_cpu_count())
    output_names = [PROBABILITIES, SIMILARITY]
    max_abs_error = 0.0
    for batch_size in _BATCH_SIZES:
        batch_count = math.ceil(len(images) / batch_size)
        for indices in np.resize(np.arange(len(images)), (batch_count, batch_size)):
            try:
                outputs = session.run(images[indices])
            except Exception as error:  # onnxruntime's error types share no narrower base class.
                reason = format_error(error)[:300]
                raise UserError(
                    f"parity check failed at batch size {batch_size}: {reason}"
                ) from error
            for name, output in zip(output_names, outputs, strict=True):
                expected = expected_outputs[name][indices]
                is_same_shape = output.shape == expected.shape
                abs_error = np.abs(output - expected).max() if is_same_shape else np.inf
                if not abs_error <= TOLERANCE:  # Also true for NaN.
                    raise UserError(
                        f"parity check failed at batch size {batch_size}: output '{name}' differs "
                        f"from Keras by {abs_error:.2g}, above the tolerance of {TOLERANCE:g}; "
                        "nothing was exported"
                    )
                max_abs_error = max(max_abs_error, float(abs_error))
    return max_abs_error
