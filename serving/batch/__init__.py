"""Batch outputs: prediction writers, sorted directories, annotated copies and Ray."""
