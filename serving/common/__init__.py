"""Prediction records, geometry, atomic files, caches and the project layout."""
