"""Scoring, metrics, calibration and model selection."""
