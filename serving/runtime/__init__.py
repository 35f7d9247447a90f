"""onnxruntime sessions, devices, graph rewrites and model metadata."""
