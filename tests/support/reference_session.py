"""A plain onnxruntime CPU session, as an oracle for a graph's outputs."""

import numpy as np
import onnxruntime


def run_reference(model, images):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": images})


def assert_matches_reference(outputs, model, images, atol=1e-6):
    for actual, expected in zip(outputs, run_reference(model, images), strict=True):
        np.testing.assert_allclose(actual, expected, atol=atol, strict=True)
