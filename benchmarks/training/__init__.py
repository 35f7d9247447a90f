"""Benchmarks of the training pipeline: preprocess, fit, `dvc repro` and sweeps."""
