"""Accuracy benchmarks of whole-image classifiers."""
