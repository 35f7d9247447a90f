"""Conversion of the files in data/ to a manifest and shards."""
