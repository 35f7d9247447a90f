"""The training pipeline: from labelled images to a verified ONNX model."""

DEFAULT_RECIPE = "objects"
