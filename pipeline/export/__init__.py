"""Convert trained weights to a calibrated, verified ONNX file."""
