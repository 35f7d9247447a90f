"""Decoding, deduplication, splitting and packing of labelled samples."""
